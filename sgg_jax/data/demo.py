"""Generated scenes, so that the whole product runs with no download.

A scene is a few arrangements (a person above a horse, a cup above a table) and some bystanders.
Each arrangement hides one of several interactions, with a long tail. Labels and boxes are drawn
before the interaction, so only the features reveal it. Some interactions have synonyms, which
nothing reveals.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from sgg_jax.data.dataset import Dataset
from sgg_jax.data.scenes import (
    Example,
    Features,
    FeatureSpec,
    Scene,
    detected_scene,
    union_count,
    union_pairs,
    union_rows,
)
from sgg_jax.data.store.layout import Contents, DetectionRoom
from sgg_jax.data.store.writing import Extract, SceneFeatures
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.ops.boxes import extent

NAME = ":demo"
SPEC = FeatureSpec("demo", 1, roi_dim=32, union_dim=32, directed=False, detector_logits=True)
_SCENES = {"train": 2000, "val": 200, "test": 500}
_CROWDED = 100  # the last test scenes have hundreds of pairs, so that recall depends on K
_WIDTH, _HEIGHT = 640, 480


class _Arrangement(NamedTuple):
    subject: str
    object: str
    offset: tuple[float, float]  # of the subject's centre, in the object's width and height
    interactions: tuple[tuple[str, ...], ...]  # commonest first; each with its synonyms


_ON, _NEAR = ("on",), ("near", "next to")
_HOLDING, _WEARING = ("holding", "carrying"), ("wearing", "wears")
_ARRANGEMENTS = (
    _Arrangement("cup", "table", (0.0, -0.6), (_ON, ("falling off",))),
    _Arrangement("person", "hat", (0.0, 2.5), (_WEARING, _HOLDING)),
    _Arrangement("person", "horse", (0.0, -0.5), (_ON, ("riding",), ("standing on",))),
    _Arrangement("person", "cup", (1.5, 0.0), (_HOLDING, ("drinking from",), ("washing",))),
    _Arrangement("dog", "bench", (0.0, -0.5), (_ON, ("lying on",), ("standing on",))),
    _Arrangement("person", "bike", (0.0, -0.4), (_ON, ("riding",), ("washing",))),
    _Arrangement("person", "dog", (1.0, -0.3), (_NEAR, ("feeding",), ("watching",))),
    _Arrangement("book", "table", (0.2, -0.6), (_ON, ("lying on",), ("falling off",))),
    _Arrangement("person", "book", (-1.2, 0.0), (_HOLDING, ("reading",))),
    _Arrangement("horse", "tree", (0.8, 0.3), (_NEAR, ("eating",))),
)
# Never in the training split, so that zero-shot recall has something to count.
_UNSEEN = _Arrangement("dog", "horse", (0.0, -0.6), (_ON, ("riding",)))
_SIZES = {
    "bench": (150, 70), "bike": (120, 90), "book": (40, 30), "cup": (25, 30), "dog": (80, 60),
    "hat": (35, 25), "horse": (170, 140), "person": (60, 160), "table": (160, 90),
    "tree": (130, 220),
}  # fmt: skip
_INTERACTIONS = sorted({words for a in _ARRANGEMENTS for words in a.interactions})
VOCABULARY = Vocabulary(tuple(_SIZES), tuple(sorted(w for words in _INTERACTIONS for w in words)))


def draw(seed: int, detections: bool = False) -> tuple[Contents, Extract]:
    """The demo's store. Its generated detector misses some boxes, repeats some and invents some."""
    artist, random = _Artist(np.random.default_rng(seed)), np.random.default_rng(1)
    splits: dict[str, list[Scene]] = {name: [] for name in _SCENES}
    seen: dict[str, list[SceneFeatures]] = {name: [] for name in _SCENES}
    boxes: dict[str, list[int]] = {name: [] for name in _SCENES}
    for image_id, name in enumerate(name for name, n in _SCENES.items() for _ in range(n)):
        crowded = image_id >= sum(_SCENES.values()) - _CROWDED
        scene, features = artist.draw(image_id, name != "train", crowded)
        detected = Example(*_detections(scene, features, random)) if detections else None
        splits[name].append(scene)
        seen[name].append(SceneFeatures(features, detected))
        boxes[name].append(len(detected.scene.boxes) if detected else 0)
    room = DetectionRoom(boxes, regressed=True) if detections else None
    contents = Contents(Dataset(VOCABULARY, splits), SPEC, detections=room)
    return contents, lambda split, first: seen[split][first:]


def _detections(
    scene: Scene, true: Features, random: np.random.Generator
) -> tuple[Scene, Features]:
    assert true.detector_logits is not None
    count, classes = true.detector_logits.shape
    source = np.repeat(np.arange(count), random.choice(3, count, p=[0.05, 0.75, 0.2]))
    invented = np.arange(len(source) + random.integers(3)) >= len(source)
    source = np.append(source, random.integers(count, size=invented.sum()))

    def shifted(boxes: np.ndarray, deviation: float | np.ndarray) -> np.ndarray:
        shift = random.normal(0, deviation, (*boxes.shape[:-1], 2)) * extent(boxes)
        return (boxes + np.tile(shift, 2)).astype(np.float32)

    def blurred(rows: np.ndarray, real: np.ndarray) -> np.ndarray:
        noise = random.normal(size=rows.shape)
        return np.where(real[:, None], rows + 0.2 * noise, noise)

    boxes = shifted(scene.boxes[source], np.where(invented, 1.5, 0.04)[:, None])
    pairs = union_pairs(len(source), SPEC.directed)
    real = ~invented[pairs].any(axis=1) & (source[pairs[:, 0]] != source[pairs[:, 1]])
    unions = np.where(real, union_rows(source[pairs], count, SPEC.directed), 0)
    return detected_scene(scene, boxes), Features(
        blurred(true.roi[source], ~invented),
        blurred(true.union[unions], real),
        blurred(true.detector_logits[source], ~invented),
        shifted(np.repeat(boxes[:, None], classes, axis=1), 0.02),
    )


class _Artist:
    def __init__(self, random: np.random.Generator) -> None:
        self._random = random
        self._class_looks = random.normal(0, 0.8, (len(_SIZES) + 1, SPEC.roi_dim))
        self._poses = random.normal(0, 0.4, (len(_INTERACTIONS), SPEC.roi_dim))
        self._contacts = random.normal(0, 0.4, (len(_INTERACTIONS), SPEC.union_dim))

    def _long_tailed(self, choices: int, ratio: float) -> int:
        """An index, each `ratio` times as likely as the one before."""
        return int(self._random.geometric(1 - ratio) - 1) % choices

    def _size(self, name: str) -> Float[np.ndarray, "2"]:
        return self._random.uniform(0.7, 1.3, 2) * _SIZES[name]

    def _place(self) -> Float[np.ndarray, "2"]:
        return (0.15 + 0.7 * self._random.random(2)) * (_WIDTH, _HEIGHT)

    def draw(self, image_id: int, may_be_unseen: bool, crowded: bool) -> tuple[Scene, Features]:
        random = self._random
        names: list[str] = []
        centres, sizes, relations, interactions = [], [], [], []
        for _ in range(random.integers(1, 5) + 12 * crowded):
            arrangement = _ARRANGEMENTS[self._long_tailed(len(_ARRANGEMENTS), 0.85)]
            if may_be_unseen and random.random() < 0.03:
                arrangement = _UNSEEN
            centre, size = self._place(), self._size(arrangement.object)
            words = arrangement.interactions[self._long_tailed(len(arrangement.interactions), 0.3)]
            predicate = VOCABULARY.predicate_index[words[self._long_tailed(len(words), 0.4)]]
            relations.append((len(names), predicate, len(names) + 1))
            interactions.append(_INTERACTIONS.index(words))
            names += [arrangement.subject, arrangement.object]
            centres += [centre + size * (random.normal(0, 0.1, 2) + arrangement.offset), centre]
            sizes += [self._size(arrangement.subject), size]
        for label in random.integers(len(_SIZES), size=random.integers(0, 5)):
            names.append(VOCABULARY.objects[label])
            centres.append(self._place())
            sizes.append(self._size(names[-1]))

        count, rows = len(names), np.array(relations, np.int32)
        labels = np.array([VOCABULARY.object_index[name] for name in names], np.int32)
        middle, half = np.array(centres), np.array(sizes) / 2
        boxes = np.hstack([middle - half, middle + half]).clip(0, (_WIDTH, _HEIGHT) * 2).round()
        roi = self._class_looks[labels] + random.normal(size=(count, SPEC.roi_dim))
        roi[rows[:, 0]] += self._poses[interactions]
        union = random.normal(size=(union_count(count, SPEC.directed), SPEC.union_dim))
        union[union_rows(rows[:, ::2], count, SPEC.directed)] += self._contacts[interactions]
        logits = random.normal(size=(count, len(_SIZES) + 1))
        logits[np.arange(count), labels] += 2.5

        # Shuffled, so that a box's place in the list says nothing.
        order = random.permutation(count)
        rows[:, ::2] = np.argsort(order)[rows[:, ::2]]
        old_pairs = order[union_pairs(count, SPEC.directed)]
        union = union[union_rows(old_pairs, count, SPEC.directed)]
        scene = Scene(
            image_id, _WIDTH, _HEIGHT, boxes[order].astype(np.float32), labels[order], rows
        )
        return scene, Features(roi[order], union, logits[order])
