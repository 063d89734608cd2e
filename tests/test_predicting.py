"""Predicting from a user's folders and boxes, with the faults that those have."""

import itertools
import os
import struct
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from helpers import new_model, read_lines, tiny_config, write_lines
from PIL import Image

import sgg_jax
from sgg_jax import SggError
from sgg_jax.config.loading import settings_from
from sgg_jax.data.box_files import BoxFile
from sgg_jax.data.dataset import read_dataset
from sgg_jax.data.detections import read_detections
from sgg_jax.data.photo_files import find_photos
from sgg_jax.data.photos import displayed_size, read_photo
from sgg_jax.features import layout
from sgg_jax.models.layers import AVERAGES

GREY = np.kron([[0, 80, 160], [255, 120, 40]], np.ones((16, 16), int))
BOXES = {
    "boxes": [[2, 2, 20, 30], [10, 1, 40, 12], [30, 9, 46, 30]],
    "labels": ["man", "hat", "dog"],
}
SCORES = [0.5, 0.25, 1.0]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(GREY)).save(path, "PNG")


def assert_shows(path, expected=GREY):
    np.testing.assert_allclose(read_photo(Path(path)), np.dstack([expected] * 3), atol=2)


def tiff(values, compressed=False, photometric=1, planes=False):
    """Pillow writes few of the kinds of TIFF that it reads."""
    order, channels = values.dtype.str[0].replace("|", "<"), values[0, 0].size
    data = zlib.compress(values.tobytes()) if compressed else values.tobytes()
    tags = {
        256: values.shape[1], 257: len(values), 258: 8 * values.itemsize,
        259: 8 if compressed else 1, 262: 2 if channels == 3 else photometric, 273: 8,
        277: channels, 278: len(values), 279: len(data), 284: 1 + planes,
        339: " uif".index(values.dtype.kind),
    }  # fmt: skip
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    rows = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, n, 0) for tag, n in tags.items())
    Path("a.tif").write_bytes(header + data + struct.pack(f"{order}H", len(tags)) + rows + bytes(4))
    return "a.tif"


@pytest.mark.parametrize(
    ("kind", "step", "black"),
    [
        ("<f4", 1 / 255, 0), (">f4", 1 / 255, 0), ("<f4", 1, 0), ("<f4", 2 / 255, -1),
        ("<f4", 1.02 / 255, 0), ("<f4", 1e-9, 0), ("<u2", 1, 0), ("<u2", 4, 0), (">u2", 16, 0),
        (">u2", 257, 0), ("<i2", 1, 0), (">i2", 257, -32768), ("i1", 1, -128), ("<i4", 1, 0),
        (">i4", 2**23, 0), ("<u4", 2**24, 0),
    ],
)  # fmt: skip
def test_grey_of_any_depth_and_range_is_read(kind, step, black):
    for compressed in (False, True):
        assert_shows(tiff((GREY * step + black).astype(kind), compressed))


@pytest.mark.parametrize("step", [1, 16, 257])
def test_colour_of_fewer_bits_than_its_file_is_read(step):
    colour = np.dstack([GREY, 255 - GREY, GREY // 2])
    for kind, compressed in itertools.product(["<u2", ">u2"], [False, True]):
        path = Path(tiff((colour * step).astype(kind), compressed))
        np.testing.assert_array_equal(read_photo(path), colour)


def test_unusual_pixels_keep_their_meaning():
    assert_shows(tiff(np.float32(GREY / 510)), GREY / 2)  # a dim photo stays dim
    assert_shows(tiff(np.uint16(GREY * 257), photometric=0), 255 - GREY)
    assert_shows(tiff(np.full(GREY.shape, np.nan, "f4")), 0 * GREY)
    for odd, shown in [(np.nan, 0), (np.inf, 255), (np.finfo("f4").min, 0)]:
        values = np.float32(np.where(GREY == 80, odd, GREY / 255))
        assert_shows(tiff(values), np.where(GREY == 80, shown, GREY))
    Image.fromarray(np.uint16(GREY * 257)).save("a.png", transparency=80 * 257)
    assert_shows("a.png", np.where(GREY == 80, 255, GREY))
    for mode in ("LAB", "CMYK", "P"):
        Image.fromarray(np.uint8(GREY)).convert("RGB").quantize().convert("RGB").convert(
            mode, palette=Image.Palette.ADAPTIVE
        ).save("b.tif")
        assert_shows("b.tif")
    with pytest.raises(SggError, match=r"a\.tif: its 16-bit colours are in separate planes"):
        read_photo(Path(tiff(np.dstack([np.uint16(GREY)] * 3), planes=True)))


@pytest.mark.parametrize(
    ("orientation", "stored"), [(1, GREY), (3, GREY[::-1, ::-1]), (5, GREY.T), (6, np.rot90(GREY))]
)
def test_a_heic_photo_is_turned_once(orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    pillow_heif.from_pillow(Image.fromarray(np.uint8(stored))).save(
        "a.heic", exif=exif.tobytes(), quality=-1
    )
    assert displayed_size(Path("a.heic")) == (48, 32)
    assert_shows("a.heic")


def test_a_heic_photo_that_cannot_be_read_says_why():
    pillow_heif.from_pillow(Image.fromarray(np.uint8(GREY))).save("a.heic")
    with pytest.raises(SggError, match="not a readable photo"):
        read_photo(Path("a.heic").read_bytes()[:-20])


def test_no_photo_in_a_folder_vanishes(run, command):
    names = ["a.jfif", "b.jp2", "c.ppm", "d.HEIC", "linked/e.png"]
    save("elsewhere/e.png", "in/a.CR2", "in/raw.NEF", "in/notes.xyz")
    Path("in/linked").symlink_to("../elsewhere")
    Path("in/loop.jpg").symlink_to(".")
    photo = Image.fromarray(np.uint8(GREY))
    for name in names[:3]:
        photo.save(f"in/{name}")
    pillow_heif.from_pillow(photo).save("in/d.HEIC")
    write_lines(Path("b.jsonl"), [{**BOXES, "file": name} for name in [*names, "raw.NEF"]])
    status, _, errors = command("predict", run.path, "in", "--boxes=b.jsonl", "--draw=0")
    graphs = read_lines(Path("graphs/graphs.jsonl"))
    assert [graph["file"] for graph in graphs] == [f"in/{name}" for name in names]
    assert status == 1 and "error: in/raw.NEF: .NEF files cannot be read" in errors
    assert "skipped other files: .CR2 (1), .xyz (1)" in errors
    assert len(find_photos(["elsewhere", "in/linked", Path("elsewhere/e.png").resolve()])[0]) == 1


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        # Each entry is a `file`, or with "#" an `image_id`. A photo gets an entry or an error.
        (["cam1/1.jpg"], {"cam1/1.jpg": 0, "cam2/1.jpg": "no `file`"}),
        (["cam2/1.jpg", r".\cam1\1.jpg"], {"d/cam1/1.jpg": 1, "d/cam2/1.jpg": 0}),
        (["1.jpg"], {"cam1/1.jpg": "fits both", "cam2/1.jpg": "fits both"}),
        (["#1"], {"cam1/1.jpg": "fits both", "cam2/1.jpg": "fits both"}),
        (["#1"], {"1.jpg": "fits both", "1.png": "fits both"}),
        (["#1", "#a.b", "#2.jpg"], {"d/1.jpg": 0, "d/a.b.jpg": 1, "d/2.jpg": 2, "a.jpg": "no "}),
        (["#1", "1.jpg"], {"d/1.jpg": "both boxes.0. and boxes.1."}),
        (["#cam2/1", "#cam1/1.jpg"], {"cam1/1.jpg": 1, "cam2/1.jpg": 0}),
        (["1.jpg", "sub/1.jpg"], {"d/1.jpg": 0, "d/sub/1.jpg": 1}),
        (["1.jpg"], {"1.jpg": 0, "sub/1.jpg": "no `file`"}),
        (["1.png"], {"1.jpg": "no `file`"}),
        (["caf\u00e9.jpg"], {"cafe\u0301.jpg": 0}),
        # Moved folders.
        (["/old/cam2/1.jpg", r"C:\old\cam1\1.jpg"], {"new/cam1/1.jpg": 1, "new/cam2/1.jpg": 0}),
        (["/old/cam1/1.jpg"], {"new/cam1/1.jpg": 0, "new/cam2/1.jpg": "no `file`"}),
        (["part1/1.jpg", "part2/2.jpg"], {"merged/1.jpg": 0, "merged/2.jpg": 1}),
        (["old/1.jpg"], {"cam1/1.jpg": "fits both", "cam2/1.jpg": "fits both"}),
        (["cam1/1.jpg", "cam2/1.jpg"], {"cam3/1.jpg": "both boxes.0. and boxes.1."}),
        (["cam1/1.jpg", "cam2/2.jpg"], {"cam2/1.jpg": "no `file`", "cam2/2.jpg": 1}),
        (["cam1/1.jpg"], {"cam1/2.jpg": "no `file`", "cam2/1.jpg": "no `file`"}),
    ],
)
def test_an_entry_serves_only_the_photo_that_it_names(entries, expected):
    rows = [{"image_id": name[1:]} if name[0] == "#" else {"file": name} for name in entries]
    for photos in itertools.permutations(map(Path, expected)):
        boxes = BoxFile(rows, photos)
        for name, wanted in expected.items():
            if isinstance(wanted, int):
                assert boxes.entry(Path(name)).place == f"boxes[{wanted}]"
            else:
                with pytest.raises(SggError, match=wanted):
                    boxes.entry(Path(name))


@pytest.mark.parametrize("file", ["d/cam1/1.jpg", "cam1/1.jpg", "/old/cam1/1.jpg"])
def test_an_entry_whose_photo_is_still_there_serves_no_other(run, file):
    save("d/cam1/1.jpg", "d/cam2/1.jpg")
    boxes = [{**BOXES, "file": file}]
    with pytest.raises(SggError, match=r"d/cam2/1\.jpg: .* is for another photo .*cam1/1\.jpg"):
        next(sgg_jax.predict_photos(run, "d/cam2", boxes=boxes))
    Path("d/cam1/1.jpg").unlink()
    assert next(sgg_jax.predict_photos(run, "d/cam2", boxes=boxes))["boxes"] == BOXES["boxes"]


@pytest.mark.parametrize("line", [r'{"file": "\ud800"}', r'{"file": "\u0000/a.jpg"}', "{}", "[]"])
def test_a_line_that_names_no_photo_is_listed(line):
    Path("b.jsonl").write_text(line + '\n{"file": "a.jpg"}')
    boxes = BoxFile("b.jsonl", [Path("a.jpg")])
    [fault] = boxes.faults
    assert fault.startswith("b.jsonl:1: ") and boxes.entry(Path("a.jpg")).place == "b.jsonl:2"


def test_scores_count_alike_in_every_call_and_when_fed_back(run):
    save("a.png")
    entry = {**BOXES, "file": "a.png", "scores": SCORES}
    [graph] = sgg_jax.predict_photos(run, "a.png", boxes=[entry], top_k=9)
    plain = run.predict({**BOXES, "width": 48, "height": 32})["triples"]
    expected = {(s, p, o): score * SCORES[s] * SCORES[o] for s, p, o, score in plain}
    assert {tuple(row[:3]): row[3] for row in graph["triples"]} == pytest.approx(expected)

    written = write_lines(Path("graphs.jsonl"), [graph])
    assert list(sgg_jax.predict_photos(run, "a.png", boxes=written, top_k=9)) == [graph]
    for scene in (entry, graph):
        assert run.predict(scene).items() <= graph.items()
        assert run.scores(scene).object_scores.tolist() == graph["box_scores"] == SCORES
        ranked = [[pair["subject"], pair["object"]] for pair in run.uncertainty(scene)["pairs"]]
        assert ranked == [row[:3:2] for row in graph["triples"]]
    with pytest.raises(SggError, match="at least 1"):
        run.predict(entry, top_k=-1)


def test_an_sgcls_graph_fed_back_counts_its_doubt_once(run, store):
    config = tiny_config(store, {"task": "sgcls"})
    model, weights = new_model(config)
    parts = {"params": weights["params"], "averages": weights[AVERAGES]}
    run = replace(run, config=settings_from(config), model=model, **parts)
    save("a.png")
    entry = {**BOXES, "file": "a.png", "labels": ["yak"] * 3}
    doubt = np.array(run.predict(entry)["box_scores"])
    [graph] = sgg_jax.predict_photos(run, "a.png", boxes=[{**entry, "scores": SCORES}], top_k=9)
    assert doubt.min() < 0.99 and graph["box_scores"] == pytest.approx(doubt * SCORES)
    assert list(sgg_jax.predict_photos(run, "a.png", boxes=[graph], top_k=9)) == [graph]
    assert run.predict(graph).items() <= graph.items()


def test_graphs_serve_as_detections_in_the_datasets_pixels(dataset):
    graph = {**BOXES, "image_id": "2000", "width": 64, "height": 48, "triples": []}
    file = write_lines(Path("graphs.jsonl"), [{**graph, "box_scores": SCORES}])
    scene = read_detections(file, read_dataset(dataset))["test"][0]
    assert scene.scores.tolist() == SCORES
    np.testing.assert_array_equal(scene.boxes, 10 * np.array(BOXES["boxes"]))
    with pytest.raises(SggError, match=r"graphs\.jsonl:1: has no `scores`"):
        read_detections(write_lines(file, [graph]), read_dataset(dataset))


def test_bad_photos_and_entries_fail_alone(run, command, monkeypatch):
    of_boxes = layout.of_boxes  # stands in for a network that overflows on one photo
    monkeypatch.setattr(
        layout, "of_boxes", lambda b, size: of_boxes(b, size) + (np.inf if b.max() > 999 else 0)
    )
    changes = {
        "a": {}, "cut": {}, "header": {}, "label": {"labels": ["yak"] * 3},
        "nan": {"scores": [np.nan] * 3}, "type": {"boxes": "none"},
        "vast": {"boxes": [[0, 0, 1e9, 1e9]] * 3}, "y" * 250: {},
    }  # fmt: skip
    save(*(f"in/{name}.png" for name in [*changes, "missing"]))
    Path("in/cut.png").write_bytes(Path("in/cut.png").read_bytes()[:60])
    Path("in/header.png").write_text("<html>")
    lines = [{**BOXES, "image_id": name, **change} for name, change in changes.items()]
    with write_lines(Path("b.jsonl"), lines).open("a") as file:
        file.write('{"image_id": "missing", "boxes": [[')
    status, _, errors = command("predict", run.path, "in", "gone.png", "--boxes=b.jsonl")

    assert [graph["image_id"] for graph in read_lines(Path("graphs/graphs.jsonl"))] == [
        "a", "y" * 250
    ]  # fmt: skip
    assert status == 1 and len(list(Path("graphs").iterdir())) == 3
    summary = errors.splitlines()[-1]
    assert summary.startswith("error: 9 inputs failed") and "graphs/graphs.jsonl" in summary
    for cause in [
        "b.jsonl:9: cut off", "in/cut.png: not a readable", "in/header.png: not a readable",
        "in/label.png: b.jsonl:4: the object class 'yak'", "in/nan.png: b.jsonl:5: ",
        "in/type.png: b.jsonl:6: ", "in/vast.png: image 'vast': its roi features hold NaN",
        "in/missing.png: b.jsonl has no `file`", "gone.png: no such file",
    ]:  # fmt: skip
        assert cause in summary


def test_python_gets_every_good_photo_and_then_one_short_error(run):
    save(*(f"{number}.png" for number in range(40)))
    boxes = [{**BOXES, "image_id": n, "labels": ["x" * 9999] * 3} for n in range(39)]
    graphs = sgg_jax.predict_photos(run, ".", boxes=[*boxes, {**BOXES, "image_id": 39}])
    assert next(graphs)["image_id"] == 39
    with pytest.raises(SggError, match=r"(?s)39 inputs failed.*and 29 more") as caught:
        next(graphs)
    assert len(str(caught.value)) < 4000


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_json_cannot_hold_fails_alone():
    save("a.png", os.fsdecode(b"caf\xe9.png"))
    faults = ["caf?.png: its name is not UTF-8 text; rename it"]
    assert find_photos(["."]) == ([Path("a.png")], faults)


def test_earlier_results_are_not_lost(run, command):
    save("a.png", "graphs/a.graph.png")
    write_lines(Path("b.jsonl"), [{**BOXES, "file": "a.png"}])
    flags = "predict", run.path, "a.png", "--boxes=b.jsonl"

    def results():
        return {path.name: path.read_bytes() for path in Path("graphs").iterdir()}

    before = results()
    assert "a.graph.png: already exists" in command(*flags)[2] and results() == before
    assert command(*flags, "no.png", "--draw=0")[0] == 1
    before = results()
    assert set(before) == {"a.graph.png", "graphs.jsonl"}
    assert "graphs.jsonl: already exists" in command(*flags, "no.png", "--draw=0")[2]
    Path("a.png").write_text("damaged")
    assert command(*flags, "--overwrite")[0] == 1 and results() == before
