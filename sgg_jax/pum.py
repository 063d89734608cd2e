"""Probabilistic Uncertainty Modeling (Yang et al., 2021), as pure functions of a PRNG key.

A pair's feature becomes a Gaussian, and its predicate is predicted from samples of it. `key` is
one key, or one for each pair, in which case no pair's samples depend on the other pairs.

Leading axes before `pairs` hold versions of the same pairs, such as the factual and the
counterfactual pass of an effect. All versions share their noise.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from sgg_jax.losses.cross_entropy import Targets, cross_entropy

Keys = Key[Array, ""] | Key[Array, " pairs"]
Classifier = Callable[[Array], Float[Array, "pairs predicates"]]  # of one sample

PAPER_ENTROPY_FLOOR = 200.0
# Added to each variance, as a share of it, so that a singular covariance can be factorised.
_JITTER = 1e-4


class Gaussian(NamedTuple):
    """N(μ, σ²), with a diagonal covariance (Eqs. 6–8)."""

    mean: Float[Array, "*versions pairs width"]
    log_variance: Float[Array, "*versions pairs width"]

    def noise_width(self) -> int:
        return self.mean.shape[-1]

    def at(self, noise: Float[Array, "pairs width"]) -> Float[Array, "*versions pairs width"]:
        return self.mean + jnp.exp(self.log_variance / 2) * noise


class Projected(NamedTuple):
    """The joint Gaussian of an affine map of several versions. See `project`."""

    mean: Float[Array, "versions pairs outputs"]
    root: Float[Array, "pairs versions outputs versions*outputs"]  # of the covariance

    def noise_width(self) -> int:
        return self.root.shape[-1]

    def at(self, noise: Float[Array, "pairs _"]) -> Float[Array, "versions pairs outputs"]:
        return self.mean + jnp.einsum("pvon,pn->vpo", self.root, noise, precision="highest")


def sample(
    key: Keys, gaussian: Gaussian | Projected, samples: int
) -> Float[Array, "samples *versions pairs width"]:
    """The reparameterised sampler (Eq. 15): z = μ + σ ⊙ ε, with ε ~ N(0, I).

    >>> narrow = Gaussian(jnp.array([[1.0, 2.0]]), jnp.full((1, 2), -100.0))
    >>> sample(jax.random.key(0), narrow, 2).tolist()
    [[[1.0, 2.0]], [[1.0, 2.0]]]
    """
    return jax.vmap(gaussian.at)(_noise(key, gaussian, samples))


def _noise(
    key: Keys, gaussian: Gaussian | Projected, samples: int
) -> Float[Array, "samples pairs _"]:
    keys = key if key.ndim else jax.random.split(key, gaussian.mean.shape[-2])
    shape = samples, gaussian.noise_width()
    return jax.vmap(lambda key: jax.random.normal(key, shape), out_axes=1)(keys)


def _mean_of(function: Callable[[Array], Array], rows: Array) -> Array:
    """One row at a time, which needs less memory, and on a CPU is quicker than a sum after."""
    zeros = jnp.zeros_like(jax.eval_shape(function, rows[0]))
    return jax.lax.scan(lambda total, row: (total + function(row), None), zeros, rows)[0] / len(
        rows
    )


def entropy(gaussian: Gaussian) -> Float[Array, "*versions pairs"]:
    """h = ½ ln det(2πe σ²), in nats.

    >>> round(float(entropy(Gaussian(jnp.zeros((1, 1)), jnp.zeros((1, 1))))[0]), 4)
    1.4189
    """
    return (gaussian.log_variance + np.log(2 * np.pi * np.e)).sum(axis=-1) / 2


def uncertainty_aware_loss(
    key: Keys,
    gaussian: Gaussian,
    logits_of: Classifier,
    predicates: Targets,
    *,
    samples: int = 8,
    sample_weight: float = 0.1,
    entropy_weight: float = 1e-4,
    entropy_floor: float = PAPER_ENTROPY_FLOOR,
) -> Float[Array, " pairs"]:
    """Each pair's loss (Eqs. 11–14), for the classifier φ and N samples z:

    (1 − λ) CE(φ(μ)) + λ mean CE(φ(z)) + α max(0, γ − h).

    The keywords are N, λ, α and γ.
    """
    sampled = jax.vmap(cross_entropy, (0, None))(
        sampled_logits(key, gaussian, logits_of, samples), predicates
    )
    at_mean, weights = (
        cross_entropy(logits_of(gaussian.mean), predicates),
        (sample_weight, entropy_weight),
    )
    return weighted_loss(at_mean, sampled, entropy_floor - entropy(gaussian), *weights)


def sampled_logits(
    key: Keys, gaussian: Gaussian, logits_of: Classifier, samples: int
) -> Float[Array, "samples pairs predicates"]:
    """Returns φ(z) for each sample z. They are classified one at a time, to save memory."""
    return jax.lax.map(lambda noise: logits_of(gaussian.at(noise)), _noise(key, gaussian, samples))


def weighted_loss(
    at_mean: Float[Array, " pairs"],
    sampled: Float[Array, "samples pairs"],
    missing_entropy: Float[Array, " pairs"],
    sample_weight: float,
    entropy_weight: float,
) -> Float[Array, " pairs"]:
    """Combines the terms of `uncertainty_aware_loss`, for any loss in place of CE."""
    mixed = (1 - sample_weight) * at_mean + sample_weight * sampled.mean(axis=0)
    return mixed + entropy_weight * jax.nn.relu(missing_entropy)


def predict(
    key: Keys, gaussian: Gaussian | Projected, probabilities_of: Classifier, samples: int = 8
) -> Float[Array, "pairs predicates"]:
    """K-sample inference (Eq. 9): the mean of the probabilities of K samples."""
    return _mean_of(probabilities_of, sample(key, gaussian, samples))


def project(
    gaussian: Gaussian,
    kernel: Float[Array, "width outputs"],
    projected_mean: Float[Array, "versions pairs outputs"],
) -> Projected:
    """The distribution of zW + b for every version, given μW + b.

    Its covariance is Wᵀ diag(σ σ′) W, so a sample needs as many random numbers as there are
    outputs, however wide z is.
    """
    versions, pairs, outputs = projected_mean.shape
    # Later versions are drawn as differences from the one before. An effect is such a
    # difference, and this way the jitter is small beside it, not merely beside each version.
    scales = jnp.diff(jnp.exp(gaussian.log_variance / 2), axis=0, prepend=0.0)
    upper = np.triu_indices(outputs)
    entry = np.zeros((outputs, outputs), int)
    entry[upper] = entry.T[upper] = np.arange(len(upper[0]))
    products = kernel[:, upper[0]] * kernel[:, upper[1]]
    blocks = {
        (a, b): jnp.dot(scales[a] * scales[b], products, precision="highest")[:, entry]
        for a in range(versions)
        for b in range(a + 1)
    }
    covariance = jnp.block(
        [[blocks[max(a, b), min(a, b)] for b in range(versions)] for a in range(versions)]
    )
    jitter = (_JITTER * covariance + 1e-30) * jnp.eye(versions * outputs)
    factorise = partial(jnp.linalg.cholesky, symmetrize_input=False)
    # On a CPU, a large batch waits for a thread pool that other devices may have filled, for ever.
    root = jax.lax.platform_dependent(
        covariance + jitter, cpu=partial(jax.lax.map, factorise), default=factorise
    )
    return Projected(projected_mean, root.reshape(pairs, versions, outputs, -1).cumsum(axis=1))
