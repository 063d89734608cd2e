"""From photos to a store, a run and predicted graphs, with a tiny network on drawn photos."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import namedtuple
from dataclasses import replace

import jax
import msgspec
import numpy as np
import pytest
from helpers import (
    DETECTOR,
    OBJECTS,
    SIZES,
    assert_matches,
    checkpoint_vocabulary,
    read_lines,
    tiny_config,
    tiny_resnet,
    training_batches,
    write_dataset,
    write_lines,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sgg_jax
from sgg_jax import SggError
from sgg_jax.config.loading import settings_from
from sgg_jax.data.dataset import Dataset, read_dataset
from sgg_jax.data.photos import displayed_size, photos_in, read_photo
from sgg_jax.data.prefetch import prefetched_in_groups
from sgg_jax.data.scenes import FeatureSpec, Scene, union_rows
from sgg_jax.data.store.layout import Contents, DetectionRoom
from sgg_jax.data.store.opening import open_store
from sgg_jax.data.vocabulary import Vocabulary, read_vocabulary
from sgg_jax.features.extractors import Extractor
from sgg_jax.features.loading import load_network, stored_network
from sgg_jax.features.stored_photos import StoredPhotos

pytestmark = pytest.mark.usefixtures("only_one_device")
UPRIGHT = np.kron([[0, 80, 160], [240, 120, 40]], np.ones((16, 16))).astype(np.uint8)
# What a camera stores under each EXIF orientation.
STORED = {
    1: UPRIGHT, 2: UPRIGHT[:, ::-1], 3: UPRIGHT[::-1, ::-1], 4: UPRIGHT[::-1], 5: UPRIGHT.T,
    6: np.rot90(UPRIGHT), 7: UPRIGHT[::-1, ::-1].T, 8: np.rot90(UPRIGHT, -1),
}  # fmt: skip


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_read_as_it_is_displayed(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"photo.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation]).save(path, exif=exif, lossless=True)
    assert displayed_size(path) == (48, 32)
    np.testing.assert_allclose(read_photo(path), np.dstack([UPRIGHT] * 3), atol=2)


@pytest.mark.parametrize("kind", ["CMYK", "P", "RGBA", "LA", "16 bits", "transparent"])
def test_every_kind_of_pixel_becomes_rgb(tmp_path, kind):
    path, expected = tmp_path / ("photo.jpg" if kind == "CMYK" else "photo.png"), UPRIGHT
    if kind == "16 bits":
        Image.fromarray(UPRIGHT.astype(np.uint16) * 257).save(path)
    elif kind == "transparent":
        Image.fromarray(UPRIGHT).convert("P").save(path, transparency=0)
        expected = np.where(UPRIGHT, UPRIGHT, 255)
    else:
        Image.fromarray(UPRIGHT).convert(kind).save(path)
    np.testing.assert_allclose(read_photo(path), np.dstack([expected] * 3), atol=2)


def extract(photos, out, **options):
    options = {"detections": photos / "detections.jsonl", "training_pairs": 8, **options}
    return sgg_jax.extract_store(photos, photos / "resnet.safetensors", out, **options)


@pytest.fixture(scope="module")
def sampled(photos, tmp_path_factory):
    return extract(photos, tmp_path_factory.mktemp("sampled"))


@pytest.fixture(scope="module")
def whole(photos, tmp_path_factory):
    return extract(photos, tmp_path_factory.mktemp("whole"), training_pairs=99)


def assert_same_stores(first, second):
    for detections in (False, True):
        a, b = (open_store(path, detections) for path in (first, second))
        assert a.fingerprint == b.fingerprint
        for split in SIZES:
            np.testing.assert_equal([e.features for e in a[split]], [e.features for e in b[split]])


def test_evaluation_computes_the_unions_that_the_store_left_out(sampled, whole):
    store, expected = open_store(sampled, True), open_store(whole, True)
    assert store["train"].union_counts.max() == 8 and not store["test"].has_every_union
    for split in ("train", "test"):
        photos = StoredPhotos(store, None, lambda: stored_network(store.extractor_weights(), ""))
        completed = photos.examples(store[split], for_heads=False)
        for stored, found, full in zip(store[split], completed, expected[split], strict=True):
            np.testing.assert_array_equal(np.float16(found.features.union), full.features.union)
            rows = slice(None) if (r := stored.features.union_rows) is None else r
            np.testing.assert_array_equal(stored.features.union, full.features.union[rows])


def test_training_gives_each_sampled_pair_its_own_union(sampled, whole, one_device):
    settings = settings_from(tiny_config(sampled, {"task": "sgdet"}))
    batch = next(
        training_batches(open_store(sampled, True)["train"], settings, one_device).after(0)
    )
    batch = batch._make(None if array is None else np.asarray(array)[0] for array in batch)
    by_roi = {e.features.roi[0].tobytes(): e.features for e in open_store(whole, True)["train"]}
    assert batch.predicates.any() and not batch.predicates[batch.pair_mask].all()
    for pair in np.flatnonzero(batch.pair_mask):
        start = batch.object_start[batch.object_image[batch.subjects[pair]]]
        full = by_roi[batch.roi_features[start].tobytes()]
        ends = np.array([[batch.subjects[pair], batch.objects[pair]]]) - start
        [row] = union_rows(ends, len(full.roi), directed=True)
        np.testing.assert_array_equal(
            batch.union_features[batch.union_index[pair]], full.union[row]
        )


def test_several_devices_give_the_same_store(photos, sampled, tmp_path, monkeypatch):
    monkeypatch.setattr("jax.local_devices", lambda: jax.devices()[:2])
    assert_same_stores(extract(photos, tmp_path), sampled)


@pytest.mark.slow
def test_photos_that_share_a_call_get_their_own_features(photos, tmp_path):
    network = load_network(
        str(DETECTOR / "model_final.pth"), checkpoint_vocabulary(tmp_path), "float32"
    )
    extractor = Extractor(network, read_vocabulary(tmp_path / "vocabulary.json"))
    scenes, found = read_dataset(photos).splits["test"], []
    for network.photos_a_call in (1, 2):
        each = extractor.map_images(lambda i, v: v.features(scenes[i]), scenes, photos_in(photos))
        found.append(np.concatenate([features.union for features in each]))
    assert_matches(*found)


@given(st.lists(st.integers(0, 3), max_size=99), st.integers(1, 4))
def test_grouped_work_comes_back_in_order(kinds, size):
    def work(group):
        assert len(group) <= size and len({kinds[index] for index in group}) == 1
        return group

    assert list(prefetched_in_groups(work, kinds, size, threads=2)) == list(range(len(kinds)))


KILLED = """
import os, sys, sgg_jax
from sgg_jax.data.store import writing as store_writer
store_writer._COMMIT_SECONDS, write = 0, store_writer._SplitWriter._write_detections
def dying(self, examples):
    write(self, examples)
    if self.written == 5:
        os.kill(os.getpid(), 9)
store_writer._SplitWriter._write_detections = dying
photos, out = sys.argv[1:]
files = {"extractor": "resnet.safetensors", "detections": "detections.jsonl"}
sgg_jax.extract_store(photos, out=out, training_pairs=8, **{k: f"{photos}/{v}" for k, v in files.items()})
"""  # noqa: E501


@pytest.mark.slow
def test_extraction_goes_on_after_a_kill(photos, sampled, tmp_path, monkeypatch):
    out, environment = tmp_path / "store.h5", {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "0"}
    killed = subprocess.run([sys.executable, "-c", KILLED, photos, out], env=environment)
    assert killed.returncode == -signal.SIGKILL and not out.exists()
    with pytest.raises(SggError, match="is unfinished"):
        open_store(tmp_path / "store.h5.partial")
    with pytest.raises(SggError, match="unfinished work with other data or options"):
        extract(photos, out, training_pairs=9)

    read = []
    monkeypatch.setattr("sgg_jax.data.photos.read_photo", lambda f: read.append(f) or read_photo(f))
    assert_same_stores(extract(photos, out), sampled)
    assert len(read) == sum(SIZES.values()) - 5 and list(tmp_path.iterdir()) == [out]


def test_a_store_that_cannot_fit_is_refused_before_any_work(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "shutil.disk_usage", lambda _: namedtuple("Usage", "total free")(10**9, 10_000)
    )
    with pytest.raises(SggError, match=r"needs 0\.1 MB, but its disk has 0\.0 MB free"):
        extract(photos, tmp_path / "store.h5")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("directed", "annotated", "detections", "limit"),
    [(False, True, False, 80), (True, True, False, 150), (False, True, True, 200),
     (True, False, True, 200)],
)  # fmt: skip
def test_vg150_fits_its_disk_budget(directed, annotated, detections, limit):
    """With box counts of VG150's mean, 12.3, and a deviation of 6.7."""
    random, sizes = np.random.default_rng(0), {"train": 57_723, "val": 5000, "test": 26_446}
    scenes = [Scene(0, 1, 1, np.empty((n, 4)), np.empty(n), np.empty((0, 3))) for n in range(99)]
    splits = {
        name: [scenes[n] for n in (2 + random.gamma(2.6, 4.15, count)).astype(int)]
        for name, count in sizes.items()
    }
    room = DetectionRoom({name: [80] * count for name, count in sizes.items()}, True, unions=64)
    contents = Contents(
        Dataset(Vocabulary(("o",) * 150, ("p",) * 50), splits),
        FeatureSpec("faster-rcnn", 1, 4096, 4096, directed, True),
        annotated,
        room if detections else None,
    )
    gigabytes = contents.size() / 1e9
    assert limit / 2 < gigabytes < limit - 1.5  # the weights take the rest


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "image 3: .*3.jpg: no such file"),
        (lambda path: path.write_bytes(b"<html>"), "image 3: .*3.jpg: not a readable photo"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "3.jpg: .*truncated"),
        (lambda path: Image.new("L", (480, 640)).save(path), "displayed at 480 × 640"),
    ],
)
def test_a_bad_photo_is_named(photos, tmp_path, damage, message):
    damage(shutil.copytree(photos, tmp_path / "copy") / "images/3.jpg")
    with pytest.raises(SggError, match=message):
        extract(tmp_path / "copy", tmp_path / "store.h5")


@pytest.mark.slow
def test_sgdet_from_the_detectors_own_boxes_to_the_metrics(photos, tmp_path, command, one_device):
    dataset = shutil.copytree(photos, tmp_path / "dataset")
    names = json.loads(checkpoint_vocabulary(tmp_path).read_text())
    names["objects"][-len(OBJECTS) :] = OBJECTS[::-1]
    write_dataset(tmp_path, **names)
    flags = (
        "--extractor",
        DETECTOR / "model_final.pth",
        "--vocabulary",
        tmp_path / "vocabulary.json",
    )
    flags += "--detector=own", "--max-detections=10", "--training-pairs=8", "--only-detections"
    assert command("extract", "--dataset", dataset, "--out", tmp_path, *flags)[0] == 0
    with pytest.raises(SggError, match="serves only SGDet"):
        open_store(tmp_path)["test"]
    run = sgg_jax.train(tiny_config(tmp_path, {"task": "sgdet", "steps": 2}), tmp_path / "run")

    moved = dataset.rename(tmp_path / "moved")
    with pytest.raises(SggError, match="if the dataset has moved"):
        run.evaluate()
    result = run.evaluate(photos=moved, save_predictions=tmp_path / "graphs.jsonl")
    assert list(result.objects) == ["mAP@0.5"]
    saved = {line["image_id"]: line for line in read_lines(tmp_path / "graphs.jsonl")}[2000]
    [graph] = sgg_jax.predict_photos(run, moved / "images/2000.jpg", max_detections=10, top_k=100)
    assert len(graph["triples"]) == 90 and graph["labels"] == saved["labels"]
    np.testing.assert_allclose(graph["boxes"], saved["boxes"], atol=1e-3)
    assert graph["triples"][0][3] == pytest.approx(saved["triples"][0][3], rel=0.02)

    # A PredCls model reads the detector's labels, so it gets only the boxes of its own classes.
    given_labels = replace(run, config=msgspec.structs.replace(run.config, task="predcls"))
    photo = read_photo(moved / "images/2000.jpg")
    image_features = run.inputs.extractor.image_features(
        run.examples(photos=moved)[0].scene,
        photo,
        run.inputs.extractor.detector("own", 10),
    )
    known = image_features.detect().scene
    [graph] = sgg_jax.predict_photos(
        given_labels, moved / "images/2000.jpg", max_detections=10, top_k=100
    )
    assert graph["boxes"] == known.boxes[known.labels > 0].tolist() != known.boxes.tolist()


@pytest.fixture(scope="module")
def uncertain(sampled, tmp_path_factory):
    """A PredCls run with PUM, moved away from its store."""
    folder = tmp_path_factory.mktemp("uncertain")
    store = shutil.copy(sampled, folder / "store.h5")
    sgg_jax.train(tiny_config(store, {"pum.samples": 1}, "dist_pum:small"), folder / "run")
    store.unlink()
    return sgg_jax.load_run((folder / "run").rename(folder / "moved"))


def test_a_moved_run_predicts_from_photos_what_it_does_from_the_store(uncertain, photos, sampled):
    files = [photos / record["file"] for record in read_lines(photos / "test.jsonl")]
    graphs = sgg_jax.predict_photos(uncertain, files, boxes=photos / "test.jsonl", top_k=100)
    for graph, example in zip(graphs, uncertain.examples(data=sampled), strict=True):
        assert uncertain.predict(example).items() <= graph.items()
        subject, predicate, object_, score = graph["triples"][0]
        named = [graph["labels"][subject], predicate, graph["labels"][object_], score]
        assert graph["named_triples"][0] == named


def test_boxes_are_in_the_pixels_of_the_photo_given(uncertain, photos, tmp_path):
    [record, *_] = read_lines(photos / "test.jsonl")
    Image.open(photos / record["file"]).resize((1280, 960)).save(tmp_path / "2000.jpg")
    [graph] = sgg_jax.predict_photos(uncertain, tmp_path, boxes=[record])
    assert (graph["width"], graph["boxes"]) == (1280, (2 * np.array(record["boxes"])).tolist())


def test_the_command_writes_graphs_readings_and_pictures(uncertain, photos, tmp_path, command):
    [record, *_] = read_lines(photos / "test.jsonl")
    for name in ("a/x.jpg", "b/x.jpg", "none.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(photos / record["file"], tmp_path / name)
    count, own = len(record["boxes"]), {key: record[key] for key in ("boxes", "labels")}
    lines = [{**own, "file": "a/x.jpg"}, {**own, "file": "b\\x.jpg", "scores": [0.5] * count}]
    write_lines(tmp_path / "b.jsonl", [*lines, {"image_id": "none", "boxes": [], "labels": []}])
    flags = uncertain.path, tmp_path, "--boxes", tmp_path / "b.jsonl", "--out", tmp_path
    status, out, _ = command("predict", *flags, "--seeds=0,1,2,3", "--top-k=100")
    assert status == 0 and "none.jpg: no relation" in out

    sure, unsure, empty = read_lines(tmp_path / "graphs.jsonl")
    assert (empty["triples"], unsure["box_scores"]) == ([], [0.5] * count)
    assert np.shape(sure["readings"]) == (4, count * (count - 1))
    assert len(set(map(tuple, sure["readings"]))) > 1
    assert len(list(tmp_path.glob("*.graph.png"))) == 3
    assert "already exists" in command("predict", *flags)[2]
    assert command("predict", *flags, "--overwrite", "--draw=0")[0] == 0
    clean, _, _ = read_lines(tmp_path / "graphs.jsonl")
    assert len(clean["alternatives"]) == len(clean["triples"]) and any(clean["alternatives"])
    for triple, others in zip(clean["triples"], clean["alternatives"], strict=True):
        assert triple[1] not in dict(others) and sum(dict(others).values()) <= 1

    (tmp_path / "none.jpg").write_bytes((tmp_path / "none.jpg").read_bytes()[:-200])
    status, _, errors = command("predict", *flags, "--overwrite", "--draw=0")
    assert status == 1 and "none.jpg: not a readable photo" in errors
    assert len(read_lines(tmp_path / "graphs.jsonl")) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"file": "other.jpg"}, "2000.jpg: boxes has no `file` or `image_id` that names it"),
        ({"labels": None}, r"boxes\[0\]: has no `labels`"),
        ({"scores": [1]}, "boxes but 1 scores"),
        ({"width": 480, "height": 640}, "displayed at 640 × 480"),
    ],
)
def test_boxes_that_do_not_suit_the_photo_are_refused(uncertain, photos, change, message):
    [record, *_] = read_lines(photos / "test.jsonl")
    with pytest.raises(SggError, match=message):
        next(sgg_jax.predict_photos(uncertain, photos / record["file"], boxes=[record | change]))


def test_a_picture_keeps_names_as_text_and_its_labels_apart(photos):
    labels = [r"$\frac{a$", *["man"] * 5]
    graph = {
        "file": photos / "images/0.jpg", "width": 640, "height": 480, "labels": labels,
        "boxes": [[5 + 90 * n, 5, 90 + 90 * n, 40 + 70 * n] for n in range(6)],
        "triples": [[s, "near", o, 0.5] for s in range(6) for o in range(6) if s != o],
    }  # fmt: skip
    figure = sgg_jax.draw_graph(graph)
    figure.draw_without_rendering()
    texts = [text for axes in figure.axes for text in axes.texts if text.get_text()]
    shown = [text.get_text() for text in texts]  # a name is on its box, and on one node
    assert [shown.count(text) for text in (labels[0], "man 2", "near  0.50")] == [2, 2, 15]
    extents = [text.get_window_extent() for text in texts]
    assert all(extent.count_overlaps(extents) == 1 for extent in extents)


def test_a_store_of_other_weights_is_refused(uncertain, photos, tmp_path):
    store = sgg_jax.extract_store(photos, tiny_resnet(tmp_path, seed=1), tmp_path)
    with pytest.raises(SggError, match=r"has resnet features of weights .* --extractor .*moved"):
        uncertain.evaluate(data=store)
    assert (
        uncertain.features
        == open_store(sgg_jax.extract_store(photos, uncertain.path, tmp_path, overwrite=True)).spec
    )
