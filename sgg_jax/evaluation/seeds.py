"""Scores several predictions of each scene: their mean and spread, and oracle recall."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from sgg_jax.data.scenes import Scene
from sgg_jax.errors import SggError
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.matches import Matches
from sgg_jax.evaluation.matching import UNMATCHED, Protocol, Ranks, match
from sgg_jax.evaluation.metrics import KS, Evaluation, PredicateRecall, Totals, batches
from sgg_jax.evaluation.objects import ObjectTotals
from sgg_jax.evaluation.zero_shot import ZeroShot

MAX_SEEDS = 100
_CUTS = (*KS, UNMATCHED)


def checked_seeds(seeds: Iterable[int]) -> list[int]:
    chosen = [operator.index(seed) for seed in itertools.islice(seeds, MAX_SEEDS + 1)]
    if not 0 < len(chosen) <= MAX_SEEDS or not all(0 <= seed < 2**32 for seed in chosen):
        raise SggError(f"give 1 to {MAX_SEEDS} seeds, each from 0 to {2**32 - 1}")
    if len(set(chosen)) < len(chosen):
        raise SggError(f"a seed repeats in {chosen}, and would give the same prediction twice")
    return chosen


class Samples(NamedTuple):
    graphs: Sequence[Graph]  # one per seed, or just one from a deterministic model
    # For a deterministic model: one graph per seed, with predicates sampled from its softmax.
    draws: Sequence[Graph] = ()


class _Oracle:
    """Oracle recall: a relation is a hit if any of the first M predictions has it."""

    def __init__(self, seeds: int) -> None:
        self._sums, self._images = np.zeros((seeds, len(_CUTS))), 0

    def add(self, found: Sequence[Ranks]) -> None:
        ranks: Int[np.ndarray, "seeds relations"] = np.stack([one.constrained for one in found])
        image = found[0].image
        hits = np.minimum.accumulate(ranks)[..., None] < _CUTS
        self._sums += (hits / np.bincount(image)[image, None]).sum(axis=1)
        self._images += int(image[-1]) + 1

    def percent(self) -> Float[np.ndarray, "cuts seeds"] | None:
        return 100 * self._sums.T / self._images if self._images else None


def evaluate_samples(
    predicted: Iterable[tuple[Scene, Samples]],
    seeds: Sequence[int],
    predicates: Sequence[str],
    protocol: Protocol,
    zero_shot: ZeroShot | None = None,
    matches: bool = False,
) -> Evaluation:
    """Scores each seed's graphs, and returns the means, their spread and oracle recall."""
    totals = [Totals(predicates, protocol, zero_shot) for _ in seeds]
    objects = ObjectTotals(protocol.task)
    oracle, drawn = _Oracle(len(seeds)), _Oracle(len(seeds))

    def matched(scenes: Sequence[Scene], graphs: Sequence[Graph]) -> Ranks:
        return match(scenes, graphs, UNMATCHED, protocol)

    distinct, kept = 1, []
    for scenes, samples in batches(predicted, lambda one: one.graphs[0], objects):
        by_seed = list(zip(*(one.graphs for one in samples), strict=True))
        found, distinct = [matched(scenes, graphs) for graphs in by_seed], len(by_seed)
        for total, graphs, ranks in zip(totals, by_seed, found, strict=False):
            total.add(scenes, graphs, ranks)
        oracle.add(found)
        if matches:
            kept.append(Matches.of_batch(scenes, by_seed[0], found, totals[0].unseen(found[0])))
        if draws := list(zip(*(one.draws for one in samples), strict=True)):
            drawn.add([matched(scenes, graphs) for graphs in draws])

    result = _averaged([total.evaluation() for total in totals[:distinct]])
    recall, from_softmax = oracle.percent(), drawn.percent()
    assert recall is not None
    *cut, uncut = recall.tolist()
    open_images = totals[0].open_images
    return replace(
        result,
        objects=objects.result(),
        matches=Matches.joined(kept) if matches else None,
        candidates=open_images.candidates() if matches and open_images else None,
        seeds=list(seeds),
        oracle_recall=uncut,
        oracle_recall_at={f"oR@{k}": row for k, row in zip(KS, cut, strict=True)},
        softmax_oracle_recall=None if from_softmax is None else from_softmax[-1].tolist(),
    )


def _averaged(each: Sequence[Evaluation]) -> Evaluation:
    def mean(rows: Sequence[dict[str, float]]) -> dict[str, float]:
        return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}

    first, metrics = each[0], [one.metrics for one in each]
    per_predicate = {
        name: PredicateRecall(row.relations, mean([one.per_predicate[name].recall for one in each]))
        for name, row in first.per_predicate.items()
    }
    std = {
        key: float(np.std([row[key] for row in metrics], ddof=min(len(each) - 1, 1)))
        for key in first.metrics
    }
    return replace(first, metrics=mean(metrics), per_predicate=per_predicate, std=std)
