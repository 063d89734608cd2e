"""The hand-written derivatives against automatic ones, and the running averages against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgg_jax._internal.devices import AXIS
from sgg_jax.models.layers import BatchNorm, RunningAverage
from sgg_jax.models.recurrence import NO_ROW, Route, highway_cell, lstm_cell, recur
from sgg_jax.ops.matmul import matmul


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-6), ("bfloat16", 1e-2)])
@pytest.mark.parametrize("sizes", [(1, 7, 5), (9, 7, 5), (9, 64, 3)])
def test_matmul_and_its_gradients(precision, error, sizes):
    rows, inputs, outputs = sizes
    random = np.random.default_rng(0)
    x, kernel, cotangent = (
        random.normal(size=shape).astype(np.float32)
        for shape in [(rows, inputs), (inputs, outputs), (rows, outputs)]
    )
    product, pull_back = jax.vjp(jax.jit(lambda x, k: matmul(x, k, precision)), x, kernel)
    expected = x @ kernel, cotangent @ kernel.T, x.T @ cotangent
    for actual, wanted in zip((product, *pull_back(cotangent)), expected, strict=True):
        assert actual.dtype == np.float32
        assert np.linalg.norm(actual - wanted) < error * np.linalg.norm(wanted)


def test_matmul_under_any_transformation_equals_the_plain_product():
    random = np.random.default_rng(0)
    x, kernels = (random.normal(size=shape).astype(np.float32) for shape in [(3, 4), (2, 4, 5)])

    def transformed(product):
        def loss(x, kernel):
            return jnp.sin(product(x, kernel)).sum()

        each = jax.vmap(jax.grad(loss, (0, 1)), (None, 0))(x, kernels)
        summed = jax.grad(lambda x: jax.vmap(loss, (None, 0))(x, kernels).sum())(x)
        twice = jax.grad(lambda x: jnp.square(jax.grad(loss)(x, kernels[0])).sum())(x)
        return *each, summed, twice, jax.hessian(loss)(x, kernels[0])

    actual = jax.jit(lambda: transformed(lambda a, b: matmul(a, b, "float32")))()
    expected = jax.jit(lambda: transformed(lambda a, b: jnp.dot(a, b, precision="highest")))()
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("cell", "gates", "recurrent", "sources"),
    [
        (lstm_cell, 4, 4, [[2], [0], [NO_ROW], [NO_ROW], [5], [NO_ROW]]),
        (highway_cell, 6, 5, [[2], [2], [NO_ROW], [NO_ROW], [5], [NO_ROW]]),
        (
            highway_cell,
            7,
            6,
            [[NO_ROW] * 2, [0, 2], *[[NO_ROW] * 2] * 2, [NO_ROW, 5], [NO_ROW] * 2],
        ),
    ],
    ids=["chains", "top-down", "bottom-up"],
)
def test_the_packed_loop_equals_one_plain_loop_a_sequence(cell, gates, recurrent, sources):
    random, width, sequences = np.random.default_rng(0), 3, [[2, 0, 1], [], [3], [5, 4]]
    order, starts, lengths = [2, 0, 1, 3, 5, 4, 6], [0, 3, 3, 4], [3, 0, 1, 2]
    route = Route(*map(jnp.array, (order, starts, lengths, [*sources, sources[0]])))
    fan_in = len(sources[0]) * width
    inputs, kernel, keep, weights = (
        random.normal(size=shape).astype(np.float32)
        for shape in [(7, gates * width), (fan_in, recurrent * width), (4, width), (7, width)]
    )

    def plain(inputs, kernel):
        total, states = 0, {NO_ROW: jnp.zeros((2, width))}
        for lane, rows in enumerate(sequences):
            for row in rows:
                hidden, memories = jnp.stack([states[source] for source in sources[row]], axis=1)
                from_state = jnp.dot(hidden.ravel(), kernel, precision="highest")
                seen = inputs[row].at[: recurrent * width].add(from_state)
                hidden, memory = cell(seen[None], memories[None])
                states[row] = jnp.concatenate([hidden * keep[lane], memory])
                total += (states[row][0] * weights[row]).sum()
        return total

    def packed(inputs, kernel):
        return (recur(cell, "float32", inputs, kernel, route, jnp.asarray(keep)) * weights).sum()

    actual, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(inputs, kernel) for f in (packed, plain)
    )
    tangents = np.ones_like(inputs), kernel
    actual, expected = (
        (found, jax.jit(jax.jvp, static_argnums=0)(f, (inputs, kernel), tangents))
        for found, f in ((actual, packed), (expected, plain))
    )
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def on_two_shards(function, *shards):
    return jax.tree.map(lambda x: x[0], jax.vmap(function, axis_name=AXIS)(*shards))


def test_the_running_average_is_corrected_for_its_start_and_skips_empty_batches():
    module = RunningAverage((2,), rate=0.25)
    variables = module.init(jax.random.key(0), method="row")
    random, uncorrected, steps = np.random.default_rng(0), np.zeros(2), 0
    for share in (0, 0.7, 0, 0.5, 0.9):
        rows, mask = random.normal(5, 1, (2, 6, 2)), random.random((2, 6)) < share
        _, variables = on_two_shards(
            lambda x, m, v=variables: module.apply(v, [x], m, method="update", mutable=True),
            rows,
            mask,
        )
        if mask.any():
            uncorrected, steps = 0.75 * uncorrected + 0.25 * rows[mask].mean(axis=0), steps + 1
        expected = uncorrected / (1 - 0.75**steps) if steps else uncorrected
        np.testing.assert_allclose(module.apply(variables, method="row")[0][0], expected, rtol=1e-5)
    assert not module.apply(variables, "zeros", method="row")[0].any()


def test_batch_norm_ignores_padding_and_remembers_the_unbiased_variance():
    random = np.random.default_rng(0)
    rows, mask = random.normal(3, 2, (2, 6, 4)), random.random((2, 6)) < 0.6
    module, real = BatchNorm(), rows[mask]
    variables = module.init(jax.random.key(0), rows[0], mask[0], train=True)
    trained, updated = on_two_shards(
        lambda x, m: module.apply(variables, x, m, train=True, mutable=True), rows, mask
    )
    evaluated = module.apply(updated, rows[0], mask[0], train=False)
    for actual, ddof in [(trained, 0), (evaluated, 1)]:
        expected = (rows[0] - real.mean(axis=0)) / np.sqrt(real.var(axis=0, ddof=ddof) + 1e-5)
        np.testing.assert_allclose(actual, expected, atol=1e-5)
