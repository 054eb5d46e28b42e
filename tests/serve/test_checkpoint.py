import io
import os

import numpy as np
import pytest
import torch

from dap_serve import Checkpoint
from dap_serve.errors import InvalidInputError
from helpers.samples import modify_checkpoint

INVALID_CHANGES = {
    "another base": ({"base": "0" * 64}, "trained on base 00000000"),
    "a later format": ({"format": 3}, "Upgrade"),
    "a label twice": ({"labels": list("55789")}, "twice"),
    "a new line in its name": ({"name": "a\nb"}, "control"),
    "a wrong shape": ({"tensors": {"head.bias": lambda t: t[1:]}}, "head.bias"),
    "a wrong type": ({"tensors": {"key.means": lambda t: t.half()}}, "key.means"),
    "a NaN": ({"tensors": {"generator.mlp": lambda t: t * float("nan")}}, "not finite"),
    "huge weights": ({"tensors": {"head.weight": lambda t: t * 1e20}}, "too large"),
    "a negative likelihood": ({"tensors": {"probes.likelihoods": lambda t: -t}}, "likelihoods"),
    "a false exit scatter": ({"tensors": {"exits.scatters": lambda t: -t}}, "exits.scatters"),
    "a prediction out of range": ({"tensors": {"probes.predictions": lambda t: t + 9}}, "predictions"),
    "a wrong exit count": ({"exit_count": 3}, "exit_count"),
    "absurd counts": ({"tensors": {"key.counts": lambda t: t * 10**12}}, "counts"),
    "an absurd scatter": ({"tensors": {"key.scatter": lambda t: t * 1e3}}, "scatter"),
    "an impossible scatter": (
        {"tensors": {"key.scatter": lambda t: t.index_fill(0, torch.tensor(1), 1e4)}},
        "scatter",
    ),
}


@pytest.mark.parametrize("case", INVALID_CHANGES)
def test_add_rejects_invalid_checkpoint_without_writing(create_stack, checkpoints, case):
    stack, (changes, cause) = create_stack(), INVALID_CHANGES[case]
    blobs = set(stack.store.list_names("blobs"))
    with pytest.raises(InvalidInputError, match=cause):
        stack.add(modify_checkpoint(checkpoints["high"], **changes))
    assert (stack.version, set(stack.store.list_names("blobs"))) == (0, blobs)


def test_checkpoint_reader_matches_torch_load(checkpoints):
    content = torch.load(io.BytesIO(checkpoints["high"].data), weights_only=True)
    assert content["labels"] == list("56789")
    assert np.array_equal(content["tensors"]["generator.mlp"], checkpoints["high"].generator["mlp"])


def test_checkpoint_load_executes_no_code(tmp_path):
    class MaliciousObject:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"tensors": {}, "name": MaliciousObject()}, tmp_path / "task.pt")
    with pytest.raises(InvalidInputError, match="not a task checkpoint"):
        Checkpoint.load(tmp_path / "task.pt")
    assert not (tmp_path / "ran").exists()
