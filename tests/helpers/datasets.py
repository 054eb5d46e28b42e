"""Small data sets, written from lists of paths."""

from dap_serve.schemas.datasets import DatasetOptions
from dap_training.data.index import read_index
from helpers.samples import create_photo, encode_image

IMAGE_BYTES = encode_image(create_photo().resize((8, 8)))


def write_tree(root, paths, files=None):
    """Write an image at each of the space-separated `paths`, and `files` as {path: text or bytes}."""
    for path, content in (dict.fromkeys(paths.split(), IMAGE_BYTES) | (files or {})).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def read_assignments(source, **options):
    """Return "path:label" for each train image and "path:label:split" for the others, space-separated."""
    examples = read_index(source, DatasetOptions(**options)).examples
    return " ".join(
        sorted(
            f"{example.name}:{example.label}:{example.split}".removesuffix(":train") for example in examples
        )
    )
