"""Open Images V6, GQA-200, CSV files and Label Studio's export."""

import json

import pytest
from helpers import read_lines
from PIL import Image

import sgg_jax
from sgg_jax import SggError

BOXES = [[20, 10, 80, 50], [100, 50, 200, 100]]
SCENE = {
    "boxes": BOXES,
    "labels": ["man", "horse"],
    "relations": [[0, "riding", 1]],
    "width": 200,
    "height": 100,
}
CSV = (
    "image,subject,subject_x1,subject_y1,subject_x2,subject_y2,predicate,object,"
    "object_x1,object_y1,object_x2,object_y2\na.jpg,man,20,10,80,50,riding,horse,100,50,200,100\n"
)


@pytest.fixture
def converted(tmp_path):
    (source := tmp_path / "source").mkdir()
    Image.new("RGB", (200, 100)).save(source / "a.jpg")

    def convert(format, files, **options):
        for name, content in files.items():
            (source / name).write_text(content if isinstance(content, str) else json.dumps(content))
        sizes = sgg_jax.convert(format, source, tmp_path / "out", overwrite=True, **options)
        return {split: read_lines(tmp_path / f"out/{split}.jsonl") for split in sizes}

    return convert


def test_open_images_counts_from_zero_and_can_add_to_its_validation_split(converted):
    def record(name, relations=((0, 1, 1),)):
        return {
            "img_fn": name,
            "img_size": [200, 100],
            "bbox": BOXES,
            "det_labels": [1, 0],
            "rel": relations,
        }

    files = {
        "categories_dict.json": {"obj": ["horse", "man", "man"], "rel": ["at", "riding"]},
        "vrd-train-anno.json": [
            record("a"),
            record("none", []),
            record("b") | {"det_labels": [2, 0]},
        ],
        "vrd-val-anno.json": [record("c")],
        "vrd-test-anno.json": [record("d")],
    }
    first, second = converted("open-images", files)["train"]
    assert first == SCENE | {"image_id": "a", "file": "../source/a.jpg"}
    assert second["labels"] == ["man (2)", "horse"]
    found = converted("open-images", files, val_images=1)
    ids = {split: [scene["image_id"] for scene in scenes] for split, scenes in found.items()}
    assert ids == {"train": ["b"], "val": ["a", "c"], "test": ["d"]}


def test_gqa200_counts_from_one_and_never_validates_on_test(converted):
    def split(*names):
        each = {
            "img_info_all": {"width": 200, "height": 100},
            "gt_boxes_all": BOXES,
            "gt_classes_all": [2, 1],
            "relationships_all": [[0, 1, 1]],
        }
        return {
            "filenames_all": names,
            **{key: [value] * len(names) for key, value in each.items()},
        }

    names = {
        "ind_to_classes": ["__background__", "horse", "man"],
        "ind_to_predicates": ["__background__", "riding"],
    }
    files = {
        "GQA_200_ID_Info.json": names,
        "GQA_200_Train.json": split("a.jpg", "b.jpg"),
        "GQA_200_Test.json": split("c.jpg"),
    }
    found = converted("gqa200", files, val_images=1)
    assert found["val"] == [SCENE | {"image_id": "a", "file": "../source/a.jpg"}]
    assert (found["train"], found["test"]) == (
        [SCENE | {"image_id": "b"}],
        [SCENE | {"image_id": "c"}],
    )


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeffMy relations\r\n\r\n"
        + CSV.replace(",", ";").replace("20;", "20,0;").replace("\n", ";\r\n;;\r\n"),
        CSV.replace(",", "\t").replace("subject_", "Subject "),
        CSV.replace(",", ", ").replace("riding", '"riding"'),
        CSV.replace("image,", "note,image,").replace("a.jpg", '"two\r\n\r\nlines, here",a.jpg'),
    ],
)
def test_a_csv_file_is_read_however_it_was_saved(converted, text):
    assert converted("csv", {"r.CSV": text}) == {
        "train": [SCENE | {"image_id": "a", "file": "../source/a.jpg"}]
    }


def test_rows_of_one_photo_share_their_boxes(converted):
    text = CSV + "a.jpg,horse,100,50,200,100,under,man,20,10,80,50\n"
    [scene] = converted("csv", {"test.csv": text})["test"]
    assert (scene["boxes"], scene["relations"]) == (BOXES, [[0, "riding", 1], [1, "under", 0]])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("riding", '"riding', ":2: has a quotation mark that is never closed"),
        ("object_y2\n", "y\n", ":1: the header must have the column `object_y2`"),
        ("man,20", "man,x", ":2: `subject_x1` is 'x', which is not a number"),
        (",200,", ',"1,200",', ":2: `object_x2` is '1,200', whose comma"),
        ("riding", "", ":2: has no `predicate`"),
        ("200,100", "20,10", ":2: the object's box is inverted"),
        ("a.jpg", "b.jpg", ":2: b.jpg was not found"),
    ],
)
def test_a_bad_row_is_named(converted, old, new, message):
    with pytest.raises(SggError, match=rf"r\.csv{message}"):
        converted("csv", {"r.csv": CSV.replace(old, new)})


def test_label_studios_percentages_directions_and_rotations(converted):
    def rectangle(name, *numbers):
        value = dict(zip(("x", "y", "width", "height", "rotation"), numbers, strict=True))
        size = {"original_width": 200, "original_height": 100}
        return {
            "id": name,
            "type": "rectanglelabels",
            "value": value | {"rectanglelabels": [name]},
            **size,
        }

    def task(**changes):
        relation = {"type": "relation", "from_id": "horse", "to_id": "man", "labels": ["riding"]}
        # The horse's rectangle is turned a quarter, around its upper right corner.
        results = [rectangle("man", 10, 10, 30, 40, 0), rectangle("horse", 100, 50, 25, 100, 90)]
        done = [{"result": [*results, relation | changes]}, {"result": [], "was_cancelled": True}]
        data = {"note": 3, "image": "/data/upload/1/0a1b2c3d-a.jpg"}
        return {
            "export.json": [{"id": 7, "data": data, "annotations": done}, {"id": 8, "data": {}}]
        }

    found = converted("label-studio", task(direction="left"))
    assert found == {"train": [SCENE | {"image_id": 7, "file": "../source/a.jpg"}]}
    [both] = converted("label-studio", task(direction="bi"))["train"]
    assert both["relations"] == [[1, "riding", 0], [0, "riding", 1]]
    with pytest.raises(SggError, match="task 7: the relation from 'horse' to 'man' needs a label"):
        converted("label-studio", task(labels=[]))
