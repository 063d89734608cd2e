"""The supervised loss: all its terms, from a model's outputs and the batch."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jaxtyping import Array, Float, Key

from sgg_jax import pum
from sgg_jax._internal import devices
from sgg_jax.config.schema import LossSettings, PumSettings
from sgg_jax.data.batch import Batch
from sgg_jax.errors import SggError
from sgg_jax.losses.cross_entropy import cross_entropy
from sgg_jax.losses.debiasing import rarity_weights
from sgg_jax.models.calling import call, check_shape
from sgg_jax.models.interface import INTERNALS, REGULARISERS, Logits, Outputs, Variables
from sgg_jax.models.model import RelationModel
from sgg_jax.models.rows import SCENES, same_image

Scalars = dict[str, Float[Array, ""]]
# The total, and then its named terms and the updated state.
Loss = tuple[Float[Array, ""], tuple[Scalars, Variables]]


def supervised_loss(
    settings: LossSettings,
    pair_loss: Callable[..., Float[Array, " pairs"]],
    model: RelationModel,
    variables: Variables,
    batch: Batch,
    key: Key[Array, ""],
) -> Loss:
    """Returns the loss. On one of several devices, that is the device's share of it."""
    batch = batch._replace(predicate_weights=_predicate_weights(batch, settings, model))
    rngs = {SCENES: key, "dropout": jax.random.fold_in(key, 1 + devices.index())}
    mutable = nn.DenyList(["params", INTERNALS])
    result: Any = model.apply(variables, batch, train=True, rngs=rngs, mutable=mutable)
    outputs, state = result

    def of_logits(logits: Logits) -> Float[Array, " pairs"]:
        losses = call(pair_loss, logits, batch.predicate_weights, batch=batch, outputs=outputs)
        check_shape("loss", losses, pairs=len(logits))
        return losses

    terms = _terms(outputs, batch, of_logits, model.pum_settings)
    for path, values in traverse_util.flatten_dict(state.pop(REGULARISERS, {})).items():
        for value in values:
            terms[path[-1]] = _regulariser_share(path[-1], value, batch) + terms.get(path[-1], 0)
    return jnp.stack(list(terms.values())).sum(), (terms, state)


def _predicate_weights(
    batch: Batch, settings: LossSettings, model: RelationModel
) -> Float[Array, "pairs predicates"]:
    targets = jax.nn.one_hot(batch.predicates, model.data.predicates)
    if settings.predicates == "all":
        assert batch.recall_shares is not None
        total = batch.recall_shares.sum(axis=1, keepdims=True)
        targets = jnp.where(total > 0, batch.recall_shares / jnp.maximum(total, 1e-30), targets)
    if settings.balance:
        counts = model.data.statistics.predicate_counts
        targets *= np.r_[1, rarity_weights(counts, settings.balance)].astype(np.float32)
    return targets


def _terms(
    outputs: Outputs, batch: Batch, of_logits: Callable[[Logits], Array], settings: PumSettings
) -> Scalars:
    auxiliary, losses = outputs.auxiliary, of_logits(outputs.predicate_logits)
    if outputs.entropy is not None:
        floor = settings.entropy_floor
        floor = pum.PAPER_ENTROPY_FLOOR * auxiliary["relative_width"] if floor is None else floor
        sampled = jax.vmap(of_logits)(auxiliary["sampled_logits"])
        weights = settings.sample_weight, settings.entropy_weight
        losses = pum.weighted_loss(losses, sampled, floor - outputs.entropy, *weights)
    terms = {"predicate": devices.share_of_mean(losses, batch.pair_mask)}
    if outputs.object_logits is not None:
        losses = cross_entropy(outputs.object_logits, batch.labels)
        terms["object"] = devices.share_of_mean(losses, batch.object_mask)
    for name, logits in auxiliary.get("branch_logits", {}).items():
        share = devices.share_of_mean(of_logits(logits), batch.pair_mask)
        terms[f"auxiliary_{name}"] = auxiliary.get("branch_weight", 1) * share
    if "relatedness" in auxiliary:
        terms["tree"] = _relatedness_loss(auxiliary["relatedness"], batch)
    return terms


def _relatedness_loss(logits: Float[Array, "objects objects"], batch: Batch) -> Float[Array, ""]:
    """Binary cross-entropy against "related in either direction", averaged within each image."""
    annotated = batch.predicates > 0
    related = jnp.zeros(logits.shape, bool).at[batch.subjects, batch.objects].max(annotated)
    losses = optax.sigmoid_binary_cross_entropy(logits, related | related.T)
    counted = same_image(batch) & batch.object_mask
    shares = losses / jnp.maximum(batch.object_count[batch.object_image], 1) ** 2
    images = devices.total_rows(batch.object_count > 0)
    return jnp.where(counted, shares, 0).sum() / jnp.maximum(images, 1)


def _regulariser_share(name: str, value: Array, batch: Batch) -> Float[Array, ""]:
    """A number is averaged over the devices that have a scene, and an array over the pairs."""
    if jnp.shape(value) == batch.pair_mask.shape:
        return devices.share_of_mean(value, batch.pair_mask)
    if jnp.ndim(value):
        raise SggError(
            f"the sown loss {name!r} has the shape {value.shape}; sow one number, or one per pair"
        )
    return devices.share_of_mean(jnp.reshape(value, 1), batch.object_mask.any(keepdims=True))
