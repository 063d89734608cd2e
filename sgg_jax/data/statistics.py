"""What the training split says about classes: the frequency table and the triples seen."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from sgg_jax._internal.files import read_arrays
from sgg_jax._internal.older_formats import upgraded_statistics
from sgg_jax._internal.outputs import write_arrays
from sgg_jax.data.scenes import Scene, ordered_pairs
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.ops import boxes

MAX_TABLE_ENTRIES = 1 << 30


@dataclass(frozen=True)
class Statistics:
    counts: Int[np.ndarray, "classes classes predicates"]  # by subject, object and predicate
    seen_triples: Int[np.ndarray, "triples 3"]  # subject class, predicate, object class
    # The share of the scenes with class a that also have b, or a second a.
    cooccurrence: Float[np.ndarray, "classes classes"]
    predicate_counts: Int[np.ndarray, " predicates-1"]  # of all relations, overlapping or not

    def probabilities(
        self, smoothing: float = 0
    ) -> Float[np.ndarray, "classes classes predicates"]:
        """P(predicate | subject class, object class), where predicate 0 is the background.

        `smoothing` adds that many pairs to every two classes, with predicates in proportion to
        P(predicate | subject) P(predicate | object) / P(predicate).
        """
        counts = self.counts.astype(np.float32)
        if smoothing:
            by_subject, by_object = counts.sum(axis=1), counts.sum(axis=0)
            expected = by_subject[:, None] * by_object / np.maximum(by_object.sum(axis=0), 1)
            counts += smoothing * expected / expected.sum(axis=-1, keepdims=True)
        return counts / counts.sum(axis=-1, keepdims=True)

    def save(self, path: Path) -> None:
        write_arrays(path, vars(self))

    @classmethod
    def load(cls, path: Path) -> "Statistics":
        arrays = read_arrays(path, ["counts", "seen_triples", "cooccurrence"])
        return cls(**upgraded_statistics(arrays))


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
    classes, predicates = len(vocabulary.objects) + 1, len(vocabulary.predicates) + 1
    if classes * classes * predicates > MAX_TABLE_ENTRIES:
        raise SggError(
            f"{classes - 1:,} object classes and {predicates - 1:,} predicates need a frequency "
            f"table of more than {MAX_TABLE_ENTRIES:,} entries, which is the limit; keep the "
            "commonest, with `sgg convert`'s --objects and --predicates"
        )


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
    counts = np.zeros((classes, classes, predicates), np.int32)
    counts[..., 0] = 1
    seen = np.zeros(counts.shape, bool)
    having, together = np.zeros(classes, np.int32), np.zeros((classes, classes), np.int32)
    totals = np.zeros(predicates, np.int64)
    for scene in scenes:
        subject, predicate, object_ = class_triples(scene.relations, scene.labels).T
        seen[subject, object_, predicate] = True
        np.add.at(totals, predicate, 1)
        pairs = ordered_pairs(len(scene.boxes))
        # Unlike `np.add.at`, this counts an index once however often it repeats.
        having[scene.labels] += 1
        together[*scene.labels[pairs].T] += 1
        if overlapping_only:
            shared = boxes.extent(boxes.intersection(scene.boxes[:, None], scene.boxes)).min(-1)
            kept = shared[scene.relations[:, 0], scene.relations[:, 2]] > 0
            subject, predicate, object_ = subject[kept], predicate[kept], object_[kept]
            # For the background, boxes that share only an edge do not overlap.
            overlapping = shared[pairs[:, 0], pairs[:, 1]] > 1
            pairs = pairs[overlapping] if overlapping.any() else pairs
        if len(predicate):
            np.add.at(counts, (subject, object_, predicate), 1)
            np.add.at(counts, (*scene.labels[pairs].T, 0), 1)
    cooccurrence = (together / np.maximum(having, 1)[:, None]).astype(np.float32)
    triples = np.argwhere(seen)[:, [0, 2, 1]].astype(np.int32)
    return Statistics(counts, triples, cooccurrence, totals[1:])
