"""PUM against its equations, written out in NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import log_softmax, softmax

from sgg_jax import pum

KEY = jax.random.key(0)


def random_gaussian(seed, *shape):
    return pum.Gaussian(*np.random.default_rng(seed).normal(size=(2, *shape)).astype(np.float32))


def standard_noise(key, pairs, width, samples):
    """The ε behind the samples of any Gaussian of this shape."""
    return np.asarray(pum.sample(key, pum.Gaussian(*np.zeros((2, pairs, width))), samples))


def test_samples_are_the_mean_plus_the_deviation_times_independent_normal_noise():
    gaussian, noise = random_gaussian(0, 3, 4), standard_noise(KEY, 3, 4, 4000)
    expected = gaussian.mean + np.sqrt(np.exp(gaussian.log_variance)) * noise
    np.testing.assert_allclose(pum.sample(KEY, gaussian, 4000), expected, atol=1e-5)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    np.testing.assert_allclose(np.cov(noise.reshape(4000, -1).T), np.eye(12), atol=0.08)


def test_with_a_key_for_each_pair_no_sample_depends_on_another_pair():
    gaussian, keys, some = random_gaussian(0, 5, 4), jax.random.split(KEY, 5), np.array([3, 1])
    part = pum.sample(keys[some], jax.tree.map(lambda x: x[some], gaussian), 8)
    np.testing.assert_array_equal(part, pum.sample(keys, gaussian, 8)[:, some])


@given(st.integers(0, 999))
def test_entropy_against_scipy(seed):
    gaussian = random_gaussian(seed, 3, 6)
    covariances = [np.diag(np.exp(row)) for row in gaussian.log_variance]
    expected = [stats.multivariate_normal(cov=covariance).entropy() for covariance in covariances]
    np.testing.assert_allclose(pum.entropy(gaussian), expected, rtol=1e-5)


@settings(max_examples=20)
@given(st.integers(0, 999), st.floats(0, 1), st.floats(0, 2), st.floats(4, 12))
def test_the_loss_and_inference_against_numpy(seed, weight, alpha, gamma):
    gaussian, targets = random_gaussian(seed, 4, 6), np.array([0, 2, 1, 2])
    kernel = np.random.default_rng(seed).normal(size=(6, 3)).astype(np.float32)
    z = gaussian.mean + np.exp(gaussian.log_variance / 2) * standard_noise(KEY, 4, 6, 5)

    def cross_entropy(x):
        return -log_softmax(x @ kernel, axis=-1)[..., np.arange(4), targets]

    def logits_of(x):
        return jnp.dot(x, kernel, precision="highest")

    entropy = np.log(2 * np.pi * np.e * np.exp(gaussian.log_variance)).sum(axis=1) / 2
    expected = (1 - weight) * cross_entropy(gaussian.mean) + weight * cross_entropy(z).mean(axis=0)
    expected += alpha * np.maximum(0, gamma - entropy)
    options = {"sample_weight": weight, "entropy_weight": alpha, "entropy_floor": gamma}
    actual = pum.uncertainty_aware_loss(KEY, gaussian, logits_of, targets, samples=5, **options)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)

    predicted = pum.predict(KEY, gaussian, lambda x: jax.nn.softmax(logits_of(x)), samples=5)
    np.testing.assert_allclose(predicted, softmax(z @ kernel, axis=-1).mean(axis=0), atol=1e-5)


def test_the_variance_collapses_without_the_hinge_and_holds_with_it():
    """The classes overlap and the classifier is fixed, so noise can only raise the loss."""
    random, floor = np.random.default_rng(0), 8.0
    mean, kernel = random.normal(size=(256, 8)), random.normal(size=(8, 12))
    targets = (mean @ kernel + random.gumbel(size=(256, 12))).argmax(axis=1)
    optimizer = optax.adam(0.05)

    @jax.jit
    def final_entropy(entropy_weight):
        def loss(log_variance, key):
            gaussian = pum.Gaussian(mean, jnp.broadcast_to(log_variance, mean.shape))
            options = {"entropy_weight": entropy_weight, "entropy_floor": floor}
            return pum.uncertainty_aware_loss(
                key, gaussian, lambda z: z @ kernel, targets, **options
            ).mean()

        def step(carry, key):
            updates, state = optimizer.update(jax.grad(loss)(carry[0], key), carry[1])
            return (carry[0] + updates, state), None

        start = jnp.zeros(8), optimizer.init(jnp.zeros(8))
        (log_variance, _), _ = jax.lax.scan(step, start, jax.random.split(KEY, 400))
        return pum.entropy(pum.Gaussian(log_variance, log_variance))

    assert final_entropy(0.0) < floor - 10
    assert final_entropy(0.1) == pytest.approx(floor, abs=0.5)


@pytest.mark.parametrize(("versions", "width"), [(1, 40), (2, 40), (2, 2)])
def test_the_projected_gaussian_has_the_covariance_of_projected_samples(versions, width):
    gaussian = random_gaussian(0, versions, 2, width)
    kernel = np.random.default_rng(1).normal(size=(width, 3)).astype(np.float32)
    projected = pum.project(gaussian, kernel, gaussian.mean @ kernel)
    drawn = np.asarray(pum.sample(KEY, projected, 20_000))
    for pair in range(2):
        # Shared noise ε gives all versions' outputs as ε · [σ₁ ⊙ W, σ₂ ⊙ W].
        mixing = np.hstack(
            [np.exp(row / 2)[:, None] * kernel for row in gaussian.log_variance[:, pair]]
        )
        expected, root = mixing.T @ mixing, np.reshape(projected.root[pair], (3 * versions, -1))
        np.testing.assert_allclose(root @ root.T, expected, atol=1e-3 * expected.max())
        outputs = drawn[:, :, pair].reshape(len(drawn), -1)
        np.testing.assert_allclose(np.cov(outputs.T), expected, atol=0.04 * expected.max())
    np.testing.assert_allclose(drawn.mean(axis=0), gaussian.mean @ kernel, atol=0.3)


def test_many_pairs_are_projected_on_all_devices_at_once():
    gaussian, kernel = random_gaussian(0, 8, 1, 4000, 32), np.eye(32, dtype=np.float32)
    roots = jax.pmap(lambda one: pum.project(one, kernel, one.mean).root, backend="cpu")(gaussian)
    deviations = np.asarray(roots)[:, :, 0].diagonal(axis1=-2, axis2=-1)
    np.testing.assert_allclose(deviations, np.exp(gaussian.log_variance[:, 0] / 2), rtol=1e-3)


def test_two_equal_versions_give_equal_samples_so_their_effect_is_zero():
    twice = jax.tree.map(lambda x: np.stack([x, x]), random_gaussian(0, 3, 40))
    kernel = np.random.default_rng(1).normal(size=(40, 3)).astype(np.float32)
    for gaussian in (twice, pum.project(twice, kernel, twice.mean @ kernel)):
        drawn = pum.sample(KEY, gaussian, 8)
        assert drawn.std(axis=0).min() > 0.01
        np.testing.assert_allclose(drawn[:, 0], drawn[:, 1], atol=1e-6)
