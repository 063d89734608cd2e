"""Public datasets' formats, through convert.py and through TFDS."""

import functools
import gzip
import http.server
import json
import re
import shutil
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from helpers import read_lines, tiny_resnet
from PIL import Image

import sgg_jax
from sgg_jax import SggError
from sgg_jax.data.store.opening import open_store
from sgg_jax.formats.named import photos_of


def save(folder, **files):
    folder.mkdir(exist_ok=True, parents=True)
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def photo(path, size, shade=0):
    path.parent.mkdir(exist_ok=True, parents=True)
    Image.new("RGB", size, (shade, 99, 99)).save(path)


@pytest.fixture
def vg150(tmp_path):
    """Twelve training images, an empty one and a test image, which is 512 × 256."""
    folder, count = tmp_path / "vg150", 14
    sizes = [{"image_id": n, "width": 512, "height": 256} for n in (1592, *range(count))]
    names = {"label_to_idx": {"man": 2, "hat": 1}, "predicate_to_idx": {"on": 1}}
    save(folder, image_data=sizes, **{"VG-SGG-dicts": names})
    first = np.where(np.arange(count) == 3, -1, np.arange(count))
    with h5py.File(folder / "VG-SGG.h5", "w") as file:
        file.update(
            split=[0] * 13 + [2], labels=[[1], [2]] * count, predicates=[[1]] * count,
            boxes_1024=[[100, 61, 41, 20], [900, 400, 400, 300]] * count,
            img_to_first_box=2 * first, img_to_last_box=2 * first + 1,
            img_to_first_rel=first, img_to_last_rel=first,
            relationships=np.arange(2 * count).reshape(-1, 2),
        )  # fmt: skip
    return folder


def test_a_non_square_vg150_image_gets_the_right_corners_and_its_split(vg150, tmp_path, command):
    status, out, _ = command(
        "convert", "--format=vg150", "--source", vg150, "--out", tmp_path / "o"
    )
    assert (status, out.splitlines()[0]) == (0, "train: 11 scenes, 22 boxes, 11 relations")
    assert [scene["image_id"] for scene in read_lines(tmp_path / "o/val.jsonl")] == [0]
    assert read_lines(tmp_path / "o/test.jsonl") == [{
        "image_id": 13, "width": 512, "height": 256, "labels": ["hat", "man"],
        "boxes": [[39.5, 25.5, 60, 35.5], [350, 125, 511, 255]], "relations": [[0, "on", 1]],
    }]  # fmt: skip


def test_photos_are_found_and_correct_a_wrong_size(vg150, tmp_path):
    photo(tmp_path / "photos/VG_100K_2/13.jpg", (1024, 600))
    sgg_jax.convert("vg150", vg150, tmp_path / "out", images=tmp_path / "photos")
    [scene] = read_lines(tmp_path / "out/test.jsonl")
    assert (scene["file"], scene["width"]) == ("../photos/VG_100K_2/13.jpg", 1024)
    assert scene["boxes"][0] == [79, 51, 120, 71]


def test_copies_of_a_file_are_one_file_unless_they_differ(vg150, tmp_path):
    for folder in ("VG_100K", "VG_100K_2"):
        photo(vg150 / folder / "13.jpg", (512, 256))
        shutil.copy(vg150 / "image_data.json", vg150 / folder)
    sgg_jax.convert("vg150", vg150, tmp_path / "out")
    assert read_lines(tmp_path / "out/test.jsonl")[0]["file"] == "../vg150/VG_100K/13.jpg"
    (vg150 / "13.jpg").write_bytes((vg150 / "VG_100K/13.jpg").read_bytes()[:-1] + b"?")
    with pytest.raises(SggError, match=r"vg150/13.jpg and .*VG_100K/13.jpg differ"):
        sgg_jax.convert("vg150", vg150, tmp_path / "other")


def test_image_data_of_ones_own_may_use_any_id_and_name_its_photos(vg150, tmp_path):
    sizes = [{"id": n, "width": 512, "height": 256, "url": 0} for n in ("a", *range(1580, 1593))]
    sizes[-1]["file_name"] = "mine/cat.png"
    for name in ("1592.jpg", "mine/cat.png"):
        photo(vg150 / name, (512, 256))
    sgg_jax.convert("vg150", save(vg150, image_data=sizes), tmp_path)
    [val], [test] = (read_lines(tmp_path / f"{split}.jsonl") for split in ("val", "test"))
    assert (val["image_id"], test["image_id"], test["file"]) == ("a", 1592, "vg150/mine/cat.png")
    with pytest.raises(SggError, match=r"has 14 images, but image_data.json 13"):
        sgg_jax.convert("vg150", save(vg150, image_data=sizes[1:]), tmp_path / "other")


def test_an_id_twice_in_a_split_is_refused(vg150, tmp_path):
    sizes = [{"image_id": n, "width": 512, "height": 256} for n in (0, 1, "1", *range(3, 14))]
    with pytest.raises(SggError, match="image 1: appears a second time in the train split"):
        sgg_jax.convert("vg150", save(vg150, image_data=sizes), tmp_path / "out")


def change_columns(folder, **changes):
    with h5py.File(folder / "VG-SGG.h5", "r+") as file:
        for name, change in changes.items():
            file[name] = change(file.pop(name)[:])


@pytest.mark.parametrize(
    "changes",
    [
        {"predicates": np.ravel, "labels": np.ravel},
        {"split": np.vstack, "img_to_first_box": np.vstack},
        {"split": np.float32, "labels": np.float64, "img_to_last_rel": np.float32},
        {"relationships": np.uint64, "boxes_1024": np.float16, "predicates": np.uint8},
        # The empty image's rows end before they start.
        {"img_to_first_rel": lambda a: np.where(a < 0, 0, a), "img_to_first_box": np.abs,
         "img_to_last_box": lambda a: np.where(a < 0, 3, a)},
    ],
)  # fmt: skip
def test_other_shapes_and_types_of_columns_give_the_same_scenes(vg150, tmp_path, changes):
    sgg_jax.convert("vg150", vg150, tmp_path / "usual")
    change_columns(vg150, **changes)
    sgg_jax.convert("vg150", vg150, tmp_path / "other")
    for name in ("train.jsonl", "val.jsonl", "test.jsonl"):
        assert read_lines(tmp_path / "other" / name) == read_lines(tmp_path / "usual" / name)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("split", lambda a: a - 1, "split[0] is -1; expected 0 (train)"),
        ("split", lambda a: a + 1, "split[13] is 3"),
        ("split", lambda a: a.astype("S5"), "`split` is not an array of numbers"),
        ("split", lambda a: 0, "`split` has the shape ()"),
        ("labels", lambda a: a - 1, "labels[0] is 0, but the dictionary has 1 to 2"),
        ("labels", lambda a: a + 0.5, "labels[0] holds 1.5, which is not an index"),
        ("labels", lambda a: a[1:], "`labels` has 27 rows, but `boxes_1024` 28"),
        ("predicates", lambda a: np.tile(a, 2), "`predicates` has the shape (14, 2)"),
        ("boxes_1024", np.transpose, "`boxes_1024` has the shape (4, 28); expected (rows, 4)"),
        ("boxes_1024", lambda a: a * np.inf, "boxes_1024[0] holds inf"),
        ("img_to_last_box", lambda a: a + 1, "img_to_last_box[13] are 26 and 28"),
        ("img_to_last_rel", lambda a: a - 2, "img_to_last_rel[0] are 0 and -2"),
        ("relationships", lambda a: a % 2, "image 1: its `relationships` point outside"),
        ("relationships", lambda a: a + 1, "image 0: its `relationships` point outside"),
    ],
)
def test_a_bad_column_is_refused_with_its_name(vg150, tmp_path, name, change, message):
    change_columns(vg150, **{name: change})
    with pytest.raises(SggError, match=f"VG-SGG.h5: .*{re.escape(message)}"):
        sgg_jax.convert("vg150", vg150, tmp_path / "out")


def test_a_dataset_is_replaced_only_when_asked_and_only_by_a_whole_one(vg150, tmp_path):
    out = tmp_path / "out"
    sgg_jax.convert("vg150", vg150, out)
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(SggError, match="already exists"):
        sgg_jax.convert("vg150", vg150, out)
    with pytest.raises(SggError, match="too few training scenes"):
        sgg_jax.convert("vg150", vg150, out, val_images=99, overwrite=True)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
    assert "val" not in sgg_jax.convert("vg150", vg150, out, val_images=0, overwrite=True)
    assert not (out / "val.jsonl").exists()


def test_the_real_hdf5_file_converts_to_the_known_scenes(real_data, tmp_path):
    sgg_jax.convert("vg150", real_data / "formats/vg150-h5", tmp_path)
    known = real_data / "vg150-all-boxes"
    with gzip.open(known / "test.jsonl.gz") as file:
        assert read_lines(tmp_path / "test.jsonl") == [json.loads(line) for line in file]
    assert json.loads((tmp_path / "vocabulary.json").read_text()) == json.loads(
        (known / "vocabulary.json").read_text()
    )


def test_real_vrd_keeps_every_relation(real_data, tmp_path):
    sizes = sgg_jax.convert("vrd", real_data / "formats/vrd", tmp_path)
    assert {name: (s.scenes, s.relations) for name, s in sizes.items()} == {
        "train": (4000, 30355),
        "test": (1000, 7638),
    }
    scenes = read_lines(tmp_path / "test.jsonl")
    assert sum(s == o for scene in scenes for s, _, o in scene["relations"]) == 26


@pytest.mark.parametrize(("format", "folder"), [("vg", "vg-raw"), ("gqa", "gqa")])
def test_real_free_text_graphs_convert_and_extract(real_data, tmp_path, format, folder):
    source = real_data / "formats" / folder
    sizes = sgg_jax.convert(format, source, tmp_path)
    store = open_store(sgg_jax.extract_store(tmp_path, "layout", tmp_path))
    assert all(store[name].relation_counts.sum() == s.relations > 0 for name, s in sizes.items())
    if format == "vg":
        assert set(store.vocabulary.objects) <= set(
            (source / "object_list.txt").read_text().split()
        )
    else:
        graphs = json.loads((source / "val_sceneGraphs.json").read_text()).values()
        expected = Counter(
            (one["name"], row["name"], graph["objects"][row["object"]]["name"])
            for graph in graphs for one in graph["objects"].values() for row in one["relations"]
        )  # fmt: skip
        assert expected == Counter(
            (scene["labels"][s], p, scene["labels"][o])
            for scene in read_lines(tmp_path / "val.jsonl") for s, p, o in scene["relations"]
        )  # fmt: skip


@pytest.fixture
def raw(tmp_path):
    def box(number, name, x, y, w, h):
        return {"object_id": number, "names": [name], "x": x, "y": y, "w": w, "h": h}

    objects = [
        box(1, "Men!", 0, 0, 50, 50), box(2, "man", 10, 10, 20, 20),  # nested, by an alias
        box(3, "cap", 60, 60, 30, 30), box(4, "hat", 60, 60, 30, 32),  # the same box
        box(5, "hat", 0, 90, 4, 4), box(6, "yak", 0, 60, 20, 20),  # tiny, and rare
    ]  # fmt: skip
    only_related = {"object_id": 7, "name": "hat", "x": 70, "y": 0, "w": 40, "h": 20}
    ends = [(2, "WEARS", 3), (1, "wearing", 7), (1, "wearing", 2), (1, "wearing", 5)]
    ends += [(1, "wearing", 6), (3, "rare", 1)]
    every = [*objects, only_related]
    rows = [{"subject": every[s - 1], "predicate": p, "object": every[o - 1]} for s, p, o in ends]
    folder = save(
        tmp_path / "raw",
        image_data=[{"image_id": n, "width": 100, "height": 100} for n in (8, 9)],
        objects=[
            {"image_id": 8, "objects": [box(8, "man", 0, 0, 9, 9)]},
            {"image_id": 9, "objects": objects},
        ],
        relationships=[
            {"image_id": 8, "relationships": []},
            {"image_id": 9, "relationships": rows},
        ],
    )
    (folder / "object_alias.txt").write_text("man,men\r\n")
    (folder / "relationship_alias.txt").write_text("wearing,wears\n")
    return folder


def test_raw_visual_genome_on_a_worked_example(raw, tmp_path):
    (raw / "objects.json").write_bytes(b"\xef\xbb\xbf" + (raw / "objects.json").read_bytes())
    assert list(sgg_jax.convert("vg", raw, tmp_path, objects=2, predicates=1)) == ["test"]
    [scene] = read_lines(tmp_path / "test.jsonl")
    assert scene["labels"] == ["man", "hat", "hat"]
    assert scene["boxes"] == [[0, 0, 50, 50], [60, 60, 90, 91], [70, 0, 99, 20]]
    assert scene["relations"] == [[0, "wearing", 1], [0, "wearing", 2]]


def test_raw_visual_genome_1_0_gives_the_same_scenes(raw, tmp_path):
    sgg_jax.convert("vg", raw, tmp_path / "new")
    for path in raw.glob("*.json"):
        path.write_text(path.read_text().replace("image_id", "id").replace("object_id", "id"))
    sgg_jax.convert("vg", raw, tmp_path / "old")
    assert read_lines(tmp_path / "old/test.jsonl") == read_lines(tmp_path / "new/test.jsonl")


def test_a_corrupt_id_is_dropped_only_from_visual_genome_itself(raw, tmp_path):
    for path in raw.glob("*.json"):
        path.write_text(path.read_text().replace('"image_id": 9', '"image_id": 1592'))
    entry = {"image_id": "1592", "width": 100, "height": 100, "file_name": "mine.png"}
    photo(raw / "mine.png", (100, 100))
    sgg_jax.convert("vg", save(raw, image_data=[entry]), tmp_path)
    [scene] = read_lines(tmp_path / "test.jsonl")
    assert (scene["image_id"], scene["file"]) == (1592, "raw/mine.png")
    save(raw, image_data=[entry | {"url": "https://example.org/VG_100K/1592.jpg"}])
    with pytest.raises(SggError, match="holds no scene"):
        sgg_jax.convert("vg", raw, tmp_path / "other")


def test_an_image_that_image_data_lacks_is_named(raw, tmp_path, command):
    save(raw, image_data=[{"image_id": 9, "width": 100, "height": 100}])
    status, _, errors = command("convert", "--format=vg", "--source", raw, "--out", tmp_path)
    assert status == 0 and "left out image 8: it is not in image_data.json" in errors


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "objects.json: cut off"),
        (lambda text: text.replace('"w": 9', '"w": "wide"'), r"objects.json: entry 0: .*\.w"),
        (lambda text: text.replace('"image_id": 9', '"image_id": 7'), "entry 1 is not of the same"),
        (lambda text: text.replace("image_id", "image"), "entry 0: has no `image_id` or `id`"),
        (lambda text: text.replace("object_id", "key"), r"has no `object_id` .*objects\[0\]"),
    ],
)
def test_damaged_raw_files_are_refused_with_the_place(raw, tmp_path, damage, message):
    (raw / "objects.json").write_text(damage((raw / "objects.json").read_text()))
    with pytest.raises(SggError, match=message):
        sgg_jax.convert("vg", raw, tmp_path / "out")


def test_gqa_takes_a_size_from_the_photo_where_there_is_one(tmp_path):
    box = {"name": "hat", "x": 50, "y": 2, "w": 10, "h": 8}
    objects = {"a": box | {"relations": [{"name": "on", "object": "b"}]}, "b": box}
    graph = {"width": 60, "height": 80, "objects": objects}
    photo(save(tmp_path / "in", val_sceneGraphs={"1": graph, "2": graph}) / "1.jpg", (80, 60))
    sgg_jax.convert("gqa", tmp_path / "in", tmp_path)
    scenes = read_lines(tmp_path / "val.jsonl")
    assert [(scene["width"], scene["height"]) for scene in scenes] == [(80, 60), (60, 80)]
    assert scenes[0]["boxes"] == [[50, 2, 60, 10]] * 2


COCO = {
    "images": [{"id": 5, "file_name": "a.jpg", "width": 64, "height": 48}],
    "categories": [{"id": 7, "name": "man"}, {"id": 3, "name": "hat"}],
    "rel_categories": [{"id": 0, "name": "__background__"}, {"id": 1, "name": "on"}],
    "annotations": [
        {"id": 21, "image_id": 5, "category_id": 7, "bbox": [1, 2, 30, 40]},
        {"id": 20, "image_id": "5", "category_id": 3, "bbox": [5, 0, 10, 8]},
    ],
    "rel_annotations": [{"subject_id": 20, "predicate_id": 1, "object_id": 21}] * 2,
}


def test_coco_in_folders_whose_photos_share_a_name(tmp_path):
    for split in ("train", "valid"):
        photo(save(tmp_path / "in" / split, **{"_annotations.coco": COCO}) / "a.jpg", (64, 48))
    sgg_jax.convert("coco", tmp_path / "in", tmp_path)
    assert read_lines(tmp_path / "val.jsonl") == [{
        "image_id": 5, "file": "in/valid/a.jpg", "width": 64, "height": 48,
        "boxes": [[1, 2, 31, 42], [5, 0, 15, 8]], "labels": ["man", "hat"],
        "relations": [[1, "on", 0]] * 2,
    }]  # fmt: skip


def test_coco_keeps_its_own_size_for_a_scaled_photo(tmp_path):
    photo(save(tmp_path / "in", test=COCO) / "a.jpg", (32, 24))
    sgg_jax.convert("coco", tmp_path / "in", tmp_path)
    [scene] = read_lines(tmp_path / "test.jsonl")
    assert (scene["file"], scene["width"], scene["boxes"][0]) == ("in/a.jpg", 64, [1, 2, 31, 42])


def test_a_coco_split_may_be_there_twice_only_as_a_copy(tmp_path):
    source = save(tmp_path / "in", train=COCO, train_copy=COCO)
    assert sgg_jax.convert("coco", source, tmp_path / "out") == {"train": (1, 2, 2)}
    save(source, train_copy=COCO | {"rel_annotations": []})
    with pytest.raises(SggError, match="so the train split is ambiguous"):
        sgg_jax.convert("coco", source, tmp_path / "other")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rel_annotations": [{"subject_id": 9, "predicate_id": 1, "object_id": 21}]},
         r"train.json: rel_annotations\[0\]: there is no annotation with the id 9"),
        ({"categories": COCO["categories"][:1]}, "annotation 20: there is no category"),
        ({"rel_categories": None}, "train.json: .*rel_categories"),
        ({"rel_annotations": None}, "train.json: has no `rel_annotations`, and there is no rel"),
        ({"categories": [*COCO["categories"], {"id": "7", "name": "dog"}]},
         "train.json: two `categories` have the id 7"),
    ],
)  # fmt: skip
def test_bad_coco_is_refused_with_the_place(tmp_path, change, message):
    with pytest.raises(SggError, match=message):
        sgg_jax.convert("coco", save(tmp_path / "in", train=COCO | change), tmp_path / "out")


@pytest.mark.parametrize(
    ("boxes", "relations", "cause"), [(301, 1, "301 boxes"), (2, 100_001, "100,001 relations")]
)
def test_a_scene_past_a_limit_is_left_out_only_when_asked(
    tmp_path, command, boxes, relations, cause
):
    box, image = COCO["annotations"][0], COCO["images"][0]
    images = [image | {"id": number} for number in (4, 5)]
    annotations = [
        box | {"image_id": number, "id": index}
        for number, count in ((4, boxes), (5, 300)) for index in range(count)
    ]  # fmt: skip
    save(
        tmp_path / "in",
        train={"images": images, "annotations": annotations, "categories": COCO["categories"]},
        rel={"train": {"4": [[0, 1, 0]] * relations, "5": [[0, 1, 0]]}, "rel_categories": ["on"]},
    )
    flags = "--format=coco", "--source", tmp_path / "in", "--out", tmp_path / "out"
    status, _, errors = command("convert", *flags)
    assert status == 1 and re.search(f"image 4: {cause}; .* --skip-oversized", errors)
    status, out, errors = command("convert", *flags, "--skip-oversized")
    assert (status, out) == (0, "train: 1 scenes, 300 boxes, 1 relations\n")
    assert f"left out image 4 of train: {cause}" in errors


BOXES_ONLY = {key: value for key, value in COCO.items() if not key.startswith("rel_")}


@pytest.mark.parametrize("names", [["__background__", "near", "on"], ["on", "near"]])
def test_coco_with_a_rel_json(tmp_path, names):
    rows = {"train": {"5": [[1, 0, names.index("on")]]}, "val": {}, "rel_categories": names}
    source = save(tmp_path / "in", train=BOXES_ONLY, val=BOXES_ONLY, rel=rows)
    assert sgg_jax.convert("coco", source, tmp_path) == {"train": (1, 2, 1), "val": (1, 2, 0)}
    [scene] = read_lines(tmp_path / "train.jsonl")
    assert (scene["labels"], scene["relations"]) == (["man", "hat"], [[1, "on", 0]])
    assert json.loads((tmp_path / "vocabulary.json").read_text())["predicates"] == names[-2:]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, "this split is missing"),
        ({"6": []}, "there is no image with the id 6"),
        *(({"5": [[1, 0, p]]}, f"image 5: [1, 0, {p}] does not end in a") for p in (-1, 0, 2)),
        *(({"5": [[s, 0, 1]]}, f"image 5: [{s}, 0, 1] points outside") for s in (-1, 2)),
    ],
)
def test_a_bad_rel_json_is_refused_with_the_place(tmp_path, rows, message):
    rel = {"train": rows, "rel_categories": ["__background__", "on"]}
    with pytest.raises(SggError, match=re.escape(f"rel.json: train: {message}")):
        sgg_jax.convert("coco", save(tmp_path / "in", train=BOXES_ONLY, rel=rel), tmp_path / "out")


@pytest.fixture
def vrd(tmp_path):
    man, hat = {"category": 0, "bbox": [2, 40, 1, 30]}, {"category": 1, "bbox": [0, 8, 5, 15]}
    rows = [{"subject": hat, "predicate": 0, "object": man}] * 2
    folder = save(
        tmp_path / "vrd/json",
        objects=["man", "hat"], predicates=["on"], annotations_test={"d.jpg": rows},
        annotations_train={"a.jpg": [], "b.jpg": rows, "c.jpg": rows},
    )  # fmt: skip
    for shade, name in enumerate(["train/a.jpg", "train/b.jpg", "train/c.jpg", "test/d.gif"]):
        split, name = name.split("/")
        photo(tmp_path / f"vrd/photos/sg_dataset/sg_{split}_images/{name}", (64, 48), 60 * shade)
    return folder.parent


def test_vrd_as_it_is_downloaded(vrd, tmp_path):
    sgg_jax.convert("vrd", vrd, tmp_path / "out")
    [scene] = read_lines(tmp_path / "out/test.jsonl")
    assert (scene["width"], scene["boxes"]) == (64, [[5, 0, 15, 8], [1, 2, 30, 40]])
    assert (scene["labels"], scene["relations"]) == (["hat", "man"], [[0, "on", 1]] * 2)
    with pytest.raises(SggError, match=r"image a.jpg: has neither a photo nor a listed size"):
        sgg_jax.convert("vrd", vrd / "json", tmp_path / "other")
    with pytest.raises(SggError, match="--objects would be ignored"):
        sgg_jax.convert("vrd", vrd, tmp_path / "other", objects=5)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Gives a local address for a file, or for a folder as a zip file."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def address(path):
            file = Path(shutil.make_archive(str(path), "zip", path)) if path.is_dir() else path
            return f"http://127.0.0.1:{server.server_port}/{file.relative_to(tmp_path)}"

        yield address
        server.shutdown()


@pytest.fixture
def tfds(vrd, served, tmp_path, monkeypatch):
    """The builders, with no real link, and with any use of TFDS's shuffler needing TensorFlow."""
    from sgg_jax.formats import tfds

    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr("tensorflow_datasets.core.shuffle.MAX_MEM_BUFFER_SIZE", 0)
    monkeypatch.setattr("tensorflow_datasets.core.shuffle.tf", None)
    monkeypatch.setattr(tfds.VisualGenome, "URLS", [])
    monkeypatch.setattr(tfds.Vrd, "URLS", [served(vrd / "json")])
    monkeypatch.setattr(tfds.Vrd, "VAL_IMAGES", 1)
    return tfds


@pytest.mark.usefixtures("only_one_device")
@pytest.mark.parametrize("name", ["vrd", "visual_genome"])
def test_a_tfds_dataset_gives_the_store_that_its_folder_does(
    name, tfds, vrd, vg150, served, tmp_path, monkeypatch
):
    if name == "vrd":
        shutil.make_archive(tmp_path / "tfds/downloads/manual/sg_dataset", "zip", vrd / "photos")
        sgg_jax.convert("vrd", vrd, tmp_path / "folder", val_images=1)
        extractor = tiny_resnet(tmp_path)
    else:
        for number in range(14):
            photo(vg150 / f"VG_100K/{number}.jpg", (512, 256))
        monkeypatch.setattr(tfds.VisualGenome, "URLS", [served(p) for p in list(vg150.iterdir())])
        sgg_jax.convert("vg150", vg150, tmp_path / "folder")
        extractor = "layout"
    built, converted = (
        open_store(sgg_jax.extract_store(dataset, extractor, tmp_path / f"{index}.h5"))
        for index, dataset in enumerate([f"tfds:{name}", tmp_path / "folder"])
    )
    assert (built.splits, built.fingerprint) == (("test", "train", "val"), converted.fingerprint)
    for split in built.splits:
        for a, b in zip(built[split], converted[split], strict=True):
            assert a.scene.image_id == str(b.scene.image_id)
            np.testing.assert_equal(tuple(a.features), tuple(b.features))
    # Stores find their photos again by SPLIT/INDEX.
    scene = built["test"].scene(0)
    [original] = vrd.rglob("d.gif") if name == "vrd" else vg150.rglob("13.jpg")
    assert scene.file == "test/0"
    assert photos_of(f"tfds:{name}")(scene).read_bytes() == original.read_bytes()


def test_tfds_says_where_vrds_photos_must_be_put(tfds, tmp_path):
    archive = tmp_path / "tfds/downloads/manual/sg_dataset.zip"
    for _ in ("no folder", "a folder with other files"):
        with pytest.raises(SggError, match=f"{re.escape(str(archive))}: no such file. .* by hand"):
            tfds.read_dataset("vrd")
        save(archive.parent, other=[])
    archive.write_text("<html>Not found</html>")
    with pytest.raises(SggError, match=r"sg_dataset.zip: cut off, or not a zip file"):
        tfds.read_dataset("vrd")


def test_tfds_data_with_photos_in_its_records_still_gives_them(tfds, tmp_path):
    from tensorflow_datasets import core, features

    class Vrd(tfds.ShardBasedBuilder, skip_registration=True):
        name, VERSION = "vrd", core.Version("1.0.0")

        def _info(self):
            image = features.Tensor(shape=(), dtype=np.bytes_)
            return core.DatasetInfo(builder=self, features=features.FeaturesDict({"image": image}))

        def _shard_iterators_per_split(self, dl_manager):
            return {"test": [lambda: enumerate([{"image": b"first"}, {"image": b"second"}])]}

    Vrd(file_format="array_record").download_and_prepare()
    assert photos_of("tfds:vrd")(SimpleNamespace(file="test/1")) == b"second"
