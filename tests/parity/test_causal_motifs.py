"""Causal Motifs against the PyTorch reference, through the product's own importer."""

import functools
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from sgg_jax.data.batch import Item, pack
from sgg_jax.data.packing import Shape
from sgg_jax.data.pairs import Pairs
from sgg_jax.data.scenes import Example, Features, Scene, pair_rows
from sgg_jax.devices import Devices, total
from sgg_jax.errors import SggError
from sgg_jax.evaluation.inference import read_outputs
from sgg_jax.models.importing import import_predictor
from sgg_jax.settings import Effect
from sgg_jax.training.step import objective

GOLDEN = Path(os.environ.get("SGG_GOLDEN") or Path(__file__).parent / "golden")
MODELS = GOLDEN / "models" if (GOLDEN / "models").is_dir() else GOLDEN
FILES = {"sum": "sum", "gate": "gate", "dist": "dist", "mfb_gate": "mfb"}
LOSSES = {
    "predicate": "predicate",
    "object": "object",
    "auxiliary_ctx": "auxiliary_context",
    "auxiliary_vis": "auxiliary_visual",
    "auxiliary_frq": "auxiliary_frequency",
}
every_model = pytest.mark.parametrize(
    ("fusion", "task"), [(fusion, task) for fusion in FILES for task in ("predcls", "sgcls")]
)


def assert_matches(actual, expected):
    """Within 1e-4, absolute or relative."""
    assert np.shape(actual) == np.shape(expected)
    error = np.abs(np.asarray(actual) - expected) / np.maximum(np.abs(expected), 1)
    assert error.max() <= 1e-4


def under(tensors, prefix):
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


@functools.cache
def golden(fusion):
    return load_file(MODELS / f"causal-motifs-{FILES[fusion]}.safetensors")


@functools.cache
def items():
    inputs = load_file(MODELS / "inputs.safetensors")
    found = []
    for index in sorted({int(key.split(".")[0]) for key in inputs}):
        image = under(inputs, f"{index}.")
        scene = Scene(index, *image["size"], image["boxes"], image["labels"], np.empty((0, 3), int))
        union = image["union_features"][np.argsort(pair_rows(image["pairs"], len(scene.boxes)))]
        features = Features(image["roi_features"], union, image["detector_logits"])
        found.append(
            Item(index, Example(scene, features), Pairs(image["pairs"], image["predicates"]))
        )
    return found


def load(fusion, task):
    """The imported model, and all images as one batch with padding of every kind."""
    imported = import_predictor(
        under(golden(fusion), "state."), task=task, fusion=fusion, dropout=0.0
    )
    objects = sum(len(item.example.scene.boxes) for item in items())
    pairs = sum(len(item.pairs.boxes) for item in items())
    shape = Shape(len(items()) + 1, objects + 3, pairs + 5, pairs + 2)
    return imported, pack([items()], shape, imported.spec, imported.model.classes, np.float32)


ONE_DEVICE = Devices(jax.devices()[:1])


@every_model
def test_logits_under_every_effect(fusion, task):
    imported, batch = load(fusion, task)

    def run(variables, batch):
        effects = ("none", "tde", "nie", "te")
        outputs = {e: imported.model.apply(variables, batch, effect=Effect(e)) for e in effects}
        return outputs, read_outputs(outputs["tde"], batch)

    result = ONE_DEVICE.map_shards(run)(imported.variables, batch)
    outputs, reading = jax.tree.map(lambda array: np.asarray(array)[0], result)
    objects = pairs = slice(0, 0)
    for index, (scene, _), chosen in items():
        objects = slice(objects.stop, objects.stop + len(scene.boxes))
        pairs = slice(pairs.stop, pairs.stop + len(chosen.boxes))
        expected = under(golden(fusion), f"{task}.{index}.")
        for effect, output in outputs.items():
            assert_matches(output.predicate_logits[pairs], expected[f"predicate_logits.{effect}"])
            if task == "sgcls":
                assert_matches(output.object_logits[objects], expected["object_logits"])
        if task == "sgcls":
            assert reading.labels[objects].tolist() == expected["labels"].tolist()
            assert_matches(reading.object_scores[objects], expected["scores"])


@every_model
def test_losses_and_gradient(fusion, task):
    imported, batch = load(fusion, task)

    def run(variables, batch):
        def loss(features):
            changed = batch._replace(roi_features=features)
            return objective(imported.model, variables, changed, jax.random.key(0))

        gradient, (shares, _) = jax.grad(loss, has_aux=True)(batch.roi_features)
        return gradient, total(shares)

    gradient, losses = ONE_DEVICE.map_shards(run)(imported.variables, batch)
    expected = under(golden(fusion), f"{task}.train.loss.")
    if task == "predcls":
        assert expected.pop("object") == 0
    assert set(losses) == {LOSSES[name] for name in expected}
    for name, value in expected.items():
        assert_matches(losses[LOSSES[name]][0], value)

    wanted = golden(fusion)[f"{task}.train.grad_roi_features"]
    real, padding = np.split(np.asarray(gradient)[0], [len(wanted)])
    # Scaled, because an absolute 1e-4 would be loose for a gradient this small.
    scale = min(np.abs(wanted).max(), 1)
    assert_matches(real / scale, wanted / scale)
    assert not padding.any()


def test_a_missing_weight_is_an_error():
    with pytest.raises(SggError, match=r"lacks the weight 'ctx_gate_fc.weight'"):
        import_predictor(under(golden("sum"), "state."), task="predcls", fusion="gate")


def test_an_unused_weight_is_an_error():
    with pytest.raises(SggError, match=r"no use for the weights ctx_gate_fc.bias"):
        import_predictor(under(golden("gate"), "state."), task="sgcls", fusion="sum")
