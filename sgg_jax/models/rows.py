"""Operations on the rows of a packed batch that respect the borders between its images."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from sgg_jax.data.batch import Batch
from sgg_jax.data.dataset import MAX_BOXES

# In training, "dropout" is a different stream of keys on each device, and this one is shared.
SCENES = "scenes"
_fold_each = jax.vmap(jax.random.fold_in)


def shared_key(module: nn.Module) -> Key[Array, ""]:
    """Returns a key for training that is the same on every device, for the functions below."""
    return module.make_rng(SCENES if module.has_rng(SCENES) else "dropout")


def scene_keys(key: Key[Array, ""], batch: Batch) -> Key[Array, " images"]:
    """Keys that depend on the scene and not on its place in a batch, as do the two below."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, batch.scene_seed)


def object_keys(key: Key[Array, ""], batch: Batch) -> Key[Array, " objects"]:
    return _fold_each(scene_keys(key, batch)[batch.object_image], _within_image(batch))


def pair_keys(key: Key[Array, ""], batch: Batch) -> Key[Array, " pairs"]:
    index = _within_image(batch)
    keys = scene_keys(key, batch)[batch.object_image[batch.subjects]]
    return _fold_each(keys, index[batch.subjects] * MAX_BOXES + index[batch.objects])


def _within_image(batch: Batch) -> Int[Array, " objects"]:
    return jnp.arange(len(batch.labels)) - batch.object_start[batch.object_image]


def same_image(batch: Batch) -> Bool[Array, "objects objects"]:
    """The padding counts as one more image."""
    return batch.object_image[:, None] == batch.object_image


def best_in_image(scores: Float[Array, " objects"], batch: Batch) -> Int[Array, " images"]:
    """The first row of each image that has its highest score."""
    member = batch.object_image == jnp.arange(len(batch.object_start))[:, None]
    return jnp.where(member, scores, -jnp.inf).argmax(axis=1)


def sum_by(
    values: Float[Array, "rows *width"], group: Int[Array, " rows"], groups: int
) -> Float[Array, "groups *width"]:
    """Adds up the rows of each group, and drops those whose group is out of range."""

    def scattered(values: Array, group: Array) -> Array:
        return jax.ops.segment_sum(values, group, groups)

    # A GPU scatters in no fixed order, so its sums would differ from call to call.
    def multiplied(values: Array, group: Array) -> Array:
        return jnp.tensordot(jax.nn.one_hot(group, groups, axis=0), values, 1, precision="highest")

    return jax.lax.platform_dependent(values, group, cpu=scattered, default=multiplied)


def sum_pairs(
    values: Float[Array, "pairs width"], receiver: Int[Array, " pairs"], batch: Batch
) -> Float[Array, "objects width"]:
    """Sends each pair's values to one of its two objects."""
    objects = len(batch.labels)
    return sum_by(values, jnp.where(batch.pair_mask, receiver, objects), objects)


def image_means(
    values: Float[Array, "objects width"], batch: Batch
) -> Float[Array, "objects width"]:
    """Returns for each object the mean over the objects of its image."""
    sums = sum_by(values, batch.object_image, len(batch.object_count))
    return (sums / jnp.maximum(batch.object_count, 1)[:, None])[batch.object_image]
