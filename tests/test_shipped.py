"""The shipped model, as a user with only photos meets it."""

import io
import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pygraphviz
import pytest
from helpers import ROOT, read_lines, write_lines
from PIL import Image

import sgg_jax
from sgg_jax import SggError
from sgg_jax._internal.run_files import SHIPPED
from sgg_jax.report import graph_files

pytestmark = pytest.mark.usefixtures("only_one_device")
# A rider, and two men who stand beside him.
STREET = {
    "boxes": [
        [250, 90, 350, 330], [190, 200, 440, 420], [275, 85, 325, 125], [20, 100, 90, 340],
        [520, 110, 590, 350],
    ],
    "labels": ["man", "motorcycle", "helmet", "man", "man"],
}  # fmt: skip
PHOTO = Image.new("RGB", (640, 480), "grey")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def shipped():
    return sgg_jax.load_run("shipped")


def graph_of(run, entry, **options):
    PHOTO.save("a.png")
    [graph] = sgg_jax.predict_photos(run, "a.png", boxes=[entry | {"file": "a.png"}], **options)
    return graph


def test_it_is_small_and_only_the_rider_rides(shipped):
    assert sum(file.stat().st_size for file in SHIPPED.iterdir()) < 10e6
    graph = graph_of(shipped, STREET)
    assert graph["names"] == ["man 2", "motorcycle", "helmet", "man 1", "man 3"]
    related = {(s, o): p for s, p, o, _ in graph["named_triples"]}
    assert related.pop(("man 2", "helmet")) == "wearing"
    assert related.pop(("man 2", "motorcycle")) in ("on", "riding")
    assert not {"on", "riding", "wearing"} & set(related.values()) and graph["calibrated"]
    assert not graph_of(shipped.adjusted(0.5), STREET)["calibrated"]


def test_a_names_spelling_changes_only_the_name(shipped):
    spelled = graph_of(shipped, STREET | {"labels": ["Man", "MOTORCYCLE", "helmet ", "Man", "Man"]})
    assert spelled["triples"] == graph_of(shipped, STREET)["triples"]
    assert spelled["names"][:3] == ["Man 2", "MOTORCYCLE", "helmet"]


def test_it_refuses_to_be_scored_on_its_training_scenes(shipped, real_data, command):
    scenes = read_lines(real_data / "vg150-coco/train.jsonl")[:3]
    Path("d").mkdir()
    write_lines(Path("d/test.jsonl"), scenes)
    with pytest.raises(SggError, match="3 of its scenes are also among"):
        shipped.evaluate(data=sgg_jax.extract_store("d", "layout", "s.h5"))
    flags = "--boxes=d/test.jsonl", "--top-k=5", "--draw=0"
    assert (
        command("predict", *(real_data / "vg150-coco" / s["file"] for s in scenes), *flags)[0] == 0
    )
    with pytest.raises(SggError, match="the shipped model trained on"):
        sgg_jax.evaluate_predictions("graphs/graphs.jsonl", "d/test.jsonl", "sgdet")


def street_photos(count):
    Path("in").mkdir()
    for number in range(count):
        PHOTO.save(f"in/{number}.png")
    write_lines(Path("b.jsonl"), [STREET | {"image_id": n} for n in range(count)])
    return "predict", "in", "--boxes=b.jsonl"


def test_the_other_formats_load_in_their_own_tools(command):
    assert command(*street_photos(1), "--also=text,dot,node-link")[0] == 0
    [graph] = read_lines(Path("graphs/graphs.jsonl"))
    assert "Man 2 is wearing helmet.\n" in Path("graphs/0.graph.txt").read_text()
    linked = nx.node_link_graph(json.loads(Path("graphs/0.graph.json").read_text()))
    edges = [[s, edge["predicate"], o, edge["score"]] for s, o, edge in linked.edges(data=True)]
    assert sorted(edges) == sorted(graph["named_triples"]) and list(linked) == graph["names"]
    dot = pygraphviz.AGraph("graphs/0.graph.dot")
    assert {(int(e[0]), e.attr["label"], int(e[1])) for e in dot.edges()} == {
        tuple(row[:3]) for row in graph["triples"]
    }
    odd = {"names": ['a"]; x -> y; //\\', "<b>&amp;\n"], "triples": [[0, "\\N", 1, 1e-9]]}
    dot = pygraphviz.AGraph(string=sgg_jax.as_dot(odd))
    assert (len(dot.nodes()), len(dot.edges())) == (2, 1)


def test_a_stopped_folder_resumes_and_repeats_only_what_changed(command, monkeypatch):
    flags, as_text, written = (*street_photos(4), "--draw=0", "--also=text"), sgg_jax.as_text, []

    def stopping(graph):
        written.append(graph["image_id"])
        if written == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return as_text(graph)

    monkeypatch.setattr(graph_files, "as_text", stopping)
    assert command(*flags)[0] == 130 and not Path("graphs/graphs.jsonl").exists()
    with Path("graphs/.graphs.partial").open("ab") as journal:
        journal.write(b'\n{"file":"in/3.png","sta')
    assert "a stopped job with other options" in command(*flags, "--top-k=3")[2]
    PHOTO.rotate(9).save("in/1.png")
    assert command(*flags)[0] == 0 and written[4:] == [1, 3]
    resumed = Path("graphs/graphs.jsonl").read_bytes()
    assert len(list(Path("graphs").iterdir())) == 5
    assert command(*flags, "--overwrite")[0] == 0
    assert Path("graphs/graphs.jsonl").read_bytes() == resumed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("runs/dsit a.png", "runs/dsit: is neither a run nor a folder with photos"),
        ("{run}", "is a run; give the photos after it"),
        ("a.png --min-score=2", "from 0 to 1"),
        ("a.png --min-score=nan", "from 0 to 1"),
        ("a.png --min-score=0.1 --top-k=3", "would be ignored"),
        ("a.png --objects=,", "from 1 to"),
        ("a.png --objects=cup --boxes=b.jsonl", "would be ignored"),
        ("a.png --box-names=coco", "would be ignored"),
        ("a.png --also=pdf", "choose from text"),
        ("{run} a.png --objects=kettle", "has no object class 'kettle', and takes no new names"),
    ],
)
def test_a_mistake_is_named_before_any_work(command, run, flags, cause):
    PHOTO.save("a.png")
    status, _, errors = command("predict", *flags.format(run=run.path).split())
    assert status and cause in errors and not Path("graphs").exists()


def test_a_predictor_takes_every_kind_of_photo_and_then_never_compiles(shipped, compilations):
    sizes, random = [], np.random.default_rng(0)

    def detector(photo):
        sizes.append((photo.mode, *photo.size))
        return STREET

    predictor = sgg_jax.Predictor(shipped, detector=detector)
    shipped.names.encode = lambda names: random.normal(size=(len(names), 512))
    first = predictor(PHOTO)
    assert compilations
    compilations.clear()
    PHOTO.save(data := io.BytesIO(), "PNG")
    Path("a.png").write_bytes(data.getvalue())
    pixels = np.asarray(PHOTO)
    arrays = pixels, pixels / 255, pixels[..., 0], np.dstack([pixels, 255 + 0 * pixels[..., 0]])
    kinds = ["a.png", Path("a.png"), data.getvalue(), PHOTO.convert("P"), *arrays]
    graphs = list(predictor.stream(kinds))
    assert [graph["image_id"] for graph in graphs] == ["a", "a", *range(2, 8)]
    assert all(graph["triples"] == first["triples"] for graph in graphs)
    assert set(sizes) == {("RGB", 640, 480)}
    for count in (0, 1, 17, 90):
        boxes = [[n, n, n + 40, 2 * n + 40] for n in range(count)]
        entry = {"boxes": boxes, "labels": [f"thing {n}" for n in range(count)]}
        assert predictor(PHOTO.resize((300 + count, 400)), entry)["boxes"] == boxes
    assert not compilations

    bad = (
        None,
        3,
        [PHOTO],
        "none.png",
        b"junk",
        pixels[:0],
        pixels.T,
        pixels - 200.0,
        pixels * np.nan,
    )
    for photo in (*bad, Image.new("RGB", (0, 0)), np.array([["a"]])):
        with pytest.raises(SggError):
            predictor(photo)
    for entry in ([], {}, {"boxes": [[1, 2, 3]], "labels": ["a"]}, STREET | {"labels": [1] * 5}):
        with pytest.raises(SggError):
            predictor(PHOTO, entry)
    stream = predictor.stream([PHOTO, None])
    assert next(stream) == first
    with pytest.raises(SggError, match="photo 1: "):
        next(stream)


def test_a_download_is_announced_with_its_size(monkeypatch, caplog):
    from sgg_jax.features.hub import download

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "file")
    monkeypatch.setattr(logging.getLogger("sgg_jax"), "propagate", True)
    with caplog.at_level(logging.INFO, "sgg_jax"):
        download("owlvit")
    assert "google/owlvit-base-patch32 (613 MB)" in caplog.text


@pytest.mark.slow
def test_a_real_photo_and_the_exported_file(hub, command):
    Image.open(ROOT / "docs/example.png").crop((0, 0, 660, 440)).convert("RGB").save("photo.png")
    assert command("predict", "photo.png")[0] == 0
    [graph] = read_lines(Path("graphs/graphs.jsonl"))
    assert "cup" in graph["labels"] and Path("graphs/photo.graph.png").exists()
    asked = sgg_jax.Predictor(objects=["saucer", "spoon", "zebra"])("photo.png")
    assert set(asked["labels"]) == {"saucer", "spoon"}

    assert command("export", "--out=model.stablehlo")[0] == 0
    code = (ROOT / "docs/photos.md").read_text().split("```python\n")[-1].partition("```")[0]
    shutil.copy("photo.png", "photo.jpg")
    code = f"import sys\nsys.modules['sgg_jax'] = None\n{code}"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    labels = graph["labels"]
    assert printed == [f"{labels[s]} {p} {labels[o]} {x:.2f}" for s, p, o, x in graph["triples"]]
