"""What the golden files do not pin: ResCAGCN, first weights, dropout and the causal pairings."""

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, first_batch, new_model, tiny_config
from scipy.special import expit

from sgg_jax.config.loading import settings_from
from sgg_jax.config.schema import Effect
from sgg_jax.data.scenes import ordered_pairs
from sgg_jax.data.statistics import count_statistics
from sgg_jax.data.store.opening import open_store
from sgg_jax.models.encoders.transformer import _Dropping
from sgg_jax.models.rows import sum_by
from sgg_jax.models.weights import orthogonal_gates


def test_rescagcn_against_its_equations(store):
    config = tiny_config(
        store, {"task": "sgcls", "model.label_embeddings": False}, "rescagcn:small"
    )
    model, variables = new_model(config)
    random = np.random.default_rng(0)
    variables = jax.tree.map(lambda x: np.float32(x + random.normal(0, 0.1, x.shape)), variables)
    examples, batch = first_batch(store, 3)
    outputs = jax.jit(lambda *a: model.apply(*a)[:3])(variables, batch)
    params = variables["params"]
    encoder, head = params["encoder"], params["head"]

    def affine(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def attention(layers, a, b):
        wa, va = np.split(affine(layers["first"], a), 2)
        wb, vb = np.split(affine(layers["second"], b), 2)
        return (wa * (1 + expit(vb))) * (wb * (1 + expit(va)))

    def diamond(layers, a, b):
        wa, wb = affine(layers["first"], a), affine(layers["second"], b)
        return np.maximum(wa + wb, 0) - (wa - wb) ** 2

    predicates, objects = [], []
    for scene, features in examples:
        x = affine(encoder["input"], np.float64(features.roi))
        pairs = map(tuple, ordered_pairs(len(scene.boxes)))
        union, refined = dict(zip(pairs, np.float64(features.union), strict=True)), []
        for i in range(len(x)):
            received = 0
            for j in set(range(len(x))) - {i}:
                both = attention(
                    encoder["union"], attention(encoder["ends"], x[i], x[j]), union[i, j]
                )
                coefficients = expit(affine(encoder["coefficients"], both))
                received += np.kron(coefficients, affine(encoder["value"], x[j]))
            merged = affine(encoder["merge"], received)
            normal = (merged - merged.mean()) / np.sqrt(merged.var() + 1e-5)
            normal = normal * encoder["norm"]["scale"] + encoder["norm"]["bias"]
            refined.append(x[i] + np.maximum(affine(encoder["output"], normal), 0))
        objects += [affine(encoder["object_logits"], row) for row in refined]
        for (i, j), u in union.items():
            e = diamond(head["union"], diamond(head["ends"], refined[i], refined[j]), u)
            predicates.append(affine(params["classifier"], e))
    np.testing.assert_allclose(outputs[0][: len(predicates)], predicates, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(outputs[2][: len(objects)], objects, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("encoder", "fusion"),
    [("transformer", "gate"), ("imp", "mfb"), ("rescagcn", "dist"), ("kern", "sum")],
)
def test_under_the_causal_head_the_effect_vanishes_at_the_baseline(store, encoder, fusion):
    changes = {"model.encoder": encoder, "model.fusion": fusion}
    changes |= {"model.label_embeddings": False} if encoder in ("imp", "rescagcn") else {}
    model, variables = new_model(tiny_config(store, changes))
    _, batch = first_batch(store, 3)
    # With no geometry and no labels to tell them apart, zero features are the baseline itself.
    params = variables["params"]
    params["head"]["geometry"]["kernel"] *= 0
    params["head"]["geometry"]["bias"] += 1
    if encoder == "transformer":
        params["encoder"]["edge_embedding"] *= 0
    effect = jax.jit(lambda b: model.apply(variables, b, effect=Effect("tde", "zeros"))[0])
    assert np.abs(effect(batch)).max() > 1e-3
    assert np.abs(effect(batch._replace(roi_features=0 * batch.roi_features))).max() < 1e-5


@pytest.mark.parametrize(("data", "expected"), [("layout", True), (":demo", False)])
def test_label_embeddings_are_on_for_layout_features_only(store, data, expected):
    config = tiny_config(store if data == "layout" else data, name="imp:small")
    assert ("object_embedding" in new_model(config)[1]["params"]["encoder"]) == expected


def test_a_model_and_its_pum_twin_start_alike(store):
    plain, twin = (
        new_model(tiny_config(store, name=n))[1] for n in ("kern:small", "kern_pum:small")
    )
    assert set(twin["params"].pop("distribution")) == {"mean", "log_variance"}
    assert_trees_close(twin, plain)


def test_kerns_statistics_against_plain_counting(store):
    opened = open_store(store)
    scenes = [scene.labels.tolist() for scene in opened["train"].scenes()]
    expected = np.zeros((6, 6))
    for a, b in np.ndindex(6, 6):
        having = [labels for labels in scenes if a in labels]
        expected[a, b] = sum(labels.count(b) > (a == b) for labels in having) / max(len(having), 1)
    config = tiny_config(store, {"task": "sgcls"}, "kern:small")
    _, variables = new_model(config)
    np.testing.assert_allclose(
        variables["averages"]["encoder"]["cooccurrence"], expected, rtol=1e-6
    )
    counted = count_statistics(opened["train"].scenes(), opened.vocabulary, overlapping_only=False)
    smoothing = settings_from(config).model.count_smoothing
    np.testing.assert_array_equal(
        variables["averages"]["head"]["prior"], counted.probabilities(smoothing)
    )


@pytest.mark.parametrize(("inputs", "shape"), [(4, (8, 12)), (9, (9, 8)), (2, (2, 8))])
def test_each_gate_of_a_tree_cell_starts_orthogonal(inputs, shape):
    kernel = orthogonal_gates(4, inputs)(np.random.default_rng(0), shape)
    for rows in np.split(kernel, shape[0] // inputs):
        for block in np.split(rows, shape[1] // 4, axis=1):
            np.testing.assert_allclose(np.linalg.svdvals(block), 1)


def test_attention_dropout_has_its_rate_and_no_pattern(store):
    _, batch = first_batch(store, 12)
    real = batch.object_mask.sum()
    layer = _Dropping("float32", batch, 0.25)
    ones = np.ones((16, *batch.labels.shape * 2), np.float32)
    kept = layer.apply({}, ones, method="drop_links", rngs={"dropout": jax.random.key(0)})
    kept = np.asarray(kept)[:, :real, :real]
    np.testing.assert_allclose(np.unique(kept), [0, 4 / 3], rtol=1e-6)
    assert kept.mean() == pytest.approx(1, abs=0.015)
    for other in (np.roll(kept, 1, axis) for axis in range(3)):
        assert abs(np.corrcoef(kept.ravel(), other.ravel())[0, 1]) < 0.02


def test_sums_by_group_drop_rows_out_of_range():
    values, group = np.float32(np.arange(24).reshape(4, 2, 3)), np.array([2, 3, 0, 2])
    expected = [values[2], 0 * values[0], values[0] + values[3]]
    np.testing.assert_array_equal(sum_by(values, group, 3), expected)
