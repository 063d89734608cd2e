"""Which ordered pairs of a scene a model is shown."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from sgg_jax.data.scenes import Scene, ordered_pairs, pair_rows


class Pairs(NamedTuple):
    boxes: Int[np.ndarray, "pairs 2"]  # subject, object
    predicates: Int[np.ndarray, " pairs"]  # the target; 0 is the background


def candidate_pairs(scene: Scene) -> Pairs:
    """Every ordered pair, with no targets: annotations never reach a prediction."""
    pairs = ordered_pairs(len(scene.boxes))
    return Pairs(pairs, np.zeros(len(pairs), np.int32))


def sample_pairs(
    scene: Scene, random: np.random.Generator, max_pairs: int, max_related: int
) -> Pairs:
    """Up to `max_related` annotated pairs, filled up to `max_pairs` with unannotated ones.

    A pair with several annotations draws one of them uniformly, repeats included.
    """
    pairs, predicates = candidate_pairs(scene)
    relations = scene.relations[scene.relations[:, 0] != scene.relations[:, 2]]
    relations = relations[random.permutation(len(relations))]
    # Where an index repeats, NumPy keeps the last value.
    predicates[pair_rows(relations[:, ::2], len(scene.boxes))] = relations[:, 1]
    if len(pairs) <= max_pairs and len(relations) <= max_related:
        return Pairs(pairs, predicates)

    related = random.permutation(np.flatnonzero(predicates))[: min(max_related, max_pairs)]
    unrelated = random.permutation(np.flatnonzero(predicates == 0))[: max_pairs - len(related)]
    kept = np.sort(np.concatenate([related, unrelated]))
    return Pairs(pairs[kept], predicates[kept])
