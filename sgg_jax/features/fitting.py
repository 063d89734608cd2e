"""Fits the linear layers of the adapted head, once for each fold, by L-BFGS."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, Shaped

from sgg_jax.ops.matmul import product
from sgg_jax.vision.layers import Params

_ITERATIONS = 40
_BIAS_UNIT, _SCALE_UNIT = 0.3, 0.1  # the sizes of their steps, against those of the weights


class Examples(NamedTuple):
    blocks: tuple[Float[np.ndarray, "rows _"], ...]
    prior: Float[np.ndarray, "rows outputs"]
    targets: Shaped[np.ndarray, " rows"]  # classes, or for a single output true and false
    weights: Float[np.ndarray, " rows"]
    folds: Int[np.ndarray, " rows"]

    @classmethod
    def joined(cls, each: Iterable[Examples]) -> Examples:
        return jax.tree.map(lambda *parts: np.concatenate(parts), *each)


def fitted(
    examples: Examples,
    start: Params,
    decay: float,
    covariance: Float[np.ndarray, "outputs outputs"] | None = None,
) -> Params:
    """Returns the parameters of a `Correction`. Each fold's copy learns from the other folds.

    Args:
        examples: What to learn.
        start: The parameters with no correction.
        decay: The strength of the pull back to `start`.
        covariance: For a softmax over classes, how alike their weights are expected to be.
    """
    if not len(examples.targets):
        return start
    # Each block of inputs gets a mean of zero and a total variance of one.
    blocks = [np.asarray(block, np.float32) for block in examples.blocks]
    mean = np.concatenate([block.mean(axis=0) for block in blocks])
    scale = np.concatenate(
        [np.full(b.shape[1], (b.var(axis=0).sum() + 1e-3) ** -0.5) for b in blocks]
    )
    outputs = examples.prior.shape[1]
    root = np.eye(1) if covariance is None else np.linalg.cholesky(covariance, upper=True)
    centre = float(examples.prior.mean())
    x, prior = (np.hstack(blocks) - mean) * np.float32(scale), np.float32(examples.prior) - centre
    data = jax.device_put((x, prior, examples.targets, np.float32(root)))
    zeros, unravel = ravel_pytree((np.zeros((len(mean), outputs)), np.zeros(outputs), 0.0))

    def loss(flat: Array, first_scale: Array, weights: Array, data: Any) -> Array:
        (kernel, bias, more), (x, prior, targets, root) = unravel(flat), data
        logits = product(x, product(kernel, root, "float32"), "float32") + _BIAS_UNIT * bias
        logits += (first_scale + _SCALE_UNIT * more) * prior + first_scale * centre
        if covariance is None:
            losses = optax.sigmoid_binary_cross_entropy(logits[:, 0], targets)
        else:
            # A class with no example takes no part, so nothing pushes its logit down.
            seen = jnp.zeros(outputs).at[targets].add(weights) > 0
            logits = jnp.where(seen, logits, -1e4)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        penalty = decay * (kernel**2).sum() + _BIAS_UNIT**2 * (bias**2).sum() + 0.1 * more**2
        return (weights * losses).sum() + penalty / 2

    gradient, copies = jax.jit(jax.value_and_grad(loss)), []
    for fold, first_scale in enumerate(start["scale"]):
        weights = np.float32(examples.weights * (examples.folds != fold))

        def objective(flat: np.ndarray, *inputs: Any) -> tuple[Any, ...]:
            return tuple(np.asarray(x, float) for x in gradient(np.float32(flat), *inputs, data))

        found = scipy.optimize.minimize(
            objective,
            zeros,
            (first_scale, weights),
            "L-BFGS-B",
            True,
            options={"maxiter": _ITERATIONS},
        )
        kernel, bias, more = jax.device_get(unravel(jnp.float32(found.x)))
        kernel = scale[:, None] * kernel @ root
        bias = _BIAS_UNIT * bias - mean @ kernel - _SCALE_UNIT * more * centre
        copies.append({"weights": kernel, "bias": bias, "scale": first_scale + _SCALE_UNIT * more})
    return jax.tree.map(lambda *each: np.stack(each).astype(np.float32), *copies)
