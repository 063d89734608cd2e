"""Every model against the PyTorch reference, through the product's own importer."""

import functools
import re

import jax
import numpy as np
import pytest
from helpers import GOLDEN, assert_matches, total_loss, under
from safetensors.numpy import load_file

from sgg_jax._internal.devices import Devices, total
from sgg_jax.config.schema import Effect
from sgg_jax.data.batch import Item, pack
from sgg_jax.data.packing import Shape
from sgg_jax.data.pairs import Pairs
from sgg_jax.data.scenes import Example, Features, Scene, pair_rows
from sgg_jax.errors import SggError
from sgg_jax.interop.predictor import import_predictor
from sgg_jax.models.labelling import final_objects

MODELS = GOLDEN / "models" if (GOLDEN / "models").is_dir() else GOLDEN
# What each file's tensors do not say.
FILES = {
    "causal-motifs-sum": {"fusion": "sum"},
    "causal-motifs-gate": {"fusion": "gate"},
    "causal-motifs-dist": {"fusion": "dist"},
    "causal-motifs-mfb": {"fusion": "mfb_gate"},
    "causal-vctree-sum": {"fusion": "sum"},
    "causal-vtranse-gate": {"fusion": "gate"},
    "imp": {},
    "motifs": {},
    "transformer": {"heads": 2},
    "vctree": {},
    "penet": {},
}
LOSSES = {
    "predicate": "predicate",
    "object": "object",
    "binary_loss": "tree",
    "auxiliary_ctx": "auxiliary_context",
    "auxiliary_vis": "auxiliary_visual",
    "auxiliary_frq": "auxiliary_frequency",
    "l21_loss": "prototype_angle",
    "dist_loss2": "prototype_distance",
    "loss_dis": "pair_distance",
}


def folder_of(name):
    """PE-Net has inputs of its own, because one of its losses needs over ten predicates."""
    return GOLDEN / "penet" if name == "penet" else MODELS


@functools.cache
def golden(name):
    if not folder_of(name).is_dir():
        pytest.skip("this set of reference outputs does not have the model")
    return load_file(folder_of(name) / f"{name}.safetensors")


@functools.cache
def items(name, task):
    inputs = load_file(folder_of(name) / "inputs.safetensors")
    found = []
    for index in sorted({int(key.split(".")[0]) for key in inputs}):
        image = under(inputs, f"{index}.")
        scene = Scene(index, *image["size"], image["boxes"], image["labels"], np.empty((0, 3), int))
        union = image["union_features"][np.argsort(pair_rows(image["pairs"], len(scene.boxes)))]
        per_class = image["boxes_per_class"] if task == "sgdet" else None
        features = Features(image["roi_features"], union, image["detector_logits"], per_class)
        found.append(
            Item(index, Example(scene, features), Pairs(image["pairs"], image["predicates"]))
        )
    return found


def packed(imported, items):
    """All images as one batch, with padding of every kind."""
    objects = sum(len(item.example.scene.boxes) for item in items)
    pairs = sum(len(item.pairs.boxes) for item in items)
    shape = Shape(len(items) + 1, objects + 3, pairs + 5, pairs + 2)
    return pack([items], shape, imported.spec, imported.model.data.classes)


def load(name, task):
    drops = name in ("transformer", "penet") or (
        task != "predcls" and re.search("motifs|vctree", name)
    )
    settings = FILES[name] | ({"dropout": 0} if drops else {})
    imported = import_predictor(under(golden(name), "state."), task=task, **settings)
    return imported, packed(imported, items(name, task))


def on_one_device(function, variables, batch):
    result = Devices(jax.devices()[:1]).map_shards(function)(variables, batch)
    return jax.tree.map(lambda array: np.asarray(array)[0], result)


def test_no_file_is_left_out():
    assert {path.stem for path in MODELS.glob("*.safetensors")} == {*FILES, "inputs", "kern"} - {
        "penet"
    }


@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
@pytest.mark.parametrize("name", FILES)
def test_logits_under_every_effect_and_final_objects(name, task):
    imported, batch = load(name, task)
    effects = list(under(golden(name), f"{task}.0.predicate_logits."))
    assert len(effects) == (4 if "causal" in name else 1)

    def run(variables, batch):
        outputs = {e: imported.model.apply(variables, batch, effect=Effect(e)) for e in effects}
        logits = {e: (one.predicate_logits, one.object_logits) for e, one in outputs.items()}
        return logits, final_objects(imported.model.data, outputs["none"].object_logits, batch)

    logits, final = on_one_device(run, imported.variables, batch)
    objects = pairs = slice(0, 0)
    for index, (scene, _), chosen, _ in items(name, task):
        objects = slice(objects.stop, objects.stop + len(scene.boxes))
        pairs = slice(pairs.stop, pairs.stop + len(chosen.boxes))
        expected = under(golden(name), f"{task}.{index}.")
        for effect, (predicate_logits, object_logits) in logits.items():
            assert_matches(predicate_logits[pairs], expected[f"predicate_logits.{effect}"])
            if task != "predcls":
                assert_matches(object_logits[objects], expected["object_logits"])
        if task == "predcls":
            assert final.labels[objects].tolist() == scene.labels.tolist()
            continue
        assert final.labels[objects].tolist() == expected["labels"].tolist()
        assert_matches(final.scores[objects], expected["scores"])
        assert_matches(final.boxes[objects], expected["boxes"] if task == "sgdet" else scene.boxes)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        (name, task)
        for name in FILES
        for task in ("predcls", "sgcls")
        if "vctree" not in name or task == "predcls"  # VCTree's decoder samples its labels
    ],
)
def test_losses_and_gradient(name, task):
    imported, batch = load(name, task)

    def run(variables, batch):
        def loss(features, params):
            changed = {**variables, "params": params}, batch._replace(roi_features=features)
            return total_loss(imported.model, *changed, jax.random.key(0))

        inputs = batch.roi_features, variables["params"]
        (of_features, of_params), (shares, _) = jax.grad(loss, (0, 1), has_aux=True)(*inputs)
        return of_features, of_params["classifier"], total(shares)

    gradient, of_classifier, losses = on_one_device(run, imported.variables, batch)
    expected = under(golden(name), f"{task}.train.loss.")
    if task == "predcls" and "vtranse" not in name:
        assert expected.pop("object") == 0
    assert set(losses) == {LOSSES[key] for key in expected}
    for key, value in expected.items():
        assert_matches(losses[LOSSES[key]], value)

    wanted = golden(name)[f"{task}.train.grad_roi_features"]
    real, padding = np.split(gradient, [len(wanted)])
    # Scaled, because an absolute 1e-4 would be loose for a gradient this small.
    scale = min(np.abs(wanted).max(), 1)
    assert_matches(real / scale, wanted / scale)
    assert not padding.any()
    if name == "penet":
        wanted = golden(name)[f"{task}.train.grad_rel_embed"]
        scale = min(np.abs(wanted).max(), 1)
        assert_matches(of_classifier["predicate_embedding"] / scale, wanted / scale)


@pytest.mark.parametrize("task", ["predcls", "sgcls"])
def test_kerns_two_graphs(task):
    """The file starts after the input projections, so here they are the identity."""
    file = golden("kern")
    tensors = {name: file[name] for name in ("cooccurrence", "predicate_prior")}
    for graph, short in (("object", "obj"), ("relation", "rel")):
        for key, value in under(file, f"state.{graph}.").items():
            tensors[f"ggnn_{short}_reason.ggnn_{short}.{key}"] = value
    count, width = file["object_inputs"].shape
    for layer in ("obj_reason.obj_proj", "rel_reason.obj_proj", "rel_reason.rel_proj"):
        tensors |= {f"ggnn_{layer}.weight": np.eye(width), f"ggnn_{layer}.bias": np.zeros(width)}
    imported = import_predictor(tensors, task=task)

    scene = Scene(0, 9, 9, np.zeros((count, 4)), file["labels"], np.empty((0, 3), int))
    unions = file["union_inputs"][np.argsort(pair_rows(file["pairs"], count))]
    example = Example(scene, Features(file["object_inputs"], unions))
    batch = packed(imported, [Item(0, example, Pairs(file["pairs"], 0))] * 2)
    key, field = ("predicate_logits", 0) if task == "predcls" else ("object_logits", 2)
    logits = on_one_device(lambda *a: imported.model.apply(*a)[field], imported.variables, batch)
    assert_matches(logits[: 2 * len(file[key])], np.tile(file[key], (2, 1)))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("causal-motifs-sum", {"fusion": "gate"}, "lacks the weight 'ctx_gate_fc"),
        ("causal-motifs-gate", {"fusion": "sum"}, "no use for the weights ctx_gate_fc.bias"),
        ("causal-motifs-sum", {}, "the fusion must be given"),
        ("inputs", {}, "of none of the models"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(name, settings, message):
    with pytest.raises(SggError, match=message):
        import_predictor(under(golden(name), "state."), task="sgcls", **settings)
