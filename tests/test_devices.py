"""Eight devices against one."""

import gc

import jax
import numpy as np
import pytest
from helpers import (
    assert_trees_close,
    new_model,
    objective_of,
    random_records,
    tiny_config,
    training_batches,
    write_dataset,
    write_lines,
)

import sgg_jax
from sgg_jax._internal.devices import Devices, total
from sgg_jax.config.loading import settings_from
from sgg_jax.config.schema import Effect
from sgg_jax.data.store.opening import open_store
from sgg_jax.evaluation.inference import Predictor
from sgg_jax.evaluation.splits import Evaluator
from sgg_jax.training.step import build_step, initial_state

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "task", "batch_size"),
    [
        pytest.param("dist_pum", "sgcls", 20, id="uneven shards, dropout, PUM and sampled pairs"),
        pytest.param("dist", "predcls", 5, id="some devices get no image", marks=SLOW),
        pytest.param("vctree", "sgdet", 20, id="trees, sampled labels and detections", marks=SLOW),
        pytest.param("transformer", "sgcls", 20, id="attention and its dropout", marks=SLOW),
        pytest.param(
            "best", "sgdet", 20, id="flips, weighted targets and the MLP's dropout", marks=SLOW
        ),
        pytest.param("kern", "sgcls", 20, id="sums within an image", marks=SLOW),
    ],
)
def test_eight_devices_give_the_loss_update_averages_and_metrics_of_one(
    tmp_path, name, task, batch_size
):
    train, test = random_records(20, 0), random_records(19, 1, fewest=0)
    write_dataset(tmp_path, train=train, test=test)
    detections = [
        {**r, "boxes": [*r["boxes"], [0, 0, 9, 9]], "labels": [*r["labels"], "hat"],
         "scores": np.linspace(0.9, 0.5, len(r["boxes"]) + 1).tolist()}
        for r in train + test
    ]  # fmt: skip
    file = write_lines(tmp_path / "detections.jsonl", detections)
    path = sgg_jax.extract_store(tmp_path, "layout", tmp_path, detections=file)
    store = open_store(path, task == "sgdet")
    train, test = store["train"], store["test"]
    changes = {
        "task": task, "batch_size": batch_size, "optimizer.name": "sgd", "sampling.max_pairs": 16,
        "optimizer.rate_per_image": 0.2 / batch_size, "optimizer.warmup_steps": 0, "steps": 3,
        "model.precision": "float32",
    }  # fmt: skip
    config = tiny_config(tmp_path, changes, f"{name}:small")
    settings, (model, start) = settings_from(config), new_model(config)
    effect = Effect("te" if settings.model.head == "causal" else "none")

    def train_and_evaluate(count):
        devices = Devices(jax.devices("cpu")[:count])
        assert len(devices) == count
        step = build_step(model, settings, devices, objective_of(config, model, train))
        state = initial_state(start, settings)
        state, scalars = devices.replicate(jax.device_get(state)), []
        for batch in training_batches(train, settings, devices).after(0):
            state, reported = step(state, batch)
            scalars.append(reported)
        for leaf in jax.tree.leaves(state):
            first, *others = (np.asarray(shard.data) for shard in leaf.addressable_shards)
            assert len(others) == count - 1 and all(np.array_equal(first, x) for x in others)
        predictor = Predictor(model, effect, devices)
        evaluator = Evaluator(predictor, task, store.vocabulary)
        evaluation = evaluator.evaluate(state.variables, test)
        variables = jax.device_get(state.variables)
        update = jax.tree.map(np.subtract, variables["params"], start["params"])
        return jax.device_get(scalars), update, variables.get("averages"), evaluation.metrics

    (*eight, eight_metrics), (*one, one_metrics) = train_and_evaluate(8), train_and_evaluate(1)
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(one[1])) > 1e-2
    assert_trees_close(eight, one, rtol=1e-4, atol=2e-6)
    assert one_metrics["ngR@100"] > 0
    assert eight_metrics == pytest.approx(one_metrics, abs=1e-9)


def test_the_programs_of_earlier_models_are_freed_and_a_users_own_are_kept(one_cpu):
    def programs_after_a_model(factor):
        assert one_cpu.map_shards(lambda _, shard: factor * shard)(0, np.ones(1)) == factor
        update = one_cpu.map_update(lambda state, shard: state + factor * total(shard))
        assert update(one_cpu.replicate(np.float32(0)), np.ones(1)) == factor
        del update
        gc.collect()
        return len(jax.devices("cpu")[0].client.live_executables())

    traces = []
    own = jax.jit(lambda x: traces.append(x) or x)
    own(1)
    assert programs_after_a_model(2) == programs_after_a_model(3) == programs_after_a_model(4)
    assert own(1) == len(traces)
