"""Classifies a batch's pairs a block at a time, so that a large scene needs little memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from sgg_jax.data.batch import Batch
from sgg_jax.models.interface import Encoded, Outputs

# Numbers in the widest array. A batch up to the first is done whole, and a block has the second.
MOST_NUMBERS, BLOCK_NUMBERS = 3 << 25, 1 << 24


def in_blocks(
    classify: Callable[[Encoded, Batch], Outputs], encoded: Encoded, batch: Batch, block_pairs: int
) -> Outputs:
    """Returns `classify(encoded, batch)`, for a function that treats each pair by itself."""
    pairs = len(batch.pair_mask)
    blocks = -(-pairs // block_pairs)
    size = -(-pairs // blocks)

    def one_block(rows: Int[Array, " size"]) -> tuple[Array, Array, Array | None]:
        part = batch._replace(
            pair_mask=batch.pair_mask[rows],
            subjects=batch.subjects[rows],
            objects=batch.objects[rows],
            predicates=batch.predicates[rows],
            union_index=jnp.arange(size),
            union_features=batch.union_features[batch.union_index[rows]],
        )
        states = None if encoded.pair_states is None else encoded.pair_states[rows]
        outputs = classify(encoded._replace(pair_states=states), part)
        return outputs.predicate_logits, outputs.predicate_scores.swapaxes(0, 1), outputs.entropy

    batch = jax.tree.map(jnp.asarray, batch)
    rows = jnp.minimum(jnp.arange(blocks * size), pairs - 1).reshape(blocks, size)
    logits, scores, entropy = jax.tree.map(
        lambda x: x.reshape(-1, *x.shape[2:])[:pairs], jax.lax.map(one_block, rows)
    )
    return Outputs(logits, scores.swapaxes(0, 1), encoded.logits, entropy)
