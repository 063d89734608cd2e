"""Finds training scenes in other splits or stores, so that no model is scored on its training data.

An id alone is not enough, since unrelated datasets reuse ids. Two scenes are the same if they have
the same id and share two labelled boxes, or if they have the same boxes, labels and relations.
Boxes are compared as shares of the image's size, classes by name, and both in any order. Scenes
without a relation are never trained on or scored, and are left out.

Different photos can have equal annotations, for example when they come from a template. So the
second rule is off if the training scenes often repeat annotations, and for photos with two boxes.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from jaxtyping import UInt64

from sgg_jax.data.dataset import Dataset
from sgg_jax.data.scenes import ImageId, Scene, offsets
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError, located

_STEPS = 4096  # coordinates are rounded to this many steps across the image
_MOST_REPEATED = 0.05
Hashes = UInt64[np.ndarray, " rows"]


class _Hashed(NamedTuple):
    ids: list[ImageId]
    scenes: Hashes
    telling: np.ndarray  # whether a scene's annotations alone identify it
    boxes: Hashes  # each hashed together with its scene's id
    owners: np.ndarray  # each box's scene


def scene_hashes(scenes: Iterable[Scene], vocabulary: Vocabulary) -> Hashes:
    """Returns the sorted hashes for `check_unseen`. Runs store them, so never change the hash."""
    hashed = _hashed(scenes, vocabulary)
    distinct = np.unique(hashed.scenes)
    are_templates = len(distinct) < (1 - _MOST_REPEATED) * len(hashed.scenes)
    telling = hashed.scenes[hashed.telling & (not are_templates)]
    return np.sort(np.concatenate([telling, hashed.boxes]))


def check_unseen(scenes: Iterable[Scene], vocabulary: Vocabulary, seen: Hashes, where: str) -> None:
    """Raises if any scene is in `seen`, a result of `scene_hashes`. `where` describes `seen`."""
    if not len(seen):
        return

    def is_seen(hashes: Hashes) -> np.ndarray:
        return seen[np.searchsorted(seen, hashes).clip(max=len(seen) - 1)] == hashes

    hashed = _hashed(scenes, vocabulary)
    shared = is_seen(hashed.boxes)
    _, firsts = np.unique(hashed.boxes[shared], return_index=True)
    boxes = np.bincount(hashed.owners[shared][firsts], minlength=len(hashed.ids))
    if len(found := np.flatnonzero(is_seen(hashed.scenes) | (boxes > 1))):
        names = ", ".join(repr(hashed.ids[index]) for index in found[:5].tolist())
        raise SggError(
            f"{len(found):,} of its scenes are also among {where}, so its scores would be too "
            f"high. Keep each scene in one split. The first have the ids {names}"
        )


def check_splits(dataset: Dataset, name: object) -> None:
    """Raises if the training split shares a scene with another."""
    trained = scene_hashes(dataset.splits.get("train", ()), dataset.vocabulary)
    for split in (split for split in dataset.splits if split != "train"):
        with located(f"{name}, {split} split"):
            scenes, where = dataset.splits[split], "those of the train split"
            check_unseen(scenes, dataset.vocabulary, trained, where)


def _hashed(scenes: Iterable[Scene], vocabulary: Vocabulary) -> _Hashed:
    kept = [scene for scene in scenes if len(scene.relations)]
    if not kept:
        none = np.empty(0, np.uint64)
        return _Hashed([], none, none.astype(bool), none, np.empty(0, int))
    counts, related = [len(s.boxes) for s in kept], [len(s.relations) for s in kept]
    starts, owners = offsets(counts)[:-1], np.arange(len(kept)).repeat(counts)
    sizes = np.array([(s.width, s.height) * 2 for s in kept], np.float32)[owners]
    corners = (np.concatenate([s.boxes for s in kept]) / sizes * _STEPS).round().astype(np.int64)
    labels = _of_names(["", *vocabulary.object_index])[np.concatenate([s.labels for s in kept])]
    boxes = _mixed(labels, *corners.T)

    rows = np.concatenate([s.relations for s in kept])
    subjects, objects = boxes[rows[:, ::2].T + starts.repeat(related)]
    relations = _mixed(_of_names(["", *vocabulary.predicate_index])[rows[:, 1]], subjects, objects)
    # A sum does not depend on the order of its terms.
    whole = np.add.reduceat(boxes, starts), np.add.reduceat(relations, offsets(related)[:-1])
    ids = [scene.image_id for scene in kept]
    telling = np.array([len(scene.boxes) > 2 or not scene.file for scene in kept])
    return _Hashed(ids, _mixed(*whole), telling, _mixed(_of_names(ids)[owners], boxes), owners)


def _of_names(names: Sequence[object]) -> Hashes:
    return np.array([xxhash.xxh3_64_intdigest(str(name).encode()) for name in names], np.uint64)


def _mixed(*columns: np.ndarray) -> Hashes:
    """Hashes each row, with SplitMix64's mixing step after each column."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state += column.astype(np.uint64)
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
        state = (state ^ state >> 27) * 0x94D049BB133111EB
        state ^= state >> 31
    return state
