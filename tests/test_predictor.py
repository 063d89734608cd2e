"""Text labels, training a whole predictor and exporting it, on narrow pretrained models."""

import jax
import numpy as np
import pytest
from helpers import OBJECTS, PREDICATES, assert_matches, random_records, tiny_config, write_dataset
from PIL import Image

import sgg_jax
from sgg_jax import SggError
from sgg_jax.features.names import NameEncoder
from sgg_jax.inference.export import photo_to_graph
from sgg_jax.inference.tiles import tiles_of
from sgg_jax.models.label_tables import NAMES

pytestmark = pytest.mark.usefixtures("only_one_device", "tiny_hub")
SCENE = {"width": 640, "height": 480, "boxes": [[0, 0, 90, 90], [50, 20, 300, 200]]}


def test_a_label_counts_only_through_the_text_of_its_name(store, tmp_path):
    run = sgg_jax.train(tiny_config(store, {"steps": 10}, "photos"), tmp_path / "run")
    for vectors in jax.tree.leaves(run.state[NAMES]):
        assert_matches(vectors, NameEncoder()(OBJECTS))

    def scores(run, *labels):
        return run.scores(SCENE | {"labels": labels}).predicate_scores

    wider = run.with_objects(["Cat", "yak"])
    assert_matches(scores(wider, "Cat", "man"), scores(run, "cat", "man"))
    assert np.abs(scores(wider, "yak", "man") - scores(run, "cat", "man")).max() > 1e-3
    records = [r | {"labels": ["yak"] * len(r["boxes"])} for r in random_records(3, seed=9)]
    other = write_dataset(tmp_path / "other", ["yak"], test=records)
    assert run.evaluate(data=sgg_jax.extract_store(other, "layout", other)).metrics["ngR@100"] > 0
    with pytest.raises(SggError, match="saved or imported weights, which cannot be resumed"):
        sgg_jax.train(tiny_config(store, name="photos"), run.save(tmp_path / "saved"))


def assert_exports_its_graph(run, photo, **options):
    graph = sgg_jax.Predictor(run, **options)(photo)
    function, size = photo_to_graph(run, **options)
    found = jax.device_get(
        jax.jit(function)(np.asarray(photo.resize(size)), np.float32(photo.size))
    )
    triples, ends = found["triples"][found["triple_mask"]], [t[:3:2] for t in graph["triples"]]
    assert [PREDICATES[p] for p in triples[:, 1]] == [t[1] for t in graph["triples"]] != []
    assert found["box_mask"].sum() == len(graph["boxes"])
    np.testing.assert_allclose(
        found["boxes"][triples[:, ::2]], np.array(graph["boxes"])[ends], atol=0.01
    )
    np.testing.assert_allclose(
        found["scores"][found["triple_mask"]], [t[3] for t in graph["triples"]], rtol=2e-3
    )


@pytest.mark.slow
def test_a_predictor_trains_finds_any_name_tiles_and_exports(
    dataset, photos, tmp_path, monkeypatch, compilations
):
    # Random weights find no true box, so every third relation counts as annotated.
    monkeypatch.setattr(
        "sgg_jax.training.calibrating.hits", lambda _, g: np.arange(len(g.scores)) % 3 == 0
    )
    run = sgg_jax.train_predictor(dataset, photos, tmp_path / "run", tiny_config("", name="photos"))
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert str(tmp_path) not in (run.path / "config.json").read_text()
    photo, predictor = Image.open(photos / "images/2000.jpg"), sgg_jax.Predictor(run)
    assert predictor(photo)["calibrated"]
    compilations.clear()
    panorama = photo.resize((3000, 400))
    assert np.max(predictor(panorama)["boxes"]) <= 3000 and not compilations
    ranked = sgg_jax.Predictor(run, top_k=1)
    *_, last = tiles_of(panorama.size)
    alone = np.array(ranked(panorama.crop(last.window))["boxes"]) + last.window[:2] * 2
    np.testing.assert_allclose(ranked(panorama)["boxes"][-len(alone) :], alone, atol=0.01)
    assert set(sgg_jax.Predictor(run, objects="yak, Cat")(photo)["labels"]) <= {"yak", "Cat"}
    assert_exports_its_graph(run, photo)
    assert_exports_its_graph(run, photo, objects="yak,cat", min_score=0)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
def test_a_run_on_the_default_features_exports(photos, tmp_path, task):
    store = sgg_jax.extract_store(
        photos, "owlvit+dinov2", tmp_path, detector="own", precision="float32"
    )
    changes = {"task": task, "steps": 2}
    if task == "predcls":
        changes |= {"adjustment.enabled": True, "adjustment.strength": 0.5}
        changes |= {"adjustment.usual_boxes": 8}
    run = sgg_jax.train(tiny_config(store, changes), tmp_path / "run")
    assert_exports_its_graph(run, Image.open(photos / "images/2000.jpg"))


@pytest.mark.slow
def test_a_resnet_run_is_compiled_for_every_size_by_its_first_call(photos, tmp_path, compilations):
    store = sgg_jax.extract_store(photos, photos / "resnet.safetensors", tmp_path)
    predictor = sgg_jax.Predictor(sgg_jax.train(tiny_config(store, {"steps": 2}), tmp_path / "run"))
    for number, size in enumerate([(640, 480), (500, 500), (300, 460), (700, 400), (90, 500)]):
        boxes = [[n, n, n + 20, 2 * n + 20] for n in range(2 + 12 * number)]
        predictor(Image.new("RGB", size), {"boxes": boxes, "labels": ["Cat"] * len(boxes)})
        assert bool(compilations) == (number == 0)
        compilations.clear()
    with pytest.raises(SggError, match="only a run on layout or frozen OWL-ViT"):
        sgg_jax.export(predictor.run, tmp_path / "model")
