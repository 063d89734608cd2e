"""VCTree's hybrid learning: after supervised training, the tree's scorer learns from recall."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from sgg_jax._internal import devices
from sgg_jax.data.batch import Batch
from sgg_jax.losses.supervised import Loss
from sgg_jax.models.interface import EXPLORE, DataInfo, Outputs, Variables
from sgg_jax.models.labelling import final_objects
from sgg_jax.models.rows import sum_by

REWARD_DEPTH = 100


def recall(
    outputs: Outputs, batch: Batch, data: DataInfo, depth: int = REWARD_DEPTH
) -> Float[Array, " images"]:
    """Each image's R@`depth`, as a fraction, among the batch's pairs."""
    assert batch.recall_shares is not None
    objects, images = (
        final_objects(data, outputs.object_logits, batch),
        len(batch.object_start),
    )
    predicate_scores = outputs.predicate_scores[0, :, 1:]
    scores = (
        predicate_scores.max(axis=1)
        * objects.scores[batch.subjects]
        * objects.scores[batch.objects]
    )
    image = jnp.where(batch.pair_mask, batch.object_image[batch.subjects], images)
    # Pairs lie image by image, so sorting leaves each image's pairs in its own rows.
    order = jnp.lexsort((-scores, image))
    listed = jnp.arange(len(order)) - jnp.searchsorted(image, image) < depth
    right = objects.labels == batch.labels
    gained = batch.recall_shares[jnp.arange(len(order)), predicate_scores.argmax(axis=1) + 1]
    gained *= right[batch.subjects] & right[batch.objects]
    return sum_by(gained[order] * listed, image, images)


def objective(model: Any, variables: Variables, batch: Batch, key: Array, *, rollouts: int) -> Loss:
    """The mean of (R_greedy − R_sampled) ln p(the sampled edge), over images and rollouts.

    Only the layers that give that probability get a gradient.
    """

    def reward(outputs: Outputs) -> Array:
        return recall(jax.lax.stop_gradient(outputs), batch, model.data)

    def rollout(key: Array) -> tuple[Array, Array]:
        outputs, sown = model.apply(variables, batch, rngs={EXPLORE: key}, mutable=EXPLORE)
        [log_probability] = jax.tree.leaves(sown)
        return reward(outputs), log_probability

    greedy = reward(model.apply(jax.lax.stop_gradient(variables), batch))
    sampled, log_probabilities = jax.vmap(rollout)(jax.random.split(key, rollouts))
    losses = ((greedy - sampled) * log_probabilities).mean(axis=0)
    share = devices.share_of_mean(losses, batch.object_count > 0)
    return share, ({"reinforcement": share}, {})
