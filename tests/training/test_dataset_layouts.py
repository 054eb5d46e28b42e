"""Directory layouts and archives."""

import io
import os
import shutil
import struct
import tarfile
import unicodedata
import zipfile
import zlib
from collections import Counter

import pytest

from dap_serve.errors import InvalidInputError, TooLargeError
from dap_serve.schemas.datasets import DatasetOptions
from dap_training.data.index import read_index
from helpers.datasets import IMAGE_BYTES, read_assignments, write_tree


def count_images(source, **options):
    examples = read_index(source, DatasetOptions(**options)).examples
    return dict(Counter(f"{example.label}:{example.split}".removesuffix(":train") for example in examples))


def expand_directories(directories):
    return " ".join(f"{directory}/1.png" for directory in directories.split())


CAT_DOG = {"cat": 1, "dog": 1}
CAT_DOG_TEST = CAT_DOG | {"cat:test": 1}


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("cat dog .", CAT_DOG),
        ("cat", {"cat": 1}),
        ("cat cat/more", {"cat": 2}),
        ("cat/2023 cat/2024 dog/2023", {"cat": 2, "dog": 1}),
        ("wrap/images/cat wrap/images/dog wrap", CAT_DOG),
        ("train bus", {"bus": 1, "train": 1}),
        ("valid invalid", {"invalid": 1, "valid": 1}),
        ("train/train train/bus test/bus", {"bus": 1, "train": 1, "bus:test": 1}),
        ("freight_train/2023 passenger_train/2023", {"freight_train": 1, "passenger_train": 1}),
        ("blood_test/a x_ray/a", {"blood_test": 1, "x_ray": 1}),
        ("part1 part2", {"part1": 1, "part2": 1}),
        ("train/cat/2023 train/cat/2024 test/cat/2023", {"cat": 2, "cat:test": 1}),
        ("train/cat train/dog test/bird", CAT_DOG | {"bird:test": 1}),
        ("0 1", {"0": 1, "1": 1}),
        ("TrainSet/cat TrainSet/dog val2017/cat", CAT_DOG | {"cat:validation": 1}),
        (
            "seg_train/seg_train/cat seg_train/seg_train/dog seg_test/seg_test/cat seg_pred/seg_pred",
            CAT_DOG_TEST,
        ),
        ("train/train/cat train/train/dog test/test", CAT_DOG),
        ("train/cat train/dog test/unknown", CAT_DOG),
        ("train/cat train/dog test", CAT_DOG),
        ("train/cat train/dog test_hard/cat", CAT_DOG_TEST),
        ("train/cat train/dog holdout/cat", CAT_DOG_TEST),
        ("train/images/cat train/images/dog test/images/cat", CAT_DOG_TEST),
        ("train/cat/images train/dog/images test/cat/images", CAT_DOG_TEST),
        ("train/cat train/dog test/cat/a test/cat/b", CAT_DOG | {"cat:test": 2}),
        ("cat/train cat/test dog/train", CAT_DOG_TEST),
        ("cat/cat_train cat/cat_test dog", CAT_DOG_TEST),
        ("cat dog test/cat", CAT_DOG_TEST),
    ],
)
def test_read_index_infers_layout(tmp_path, directories, expected):
    directory = write_tree(
        tmp_path / "pets", expand_directories(directories), {"LICENSE": "x", "a/b.yaml": ""}
    )
    assert count_images(directory) == expected
    assert count_images(shutil.make_archive(directory, "zip", tmp_path, "pets")) == expected


@pytest.mark.parametrize(
    ("directories", "flag", "options", "expected"),
    [
        ("cat dog test", "--exclude", {"exclude": ["test"]}, CAT_DOG),
        ("cat test", "--label-level", {"label_level": 1}, {"cat": 1, "test": 1}),
        ("images", "--label-level", {"label_level": -1}, {"images": 1}),
        ("images masks", "segmentation", {"label_level": 1}, {"images": 1, "masks": 1}),
        ("cat/train cat/test", "--label-level", {"label_level": 1}, {"cat": 1, "cat:test": 1}),
        ("train/2023 bus/2023", "--label-level", {"label_level": 1}, {"bus": 1, "train": 1}),
        ("train/cat train/dog extra/cat", "--map-split", {"map_split": ["extra=test"]}, CAT_DOG_TEST),
        ("train/cat train/dog val/images", "--exclude", {"exclude": ["val"]}, CAT_DOG),
        ("images/cat images/dog docs", "--exclude", {"exclude": ["doc*"]}, CAT_DOG),
        ("a/train/cat a/train/dog b/test/cat", "--label-level 3", {"label_level": 3}, CAT_DOG_TEST),
        ("a_train/cat a_train/dog b_test/cat", "--map-split", {"map_split": ["a_train=train"]}, CAT_DOG_TEST),
        ("cat Cat", "--map-label", {"map_label": ["Cat=cat"]}, {"cat": 2}),
        ("cat cat.", "--map-label", {"map_label": ["cat.=cat"]}, {"cat": 2}),
        ("cat ｃａｔ", "--map-label", {"map_label": ["ｃａｔ=dog"]}, CAT_DOG),
    ],
)
def test_read_index_refuses_ambiguous_layout_until_flag(tmp_path, directories, flag, options, expected):
    write_tree(tmp_path, expand_directories(directories))
    with pytest.raises(InvalidInputError, match=flag):
        read_index(tmp_path)
    assert count_images(tmp_path, **options) == expected


def test_read_index_refuses_yolo_export(tmp_path):
    boxes = dict.fromkeys(["train/labels/1.txt", "valid/labels/2.txt"], "0 0.5 0.5 0.1 0.1")
    with pytest.raises(InvalidInputError, match="detection"):
        read_index(write_tree(tmp_path, "train/images/1.png valid/images/2.png", boxes))


def test_read_index_merges_unicode_forms(tmp_path):
    write_tree(tmp_path, f"café/1.png {unicodedata.normalize('NFD', 'café')}/2.png 猫/1.png")
    (tmp_path / "loop").symlink_to("loop")
    assert count_images(tmp_path) == {"café": 2, "猫": 1}


def test_summary_serializes_undecodable_file_name(tmp_path):
    index = read_index(write_tree(tmp_path, "cat/1.png", {"caf\udce9.pdf": "text"}))
    assert "pdf" in index.summarize().model_dump_json()


def test_map_split_overrides_split_word(tmp_path):
    write_tree(tmp_path, "x/1.png", {"blood_test.csv": "path,label\n1.png,a"})
    assert count_images(tmp_path) == {"a:test": 1}
    assert count_images(tmp_path, map_split=["test=train"]) == {"a": 1}


def test_select_training_data_drops_copies_of_test_images(tmp_path):
    index = read_index(
        write_tree(tmp_path, "train/a/copy.png test/a/1.png", {"train/a/2.png": IMAGE_BYTES + b"2"})
    )
    training_data = index.select_training_data()
    assert [example.name for example in training_data.examples] == ["train/a/2.png"]
    assert "train/a/copy.png" in training_data.skipped[-1]
    with pytest.raises(InvalidInputError, match="--map-split"):
        index.select_splits("test").select_training_data()


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "bztar", "xztar", "zstdtar"])
def test_archive_reads_like_its_directory(tmp_path, archive_format):
    contents = {f"{label}/{number}.png": os.urandom(3000) for label in ("café", "猫") for number in (1, 2)}
    directory = write_tree(tmp_path / "pets", "", contents)
    archive = tmp_path / shutil.make_archive(tmp_path / "pets", archive_format, directory)
    index = read_index(archive)
    assert index.name == "pets"
    assert {example.name: example.read_content() for example in reversed(index.examples)} == contents
    archive.write_bytes(archive.read_bytes()[:7000])
    with pytest.raises(InvalidInputError, match="complete"):
        read_index(archive)


def test_tar_follows_hard_links_but_not_symbolic_links(tmp_path):
    directory = write_tree(tmp_path / "pets", "cat/1.png")
    (directory / "cat/2.png").hardlink_to(directory / "cat/1.png")
    (directory / "cat/3.png").symlink_to(directory / "cat/1.png")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(directory, "..")
    assert read_assignments(tmp_path / "a.tar") == "cat/1.png:cat cat/2.png:cat"


@pytest.mark.parametrize(("label", "encoding"), [("猫", "shift_jis"), ("café", "cp437")])
def test_zip_name_needs_declared_encoding(tmp_path, label, encoding):
    name = f"{label}/1.png"
    legacy_name = name.encode(encoding)
    field = struct.pack("<BI", 1, zlib.crc32(legacy_name)) + name.encode()

    def write_zip(extra):
        entry = zipfile.ZipInfo("x" * len(legacy_name))
        entry.extra = extra
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr(entry, IMAGE_BYTES)
        (tmp_path / "a.zip").write_bytes(buffer.getvalue().replace(entry.filename.encode(), legacy_name))
        return tmp_path / "a.zip"

    [example] = read_index(write_zip(struct.pack("<HH", 0x7075, len(field)) + field)).examples
    assert (example.label, example.read_content()) == (label, IMAGE_BYTES)
    with pytest.raises(InvalidInputError, match="encoding"):
        read_index(write_zip(b""))


def test_zip_bomb_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a/b.png", b"0")
        archive.filelist[0].file_size = 2**31 - 1
    with pytest.raises(TooLargeError):
        read_index(tmp_path / "a.zip")
