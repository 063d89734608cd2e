"""The recall metrics, summed over batches and divided once. docs/evaluating.md defines each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from sgg_jax.data.scenes import Scene
from sgg_jax.errors import SggError
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.matches import Matches
from sgg_jax.evaluation.matching import Protocol, Rank, Ranks, match
from sgg_jax.evaluation.objects import ObjectTotals
from sgg_jax.evaluation.open_images import Candidates, OpenImagesTotals
from sgg_jax.evaluation.zero_shot import ZeroShot

KS = (20, 50, 100)
BY_PREDICATE = "mR", "ngmR", "mR_pooled"
TRIPLES_PER_BATCH = 50_000


@dataclass(frozen=True)
class PredicateRecall:
    relations: int
    recall: dict[str, float]  # by "R@20" and so on; the terms that mR averages


@dataclass(frozen=True)
class Evaluation:
    """Results in percent. A metric that is undefined for the data is left out."""

    metrics: dict[str, float]
    per_predicate: dict[str, PredicateRecall]
    images: int  # only images with a true relation are counted
    images_without_triples: int  # these score zero
    objects: dict[str, float] | None = None  # "accuracy" in SGCls, and "mAP@0.5" in SGDet
    adjustment_curve: list[dict[str, float]] | None = None  # each point has its "strength"
    matches: Matches | None = field(default=None, repr=False)
    # With `matches` under the Open Images protocol, those of the first seed.
    candidates: Candidates | None = field(default=None, repr=False)
    # The rest is present when seeds are given. `metrics` and `per_predicate` are then means.
    seeds: list[int] | None = None
    std: dict[str, float] | None = None
    oracle_recall: list[float] | None = None  # for the first 1, 2, … seeds
    oracle_recall_at: dict[str, list[float]] | None = None  # by "oR@20" and so on
    softmax_oracle_recall: list[float] | None = None  # a deterministic model's softmax samples


def evaluate_graphs(
    predicted: Iterable[tuple[Scene, Graph]],
    predicates: Sequence[str],
    protocol: Protocol,
    zero_shot: ZeroShot | None = None,
    summed: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Evaluation:
    """Scores a stream of scenes and their graphs. Mean recall averages over `predicates`.

    If several processes share the scenes, `summed` must sum an array over all of them.
    """
    totals, objects = Totals(predicates, protocol, zero_shot), ObjectTotals(protocol.task)
    for scenes, graphs in batches(predicted, lambda graph: graph, objects):
        totals.add(scenes, graphs, match(scenes, graphs, max(KS), protocol))
    if summed:
        totals.combine(summed)
        return totals.evaluation()
    return replace(totals.evaluation(), objects=objects.result())


def batches[Predicted](
    predicted: Iterable[tuple[Scene, Predicted]],
    graph_of: Callable[[Predicted], Graph],
    objects: ObjectTotals,
) -> Iterator[tuple[list[Scene], list[Predicted]]]:
    """Yields batches of the scenes that have a relation, and adds every scene to `objects`."""
    scenes: list[Scene] = []
    graphs: list[Predicted] = []
    size = 0
    for scene, graph in predicted:
        objects.add(scene, graph_of(graph))
        if len(scene.relations):
            scenes.append(scene)
            graphs.append(graph)
            size += len(graph_of(graph).triples) + len(scene.relations)
        if size >= TRIPLES_PER_BATCH:
            yield scenes, graphs
            scenes, graphs, size = [], [], 0
    if scenes:
        yield scenes, graphs


class Terms(NamedTuple):
    """The inputs of one metric: hits are averaged by weight in each column, then over columns."""

    image: Int[np.ndarray, " relations"]
    column: Int[np.ndarray, " relations"]
    weight: Float[np.ndarray, " relations"]
    hits: Bool[np.ndarray, "relations ks"]


def metric_names(protocol: Protocol) -> list[str]:
    """Returns the metrics' names in table order, without F, which is computed from R and mR."""
    names = ["R", "ngR", "mR", "ngmR", "mR_pooled", "zR", "ngzR"]
    names += ["A"] * (protocol.task != "sgdet")
    if protocol.vrd:
        names += [*["predicate"] * (protocol.task == "predcls"), "phrase", "relationship"]
    return names


def recall_terms(
    found: Ranks, protocol: Protocol, unseen: Bool[np.ndarray, " relations"]
) -> dict[str, Terms]:
    """Returns each metric's terms, with one column per predicate for those in BY_PREDICATE."""
    image, predicate = found.image, found.classes[:, 1] - 1
    overall, terms = np.zeros_like(image), {}

    def within_images(rank: Rank, column: np.ndarray, kept: Any = slice(None)) -> Terms:
        keys = image[kept] * (column.max(initial=0) + 1) + column[kept]
        _, key, size = np.unique(keys, return_inverse=True, return_counts=True)
        return Terms(image[kept], column[kept], 1 / size[key], rank[kept, None] < KS)

    def pooled(rank: Rank, column: np.ndarray = overall) -> Terms:
        return Terms(image, column, np.ones(len(image)), rank[:, None] < KS)

    for prefix, rank in (("", found.constrained), ("ng", found.unconstrained)):
        terms[f"{prefix}R"] = within_images(rank, overall)
        terms[f"{prefix}mR"] = within_images(rank, predicate)
        terms[f"{prefix}zR"] = within_images(rank, overall, unseen)
    terms["mR_pooled"] = pooled(found.constrained, predicate)
    terms |= {"A": pooled(found.annotated), "predicate": pooled(found.predicate)}
    terms |= {"relationship": pooled(found.relationship), "phrase": pooled(found.phrase)}
    return {name: terms[name] for name in metric_names(protocol)}


def harmonic_mean(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return 2 * a * b / np.maximum(a + b, 1e-12)


class _Mean:
    """Means of recall at each K, one for each column."""

    def __init__(self, columns: int) -> None:
        self.sums, self.counts = np.zeros((columns, len(KS))), np.zeros(columns, np.int64)

    def add(self, terms: Terms) -> None:
        np.add.at(self.sums, terms.column, terms.hits * terms.weight[:, None])
        self.counts += np.bincount(terms.column, terms.weight, len(self.counts)).round().astype(int)

    def percent(self) -> Float[np.ndarray, "columns ks"]:
        """Returns the means in percent. A column with no relation gets zero."""
        return 100 * self.sums / np.maximum(self.counts, 1)[:, None]


class Totals:
    """Running sums of every recall metric."""

    def __init__(
        self, predicates: Sequence[str], protocol: Protocol, zero_shot: ZeroShot | None
    ) -> None:
        self._predicates, self._protocol, self._zero_shot = predicates, protocol, zero_shot
        self._means = {
            name: _Mean(len(predicates) if name in BY_PREDICATE else 1)
            for name in metric_names(protocol)
        }
        self._without_triples = 0
        self.open_images = OpenImagesTotals() if protocol.name == "open-images" else None

    def unseen(self, found: Ranks) -> Bool[np.ndarray, " relations"]:
        if self._zero_shot is None:
            return np.zeros(len(found.image), bool)
        return self._zero_shot.holds(found.classes)

    def add(self, scenes: Sequence[Scene], graphs: Sequence[Graph], found: Ranks) -> None:
        if self.open_images:
            for scene, graph in zip(scenes, graphs, strict=True):
                self.open_images.add(scene, graph)
        self._without_triples += sum(len(graph.triples) == 0 for graph in graphs)
        for name, terms in recall_terms(found, self._protocol, self.unseen(found)).items():
            self._means[name].add(terms)

    def combine(self, summed: Callable[[np.ndarray], np.ndarray]) -> None:
        self._without_triples = int(summed(np.array(self._without_triples)))
        for mean in self._means.values():
            mean.sums, mean.counts = summed(mean.sums), summed(mean.counts).astype(np.int64)

    def evaluation(self) -> Evaluation:
        images = int(self._means["R"].counts[0])
        if not images:
            raise SggError("no scene has a true relation, so recall is undefined")
        values = {
            name: mean.percent().mean(axis=0)
            for name, mean in self._means.items()
            if mean.counts.any()
        }
        values["F"] = harmonic_mean(values["R"], values["mR"])
        metrics = {key: v for name, row in values.items() for key, v in _by_k(name, row).items()}
        metrics |= self.open_images.result() if self.open_images else {}
        rows = zip(
            self._means["mR_pooled"].counts.tolist(), self._means["mR"].percent(), strict=True
        )
        per_predicate = [PredicateRecall(count, _by_k("R", row)) for count, row in rows]
        named = dict(zip(self._predicates, per_predicate, strict=True))
        return Evaluation(metrics, named, images, self._without_triples)


def _by_k(name: str, values: Float[np.ndarray, " ks"]) -> dict[str, float]:
    return {f"{name}@{k}": value for k, value in zip(KS, values.tolist(), strict=True)}
