"""Computes features and detections from a scene and its photo, with any network or with layout."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jaxtyping import Int
from PIL import Image

from sgg_jax.data.dataset import MAX_BOXES
from sgg_jax.data.detections import Detections, with_supplied_logits
from sgg_jax.data.photos import Photos, scene_photo
from sgg_jax.data.prefetch import prefetched_in_groups
from sgg_jax.data.scenes import Example, Features, Scene, network_size, union_pairs
from sgg_jax.data.translation import renumbered_features
from sgg_jax.data.vocabulary import ClassIndex, Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.features import layout

if TYPE_CHECKING:
    from sgg_jax.features.networks import FeatureMaps, PhotoNetwork

_log = logging.getLogger(__name__)
DETECTORS = "own", "owlvit"
MAX_DETECTIONS = 80
Result = TypeVar("Result")
# Which rows of a scene's unions to compute; None for all.
Sampler = Callable[[Scene], Int[np.ndarray, " unions"] | None]


class Extractor:
    """Uses `network`, or layout features if it is None. Classes are numbered by `vocabulary`."""

    def __init__(self, network: "PhotoNetwork | None", vocabulary: Vocabulary) -> None:
        self.network, self.vocabulary = network, vocabulary
        self.spec = network.spec if network else layout.SPEC
        own = network.weights.about.classes if network else ()
        self.to_own = ClassIndex("", own).renumbering(vocabulary.objects)
        self.from_own = vocabulary.object_index.renumbering(own)
        if own and (unknown := np.flatnonzero(self.to_own[1:] == 0).tolist()):
            first = vocabulary.objects[unknown[0]]
            _log.warning("the detector lacks %d of the classes, such as %r", len(unknown), first)

    @property
    def threads(self) -> int:
        """The number of threads needed to decode the next photos while every device works."""
        return max(4, self.network.photos_a_call) * len(self.network.lanes) if self.network else 2

    def map_images(
        self,
        work: Callable[[int, "ImageFeatures"], Result],
        scenes: Sequence[Scene],
        photos: Photos,
        detector: "Detector | None" = None,
    ) -> Iterator[Result]:
        """Yields `work(index, features)` for each scene, in order, with every device kept busy."""
        from sgg_jax.features.canvas import canvas_shape

        network, places = self.network, self.network.photos_a_call if self.network else 1

        def each(group: list[int]) -> Iterator[Result]:
            images = [scenes[index] for index in group]
            decoded = [scene_photo(photos, image) for image in images]
            options = _uses_rpn(detector), places
            all_maps = network.look_together(decoded, images, *options) if network else [None]
            for index, image, photo, feature_maps in zip(
                group, images, decoded, all_maps, strict=True
            ):
                yield work(index, ImageFeatures(self, image, photo, detector, feature_maps))

        shapes = [canvas_shape(network_size(scene)) for scene in scenes]
        return prefetched_in_groups(each, shapes, places, self.threads)

    def detector(self, name: str | None, limit: int | None) -> "Detector":
        limit = MAX_DETECTIONS if limit is None else limit
        return Detector(self, name or ("own" if self.spec.detector_logits else "owlvit"), limit)


class Detector:
    def __init__(self, extractor: Extractor, name: str, limit: int) -> None:
        if name not in DETECTORS:
            raise SggError(f"unknown detector {name!r}; choose from {', '.join(DETECTORS)}")
        if name == "own" and not extractor.spec.detector_logits:
            raise SggError(f"{extractor.spec.extractor} features have no detector; use owlvit")
        if not 1 <= limit <= MAX_BOXES:
            raise SggError(f"the most detections an image must be from 1 to {MAX_BOXES}")
        self.name, self.limit, self.owlvit = name, limit, None
        if name == "owlvit":
            from sgg_jax.features.owlvit import OwlVit

            self.owlvit = OwlVit(extractor.vocabulary.objects)


def _uses_rpn(detector: Detector | None) -> bool:
    return detector is not None and detector.name == "own"


class ImageFeatures:
    """Computes features for any boxes in one photo. The backbone runs only once."""

    def __init__(
        self,
        extractor: Extractor,
        image: Scene,
        photo: Image.Image | None,
        detector: Detector | None = None,
        feature_maps: "FeatureMaps | None" = None,
    ) -> None:
        self._extractor, self._network = extractor, extractor.network
        self._image, self._photo, self._detector = image, photo, detector
        if network := self._network:
            assert photo is not None
            self._feature_maps = feature_maps or network.look(photo, image, _uses_rpn(detector))

    def unions(self, scene: Scene, rows: Int[np.ndarray, " unions"] | None = None) -> np.ndarray:
        pairs = union_pairs(len(scene.boxes), self._extractor.spec.directed)
        pairs = pairs if rows is None else pairs[rows]
        if self._network is None:
            return layout.of_pairs(scene.boxes, pairs)
        if not len(pairs):
            return np.empty((0, self._extractor.spec.union_dim), self._network.dtype)
        return self._network.unions(self._feature_maps, scene, pairs)

    def features(self, scene: Scene, sampler: Sampler | None = None) -> Features:
        rows = sampler(scene) if sampler else None
        if self._network is None:
            size = np.array([scene.width, scene.height], np.float32)
            roi, logits = layout.of_boxes(scene.boxes, size).astype(np.float16), None
        else:
            roi, logits = self._network.objects(self._feature_maps, scene)
        features = Features(roi, self.unions(scene, rows), logits, union_rows=rows)
        return renumbered_features(features, self._extractor.to_own)

    def supplied(self, scene: Scene, sampler: Sampler | None = None) -> Example:
        """Returns the example for detections that each have a label and a score, but no logits."""
        features = self.features(scene, sampler)
        return with_supplied_logits(Example(scene, features), self._extractor.vocabulary)

    def given(self, scene: Scene, as_detections: bool) -> Example:
        """Returns the example for a user's boxes. Unlabelled ones get the detector's logits."""
        if as_detections and scene.labels.all():
            return self.supplied(scene)
        per_class = scene.boxes[:, None] if as_detections else None
        return Example(scene, self.features(scene)._replace(boxes_per_class=per_class))

    def detect(self) -> Detections:
        detector = self._detector
        assert detector and self._photo
        if detector.owlvit:
            return Detections(detector.owlvit(self._photo, self._image, detector.limit))
        assert self._network
        found = self._network.detect(self._feature_maps, self._image, detector.limit)
        labels = self._extractor.from_own[found.scene.labels]
        return found._replace(scene=replace(found.scene, labels=labels))

    def detected(self, sampler: Sampler | None = None) -> Example:
        scene, logits, per_class = self.detect()
        if logits is None:
            return self.supplied(scene, sampler)
        # A detection keeps the logits of the proposal that it was regressed from.
        features = self.features(scene, sampler)
        features = features._replace(detector_logits=logits, boxes_per_class=per_class)
        return Example(scene, renumbered_features(features, self._extractor.to_own))
