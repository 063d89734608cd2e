"""Every encoder with every head, loss and task, traced but not compiled; and pairs in blocks."""

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, first_batch, new_model, objective_of, tiny_config

from sgg_jax._internal.devices import AXIS
from sgg_jax.config.schema import Effect
from sgg_jax.data.store.opening import open_store
from sgg_jax.models.assembly import BUILT_IN

HEADS = [
    (name, head)
    for name in BUILT_IN["encoder"]
    for head in ("own", "causal", "mlp")
    if (name, head) != ("vtranse", "own")
]
LOSSES = [
    {},
    {"loss.balance": 0.5, "sampling.flips": True},
    {"loss.predicates": "all", "pum.enabled": True},
]


@pytest.mark.parametrize(("encoder", "head"), HEADS)
@pytest.mark.slow
def test_every_task_and_loss_gives_one_number_and_a_score_for_each_pair(store, encoder, head):
    split, plain = open_store(store)["train"], jax.device_get(first_batch(store, 2)[1])
    pairs, objects = len(plain.pair_mask), len(plain.labels)
    # Over its three heads, an encoder gets each loss in each task.
    losses = np.roll(LOSSES, ("own", "causal", "mlp").index(head))
    for task, loss in zip(("predcls", "sgcls", "sgdet"), losses, strict=True):
        config = tiny_config(store, {"task": task, "model.head": head, **loss}, f"{encoder}:small")
        model, variables = new_model(config)
        batch = plain._replace(
            boxes_per_class=np.zeros((objects, 6, 4), np.float32) if task == "sgdet" else None,
            recall_shares=np.zeros((pairs, 4), np.float32) if "loss.predicates" in loss else None,
        )
        objective = objective_of(config, model, split)
        on_one_device = jax.vmap(objective, None, axis_name=AXIS, axis_size=1)
        assert jax.eval_shape(on_one_device, variables, batch, jax.random.key(0))[0].shape == (1,)
        if config.pum.enabled:
            scores = jax.eval_shape(model.apply, variables, batch).predicate_scores
            assert scores.shape == (1, pairs, 4)


@pytest.mark.parametrize(
    ("name", "effect"),
    [("dist_pum", "te"), ("imp", "none"), ("kern", "none"), ("best", "none"), ("penet", "none")],
)
def test_pairs_in_blocks_get_the_same_scores(store, monkeypatch, name, effect):
    model, variables = new_model(tiny_config(store, {"task": "sgcls"}, f"{name}:small"))
    batch = first_batch(store, 3)[1]

    def outputs():
        options = {"effect": Effect(effect), "seeds": np.arange(2, dtype=np.uint32)}
        compiled = jax.jit(lambda *inputs: model.apply(*inputs, **options)[:4])
        return compiled(variables, batch), compiled.lower(variables, batch).as_text()

    whole, whole_program = outputs()
    monkeypatch.setattr("sgg_jax.models.blocks.MOST_NUMBERS", 0)
    monkeypatch.setattr("sgg_jax.models.blocks.BLOCK_NUMBERS", 30 * model.numbers_per_pair())
    in_blocks, program = outputs()
    assert_trees_close(in_blocks, whole, rtol=1e-4, atol=1e-5)
    width = model.head.pair_width
    assert f"tensor<27x{width}x" in program and f"tensor<27x{width}x" not in whole_program
