"""Empty, crowded and broken scenes, and classes that training never saw."""

import tracemalloc

import h5py
import jax
import numpy as np
import pytest
from helpers import (
    OBJECTS,
    PREDICATES,
    SHIPPED,
    edited_store,
    random_records,
    read_lines,
    tiny_config,
    write_dataset,
    write_lines,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import sgg_jax
from sgg_jax import SggError
from sgg_jax._internal.devices import Devices
from sgg_jax.config.loading import overridden
from sgg_jax.data.dataset import MAX_BOXES
from sgg_jax.data.scenes import Scene, check_finite
from sgg_jax.evaluation import matching, metrics

pytestmark = pytest.mark.usefixtures("only_one_device")
QUICK = ("dist_pum", "sgcls")


def store_with_detections(folder, objects=OBJECTS, predicates=PREDICATES, **splits):
    write_dataset(folder, objects, predicates, **splits)
    found = [{**r, "scores": [0.9] * len(r["boxes"])} for rs in splits.values() for r in rs]
    detections = write_lines(folder / "detections.jsonl", found)
    return sgg_jax.extract_store(folder, "layout", folder, detections=detections)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        pytest.param(name, task, marks=() if (name, task) == QUICK else pytest.mark.slow)
        for name, task in [
            *((name, "sgcls") for name in SHIPPED if name != "freq"),
            *((name, "sgdet") for name in ("dist", "best", "imp", "kern", "rescagcn", "vctree")),
        ]
    ],
)
@pytest.mark.slow
def test_lone_boxes_and_unseen_classes_are_finite_and_no_annotation_reaches_a_prediction(
    name, task, tmp_path
):
    """Most batches have no pair on either device, and one has a pair on only one."""
    lone = [{**r, "relations": [[0, "near", 0]]} for r in random_records(5, 0, 1, 1)]
    none, one, three = (random_records(1, 2 + n, n, n)[0] for n in (0, 1, 3))
    three |= {"labels": ["zebra", "cat", "dog"], "relations": [[0, "biting", 1], [1, "near", 2]]}
    store = store_with_detections(
        tmp_path, [*OBJECTS, "zebra"], [*PREDICATES, "biting"],
        train=[*lone, *random_records(1, 1, 3, 3)], test=[none, one, three],
    )  # fmt: skip
    changes = {"task": task, "steps": 3, "batch_size": 2}
    changes |= {"adjustment.strength": 0.5} if name == "mlp" else {}
    changes |= {"reinforcement.steps": 3, "reinforcement.batch_size": 2} if "hl" in name else {}
    config = tiny_config(store, changes, f"{name}:small")
    run = sgg_jax.train(config, tmp_path / "run", Devices(jax.devices("cpu")[:2]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.variables))

    graphs = [run.predict(example) for example in run.examples()]
    assert [len(graph["triples"]) for graph in graphs] == [0, 0, 6]
    assert [len(graph["boxes"]) for graph in graphs] == [0, 1, 3]
    scene, features = example = run.examples()[2]
    other = Scene(**vars(scene) | {"labels": scene.labels[::-1], "relations": scene.relations[:1]})
    assert run.predict(example._replace(scene=other, features=features)) == graphs[2]

    three["labels"] = ["yak"] * 3
    unknown = store_with_detections(tmp_path / "unknown", ["yak"], ["biting", "near"], test=[three])
    result = run.evaluate(data=unknown)
    assert (result.images, result.metrics["ngR@100"]) == (1, 0)


@pytest.fixture(scope="module")
def freq(store, tmp_path_factory):
    config = overridden(sgg_jax.load_config("freq"), {"data": store})
    return sgg_jax.train(config, tmp_path_factory.mktemp("freq"))


def test_a_predicate_that_the_run_lacks_is_a_counted_miss(freq, tmp_path):
    [scene] = random_records(1, 0, 2, 2)
    relations = [[0, predicate, 1] for predicate in (*PREDICATES, "biting")]
    write_dataset(
        tmp_path, OBJECTS, ["biting", *PREDICATES], test=[scene | {"relations": relations}]
    )
    result = freq.evaluate(data=sgg_jax.extract_store(tmp_path, "layout", tmp_path))
    assert (result.metrics["ngR@20"], result.metrics["ngmR@20"]) == (75, 75)
    assert result.per_predicate["biting"].relations == 1


@pytest.mark.slow
def test_a_scene_at_the_limit_keeps_every_pair(run, tmp_path):
    [scene] = random_records(1, 0, MAX_BOXES, MAX_BOXES)
    graph = run.predict(scene, top_k=10**6)
    assert len({(s, o) for s, _, o, _ in graph["triples"]}) == MAX_BOXES * (MAX_BOXES - 1)
    last = [row[:3] for row in graph["triples"] if min(row[0], row[2]) >= MAX_BOXES - 2]
    store = store_with_detections(tmp_path, test=[scene | {"relations": last}])
    assert run.evaluate(data=store).metrics["A@20"] == 100
    with h5py.File(store) as file:
        assert len(file["test/detections/boxes"]) == MAX_BOXES


def peak_memory(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_crowd_of_one_class_is_matched_in_little_memory(tmp_path):
    boxes = [[20 * n, 0, 20 * n + 9, 9] for n in range(40)]
    pairs = [[s, "near", o] for s in range(40) for o in range(40) if s != o]
    scene = {"image_id": 0, "width": 999, "height": 9, "boxes": boxes, "labels": ["car"] * 40}
    truth = write_lines(tmp_path / "truth.jsonl", [scene | {"relations": pairs * 8}])
    triples = [[*pair, -rank] for rank, pair in enumerate(pairs)]
    found = write_lines(tmp_path / "found.jsonl", [scene | {"triples": triples}])
    result, peak = peak_memory(lambda: sgg_jax.evaluate_predictions(found, truth, "predcls"))
    assert result.metrics["R@100"] == pytest.approx(100 * 100 / len(pairs))
    assert peak < 50e6 and 100 * 8 * len(pairs) > 10 * matching._MATCHES_AT_ONCE


def test_the_largest_vocabulary_is_scored(tmp_path):
    names = [str(number) for number in range(300_000)]
    scene = random_records(1, 0, 2, 2)[0] | {"labels": names[-2:], "relations": [[0, "99999", 1]]}
    scenes = [
        scene | {"image_id": n, "triples": [[0, "99999", 1, 1]] * (n % 2)} for n in range(2000)
    ]
    path = write_dataset(tmp_path, names, names[:100_000], test=scenes) / "test.jsonl"
    assert sgg_jax.evaluate_predictions(path, path, "sgdet").metrics["R@20"] == 50
    with pytest.raises(SggError, match="unknown task 'SGDet'"):
        sgg_jax.evaluate_predictions(*[write_lines(tmp_path / "one", scenes[:1])] * 2, "SGDet")


@pytest.mark.slow
def test_a_runs_evaluation_streams_its_predictions(freq, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "TRIPLES_PER_BATCH", 2000)

    def peak(images):
        folder = write_dataset(tmp_path / str(images), test=random_records(images, 0, 12, 12))
        options = {"data": sgg_jax.extract_store(folder, "layout", folder), "batch_size": 8}
        freq.evaluate(**options)  # compiles
        _, most = peak_memory(lambda: freq.evaluate(save_predictions=folder / "p.jsonl", **options))
        assert len(read_lines(folder / "p.jsonl")) == images
        return most

    # An image's features take 33 KB, and its scores 2 KB.
    assert peak(1000) - peak(100) < 900 * 1500


@given(arrays(st.sampled_from([np.float16, np.float32]), (6, 2)))
def test_the_first_scene_with_a_value_that_is_not_finite_is_named(rows):
    scenes = [Scene(name, 9, 9, *[np.empty(0)] * 3) for name in "abc"]
    owners = np.array(list("aacccc"))[~np.isfinite(rows).all(axis=1)]
    if len(owners):
        with pytest.raises(SggError, match=f"image '{owners[0]}': its roi features"):
            check_finite("roi", rows, [2, 0, 4], scenes)
    else:
        assert check_finite("roi", rows, [2, 0, 4], scenes) is None


@pytest.mark.parametrize(("key", "value"), [("roi", np.nan), ("roi", np.inf), ("union", -np.inf)])
def test_broken_features_in_a_store_are_named(key, value, run, store, tmp_path):
    def break_last(file):
        for split in ("train", "test"):
            file[split][key][-1, -1] = value

    broken = edited_store(store, tmp_path / "broken.h5", break_last)
    with pytest.raises(SggError, match=f"broken.h5, train split: image 47: its {key} features"):
        sgg_jax.train(tiny_config(broken), tmp_path / "run")
    with pytest.raises(SggError, match=f"broken.h5, test split: image 2011: its {key} features"):
        run.evaluate(data=broken)
    with pytest.raises(SggError, match=f"image 2011: its {key} features"):
        run.predict(run.examples(data=broken)[-1])
