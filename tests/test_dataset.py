"""Reading datasets and vocabularies as users save them."""

import gzip
import json
import unicodedata

import pytest
from helpers import random_records, write_dataset, write_lines

from sgg_jax import SggError
from sgg_jax._internal import files
from sgg_jax.data.dataset import MAX_BOXES, MAX_RELATIONS, read_dataset
from sgg_jax.data.vocabulary import MAX_CLASSES

SCENE = {
    "image_id": 17, "width": 640, "height": 480, "boxes": [[10, 20, 200, 400], [150, 90, 640, 210]],
    "labels": ["man", "café"], "relations": [[0, "near", 1], [0, "near", 1], [0, "above", 1]],
}  # fmt: skip
LINE = json.dumps(SCENE, ensure_ascii=False)
CLASSES = {"objects": ["man", "café"], "predicates": ["near", "above"]}


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"\ufeff{LINE}\r\n",
        f"\r{LINE}\r",
        f"\n  \n{LINE}\n\n",
        unicodedata.normalize("NFD", LINE),
        json.dumps({**SCENE, "boxes": [[10, 20, 200, 400], [150, 90, 642.5, 210]]}),
        json.dumps({**SCENE, "image_id": 17.0, "width": "640"}),
        json.dumps({**SCENE, "source": "camera", "file": None}),
        json.dumps({**SCENE, "relations": [[0.0, p, 1.0] for _, p, _ in SCENE["relations"]]}),
    ],
    ids=[
        "clean",
        "windows",
        "old mac",
        "blank lines",
        "decomposed accent",
        "past the border",
        "other number types",
        "extra keys",
        "float indices",
    ],
)
@pytest.mark.parametrize("name", ["test.jsonl", "test.jsonl.gz"])
def test_ordinary_files_read_the_same(tmp_path, text, name):
    data = text.encode()
    write_dataset(tmp_path, **CLASSES)
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    [scene] = read_dataset(tmp_path).splits["test"]
    assert (scene.image_id, scene.width, scene.height) == (17, 640, 480)
    assert scene.boxes.tolist() == SCENE["boxes"]
    assert scene.labels.tolist() == [1, 2]
    assert scene.relations.tolist() == [[0, 1, 1], [0, 1, 1], [0, 2, 1]]


def test_a_box_far_past_the_border_is_kept(tmp_path):
    boxes = [[-3, -90, 200, 400], [636, 90, 645, 481]]
    write_dataset(tmp_path, test=[{**SCENE, "boxes": boxes}], **CLASSES)
    [scene] = read_dataset(tmp_path).splits["test"]
    assert scene.boxes.tolist() == [[0, -90, 200, 400], [636, 90, 645, 480]]


def test_too_many_classes_are_refused(tmp_path):
    write_dataset(tmp_path, [*map(str, range(MAX_CLASSES + 1))], test=[SCENE])
    with pytest.raises(SggError, match=r"vocabulary.json: 1,000,001 classes .* the limit"):
        read_dataset(tmp_path)


def test_without_a_vocabulary_the_names_of_all_splits_are_sorted(tmp_path):
    write_lines(tmp_path / "train.jsonl", [SCENE])
    write_lines(tmp_path / "test.jsonl", [{**SCENE, "labels": ["ant", "man"]}])
    vocabulary = read_dataset(tmp_path).vocabulary
    assert (vocabulary.objects, vocabulary.predicates) == (
        ("ant", "café", "man"),
        ("above", "near"),
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": "1"}, "image '1' appears a second time"),
        ({"labels": ["man"]}, "2 boxes but 1 labels"),
        ({"labels": ["man", "mna"]}, "the object class 'mna' is not in the vocabulary"),
        ({"relations": [[0, "by", 1]]}, "the predicate 'by' is not in the vocabulary"),
        ({"relations": [[0, "near", 2]]}, r"\[0, 'near', 2\] points past the 2 boxes"),
        ({"relations": [[-1, "near", 1]]}, r">= 0 - at `\$.relations\[0\]\[0\]`"),
        ({"boxes": [[0, 0, 9, 9], [50, 50, 20, 20]]}, "box 1, .* is inverted"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5], [0, 0, 1, 1]]}, "normalised"),
        ({"boxes": [[0, 0, 9], [0, 0, 9, 9]]}, "length 4"),
        ({"boxes": [[0, 0, 9, 9]] * (MAX_BOXES + 1)}, f"the limit is {MAX_BOXES}"),
        ({"boxes": [[0.5, 0.5, 0.2, 0.2], [0, 0, 1, 1]]}, "normalised"),
        ({"relations": [[0, "near", 1]] * (MAX_RELATIONS + 1)}, "100,001 relations; the limit"),
        ({"file": "a\0.jpg"}, "cannot be the name of a file"),
        ({"width": 0}, r"\$.width"),
        ({"width": float("nan")}, "malformed.* at 'NaN, "),
    ],
)
def test_a_bad_scene_names_its_file_line_and_cause(tmp_path, change, message):
    write_dataset(tmp_path, train=[{**SCENE, "image_id": 1}, {**SCENE, **change}], **CLASSES)
    with pytest.raises(SggError, match=rf"train.jsonl:2: .*{message}"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("val.jsonl", LINE[:40].encode(), "val.jsonl:1: cut off"),
        ("val.jsonl", LINE.encode("cp1252"), "val.jsonl:1: .*not UTF-8"),
        ("val.jsonl.gz", gzip.compress(LINE.encode(), mtime=0)[:-20], "val.jsonl.gz:1: cut off"),
        ("val.jsonl", json.dumps(SCENE, indent=2).encode(), "val.jsonl:1: .*record a line"),
        ("val.jsonl", f"[{LINE}]".encode(), "val.jsonl:1: .*record a line"),
        ("notes.txt", b"", "holds no train, val or test file"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(SggError, match=message):
        read_dataset(tmp_path)


def test_a_bad_byte_far_into_a_file_names_its_own_line(tmp_path):
    lines = [json.dumps({**SCENE, "image_id": i}).encode() for i in range(200)]
    lines[150] = LINE.encode("cp1252")
    (tmp_path / "val.jsonl").write_bytes(b"\n".join(lines))
    with pytest.raises(SggError, match=r"val.jsonl:151: .*not UTF-8"):
        read_dataset(tmp_path)


def test_an_overlong_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 50)
    with pytest.raises(SggError, match=r"test.jsonl:1: over 50 bytes"):
        read_dataset(write_lines(tmp_path / "test.jsonl", [SCENE]).parent)


def test_a_mistyped_vocabulary_names_its_line(tmp_path):
    write_dataset(tmp_path, test=[SCENE])
    (tmp_path / "vocabulary.json").write_text(
        '{\n"objects": ["é"],\n"predicates": [near]}', "utf-8"
    )
    with pytest.raises(SggError, match=r"vocabulary.json: .* on line 3"):
        read_dataset(tmp_path)


def test_a_repeated_class_is_refused(tmp_path):
    write_dataset(tmp_path, objects=["man", "café", "man"], test=[SCENE])
    with pytest.raises(SggError, match=r"vocabulary.json: 'man' is listed 2 times"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("typed", ["NEAR", "near.", "ｎｅａｒ"])
def test_two_spellings_of_a_name_are_pointed_out(tmp_path, command, typed):
    scene = random_records(1, 0)[0] | {"relations": [[0, "near", 1], [1, typed, 0]]}
    write_lines(tmp_path / "test.jsonl", [scene])
    errors = command("extract", "--dataset", tmp_path, "--extractor=layout", "--out", tmp_path)[2]
    assert repr(typed) in errors and "count as two classes" in errors
