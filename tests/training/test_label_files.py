"""Label files, and `dap inspect`."""

import json
import shutil
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from dap_serve.errors import InvalidInputError
from dap_training.data.index import read_index
from helpers.datasets import IMAGE_BYTES, read_assignments, write_tree
from helpers.processes import run_dap

IMAGES = "images/1.png images/2.png"
CAT_DOG = "images/1.png:cat images/2.png:dog"
CAT_DOG_TEST = f"{CAT_DOG}:test"


def create_coco(*annotations, file_names=("1.png", "2.png")):
    return json.dumps(
        {
            "images": [
                {"id": n, "file_name": name, "width": 8, "height": 8} for n, name in enumerate(file_names, 1)
            ],
            "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
            "annotations": [
                {"image_id": image, "category_id": category, "bbox": box}
                for image, category, box in annotations
            ],
        }
    )


def create_label_studio_task(image, *choices, was_cancelled=False):
    result = [{"from_name": "pet", "type": "choices", "value": {"choices": choices}}]
    annotations = [{"result": result, "was_cancelled": was_cancelled}]
    return {"data": {"image": image}, "annotations": annotations, "predictions": [{"result": result}]}


def create_cvat(first_children):
    return (
        f'<annotations><image name="1.png" subset="default">{first_children}</image>'
        '<image name="2.png" subset="Test"><tag label="dog"/></image></annotations>'
    )


LABEL_STUDIO_TASKS = [
    create_label_studio_task("/data/upload/3/0a1b2c3d-1.png", "cat"),
    create_label_studio_task("/data/local-files/?d=home%2Fimages%2F2.png", "dog"),
    create_label_studio_task("/data/upload/3/0a1b2c3d-1.png", "dog", was_cancelled=True),
]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "path,label\nimages/1.png,cat\nimages/2.png,dog", CAT_DOG),
        ("a.csv", "\ufeffPets\r\n\r\nFile Name;Class\r\nimages\\1.png; cat\r\n;\r\n2.PNG;dog\r\n", CAT_DOG),
        ("labels.txt", "images/1.png cat\nimages/2.png dog", CAT_DOG),
        ("a.tsv", "images/1.png\tcat\r2.png\tdog".encode("utf-16"), CAT_DOG),
        ("a.csv", "id,breed\n1,cat\n2,dog\n3,missing", CAT_DOG),
        ("a.csv", "image,labels\nC:\\me\\1.png,['cat']\nhttps://example.invalid/2.png?a=b,dog", CAT_DOG),
        ("a.csv", "image,label,dataset\n1.png,cat,lab\n2.png,dog,field", CAT_DOG),
        ("a.csv", "path,label,is_test\n1.png,cat,False\n2.png,dog,True", CAT_DOG_TEST),
        (
            "a.csv",
            "path,label,split\n1.png,cat,train\n2.png,dog,Test\n./images/2.png,dog,train",
            CAT_DOG_TEST,
        ),
        ("truth.csv", "image,cat,dog\n1,1.0,0.0\n2,0.0,1.0", CAT_DOG),
        ("_classes.csv", "filename, Unlabeled, cat, dog\n1.png, 0, 1, 0\n2.png, 0, 0, 1", CAT_DOG),
        (
            "metadata.jsonl",
            '{"file_name":"1.png","label":"cat"}\n\n{"file_name":"2.png","label":"dog"}',
            CAT_DOG,
        ),
        ("a.json", '{"1.png": "cat", "2.png": "dog"}', CAT_DOG),
        ("a.json", json.dumps(LABEL_STUDIO_TASKS), CAT_DOG),
        ("a.json", '[{"image":"1.png","pet":"cat","annotation_id":1},{"image":"2.png"}]', "images/1.png:cat"),
        ("a.csv", "annotation_id,annotator,id,image,pet\n7,1,1,1.png,cat\n,,2,2.png,", "images/1.png:cat"),
        ("a.xml", create_cvat('<tag label="cat"/>'), CAT_DOG_TEST),
        ("a.json", create_coco((1, 1, None), (2, 2, [0, 0, 8, 8])), CAT_DOG),
    ],
)
def test_label_file_reads_alone_in_directory_and_in_archive(tmp_path, name, content, expected):
    directory = write_tree(tmp_path / "pets", IMAGES, {name: content})
    for source in (directory / name, directory, shutil.make_archive(directory, "zip", directory)):
        assert read_assignments(source) == expected


MULTI_LABEL = ("--skip-multi-label", {"skip_multi_label": True})
REGIONS = ("--ignore-regions", {"ignore_regions": True})


@pytest.mark.parametrize(
    ("name", "content", "flag", "options", "expected"),
    [
        ("a.csv", "Bild;Art\n1.png;cat\n2.png;dog", "--label-column", {"label_column": "art"}, CAT_DOG),
        ("a.csv", "a,b,label\n1.png,2.png,cat\n2.png,1.png,dog", "column", {"path_column": "a"}, CAT_DOG),
        (
            "a.csv",
            "path,label,split\n1.png,cat,train\n2.png,dog,holdout",
            "line 3.*--map-split",
            {"map_split": ["holdout=test"]},
            CAT_DOG_TEST,
        ),
        (
            "a.csv",
            "path,label,split\n1.png,cat,0\n2.png,dog,1",
            "--split-column",
            {"split_column": ""},
            CAT_DOG,
        ),
        ("a.csv", "path,label\n1.png,cat\n2.png,cat|dog", *MULTI_LABEL, "images/1.png:cat"),
        ("a.csv", "path,label\n1.png,cat\n2.png,cat\n2.png,dog", *MULTI_LABEL, "images/1.png:cat"),
        ("_classes.csv", "filename,cat,dog\n1.png,1,0\n2.png,1,1", *MULTI_LABEL, "images/1.png:cat"),
        ("a.json", create_coco((1, 1, None), (2, 1, None), (2, 2, None)), *MULTI_LABEL, "images/1.png:cat"),
        ("a.json", create_coco((1, 1, [1, 1, 2, 2]), (2, 2, None)), *REGIONS, CAT_DOG),
        ("a.xml", create_cvat('<box label="cat"/>'), *REGIONS, CAT_DOG_TEST),
        ("a.csv", "filename,class,xmin\n1.png,cat,1\n2.png,dog,1", *REGIONS, CAT_DOG),
    ],
)
def test_label_file_is_refused_until_flag(tmp_path, name, content, flag, options, expected):
    write_tree(tmp_path, IMAGES, {name: content})
    for source in (tmp_path / name, tmp_path):
        with pytest.raises(InvalidInputError, match=flag):
            read_index(source)
        assert read_assignments(source, **options) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "path,label\n1.png,кошка".encode("cp1251"), "UTF-8"),
        ("a.csv", "path,label\n1.png,cat\n2.png,", "line 3"),
        ("a.csv", "path,label\n1.png,cat,large", "line 2"),
        ("a.csv", "path,label\n9.png,cat", "9.png"),
        ("labels.json", '{"images": [', "JSON"),
        ("a.json", create_coco((1, 9, None)), "category_id"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY e "cat">]>' + create_cvat('<tag label="&e;"/>'), "entities"),
        ("a.csv", "id,label\n1,cat\n2,", "line 3"),
        ("a.csv", "path,label\n1.png,cat\n2.png,#N/A", "line 3"),
        ("_classes.csv", "filename,cat,dog\n1.png,yes,0", "line 2"),
        ("labels.xlsx", "PK", "CSV"),
        ("a.parquet", "version https://git-lfs", "Parquet"),
    ],
)
def test_invalid_label_file_is_not_replaced_by_directories(tmp_path, name, content, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read_index(write_tree(tmp_path, "camera1/1.png camera2/2.png", {name: content}))


@pytest.mark.parametrize(
    ("paths", "files", "expected"),
    [
        (  # Kaggle: ids repeat across splits, and the submission's labels are placeholders
            "train/1.png train/2.png test/1.png",
            {
                "train.csv": "id,label\n1,a\n2,b",
                "test.csv": "id\n1",
                "sample_submission.csv": "id,label\n1,0",
            },
            "train/1.png:a train/2.png:b",
        ),
        (
            "x/1.png x/2.png",
            {"train.csv": "path,label\n1.png,a\n2.png,b", "test.csv": "path,label\n2.png,b"},
            "x/1.png:a x/2.png:b:test",
        ),
        (
            "train/1.png test/2.png",
            {"a.csv": "path,label\n1.png,a\n2.png,a"},
            "test/2.png:a:test train/1.png:a",
        ),
        (
            "train/1.png bus/1.png",
            {"a.csv": "path,label\n1.png,train\n1.png,bus"},
            "bus/1.png:bus train/1.png:train",
        ),
        ("a/1.png b/2.png", {"a.csv": "path,label\na/1.png,a\nb/1.png,b"}, "a/1.png:a"),
        (
            "train/a/1.png test/2.png",
            {"test.csv": "path,label\n2.png,a"},
            "test/2.png:a:test train/a/1.png:a",
        ),
        ("x/007.png x/08.png x/8.png", {"a.csv": "id,label\n7,a\n8,b"}, "x/007.png:a x/8.png:b"),
        ("a/1.png b/2.png", {"meta/test.txt": "b/2\n"}, "a/1.png:a b/2.png:b:test"),
        ("a/1.png b/2.png", {"x.csv": "file,split\n1.png,train\n2.png,test"}, "a/1.png:a b/2.png:b:test"),
        ("a/1.png b/2.png", {"x.csv": "file,kind\n1.png,a\n2.png,b", "y.json": "{"}, "a/1.png:a b/2.png:b"),
        ("a/0.png a/2.png a/3.png b/1.png b/4.png", {"classes.csv": "id,label\n0,b\n1,a"}, None),
        (  # Custom Vision
            "pets_1/images/f00d pets_1/images/beef",
            {
                "pets_1/train.json": create_coco(
                    (1, 1, None), file_names=["pets_1/images/f00d", "pets_1/images/beef"]
                )
            },
            "pets_1/images/f00d:cat",
        ),
    ],
)
def test_label_files_combine_with_directories(tmp_path, paths, files, expected):
    by_directory = " ".join(f"{path}:{path[0]}" for path in paths.split())
    assert read_assignments(write_tree(tmp_path, paths, files)) == (expected or by_directory)


@pytest.mark.parametrize(
    ("files", "flag"),
    [
        ({"a.csv": "path,label\n1.png,cat"}, "--exclude"),
        ({"a.csv": "path,label\nx/1.png,cat", "b.csv": "path,label\nx/1.png,dog"}, "--label-file"),
        ({"train.csv": "path,label\nx/1.png,cat", "extra.csv": "path,label\ny/1.png,cat"}, "--map-split"),
    ],
)
def test_ambiguous_label_files_are_refused(tmp_path, files, flag):
    with pytest.raises(InvalidInputError, match=flag):
        read_index(write_tree(tmp_path, "x/1.png y/1.png", files))


def test_only_label_file_given_as_source_reaches_outside(tmp_path):
    rows = f"path,label\n../a.png,cat\n{tmp_path}/b.png,cat\nc.png,dog"
    write_tree(tmp_path, "a.png b.png set/c.png", {"set/labels.csv": rows})
    assert len(read_index(tmp_path / "set/labels.csv").examples) == 3
    for source in (tmp_path / "set", shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set")):
        assert read_assignments(source) == "c.png:dog"


def test_parquet_gives_class_names_splits_and_images(tmp_path):
    features = {"image": {"_type": "Image"}, "pet": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    (directory := tmp_path / "pets").mkdir()
    for split, classes in {"train": [1, 0, 1], "test": [0, -1]}.items():
        images = [{"bytes": IMAGE_BYTES + bytes([row]), "path": None} for row in range(len(classes))]
        table = pyarrow.table({"image": images, "pet": classes}, metadata=metadata)
        pyarrow.parquet.write_table(table, directory / f"{split}-00000-of-00001.parquet", row_group_size=2)
    for source in (directory, shutil.make_archive(directory, "gztar", directory)):
        actual = [
            (example.split, example.label, example.read_content()[-1])
            for example in read_index(source).examples
        ]
        assert actual == [("test", "cat", 0), ("train", "dog", 0), ("train", "cat", 1), ("train", "dog", 2)]
    assert {example.split for example in read_index(directory / "test-00000-of-00001.parquet").examples} == {
        "test"
    }


def test_inspect_prints_counts_without_torch_or_stack(tmp_path):
    write_tree(tmp_path, f"{IMAGES} images/3.png", {"a.csv": "file,pet,split\n1.png,cat,a\n2.png,cat,b"})
    arguments = ["inspect", ".", "--label-column", "pet", "--map-split", "a=train", "--map-split", "b=test"]
    script = "import sys; sys.modules['torch'] = None; from dap_serve.cli.main import main; main()"
    output = subprocess.check_output([sys.executable, "-c", script, *arguments, "--json"], cwd=tmp_path)
    summary = json.loads(output)
    assert summary["labels"] == {"cat": {"train": 1, "validation": 0, "test": 1}}
    assert "images/3.png" in summary["skipped"][0]
    assert not (tmp_path / "stack").exists()
    assert "--map-split" in run_dap("inspect", tmp_path, "--map-split", "a", code=2).stderr
