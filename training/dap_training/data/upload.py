"""An HTTP request's body as a data set."""

import posixpath
from dataclasses import replace
from functools import partial
from pathlib import Path

from dap_serve.errors import InvalidInputError
from dap_serve.schemas.datasets import DatasetOptions, UploadedFile
from dap_training.data.archives import TAR_SUFFIXES, open_archive
from dap_training.data.example import Example
from dap_training.data.index import DatasetIndex, build_index
from dap_training.data.labels import normalize_label, parse_label_mapping
from dap_training.data.reader import DIRECTORY_FORMAT, ReadResult, read_tree
from dap_training.data.split_names import SplitNames
from dap_training.data.trees import FileTree, RangeReader, RangeTree, normalize_member_path

SOURCE_NAME = "The upload"
FORM_FORMAT = "form fields"


def read_upload(
    body_path: Path, files: list[UploadedFile] | None, name: str, options: DatasetOptions
) -> DatasetIndex:
    """List the examples of a stored body: an archive if `files` is None, else the files of a form."""
    if files is None:
        if not (archive := open_archive(body_path, options.exclude)):
            raise InvalidInputError(f"{SOURCE_NAME} is not a complete zip or tar file. Send it again.")
        return build_index(name, read_tree(archive, options), SOURCE_NAME)

    reader, label_mapping = RangeReader(body_path.open("rb")), parse_label_mapping(options)
    stated_examples = []
    files_by_path: dict[str, UploadedFile] = {}
    for file in files:
        if not (path := normalize_member_path(file.path)):
            continue
        if file.label:
            label = label_mapping.get(file.label, file.label)
            stated_examples.append(Example(file.path, label, partial(reader.read, file.offset, file.size)))
            continue
        if path in files_by_path:  # a form may repeat a file name
            stem, suffix = posixpath.splitext(path)
            path = f"{stem} ({len(files_by_path)}){suffix}"
        files_by_path[path] = file
    if not files_by_path:
        return build_index(name, ReadResult(stated_examples, [], FORM_FORMAT), SOURCE_NAME)

    ranges = {path: (file.offset, file.size) for path, file in files_by_path.items()}
    tree: FileTree = RangeTree(SOURCE_NAME, reader, ranges, options.exclude)
    first_path = next(iter(ranges))
    if len(ranges) == 1 and first_path.lower().endswith((".zip", *TAR_SUFFIXES)):
        archive_path = body_path.with_name("archive")  # an archive beside labelled images
        with tree.open(first_path) as stream:
            archive_path.write_bytes(stream.read())
        tree = open_archive(archive_path, options.exclude) or tree
    result = read_tree(tree, options)
    split_names, examples = SplitNames(options), []
    is_label_inferred = result.format == DIRECTORY_FORMAT and options.label_level is None
    for example in result.examples:
        if source := files_by_path.get(example.name):
            parent = posixpath.basename(posixpath.dirname(example.name))
            if source.use_parent_label and is_label_inferred and not split_names.parse_exact(parent):
                example = replace(example, label=label_mapping.get(normalize_label(parent), parent))
            example = replace(example, name=source.path)
        examples.append(example)
    format_name = " and ".join(filter(None, [result.format, FORM_FORMAT if stated_examples else ""]))
    return build_index(name, ReadResult(examples + stated_examples, result.skipped, format_name), SOURCE_NAME)
