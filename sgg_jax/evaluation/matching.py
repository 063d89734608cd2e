"""Ranks a batch of graphs, and finds the first triple that matches each true relation."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np
from jaxtyping import Bool, Float, Int

from sgg_jax.boxes import enclosing, iou
from sgg_jax.data.scenes import Scene, offsets
from sgg_jax.data.statistics import class_triples, triple_codes
from sgg_jax.errors import SggError
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.settings import Task

IOU_THRESHOLD = 0.5
_MATCHES_AT_ONCE = 1 << 16
UNMATCHED = np.iinfo(np.int32).max
Rank = Int[np.ndarray, " relations"]


@dataclass(frozen=True)
class Protocol:
    task: Task
    vrd: int | None = None  # for VRD's metrics, how many predicates a pair may offer

    def __post_init__(self) -> None:
        if self.task not in get_args(Task):
            raise SggError(f"unknown task {self.task!r}; choose from {', '.join(get_args(Task))}")
        if self.vrd is not None and self.vrd < 1:
            raise SggError("a pair must offer at least one predicate")

    @property
    def per_pair(self) -> int:
        return self.vrd or 1


class Matches(NamedTuple):
    """One entry for each true relation. Ranks count from 0 within the image."""

    image: Int[np.ndarray, " relations"]
    classes: Int[np.ndarray, "relations 3"]  # subject class, predicate, object class
    constrained: Rank  # among each pair's best predicate
    unconstrained: Rank  # among all triples
    annotated: Rank  # among the best predicates of the annotated pairs
    phrase: Rank  # in VRD: as the first, where only the box around both ends must overlap


class _Triples(NamedTuple):
    """The triples of many images, pointing into their boxes laid end to end."""

    image: Int[np.ndarray, " triples"]
    rows: Int[np.ndarray, "triples 3"]
    boxes: Float[np.ndarray, "objects 4"]
    labels: Int[np.ndarray, " objects"]
    starts: Int[np.ndarray, " images+1"]

    @classmethod
    def join(cls, images: Sequence[Scene | Graph], rows: Sequence[np.ndarray]) -> "_Triples":
        starts = offsets([len(image.boxes) for image in images])
        image = np.repeat(np.arange(len(images)), [len(part) for part in rows])
        joined = np.concatenate(rows).astype(np.int64)
        joined[:, ::2] += starts[image, None]
        boxes = np.concatenate([image.boxes for image in images]).astype(np.float64)
        return cls(image, joined, boxes, np.concatenate([i.labels for i in images]), starts)

    def ends(self, index: np.ndarray) -> Float[np.ndarray, "triples 2 4"]:
        return self.boxes[self.rows[index, ::2]]

    def take(self, index: np.ndarray) -> "_Triples":
        return self._replace(image=self.image[index], rows=self.rows[index])


def match(
    scenes: Sequence[Scene], graphs: Sequence[Graph], depth: int, protocol: Protocol
) -> Matches:
    """Looks `depth` deep into each ranking."""
    truth = _Triples.join(scenes, [scene.relations for scene in scenes])
    guess = _Triples.join(graphs, [graph.triples for graph in graphs])
    scores = np.concatenate([graph.scores for graph in graphs])

    # Equal scores go by subject, object and predicate, so the order of a file never matters.
    pair = guess.rows[:, 0] * len(guess.boxes) + guess.rows[:, 2]
    order = np.lexsort(
        (pair * (guess.rows[:, 1].max(initial=0) + 1) + guess.rows[:, 1], -scores, guess.image)
    )
    guess = guess.take(order)
    by_pair, best_of_pair = np.argsort(pair[order], kind="stable"), np.ones(len(order), bool)
    grouped, most = pair[order][by_pair], protocol.per_pair
    best_of_pair[by_pair[most:]] = grouped[most:] != grouped[:-most]
    boxes_given = protocol.task != "sgdet"
    annotated = _on_annotated_pair(guess, truth) if boxes_given else np.zeros(len(order), bool)
    lists = best_of_pair, np.ones(len(order), bool), best_of_pair & annotated
    ranks = np.stack([_rank_within_image(guess.image, listed) for listed in lists])

    near = np.flatnonzero(ranks.min(axis=0, initial=UNMATCHED) < depth)
    first = np.full((4, len(truth.rows)), UNMATCHED)
    for guess_row, truth_row in _same_classes(guess.take(near), truth):
        guess_row = near[guess_row]
        own, true = guess.ends(guess_row), truth.ends(truth_row)
        both = (iou(own, true) >= IOU_THRESHOLD).all(axis=1)
        for ranking, found in zip(ranks, first, strict=False):
            np.minimum.at(found, truth_row[both], ranking[guess_row[both]])
        if protocol.vrd:
            around = iou(*(enclosing(e[:, 0], e[:, 1]) for e in (own, true))) >= IOU_THRESHOLD
            np.minimum.at(first[3], truth_row[around], ranks[0, guess_row[around]])
    return Matches(truth.image, class_triples(truth.rows, truth.labels), *first)


def _rank_within_image(
    image: Int[np.ndarray, " triples"], listed: Bool[np.ndarray, " triples"]
) -> Int[np.ndarray, " triples"]:
    before = np.cumsum(listed) - listed
    per_image = np.bincount(image[listed], minlength=image.max(initial=0) + 1)
    return np.where(listed, before - offsets(per_image)[image], UNMATCHED)


def _on_annotated_pair(guess: _Triples, truth: _Triples) -> Bool[np.ndarray, " triples"]:
    """Whether each triple joins two given boxes that some true relation joins."""
    given = np.full(len(guess.boxes), -1)
    for image in range(len(truth.starts) - 1):
        own, true = slice(*guess.starts[image : image + 2]), slice(*truth.starts[image : image + 2])
        given[own] = true.start + given_boxes(guess.boxes[own], truth.boxes[true])
    width = len(truth.boxes) + 1
    pairs = given[guess.rows[:, 0]] * width + given[guess.rows[:, 2]]
    return np.isin(pairs, truth.rows[:, 0] * width + truth.rows[:, 2])


def given_boxes(
    own: Float[np.ndarray, "own 4"], true: Float[np.ndarray, "true 4"]
) -> Int[np.ndarray, " own"]:
    """Which given box each of a tool's boxes is, since a tool may have reordered them."""
    if own.shape == true.shape and (np.array_equal(own, true) or iou(own, true).min() >= 0.9):
        return np.arange(len(own))
    return iou(own[:, None], true).argmax(axis=1)


def _same_classes(
    guess: _Triples, truth: _Triples
) -> Iterator[tuple[Int[np.ndarray, " matches"], Int[np.ndarray, " matches"]]]:
    """Every (guess, truth) of one image and the same three classes, a bounded number at a time."""
    guessed, true = (triple_codes(class_triples(t.rows, t.labels)) for t in (guess, truth))
    # Renumbered, so that an image fits in the key too. The last stands for any other classes.
    known, true = np.unique(np.append(true, np.iinfo(np.int64).max), return_inverse=True)
    place = np.searchsorted(known, guessed)
    guess_key = guess.image * len(known) + np.where(known[place] == guessed, place, true[-1])
    truth_key = truth.image * len(known) + true[:-1]
    by_key = np.argsort(truth_key)
    first, end = (np.searchsorted(truth_key[by_key], guess_key, side) for side in ("left", "right"))
    starts = offsets(end - first)
    cuts = np.searchsorted(starts, np.arange(_MATCHES_AT_ONCE, starts[-1], _MATCHES_AT_ONCE))
    for low, high in itertools.pairwise([0, *cuts, len(first)]):
        rows = np.repeat(np.arange(low, high), (end - first)[low:high])
        yield rows, by_key[np.arange(starts[low], starts[high]) - starts[rows] + first[rows]]
