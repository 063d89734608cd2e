"""Users' own features: from files and from Python, into a store, and into a prediction."""

import base64
import pickle

import numpy as np
import pytest
from helpers import OBJECTS, random_records, tiny_config, write_dataset

import sgg_jax
from sgg_jax import SggError
from sgg_jax.data.scenes import ordered_pairs
from sgg_jax.data.store.opening import open_store
from sgg_jax.features import layout

pytestmark = pytest.mark.usefixtures("only_one_device")
SPLITS = {
    "train": random_records(24, 0, fewest=0, most=5),
    "val": random_records(4, 1, 3, 5),
    "test": random_records(6, 2, 3, 5),
}
SCENES = [scene for scenes in SPLITS.values() for scene in scenes]
ONE = SPLITS["test"][0]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data", **SPLITS)
    (tmp_path / "mine").mkdir()


def arrays(scene, keys=("roi", "union", "logits")):
    """`roi` gives the label away, so that a model can be seen to read it."""
    random, count = np.random.default_rng(scene["image_id"]), len(scene["boxes"])
    labels = np.eye(7)[[OBJECTS.index(name) for name in scene["labels"]]]
    made = {
        "roi": 3 * labels + random.normal(0, 0.1, (count, 7)),
        "union": random.normal(size=(count * (count - 1), 3)),
        "logits": random.normal(size=(count, len(OBJECTS) + 1)),
    }
    return {key: np.float32(made[key]) for key in keys}


def save(make=arrays):
    for scene in (scene for scene in SCENES if scene["boxes"]):
        np.savez(f"mine/{scene['image_id']}.npz", **make(scene))


def stored(path, detections=False):
    store = open_store(path, detections)
    return [example for split in SPLITS for example in store[split]]


@pytest.mark.parametrize("source", ["command", "function", "iterable"])
def test_each_way_in_stores_the_given_arrays(source, command):
    save()
    if source == "command":
        assert command("extract", "--dataset=data", "--features=mine", "--out=s.h5")[0] == 0
    else:
        sgg_jax.store_features(
            "data", arrays if source == "function" else map(arrays, SCENES), "s.h5"
        )
    for scene, (_, features) in zip(SCENES, stored("s.h5"), strict=True):
        np.testing.assert_equal(features[:3], tuple(map(np.float16, arrays(scene).values())))


def test_other_shapes_that_mean_the_same():
    def as_people_save(scene):
        own, count = arrays(scene), len(scene["boxes"])
        square = np.full((count, count, 3), np.nan)
        square[*ordered_pairs(count).T] = own["union"]
        extras = {"boxes": np.add(scene["boxes"], 0.4), "info": np.array({"pickled": True})}
        return {"x": own["roi"], "union": square, "logits": own["logits"][:, 1:], **extras}

    save(as_people_save)
    for scene, (_, found) in zip(
        SCENES, stored(sgg_jax.store_features("data", "mine", "s")), strict=True
    ):
        roi, union, logits = map(np.float16, arrays(scene).values())
        np.testing.assert_equal((*found[:2], found[2][:, 1:]), (roi, union, logits[:, 1:]))
        assert (found.detector_logits[:, 0] < found.detector_logits[:, 1:].min(axis=1) - 9).all()


def trained_imp(store, task):
    changes = {"task": task, "steps": 60, "validation.every": 60, "optimizer.rate_per_image": 3e-3}
    return sgg_jax.train(tiny_config(store, changes, "imp:small"), "run")


@pytest.mark.slow
def test_without_unions_a_model_gets_geometry_and_predicts_from_arrays(command):
    store = sgg_jax.store_features("data", lambda scene: arrays(scene)["roi"], "s.h5")
    run = trained_imp(store, "sgcls")
    assert run.evaluate().objects["accuracy"] > 80
    example = run.examples()[0]
    geometry = layout.extract([example.scene]).union
    np.testing.assert_array_equal(example.features.union, np.float16(geometry))

    scene = {key: ONE[key] for key in ("width", "height", "boxes")} | arrays(ONE, ["roi"])
    np.testing.assert_allclose(run.scores(scene)[4], run.scores(example)[4], atol=5e-3)
    assert run.predict(scene)["labels"] == run.predict(example)["labels"]
    for change, cause in [
        ({"roi": None}, "has no `roi`"),
        ({"roi": scene["roi"][:, :6]}, r"shape \(\d, 6\), but needs \(\d, 7\)"),
        (arrays(ONE, ["union"]), "`union`, which would be ignored"),
    ]:
        with pytest.raises(SggError, match=cause):
            run.predict(scene | change)
    wider = sgg_jax.store_features("data", lambda scene: np.ones((len(scene["boxes"]), 9)), "w.h5")
    with pytest.raises(SggError, match=r"has user .*\(9 a box.* the run needs .*\(7 a box"):
        run.evaluate(data=wider)
    with pytest.raises(SggError, match="cannot compute from a photo"):
        sgg_jax.predict_photos(run, __file__)


def test_arrays_are_refused_by_a_run_that_computes_its_own(run):
    with pytest.raises(SggError, match="`roi` would be ignored"):
        run.predict(ONE | arrays(ONE, ["roi"]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a: a | {"roi": a["roi"][1:]}, r"npz: `roi` has shape .* a row for each box"),
        (lambda a: a | {"roi": a["roi"][:, 1:]}, r"npz: `roi` has shape \(\d, 6\), but needs"),
        (lambda a: a | {"union": a["union"][::2]}, r"npz: `union` .* each ordered pair"),
        (lambda a: a | {"logits": a["logits"][:, 2:]}, r"npz: `logits` .* for each class"),
        (lambda a: a | {"roi": np.full(a["roi"].shape, "a")}, "npz: `roi` is not an array of"),
        (lambda a: a | {"roi": a["roi"] * 1e9}, "image 2000: its roi features hold NaN, or"),
        (lambda a: a | {"roi": np.array([None])}, "npz: not an .npz file of plain arrays"),
        (lambda a: {"roi": a["roi"]}, "2000.npz: has no `union`; it has roi"),
        (lambda a: a | {"boxes": ONE["boxes"][::-1]}, "has no `boxes`, but other files have"),
        (None, "has no file IMAGE_ID.npz for 1 images, such as 2000"),
    ],
)
def test_a_wrong_file_is_named_and_can_be_mended(change, cause, tmp_path):
    save()
    (tmp_path / "mine/2000.npz").unlink()
    if change:
        np.savez("mine/2000.npz", **change(arrays(ONE)))
    with pytest.raises(SggError, match=cause):
        sgg_jax.store_features("data", "mine", "s.h5")
    save()
    found = stored(sgg_jax.store_features("data", "mine", "s.h5"))[SCENES.index(ONE)]
    np.testing.assert_array_equal(found.features.roi, np.float16(arrays(ONE)["roi"]))


def test_a_pickle_is_never_loaded(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, ("ran", "w")

    save()
    (tmp_path / "mine/2000.npz").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(SggError, match=r"2000\.npz: not an \.npz file"):
        sgg_jax.store_features("data", "mine", "s.h5")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        (SCENES[:-1], "the features end here"),
        ([*SCENES, ONE], "go on after the dataset's 34 scenes"),
        ([*SCENES[:-2], *SCENES[:-3:-1]], "are for image 2005, where 2004 is next"),
    ],
)
def test_an_iterable_that_is_out_of_step_leaves_nothing(items, cause, tmp_path):
    features = (arrays(scene) | {"image_id": scene["image_id"]} for scene in items)
    with pytest.raises(SggError, match=cause):
        sgg_jax.store_features("data", features, "s.h5")
    assert not list(tmp_path.glob("s.h5*"))


def test_a_function_resumes_unless_it_has_changed():
    asked = []

    def compute(scene, fails_at=None, scale=1):
        asked.append(scene["image_id"])
        if scene["image_id"] == fails_at:
            raise KeyboardInterrupt
        return arrays(scene) | {"union": scale * arrays(scene)["union"]}

    with pytest.raises(KeyboardInterrupt):
        sgg_jax.store_features("data", lambda scene: compute(scene, fails_at=2003), "s.h5")
    with pytest.raises(SggError, match="unfinished work with other data"):
        sgg_jax.store_features("data", lambda scene: compute(scene, scale=2), "s.h5")
    asked.clear()
    assert len(stored(sgg_jax.store_features("data", compute, "s.h5"))) == len(SCENES)
    assert asked[1:] == list(range(2000, 2006))


def test_two_splits_with_one_id_need_a_file_each(tmp_path):
    scenes = {
        name: [scene | {"image_id": 1}] for name, scene in (("train", SCENES[-1]), ("test", ONE))
    }
    write_dataset(tmp_path / "same", **scenes)
    np.savez("mine/1.npz", **arrays(ONE))
    with pytest.raises(SggError, match="would serve both image 1 of train and image 1 of test"):
        sgg_jax.store_features("same", "mine", "s.h5")
    (tmp_path / "mine/train").mkdir()
    np.savez("mine/train/1.npz", **arrays(SCENES[-1]))
    store = open_store(sgg_jax.store_features("same", "mine", "s.h5"))
    np.testing.assert_array_equal(store["train"][0][1].roi, np.float16(arrays(SCENES[-1])["roi"]))


def detections(scene, scale=1):
    """The true boxes backwards and a little off, after a stray one."""
    boxes = np.r_[[[1, 1, 30, 30]], np.reshape(scene["boxes"], (-1, 4))[::-1] + 1.5]
    roi = np.r_[np.zeros((1, 7)), arrays(scene)["roi"][::-1]]
    return np.float32(scale * boxes), np.float32(roi)


def write_bottom_up(kind, folder, scale=2, stated=2):
    lines = []
    for scene in SCENES:
        (boxes, roi), name = detections(scene, scale), scene["image_id"]
        width, height = stated * scene["width"], stated * scene["height"]
        coded = [base64.b64encode(array.tobytes()) for array in (boxes, roi)]
        if kind == "npz":
            about = {"image_w": width, "image_h": height, "num_bbox": len(roi), "info": {}}
            np.savez(folder / f"{name}.npz", x=roi, bbox=boxes, **about)
        elif kind == "tsv":
            lines.append([name, width, height, len(roi), *map(bytes.decode, coded)])
        else:  # LXMERT's columns, with bytes as Python 3's csv module writes them
            lines.append([name, height, width, "", "", "", "", len(roi), *coded])
    for shard in range(2) if lines else ():
        text = "".join("\t".join(map(str, line)) + "\r\n" for line in lines[shard::2])
        (folder / f"features.tsv.{shard}").write_text(text)


@pytest.mark.parametrize("kind", ["npz", "tsv", "lxmert"])
def test_bottom_up_features_are_detections_in_the_annotated_pixels(kind, tmp_path):
    write_bottom_up(kind, tmp_path / "mine")
    store = sgg_jax.store_features("data", "mine", "s.h5")
    for scene, (found, features) in zip(SCENES, stored(store, detections=True), strict=True):
        boxes, roi = detections(scene)
        np.testing.assert_allclose(found.boxes, boxes, atol=1.5)  # a box may be clipped
        np.testing.assert_array_equal(features.roi, np.float16(roi))
    with pytest.raises(SggError, match="serves only SGDet"):
        stored(store)


@pytest.mark.slow
def test_sgdet_learns_from_bottom_up_features_and_predicts_from_such_arrays(tmp_path):
    write_bottom_up("tsv", tmp_path / "mine")
    store = sgg_jax.store_features("data", "mine", "s.h5")
    run = trained_imp(store, "sgdet")
    assert run.evaluate().objects["mAP@0.5"] > 60
    boxes, roi = detections(ONE)
    graph = run.predict({"width": 640, "height": 480, "boxes": boxes, "roi": roi})
    assert graph["labels"] == run.predict(run.examples()[0])["labels"]
    with pytest.raises(SggError, match="FREQ in sgdet needs a detector's labels"):
        sgg_jax.train(tiny_config(store, {"task": "sgdet"}, "freq:small"), "freq")


def test_a_detectors_named_labels_and_scores_become_its_logits():
    def labelled(scene):
        boxes, roi = detections(scene)
        labels = ["hat", *scene["labels"][::-1]]
        return {"roi": roi, "boxes": boxes, "labels": labels, "scores": [0.8] * len(roi)}

    save(labelled)
    store = sgg_jax.store_features("data", "mine", "s.h5")
    logits = stored(store, detections=True)[SCENES.index(ONE)].features.detector_logits
    assert [OBJECTS[index - 1] for index in logits.argmax(axis=1)] == labelled(ONE)["labels"]
    np.testing.assert_allclose(np.exp(logits.max(axis=1)), 0.8, atol=1e-3)


def test_bottom_up_files_that_are_wrong_say_where(tmp_path):
    write_bottom_up("tsv", tmp_path / "mine", scale=1.6, stated=1)
    with pytest.raises(SggError, match=r"mine: its boxes seem to be .*1,024 pixels"):
        sgg_jax.store_features("data", "mine", "s.h5")
    write_bottom_up("tsv", tmp_path / "mine")
    whole = (file := tmp_path / "mine/features.tsv.1").read_bytes()
    for end, cause in ((-9, "17: its features are not"), (whole.rfind(b"\t"), "17: has 5 columns")):
        file.write_bytes(whole[:end])
        with pytest.raises(SggError, match=rf"features.tsv.1:{cause}"):
            sgg_jax.store_features("data", "mine", "s.h5", overwrite=True)
