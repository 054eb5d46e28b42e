"""Bases with random weights, for tests that need more layers than the shared backbone has."""

import torch
from timm.models import VisionTransformer

from dap_serve import Stack
from dap_training import init_base


def create_random_vit(size, depth):
    torch.manual_seed(0)
    return VisionTransformer(
        img_size=size, patch_size=8, embed_dim=64, depth=depth, num_heads=1, num_classes=0
    )


def create_stack_from_vit(directory, model, **options):
    torch.save(model.state_dict(), weights := directory / "weights.pth")
    stack, size = Stack(directory / "stack"), model.patch_embed.img_size[0]
    init_base(stack, backbone=str(weights), size=size, mean=(0.5,) * 3, std=(0.5,) * 3, **options)
    return stack
