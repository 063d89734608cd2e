"""A model is an ordinary Flax module, with no trainer around it."""

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, first_batch, new_model, tiny_config

from sgg_jax.models.variables import decay_mask


def test_init_draws_what_training_starts_from(run, store):
    batch = run.batch([run.examples()[0]])
    init = jax.jit(run.model.init)
    first, again, other = (init(jax.random.key(seed), batch) for seed in (0, 0, 1))
    assert_trees_close(first, again)
    _, start = new_model(tiny_config(store))
    assert jax.tree.map(np.shape, first) == jax.tree.map(np.shape, start)
    kernels = [v["params"]["head"]["spatial"]["kernel"] for v in (first, other, start)]
    assert not np.array_equal(kernels[0], kernels[1])
    assert np.std(kernels[0]) == pytest.approx(np.std(kernels[2]), rel=0.25)
    assert_trees_close(*(v["params"]["head"]["frequency"] for v in (first, start)))


@pytest.mark.parametrize("name", ["dist", "penet"])
def test_jvp_agrees_with_grad_and_vmap_with_a_loop(store, name):
    changes = {"task": "sgcls", "model.precision": "float32"}
    model, variables = new_model(tiny_config(store, changes, f"{name}:small"))
    batch, random = first_batch(store, 2)[1], np.random.default_rng(0)
    params = variables["params"]
    tangent = jax.tree.map(lambda x: np.float32(random.normal(0, 0.1, x.shape)), params)

    def loss(params):
        options = {"train": True, "rngs": {"dropout": jax.random.key(0)}, "mutable": "averages"}
        outputs, _ = model.apply({**variables, "params": params}, batch, **options)
        return (jax.numpy.sin(outputs.predicate_logits) * batch.pair_mask[:, None]).mean()

    value, slope = jax.jit(lambda p, t: jax.jvp(loss, (p,), (t,)))(params, tangent)
    stacked = jax.tree.map(lambda *both: np.stack(both), params, tangent)
    found = jax.jit(jax.vmap(jax.value_and_grad(loss)))(stacked)
    value, slope, (values, gradients) = jax.device_get((value, slope, found))
    products = jax.tree.map(lambda g, t: (g[0] * t).sum(), gradients, tangent)
    assert abs(slope) > 1e-3 and slope == pytest.approx(sum(jax.tree.leaves(products)), rel=1e-3)
    assert values[0] == pytest.approx(value, abs=1e-5) and values[1] != values[0]


def test_biases_and_the_frequency_table_do_not_decay(run):
    mask = jax.tree.leaves_with_path(decay_mask(run.model))
    assert all(decays == (path[-1].key != "bias") for path, decays in mask) and len(mask) > 20
