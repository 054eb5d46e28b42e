import numpy as np
import pytest
import torch

from dap_export.parity import TorchEngine, create_seeded_images
from dap_serve.engines.engine import compute_queries, create_engine
from dap_serve.model.pruning import prune_tokens
from helpers.backbones import create_random_vit, create_stack_from_vit


def prune_by_logits(tokens, logits, kept_count):
    """With one head and a query of ones, a key of equal elements has this attention logit."""
    keys = torch.tensor(logits)[None, :, None].expand_as(tokens) / tokens.shape[2] ** 0.5
    return prune_tokens(tokens, torch.ones_like(tokens), keys, 1, 1, kept_count)


def test_prune_tokens_keeps_prefix_and_most_attended_tokens():
    tokens = torch.arange(20.0).reshape(1, 5, 4)
    assert torch.equal(prune_by_logits(tokens, [-3.0, 0, 2, -1, 1], 2), tokens[:, [0, 2, 4]])


def test_prune_tokens_is_continuous_at_tie():
    tokens = torch.arange(20.0).reshape(1, 5, 4)
    first, second = (prune_by_logits(tokens, [0.0, 1, 2, -1, 1 + offset], 2) for offset in (-1e-5, 1e-5))
    assert torch.allclose(first, second, atol=0.01)


def test_default_base_keeps_every_token(base_stack):
    assert base_stack.base.architecture.pruned_patch_counts == {}


@pytest.fixture(scope="module")
def pruned_base(tmp_path_factory):
    """A ViT that is deep enough for two pruning layers."""
    model = create_random_vit(size=32, depth=10)
    for block in model.blocks:
        block.attn.qkv.weight.data *= 6
    return create_stack_from_vit(tmp_path_factory.mktemp("pruned"), model, token_pruning=0.35).base


@pytest.mark.parametrize(
    ("precision", "statistic", "tolerance"),
    [("fp32", max, 1e-4), ("fp16", max, 0.02), ("int8", np.median, 0.1)],
)
def test_pruned_graphs_equal_pytorch(pruned_base, precision, statistic, tolerance):
    """In int8, a few images keep other tokens. Which images do depends on the CPU's rounding."""
    random, pixels = np.random.default_rng(0), create_seeded_images(32, count=32)
    generator = {
        name: random.normal(values, 0.1).astype(np.float32)
        for name, values in sorted(pruned_base.generator.items())
    }
    expected, actual = (
        compute_queries(engine, pixels, generator)
        for engine in (TorchEngine(pruned_base), create_engine(pruned_base, precision))
    )
    assert pruned_base.architecture.pruned_patch_counts == {6: 11, 8: 8}
    assert statistic(np.linalg.norm(actual - expected, axis=1)) < tolerance
