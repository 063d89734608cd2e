"""Each fusion against its formula, written out in NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import expit as sigmoid

from sgg_jax import fusion


def sum_pool(z, factor=4):
    return sum(z[..., start::factor] for start in range(factor))


def two_block_mfh(x, y):
    half = x.shape[-1] // 2
    first = x[..., :half] * y[..., :half]
    second = first * x[..., half:] * y[..., half:]
    return np.concatenate([sum_pool(first), sum_pool(second)], axis=-1)


FORMULAS = {
    "sum": lambda c, v, z: c + v + z,
    "gate": lambda c, v, z, g: c * sigmoid(g + v + z),
    "dist": lambda c, v, z: sigmoid(c + v + z) - sigmoid(v - c) ** 2,
    "dist_printed": lambda c, v, z: sigmoid(c + v + z) - sigmoid(c - v) ** 2,
    "mfb_gate": lambda c, v, z: sigmoid(c * v) * sigmoid(c + v + z),
    "two_input_dist": lambda x, y: np.maximum(x * y, 0) - (x - y) ** 2,
    "mfb": lambda x, y: sum_pool(x * y),
    "mfh": two_block_mfh,
}
every_fusion = pytest.mark.parametrize("name", fusion.FUSIONS)


def inputs_for(name):
    shape = FORMULAS[name].__code__.co_argcount, jax.device_count(), 3, 16
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@every_fusion
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap, jax.pmap])
def test_matches_its_formula(name, transform):
    inputs = inputs_for(name)
    actual = transform(fusion.FUSIONS[name])(*inputs)
    np.testing.assert_allclose(actual, FORMULAS[name](*inputs), rtol=1e-5, atol=1e-5)


@every_fusion
def test_gradient_matches_finite_differences(name):
    inputs = inputs_for(name)
    direction = np.random.default_rng(1).normal(size=inputs.shape)
    gradient = jax.grad(lambda stacked: fusion.FUSIONS[name](*stacked).sum())(inputs)
    ahead, behind = (FORMULAS[name](*(inputs + h * direction)).sum() for h in (1e-7, -1e-7))
    assert np.vdot(gradient, direction) == pytest.approx((ahead - behind) / 2e-7, rel=1e-4)


@given(arrays(np.float32, (3, 4), elements=st.floats(-1e4, 1e4, width=32)))
def test_squashed_fusions_stay_bounded_with_finite_gradients(branches):
    for function, lowest in [(fusion.dist_fusion, -1), (fusion.mfb_gate_fusion, 0)]:
        fused, pull_back = jax.vjp(function, *branches)
        assert lowest <= fused.min() <= fused.max() <= 1
        assert np.isfinite(pull_back(np.ones(4, np.float32))).all()


def test_effects_on_a_worked_example():
    def predict(x, z):
        return x * z

    x, x_bar, z, z_bar = 5.0, 2.0, 3.0, 1.0
    assert fusion.total_direct_effect(predict, x, x_bar, z) == 15 - 6
    assert fusion.natural_indirect_effect(predict, x_bar, z, z_bar) == 6 - 2
    assert fusion.total_effect(predict, x, x_bar, z, z_bar) == 15 - 2
