"""Fuzzes the checkpoint and manifest readers. Arguments: STACK CORPUS [libFuzzer options]."""

import io
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dap_serve"]):
    from dap_serve import Checkpoint, DapError, Stack
    from dap_serve.formats.manifest import Manifest
    from dap_serve.stack.validation import validate_checkpoint

stack, corpus = Stack(sys.argv[1]), Path(sys.argv[2])
original_data = stack.get_label_index(stack.get_state()).tasks[0].checkpoint.data
with zipfile.ZipFile(io.BytesIO(original_data)) as original:
    members = {name: original.read(name) for name in original.namelist()}
pickle_name = next(name for name in members if name.endswith("data.pkl"))
TAIL_BYTES = 2048  # holds the zip's directory


def replace_pickle(data):
    """Rebuild the archive, so that its checksums do not reject the mutated pickle."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in (members | {pickle_name: data}).items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parse_input(data):
    with suppress(DapError):
        if data.startswith(b"{"):
            Manifest.from_stored(data, "manifest")
        else:
            content = replace_pickle(data) if data.startswith(b"\x80") else original_data[:-TAIL_BYTES] + data
            validate_checkpoint(Checkpoint(content), stack.base)


corpus.mkdir(exist_ok=True)
for index, seed in enumerate(
    [members[pickle_name], original_data[-TAIL_BYTES:], stack.get_manifest(stack.version).to_stored()]
):
    (corpus / f"seed{index}").write_bytes(seed)
atheris.Setup([sys.argv[0], *sys.argv[2:]], parse_input)
atheris.Fuzz()
