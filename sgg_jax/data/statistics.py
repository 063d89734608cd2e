"""What the training split says about classes: the frequency table and the triples seen."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from sgg_jax._internal.files import read_arrays
from sgg_jax._internal.older_formats import upgraded_statistics
from sgg_jax._internal.outputs import write_arrays
from sgg_jax.data.scenes import Scene, ordered_pairs
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.ops import boxes

MAX_CLASS_PAIRS = 1 << 29
_LARGEST_DENSE_TABLE = 1 << 24  # entries; 64 MB, of which training needs about ten copies


@dataclass(frozen=True)
class Statistics:
    """Classes and predicates count from 1, as 0 is the background."""

    related_pairs: Int[np.ndarray, "related 2"]  # the subject and object classes of any relation
    relation_counts: Int[np.ndarray, "related predicates-1"]
    background: Int[np.ndarray, "classes classes"]
    seen_triples: Int[np.ndarray, "triples 3"]  # subject class, predicate, object class
    # The share of the scenes with class a that also have b, or a second a.
    cooccurrence: Float[np.ndarray, "classes classes"]
    predicate_counts: Int[np.ndarray, " predicates-1"]  # of all relations, overlapping or not

    @property
    def counts(self) -> Int[np.ndarray, "classes classes predicates"]:
        """The whole table, by subject, object and predicate. It is large for many classes."""
        classes = np.arange(len(self.background))
        return self.counts_of(classes[:, None], classes)

    def probabilities(
        self, smoothing: float = 0
    ) -> Float[np.ndarray, "classes classes predicates"]:
        """Returns P(predicate | subject class, object class) for every two classes."""
        classes = np.arange(len(self.background))
        return self.probabilities_of(classes[:, None], classes, smoothing)

    def counts_of(self, subjects: Any, objects: Any) -> Int[np.ndarray, "*pairs predicates"]:
        rows = self.row_numbers[subjects, objects]
        counts = np.zeros((*rows.shape, 1 + self.relation_counts.shape[1]), np.int32)
        counts[..., 0] = self.background[subjects, objects]
        counts[rows >= 0, 1:] = self.relation_counts[rows[rows >= 0]]
        return counts

    def probabilities_of(
        self, subjects: Any, objects: Any, smoothing: float
    ) -> Float[np.ndarray, "*pairs predicates"]:
        counts = self.counts_of(subjects, objects).astype(np.float32)
        return smoothed(counts, self.totals, subjects, objects, smoothing)

    @cached_property
    def row_numbers(self) -> Int[np.ndarray, "classes classes"]:
        """Where two classes stand in `related_pairs`, or -1."""
        numbers = np.full(self.background.shape, -1, np.int32)
        numbers[*self.related_pairs.T] = np.arange(len(self.related_pairs))
        return numbers

    @cached_property
    def totals(self) -> Float[np.ndarray, "2 classes predicates"]:
        """The counts of each class as the subject, and then as the object."""
        totals = np.zeros((2, len(self.background), 1 + self.relation_counts.shape[1]), np.float32)
        for role, classes in enumerate(self.related_pairs.T):
            totals[role, :, 0] = self.background.sum(axis=1 - role)
            np.add.at(totals[role, :, 1:], classes, self.relation_counts)
        return totals

    def save(self, path: Path) -> None:
        write_arrays(path, {field.name: getattr(self, field.name) for field in fields(self)})

    @classmethod
    def load(cls, path: Path) -> Statistics:
        arrays = upgraded_statistics(read_arrays(path, ["seen_triples", "cooccurrence"]))
        if arrays.keys() != {field.name for field in fields(cls)}:
            raise SggError(f"{path}: damaged or cut off")
        return cls(**arrays)


def smoothed(counts: Any, totals: Any, subjects: Any, objects: Any, smoothing: float) -> Any:
    """Turns the counts of pairs of classes into probabilities, in NumPy or JAX.

    `smoothing` first adds that many pairs, with predicates in proportion to
    P(predicate | subject) P(predicate | object) / P(predicate). `totals` is `Statistics.totals`.
    """
    if smoothing:
        expected = totals[0][subjects] * totals[1][objects] / totals[1].sum(axis=0).clip(1)
        counts = counts + smoothing * expected / expected.sum(axis=-1, keepdims=True)
    return counts / counts.sum(axis=-1, keepdims=True)


def class_triples(
    relations: Int[np.ndarray, "relations 3"], labels: Int[np.ndarray, " objects"]
) -> Int[np.ndarray, "relations 3"]:
    """Replaces each relation's two boxes by their classes."""
    triples = relations.copy()
    triples[:, ::2] = labels[relations[:, ::2]]
    return triples


def triple_codes(triples: Int[np.ndarray, "triples 3"]) -> Int[np.ndarray, " triples"]:
    """One number for each triple of classes. MAX_CLASSES fits in 20 bits."""
    subject, predicate, object_ = triples.astype(np.int64, copy=False).T
    return subject << 42 | predicate << 21 | object_


def check_table_size(vocabulary: Vocabulary) -> None:
    if (len(vocabulary.objects) + 1) ** 2 > MAX_CLASS_PAIRS:
        raise SggError(
            f"{len(vocabulary.objects):,} object classes make more than {MAX_CLASS_PAIRS:,} pairs "
            "of classes, which is the limit; keep the commonest, with `sgg convert --objects`"
        )


def sparse_table_rows(scenes: Iterable[Scene], vocabulary: Vocabulary) -> int | None:
    """Returns the number of related pairs of classes, if a row for every pair is too many."""
    classes, predicates = len(vocabulary.objects) + 1, len(vocabulary.predicates) + 1
    if classes * classes * predicates <= _LARGEST_DENSE_TABLE:
        return None
    ends = [scene.labels[scene.relations[:, ::2]] for scene in scenes]
    return len(np.unique(np.concatenate(ends), axis=0))


def count_statistics(
    scenes: Iterable[Scene], vocabulary: Vocabulary, overlapping_only: bool = True
) -> Statistics:
    """Counts as Neural Motifs does.

    With `overlapping_only`, a relation counts only if its boxes overlap, and a scene only if it
    has such a relation. The background count is one plus the number of overlapping pairs,
    annotated or not. Every relation counts as seen, overlapping or not.
    """
    check_table_size(vocabulary)
    classes, predicates = len(vocabulary.objects) + 1, len(vocabulary.predicates) + 1
    background, together = np.ones((classes, classes), np.int32), np.zeros((classes,) * 2, np.int32)
    having = np.zeros(classes, np.int32)
    listed, counted = [np.empty((0, 3), np.int32)], [np.empty(0, bool)]
    for scene in scenes:
        pairs, kept = ordered_pairs(len(scene.boxes)), np.ones(len(scene.relations), bool)
        # Unlike `np.add.at`, this counts an index once however often it repeats.
        having[scene.labels] += 1
        together[*scene.labels[pairs].T] += 1
        if overlapping_only:
            shared = boxes.extent(boxes.intersection(scene.boxes[:, None], scene.boxes)).min(-1)
            kept = shared[scene.relations[:, 0], scene.relations[:, 2]] > 0
            # For the background, boxes that share only an edge do not overlap.
            overlapping = shared[pairs[:, 0], pairs[:, 1]] > 1
            pairs = pairs[overlapping] if overlapping.any() else pairs
        if kept.any():
            np.add.at(background, tuple(scene.labels[pairs].T), 1)
        listed.append(class_triples(scene.relations, scene.labels))
        counted.append(kept)
    triples = np.concatenate(listed)
    related, rows = np.unique(triples[:, ::2], axis=0, return_inverse=True)
    counts = np.zeros((len(related), predicates - 1), np.int32)
    np.add.at(counts, (rows.ravel(), triples[:, 1] - 1), np.concatenate(counted))
    cooccurrence = (together / np.maximum(having, 1)[:, None]).astype(np.float32)
    totals = np.bincount(triples[:, 1] - 1, minlength=predicates - 1)
    return Statistics(related, counts, background, np.unique(triples, axis=0), cooccurrence, totals)
