"""The family of timm's VisionTransformer: AugReg, DeiT, DINO, DINOv2 with or without registers, and CLIP."""

from typing import Any

from torch import nn

from dap_serve.formats.base import Tensors

_CLASSIFIER_PREFIXES = ("head.", "fc_norm.")


def read_config(model: Any) -> dict[str, object]:
    """Return the `Architecture` fields that `model` determines. Its weights need not be loaded."""
    block = model.blocks[0]
    return {
        "patch": model.patch_embed.patch_size[0],
        "width": model.embed_dim,
        "depth": len(model.blocks),
        "heads": block.attn.num_heads,
        "hidden": block.mlp.fc1.out_features,
        "registers": model.num_reg_tokens,
        "pre_norm": not isinstance(model.norm_pre, nn.Identity),
        "norm_epsilon": block.norm1.eps,
        "activation": "quick_gelu" if "Quick" in type(block.mlp.act).__name__ else "gelu",
    }


def read_weights(model: nn.Module) -> Tensors:
    """Return the weights under the names that `dap_serve.model.conversion` reads."""
    state = model.state_dict().items()
    return {
        name: tensor.float().contiguous().numpy()
        for name, tensor in state
        if not name.startswith(_CLASSIFIER_PREFIXES)
    }
