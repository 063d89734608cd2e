"""Adds a detector's mistakes to annotated scenes, so that a model learns to expect them.

Annotated scenes often hold only the boxes that are in a relation. A model trained on those takes
every man beside a motorcycle for its rider.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int

from sgg_jax.data.dataset import MAX_BOXES
from sgg_jax.data.scenes import Scene
from sgg_jax.ops.boxes import Boxes, extent, iou

# The chance of each mistake for a true box.
_BYSTANDER, _DUPLICATED, _MISLABELLED = 0.25, 0.15, 0.08
_SHIFT, _DUPLICATE_SHIFT = 0.05, 0.18  # the deviation of an edge, as a share of the box's side
_MOST_BORROWED = 8  # idle boxes from another scene
_CLEAN = 0.15  # the share of scenes that stay as they are, as users' own boxes may be exact
_CONFUSED_WITH = 4  # a wrong label is one of this many most similar names


def noisy_scenes(
    scenes: Sequence[Scene], names: Float[np.ndarray, "classes-1 width"], seed: int = 0
) -> Iterator[Scene]:
    """Yields each scene with its own boxes first, and then idle and duplicated ones.

    Args:
        scenes: The annotated scenes. Their relations do not change.
        names: Embeddings of length one, which tell what each class is confused with.
        seed: For all the draws.
    """
    random, similarity = np.random.default_rng(seed), names @ names.T
    nearest = np.argsort(-similarity, axis=1)[:, : 1 + _CONFUSED_WITH] + 1
    holders: dict[int, list[Scene]] = {}
    for scene in scenes:
        for label in set(scene.labels.tolist()):
            holders.setdefault(label, []).append(scene)
    for scene in scenes:
        if not len(scene.boxes) or random.random() < _CLEAN:
            yield scene
            continue
        # Idle boxes come from a scene that shares a class, so they suit the setting.
        alike = holders[random.choice(scene.labels)]
        yield _with_mistakes(scene, alike[random.integers(len(alike))], nearest, random)


def _with_mistakes(
    scene: Scene, other: Scene, nearest: Int[np.ndarray, "classes-1 k"], random: np.random.Generator
) -> Scene:
    size = np.array([scene.width, scene.height] * 2, np.float32)

    def drawn(chance: float) -> np.ndarray:
        return random.random(len(scene.boxes)) < chance

    def shifted(boxes: Boxes, deviation: float) -> Boxes:
        moved = boxes + random.normal(0, deviation, boxes.shape) * np.tile(extent(boxes), 2)
        return np.sort(moved.reshape(-1, 2, 2), axis=1).reshape(-1, 4).clip(0, size - 1)

    def confused(labels: np.ndarray, chance: float) -> np.ndarray:
        wrong = nearest[labels - 1, random.integers(nearest.shape[1], size=len(labels))]
        return np.where(random.random(len(labels)) < chance, wrong, labels)

    borrowed = random.permutation(len(other.boxes))[: random.integers(1 + _MOST_BORROWED)]
    idle = other.boxes[borrowed] * size / ((other.width, other.height) * 2)
    # A bystander is like a true box, and stands beside it.
    copied = drawn(_BYSTANDER)
    beside = scene.boxes[copied]
    steps = random.normal(0, (1.2, 0.25), (len(beside), 2)) * extent(beside)
    idle = shifted(np.vstack([idle, beside + np.tile(steps, 2)]), 2 * _SHIFT)
    idle_labels = np.r_[other.labels[borrowed], scene.labels[copied]]
    on_a_true_box = (iou(idle[:, None], scene.boxes) > 0.4) & (idle_labels[:, None] == scene.labels)
    apart = ~on_a_true_box.any(axis=1) & (extent(idle) > 4).all(axis=1)

    twice = drawn(_DUPLICATED)
    boxes = shifted(scene.boxes, _SHIFT), idle[apart], shifted(scene.boxes[twice], _DUPLICATE_SHIFT)
    labels = (
        confused(scene.labels, _MISLABELLED),
        idle_labels[apart],
        confused(scene.labels[twice], 0.6),
    )
    return replace(
        scene,
        boxes=np.vstack(boxes).astype(np.float32)[:MAX_BOXES],
        labels=np.concatenate(labels).astype(np.int32)[:MAX_BOXES],
    )
