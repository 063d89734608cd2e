"""The recall metrics, summed over batches and divided once. docs/metrics.md defines each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int

from sgg_jax.data.scenes import Scene
from sgg_jax.errors import SggError
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.matching import Matches, Protocol, match
from sgg_jax.evaluation.objects import ObjectTotals
from sgg_jax.evaluation.zero_shot import ZeroShot

KS = (20, 50, 100)
_ORDER = (
    "R", "ngR", "mR", "ngmR", "mR_pooled", "zR", "ngzR", "A", "predicate", "phrase", "relationship",
)  # fmt: skip
_TRIPLES_PER_BATCH = 50_000
Prediction = TypeVar("Prediction")


@dataclass(frozen=True)
class PredicateRecall:
    relations: int
    recall: dict[str, float]  # by "R@20" and so on; the terms that mR averages


@dataclass(frozen=True)
class Evaluation:
    """Results in percent. A metric that is undefined for the data is left out."""

    metrics: dict[str, float]
    per_predicate: dict[str, PredicateRecall]
    images: int  # those with a true relation; no others count
    images_without_triples: int  # which score zero
    objects: dict[str, float] | None = None  # "accuracy" in SGCls, and "mAP@0.5" in SGDet
    # The rest is present when seeds are given. `metrics` and `per_predicate` are then means.
    seeds: list[int] | None = None
    std: dict[str, float] | None = None
    oracle_recall: list[float] | None = None  # for the first 1, 2, … seeds
    oracle_recall_at: dict[str, list[float]] | None = None  # by "oR@20" and so on
    softmax_oracle_recall: list[float] | None = None  # of draws from a deterministic model


def evaluate_graphs(
    predicted: Iterable[tuple[Scene, Graph]],
    predicates: Sequence[str],
    protocol: Protocol,
    zero_shot: ZeroShot | None = None,
    summed: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Evaluation:
    """Scores a stream of scenes and their graphs. Mean recall averages over `predicates`.

    Where other processes score the other scenes, `summed` adds up an array of each.
    """
    totals, objects = Totals(predicates, protocol, zero_shot), ObjectTotals(protocol.task)
    for scenes, graphs in batches(predicted, lambda graph: graph, objects):
        totals.add(graphs, match(scenes, graphs, max(KS), protocol))
    if summed:
        totals.combine(summed)
        return totals.evaluation()
    return replace(totals.evaluation(), objects=objects.result())


def batches(
    predicted: Iterable[tuple[Scene, Prediction]],
    graph_of: Callable[[Prediction], Graph],
    objects: ObjectTotals,
) -> Iterator[tuple[list[Scene], list[Prediction]]]:
    """Groups the scenes that have a relation, with their predictions. `objects` sees them all."""
    scenes: list[Scene] = []
    graphs: list[Prediction] = []
    size = 0
    for scene, graph in predicted:
        objects.add(scene, graph_of(graph))
        if len(scene.relations):
            scenes.append(scene)
            graphs.append(graph)
            size += len(graph_of(graph).triples) + len(scene.relations)
        if size >= _TRIPLES_PER_BATCH:
            yield scenes, graphs
            scenes, graphs, size = [], [], 0
    if scenes:
        yield scenes, graphs


class _Mean:
    """Means of recall at each K, one for each column, over groups of relations."""

    def __init__(self, columns: int) -> None:
        self.sums, self.counts = np.zeros((columns, len(KS))), np.zeros(columns, np.int64)

    def add(
        self,
        hits: Bool[np.ndarray, "relations ks"],
        group: Int[np.ndarray, " relations"],
        column: Int[np.ndarray, " relations"],
    ) -> None:
        """The relations that share a group and a column give that column one recall."""
        columns = len(self.counts)
        keys, key, size = np.unique(
            group * columns + column, return_inverse=True, return_counts=True
        )
        np.add.at(self.sums, column, hits / size[key, None])
        self.counts += np.bincount(keys % columns, minlength=columns)

    def percent(self) -> Float[np.ndarray, "columns ks"]:
        """A column with no relation has zero."""
        return 100 * self.sums / np.maximum(self.counts, 1)[:, None]


class Totals:
    def __init__(
        self, predicates: Sequence[str], protocol: Protocol, zero_shot: ZeroShot | None
    ) -> None:
        self._predicates, self._protocol, self._zero_shot = predicates, protocol, zero_shot
        self._means = defaultdict(
            lambda: _Mean(1), {name: _Mean(len(predicates)) for name in ("mR", "ngmR", "mR_pooled")}
        )
        self._without_triples = 0

    def add(self, graphs: Sequence[Graph], found: Matches) -> None:
        self._without_triples += sum(len(graph.triples) == 0 for graph in graphs)
        image, predicate = found.image, found.classes[:, 1] - 1
        relation, overall = np.arange(len(image)), np.zeros_like(image)
        unseen = overall > 0 if self._zero_shot is None else self._zero_shot.holds(found.classes)

        for prefix, rank in (("", found.constrained), ("ng", found.unconstrained)):
            hits = rank[:, None] < KS
            self._means[f"{prefix}R"].add(hits, image, overall)
            self._means[f"{prefix}mR"].add(hits, image, predicate)
            self._means[f"{prefix}zR"].add(hits[unseen], image[unseen], overall[unseen])
        self._means["mR_pooled"].add(found.constrained[:, None] < KS, relation, predicate)
        pooled = {"A": found.annotated} if self._protocol.task != "sgdet" else {}
        if self._protocol.vrd:
            pooled |= {"relationship": found.constrained, "phrase": found.phrase}
        if self._protocol.vrd and self._protocol.task == "predcls":
            pooled["predicate"] = found.annotated
        for name, rank in pooled.items():
            self._means[name].add(rank[:, None] < KS, relation, overall)

    def combine(self, summed: Callable[[np.ndarray], np.ndarray]) -> None:
        self._without_triples = int(summed(np.array(self._without_triples)))
        for mean in (self._means[name] for name in _ORDER):
            mean.sums, mean.counts = summed(mean.sums), summed(mean.counts).astype(np.int64)

    def evaluation(self) -> Evaluation:
        images = int(self._means["R"].counts[0])
        if not images:
            raise SggError("no scene has a true relation, so there is nothing to recall")
        values = {
            name: self._means[name].percent().mean(axis=0)
            for name in _ORDER
            if self._means[name].counts.any()
        }
        values["F"] = 2 * values["R"] * values["mR"] / np.maximum(values["R"] + values["mR"], 1e-12)
        metrics = {key: v for name, row in values.items() for key, v in _by_k(name, row).items()}
        rows = zip(
            self._means["mR_pooled"].counts.tolist(), self._means["mR"].percent(), strict=True
        )
        per_predicate = [PredicateRecall(count, _by_k("R", row)) for count, row in rows]
        named = dict(zip(self._predicates, per_predicate, strict=True))
        return Evaluation(metrics, named, images, self._without_triples)


def _by_k(name: str, values: Float[np.ndarray, " ks"]) -> dict[str, float]:
    return {f"{name}@{k}": value for k, value in zip(KS, values.tolist(), strict=True)}
