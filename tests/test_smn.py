"""The Stacked Motif Network against its equations, written plainly in NumPy."""

import jax
import numpy as np
import pytest
from helpers import assert_matches, first_batch, new_model, tiny_config
from scipy.special import expit, softmax

from sgg_jax.data.scenes import ordered_pairs


def affine(layer, x):
    kernel = np.vstack([layer[name] for name in sorted(layer) if name.startswith("kernel")])
    return x @ kernel + layer.get("bias", 0)


def highway_step(projected, recurrent, h, c):
    *from_input, bypass = np.split(projected, 6)
    i, f, g, o, r = np.array(from_input) + np.split(h @ recurrent, 5)
    c = expit(i) * np.tanh(g) + expit(f) * c
    return expit(r) * expit(o) * np.tanh(c) + (1 - expit(r)) * bypass, c


def alternating(params, rows):
    for layer in range(len(params) // 2):
        recurrent, step = params[f"recurrent_{layer}"], -1 if layer % 2 else 1
        h = c = np.zeros(len(recurrent))
        outputs = []
        for x in rows[::step]:
            h, c = highway_step(affine(params[f"input_{layer}"], x), recurrent, h, c)
            outputs.append(h)
        rows = np.array(outputs[::step])
    return rows


def decoded(params, rows):
    h = c = np.zeros(len(params["recurrent"]))
    previous, logits = params["previous_embedding"][0], []
    for x in rows:
        projected = affine(params["input"], x) + affine(params["previous"], previous)
        h, c = highway_step(projected, params["recurrent"], h, c)
        logits.append(affine(params["classifier"], h))
        previous = params["previous_embedding"][logits[-1][1:].argmax() + 2]
    return np.array(logits)


def smn(variables, example, detector_logits, task):
    (scene, features), params = example, variables["params"]
    encoder, norm = params["encoder"], params["encoder"]["position_norm"]
    mean, variance = np.split(
        variables["averages"]["encoder"]["position_norm"]["moments"]["mean"], 2
    )
    boxes = scene.boxes * 592 / max(scene.width, scene.height)
    sides = boxes[:, 2:] - boxes[:, :2] + 1
    x = (np.hstack([boxes[:, :2] + sides / 2, sides]) - mean) / np.sqrt(variance + 1e-5)
    position = np.maximum(affine(encoder["position"], x * norm["scale"] + norm["bias"]), 0)
    guessed = softmax(detector_logits, axis=1) @ encoder["object_embedding"]

    order = np.argsort(-boxes[:, 0] - boxes[:, 2], kind="stable")  # from right to left
    context = alternating(
        encoder["object_lstm"], np.hstack([features.roi, guessed, position])[order]
    )
    labels, logits = scene.labels[order], None
    if task == "sgcls":
        logits = decoded(encoder["decoder"], context)
        labels = logits[:, 1:].argmax(axis=1) + 1
    edges = alternating(
        encoder["edge_lstm"], np.hstack([encoder["edge_embedding"][labels], context])
    )

    back, (s, o) = np.argsort(order), ordered_pairs(len(order)).T
    subjects, objects = np.split(affine(params["head"]["roles"], edges[back]), 2, axis=1)
    bias = params["head"]["frequency"]["bias"][labels[back][s], labels[back][o]]
    predicates = affine(params["classifier"], subjects[s] * objects[o] * features.union) + bias
    return predicates, None if logits is None else logits[back]


@pytest.mark.parametrize("task", ["predcls", "sgcls"])
def test_logits(store, task):
    changes = {"task": task, "model.pair_dim": 120, "model.edge_layers": 3}
    model, variables = new_model(tiny_config(store, changes, "smn:small"))
    random, (examples, batch) = np.random.default_rng(0), first_batch(store, 3)
    variables = jax.tree.map(lambda x: x + np.float32(random.normal(0, 0.1, x.shape)), variables)
    moments = variables["averages"]["encoder"]["position_norm"]["moments"]
    moments["mean"] = np.float32([200, 180, 90, 80, 9000, 8000, 2000, 1500])
    detector_logits = np.float32(random.normal(size=batch.detector_logits.shape))
    outputs = jax.jit(model.apply)(variables, batch._replace(detector_logits=detector_logits))
    pairs = 0
    for example, start, count in zip(
        examples, batch.object_start, batch.object_count, strict=False
    ):
        own = slice(start, start + count)
        predicates, objects = smn(variables, example, detector_logits[own], task)
        assert_matches(
            outputs.predicate_logits[pairs : (pairs := pairs + len(predicates))], predicates
        )
        if task == "sgcls":
            assert_matches(outputs.object_logits[own], objects)
