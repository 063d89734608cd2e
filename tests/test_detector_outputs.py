"""Boxes from YOLO's text files and from COCO's results."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sgg_jax
from sgg_jax import SggError

RESULTS = [
    {"image_id": 139, "category_id": 17, "bbox": [20, 10, 60, 40], "score": 0.5},
    {"image_id": 139, "category_id": 18, "bbox": [100, 50, 100, 50], "score": 0.25},
]
LINES = "{} 0.25 0.3 0.3 0.4 0.5\r\n\r\n{} 0.75 0.75 0.5 0.5 0.25"


@pytest.fixture(autouse=True)
def two_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("in", "labels"):
        Path(folder).mkdir()
    for name in ("000000000139", "000000000285"):
        Image.new("RGB", (200, 100)).save(f"in/{name}.jpg")


def assert_read(run, boxes, names=None):
    first, second = sgg_jax.predict_photos(run, "in", boxes=boxes, box_names=names)
    np.testing.assert_allclose(first["boxes"], [[20, 10, 80, 50], [100, 50, 200, 100]], atol=1e-4)
    assert (first["labels"], first["box_scores"]) == (["cat", "dog"], [0.5, 0.25])
    assert second["boxes"] == []


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("labels/classes.txt", "\ufeffDog\r\nno\r\ncat \r\n"),
        ("classes.txt", "0: dog\n1 no\n2, cat"),
        ("data.yaml", "nc: 3\nnames: [dog, no, 'cat']"),
        ("data.yaml", "# comment\nnames:\n  2: cat\n  0: dog\n  1: 7\n"),
    ],
)
def test_yolos_names_are_found_beside_its_files(run, file, text):
    Path("labels/000000000139.txt").write_text(LINES.format(2, 0))
    Path(file).write_text(text)
    assert_read(run, "labels")


def test_cocos_classes_have_other_numbers_in_yolo(run):
    Path("labels/000000000139.txt").write_text(LINES.format(15, 16))
    Path("results.json").write_text(json.dumps(RESULTS, indent=1))
    for boxes in ("labels", "results.json"):
        assert_read(run, boxes, "coco")
        with pytest.raises(SggError, match="do not name their classes; give --box-names"):
            assert_read(run, boxes)


def test_cocos_annotations_give_the_names_and_the_files(run):
    images = [
        {"id": 7, "file_name": "000000000139.jpg"},
        {"id": 139, "file_name": "000000000285.jpg"},
    ]
    categories = [{"id": 18, "name": "dog"}, {"id": 17, "name": "cat"}]
    Path("instances.json").write_text(json.dumps({"images": images, "categories": categories}))
    Path("results.json").write_text(json.dumps([row | {"image_id": 7} for row in RESULTS]))
    assert_read(run, "results.json", "instances.json")
    with pytest.raises(SggError, match="no `image_id` names one of the photos"):
        assert_read(run, "results.json", "coco")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("15 20 10 80 50", "in shares of the photo"),
        ("15 0.1 0.1 0.2 0.2 0.3 0.3", "expected `class x y width height`"),
        ("cat 0.1 0.1 0.2 0.2", "expected `class x y width height`"),
        ("15 nan 0.1 0.2 0.2", "finite"),
        ("80 0.1 0.1 0.2 0.2", "coco has no name for class 80"),
    ],
)
def test_a_bad_line_is_named(run, line, cause):
    Path("labels/000000000139.txt").write_text(f"15 0.5 0.5 0.1 0.1\n{line}")
    with pytest.raises(SggError, match=rf"139\.txt:2: .*{cause}"):
        list(sgg_jax.predict_photos(run, "in", boxes="labels", box_names="coco"))
