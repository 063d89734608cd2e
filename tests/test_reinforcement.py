"""VCTree's reinforcement stage."""

import os
import signal

import jax
import numpy as np
import pytest
from helpers import (
    after_step,
    assert_trees_close,
    data_with,
    new_model,
    tiny_config,
    training_batches,
)

import sgg_jax
from sgg_jax._internal.devices import AXIS
from sgg_jax.config.loading import settings_from
from sgg_jax.data.scenes import scene_seed
from sgg_jax.data.store.opening import open_store
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import Evaluation, evaluate_graphs
from sgg_jax.evaluation.predictions import Prediction, to_graph
from sgg_jax.models.encoders.vctree import EXPLORE
from sgg_jax.models.interface import Outputs
from sgg_jax.training import reinforcement

STAGE = {"reinforcement.steps": 10, "reinforcement.batch_size": 8, "reinforcement.rollouts": 3}


@pytest.fixture(scope="module")
def batch(store, one_device):
    settings = settings_from(tiny_config(store))
    batches = training_batches(open_store(store)["train"], settings, one_device, rewarded=True)
    return jax.tree.map(lambda array: np.asarray(array)[0], next(batches.after(0)))


@pytest.mark.parametrize("labels_given", [True, False])
def test_the_reward_is_the_evaluators_recall(store, batch, labels_given):
    random, split = np.random.default_rng(0), open_store(store)["train"]
    scores = random.dirichlet(np.ones(4), len(batch.predicates)).astype(np.float32)
    logits = 3 * np.eye(6)[batch.labels] + random.normal(size=(len(batch.labels), 6))
    outputs = Outputs(scores, scores[None], None if labels_given else logits)
    actual = reinforcement.recall(outputs, jax.device_put(batch), data_with("sgcls"), depth=20)

    probabilities = np.eye(6)[batch.labels] if labels_given else np.array(jax.nn.softmax(logits))
    probabilities[:, 0] = 0
    scenes, expected = {scene_seed(scene.image_id): scene for scene in split.scenes()}, []
    for image, seed in enumerate(batch.scene_seed):
        scene, objects = scenes[seed], batch.object_image == image
        own = probabilities[objects]
        pairs = scores[objects[batch.subjects] & batch.pair_mask]
        graph = to_graph(
            Prediction(0, own.argmax(axis=1), own.max(axis=1), scene.boxes, pairs, None)
        )
        expected.append(
            evaluate_graphs([(scene, graph)], "abc", Protocol("sgcls")).metrics["R@20"] / 100
        )
    assert len(set(expected)) > 2
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
def test_the_loss_is_the_advantage_times_the_log_probability(store, batch):
    model, variables = new_model(tiny_config(store, name="vctree:small"))
    variables["params"]["classifier"]["kernel"] *= 100  # so that the tree decides the predicates
    variables["params"]["encoder"]["scorer"]["prior"] *= 0.1
    variables["averages"] = jax.tree.map(lambda x: x + 0.1, variables["averages"])
    batch, key = jax.device_put(batch), jax.random.key(1)

    def loss(params):
        changed = {**variables, "params": params}
        return reinforcement.objective(model, changed, batch, key, rollouts=3)[0]

    mapped = jax.vmap(jax.value_and_grad(loss), None, axis_name=AXIS, axis_size=1)
    actual, gradient = jax.tree.map(lambda x: x[0], jax.jit(mapped)(variables["params"]))

    @jax.jit
    def rollout(rngs):
        outputs, sown = model.apply(variables, batch, rngs=rngs, mutable=EXPLORE)
        return reinforcement.recall(outputs, batch, model.data), jax.tree.leaves(sown)

    greedy, _ = rollout({})
    rollouts = [rollout({EXPLORE: one}) for one in jax.random.split(key, 3)]
    expected = np.mean([(greedy - reward) * log for reward, [log] in rollouts])
    assert abs(expected) > 1e-3 and actual == pytest.approx(expected, abs=1e-6)
    assert all(map(np.any, jax.tree.leaves(gradient["encoder"].pop("scorer"))))
    assert not any(map(np.any, jax.tree.leaves(gradient)))


@pytest.mark.slow
def test_the_stage_starts_from_the_best_step_moves_only_the_scorer_and_resumes(
    store, tmp_path, one_cpu, monkeypatch
):
    seen = []

    def scripted(_, variables, *__, **___):
        seen.append(jax.tree.map(np.array, variables))
        return Evaluation({"R@100": [50, 40, 60][min(len(seen), 3) - 1], "mR@100": 0}, {}, 1, 0)

    monkeypatch.setattr("sgg_jax.evaluation.splits.Evaluator.evaluate", scripted)
    config = tiny_config(store, STAGE, "vctree_hl:small")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, 24, lambda _: os.kill(os.getpid(), signal.SIGINT))
        sgg_jax.train(config, tmp_path / "broken", one_cpu)
    resumed, best = sgg_jax.train(config, tmp_path / "broken", one_cpu), seen[0]
    seen.clear()
    whole = sgg_jax.train(config, tmp_path / "whole", one_cpu)
    assert whole.step == resumed.step == 30
    assert_trees_close(resumed.variables, whole.variables)

    before, after = (v["params"]["encoder"].pop("scorer") for v in (best, whole.variables))
    assert not np.array_equal(before["gate"], after["gate"])
    assert_trees_close(whole.variables, best)
