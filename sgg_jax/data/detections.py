"""Reads a detector's boxes for a dataset's images, from a file with one image per line."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from jaxtyping import Float, Int

from sgg_jax.data.dataset import Dataset, ObjectsRecord, Side, read_records
from sgg_jax.data.frames import check_detected_frame
from sgg_jax.data.photos import check_size
from sgg_jax.data.scenes import Example, Scene, detected_scene
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError, located

_log = logging.getLogger(__name__)
_OTHER_CLASSES = 1e-4  # each other class gets this share of the detected class's probability
Confidence = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Detections(NamedTuple):
    """A scene with a detector's boxes, labels and scores, and the detector's optional outputs."""

    scene: Scene
    logits: Float[np.ndarray, "objects classes"] | None = None
    boxes_per_class: Float[np.ndarray, "objects classes 4"] | None = None


class DetectionsRecord(ObjectsRecord, gc=False):
    """Boxes with a score each. A line of a predictions file is such a record too."""

    scores: list[Confidence] | None = None
    box_scores: list[Confidence] | None = None  # their name in a predictions file
    width: Side | None = None
    height: Side | None = None

    @property
    def given_scores(self) -> list[float] | None:
        return self.box_scores if self.scores is None else self.scores

    def scene(self, image: Scene, vocabulary: Vocabulary) -> Scene:
        """Returns `image` with these boxes, scaled to its size. A box with no score gets 1."""
        self.check_one_a_box(scores=self.given_scores)
        size = self.width or image.width, self.height or image.height
        check_size(size, (image.width, image.height))
        boxes, labels = self.checked_arrays(vocabulary, *size)
        boxes *= np.tile(np.divide((image.width, image.height), size), 2).astype(np.float32)
        scores = np.array(self.given_scores or [1] * len(boxes), np.float32)
        return replace(detected_scene(image, boxes), labels=labels, scores=scores)


def supplied_logits(
    labels: Int[Any, " objects"], scores: Float[Any, " objects"], classes: int
) -> Float[Any, "objects classes"]:
    """Returns logits that give each box's class its score, and the background nearly the rest."""
    xp, columns, scores = scores.__array_namespace__(), np.arange(classes), scores[:, None]
    scores = scores.clip(1e-6, 1 - 1e-6)
    others = xp.where(columns == 0, 1 - scores, _OTHER_CLASSES * scores)
    return xp.log(xp.where(columns == labels[:, None], scores, others))


def with_supplied_logits(example: Example, vocabulary: Vocabulary) -> Example:
    scene, features = example
    logits = supplied_logits(scene.labels, scene.scores, len(vocabulary.objects) + 1)
    added = {"detector_logits": logits, "boxes_per_class": scene.boxes[:, None]}
    return Example(scene, features._replace(**added))


def read_detections(path: Path, dataset: Dataset) -> dict[str, list[Scene]]:
    """Returns each split's scenes with the detector's boxes. Unknown images are skipped."""
    images: dict[str, Scene] = {}
    for scene in (scene for scenes in dataset.splits.values() for scene in scenes):
        if images.setdefault(str(scene.image_id), scene) is not scene:
            raise SggError(
                f"{path}: image {scene.image_id!r} is in two splits, so its line is ambiguous"
            )

    found: dict[str, Scene] = {}
    for place, record in read_records(path, DetectionsRecord):
        if (image_id := str(record.image_id)) in images:
            with located(place):
                if record.given_scores is None:
                    raise SggError("has no `scores` or `box_scores`")
                found[image_id] = record.scene(images[image_id], dataset.vocabulary)
    if not found:
        raise SggError(f"{path}: has a line for none of the dataset's images")
    with located(path):
        check_detected_frame((images[image_id], scene) for image_id, scene in found.items())
    if len(found) < len(images):
        _log.warning(
            "%s has no line for %d images, which get no box", path, len(images) - len(found)
        )
    none = np.empty((0, 4), np.float32)
    return {
        name: [found.get(str(s.image_id)) or detected_scene(s, none) for s in scenes]
        for name, scenes in dataset.splits.items()
    }
