"""Ranks a batch of graphs, and finds the first triple that matches each true relation."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np
from jaxtyping import Bool, Float, Int

from sgg_jax.config.schema import ProtocolName, Task
from sgg_jax.data.scenes import Scene, offsets
from sgg_jax.data.statistics import class_triples, triple_codes
from sgg_jax.errors import SggError
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.identity import Identities, identify, place_in_group
from sgg_jax.ops.boxes import enclosing, iou

IOU_THRESHOLD = 0.5
_MATCHES_AT_ONCE = 1 << 16
UNMATCHED = np.iinfo(np.int32).max
Rank = Int[np.ndarray, " relations"]


@dataclass(frozen=True)
class Protocol:
    task: Task
    vrd: int | None = None  # for VRD's metrics, how many predicates of each pair are ranked
    name: ProtocolName = "visual-genome"
    relation_nms: bool = False

    def __post_init__(self) -> None:
        if self.task not in get_args(Task):
            raise SggError(f"unknown task {self.task!r}; choose from {', '.join(get_args(Task))}")
        if self.vrd is not None and self.vrd < 1:
            raise SggError("--vrd, the number of predicates per pair, must be at least 1")
        if self.name not in (names := get_args(ProtocolName)):
            raise SggError(f"unknown protocol {self.name!r}; choose from {', '.join(names)}")

    @property
    def per_pair(self) -> int:
        return self.vrd or 1


class Ranks(NamedTuple):
    """For each true relation, the rank of its first match, counted from 0 within its image."""

    image: Int[np.ndarray, " relations"]
    classes: Int[np.ndarray, "relations 3"]  # subject class, predicate, object class
    constrained: Rank  # among each pair's best predicate
    unconstrained: Rank  # among all triples
    annotated: Rank  # among the best predicates of the annotated pairs
    # VRD's ranks, where one triple can match at most one relation.
    predicate: Rank  # as `annotated`
    relationship: Rank  # as `constrained`
    phrase: Rank  # as `constrained`, but only the union of the two boxes must overlap


class _Triples(NamedTuple):
    """The triples of many images, with indices into their concatenated boxes."""

    image: Int[np.ndarray, " triples"]
    rows: Int[np.ndarray, "triples 3"]
    boxes: Float[np.ndarray, "objects 4"]
    labels: Int[np.ndarray, " objects"]

    @classmethod
    def join(cls, images: Sequence[Scene | Graph], rows: Sequence[np.ndarray]) -> _Triples:
        starts = offsets([len(image.boxes) for image in images])
        image = np.repeat(np.arange(len(images)), [len(part) for part in rows])
        joined = np.concatenate(rows).astype(np.int64)
        joined[:, ::2] += starts[image, None]
        boxes = np.concatenate([image.boxes for image in images]).astype(np.float64)
        return cls(image, joined, boxes, np.concatenate([i.labels for i in images]))

    def ends(self, index: np.ndarray) -> Float[np.ndarray, "triples 2 4"]:
        return self.boxes[self.rows[index, ::2]]

    def take(self, index: np.ndarray) -> _Triples:
        return self._replace(image=self.image[index], rows=self.rows.take(index, axis=0))


def match(
    scenes: Sequence[Scene], graphs: Sequence[Graph], depth: int, protocol: Protocol
) -> Ranks:
    """Returns each true relation's ranks. Only ranks below `depth` are sure to be found."""
    truth = _Triples.join(scenes, [scene.relations for scene in scenes])
    guess = _Triples.join(graphs, [graph.triples for graph in graphs])
    scores = np.concatenate([graph.scores for graph in graphs])
    identities = identify(scenes, graphs, protocol.task)

    # Ties are broken by the subject's box, then the object's box, then the predicate.
    ties = _pair_codes(identities.order[guess.rows[:, ::2]], len(guess.boxes) + len(truth.boxes))
    ties = ties * (guess.rows[:, 1].max(initial=0) + 1) + guess.rows[:, 1]
    # One key for the image and the score sorts much faster than two.
    score_rank = np.unique(-scores, return_inverse=True)[1]
    guess = guess.take(np.lexsort((ties, guess.image * len(scores) + score_rank)))
    best = _best_of_each_pair(guess, identities, protocol.per_pair)
    annotated = protocol.task != "sgdet" and _on_annotated_pair(guess, truth, identities)
    lists = best, np.ones(len(best), bool), best & annotated
    ranks = np.stack([_rank_within_image(guess.image, listed) for listed in lists])

    near = np.flatnonzero(ranks.min(axis=0, initial=UNMATCHED) < depth)
    found = Ranks(
        truth.image,
        class_triples(truth.rows, truth.labels),
        *np.full((len(Ranks._fields) - 2, len(truth.rows)), UNMATCHED),
    )
    for guess_row, truth_row in _same_classes(guess.take(near), truth):
        guess_row = near[guess_row]
        own, true = guess.ends(guess_row), truth.ends(truth_row)
        overlap = iou(own, true).min(axis=1)
        hit = overlap >= IOU_THRESHOLD
        for ranking, first in zip(ranks, found[2:], strict=False):
            np.minimum.at(first, truth_row[hit], ranking[guess_row[hit]])
        if protocol.vrd:
            around = iou(*(enclosing(ends[:, 0], ends[:, 1]) for ends in (own, true)))
            _claim(found.predicate, ranks[2], guess_row, truth_row, overlap)
            _claim(found.relationship, ranks[0], guess_row, truth_row, overlap)
            _claim(found.phrase, ranks[0], guess_row, truth_row, around)
    return found


def _pair_codes(ends: Int[np.ndarray, "*pairs 2"], limit: int) -> Int[np.ndarray, "*pairs"]:
    return ends[..., 0] * limit + ends[..., 1]


def _best_of_each_pair(
    ranked: _Triples, identities: Identities, most: int
) -> Bool[np.ndarray, " triples"]:
    """Marks each pair's `most` best triples. Copies of a box count as one object."""
    ends = ranked.rows[:, ::2]
    best = place_in_group(_pair_codes(ends, len(ranked.boxes))) < most
    copies = np.bincount(identities.object)
    if (copies[identities.object] > identities.allowed).any():
        places = place_in_group(_pair_codes(identities.object[ends[best]], len(copies)))
        best[best] = places < most * identities.allowed[ends[best]].prod(axis=1)
    return best


def _claim(
    first: Rank,
    ranks: Int[np.ndarray, " triples"],
    triple: Int[np.ndarray, " matches"],
    relation: Int[np.ndarray, " matches"],
    overlap: Float[np.ndarray, " matches"],
) -> None:
    """Writes to `first` the rank of the triple that claims each relation.

    As in Lu's evaluator, each triple in turn claims the unclaimed relation that it overlaps most.
    """
    order = np.lexsort((relation, -overlap, triple))
    order = order[((overlap >= IOU_THRESHOLD) & (ranks[triple] < UNMATCHED))[order]]
    served = -1
    for claimant, claimed in zip(triple[order].tolist(), relation[order].tolist(), strict=True):
        if claimant != served and first[claimed] == UNMATCHED:
            first[claimed], served = ranks[claimant], claimant


def _rank_within_image(
    image: Int[np.ndarray, " triples"], listed: Bool[np.ndarray, " triples"]
) -> Int[np.ndarray, " triples"]:
    before = np.cumsum(listed) - listed
    per_image = np.bincount(image[listed], minlength=image.max(initial=0) + 1)
    return np.where(listed, before - offsets(per_image)[image], UNMATCHED)


def _on_annotated_pair(
    guess: _Triples, truth: _Triples, identities: Identities
) -> Bool[np.ndarray, " triples"]:
    """Whether each triple joins two given boxes that some true relation joins."""
    limit = 2 * (len(guess.boxes) + len(truth.boxes))
    subjects, objects = identities.true_keys[truth.rows[:, ::2].T]
    related = subjects[:, :, None] * limit + objects[:, None]
    return np.isin(_pair_codes(identities.key[guess.rows[:, ::2]], limit), related)


def _same_classes(
    guess: _Triples, truth: _Triples
) -> Iterator[tuple[Int[np.ndarray, " matches"], Int[np.ndarray, " matches"]]]:
    """Yields, in chunks, the rows of each guess and truth with the same image and three classes."""
    guessed, true = (triple_codes(class_triples(t.rows, t.labels)) for t in (guess, truth))
    # The codes are renumbered from 0, so that the image's number fits in the same key.
    known, true = np.unique(true, return_inverse=True)
    place = np.searchsorted(known, guessed)
    candidates = np.flatnonzero(known.take(place, mode="clip") == guessed)
    guess_key = guess.image[candidates] * len(known) + place[candidates]
    truth_key = truth.image * len(known) + true
    by_key = np.argsort(truth_key)
    first, end = (np.searchsorted(truth_key[by_key], guess_key, side) for side in ("left", "right"))
    starts = offsets(end - first)
    cuts = np.searchsorted(starts, np.arange(_MATCHES_AT_ONCE, starts[-1], _MATCHES_AT_ONCE))
    for low, high in itertools.pairwise([0, *cuts, len(first)]):
        rows = np.repeat(np.arange(low, high), (end - first)[low:high])
        within = np.arange(starts[low], starts[high]) - starts[rows]
        yield candidates[rows], by_key[first[rows] + within]
