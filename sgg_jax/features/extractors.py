"""Computes features and detections from a scene and its photo, with any network or with layout."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from sgg_jax.data.detections import Detections, with_supplied_logits
from sgg_jax.data.photos import Photos, scene_photo
from sgg_jax.data.prefetch import prefetched_in_groups
from sgg_jax.data.scenes import Example, Features, Scene, union_pairs
from sgg_jax.data.translation import renumbered_features
from sgg_jax.data.vocabulary import ClassIndex, Vocabulary
from sgg_jax.features import layout

if TYPE_CHECKING:
    from sgg_jax.features.detectors import Detector
    from sgg_jax.features.networks import PhotoMaps, PhotoNetwork

_log = logging.getLogger(__name__)
# Which rows of a scene's unions to compute; None for all.
Sampler = Callable[[Scene], Int[np.ndarray, " unions"] | None]
Cells = Mapping[int, Float[np.ndarray, "cells channels"]]  # of some scenes' maps, by their index


class Extractor:
    """Uses `network`, or layout features if it is None. Classes are numbered by `vocabulary`."""

    def __init__(self, network: PhotoNetwork | None, vocabulary: Vocabulary) -> None:
        self.network, self.vocabulary = network, vocabulary
        self.spec = network.spec if network else layout.SPEC
        own = network.weights.about.classes if network else ()
        self.to_own = ClassIndex("", own).renumbering(vocabulary.objects)
        if own and (unknown := np.flatnonzero(self.to_own[1:] == 0).tolist()):
            first = vocabulary.objects[unknown[0]]
            _log.warning("the detector lacks %d of the classes, such as %r", len(unknown), first)

    @property
    def threads(self) -> int:
        """The number of threads needed to decode the next photos while every device works."""
        return max(4, self.network.photos_a_call) * len(self.network.lanes) if self.network else 2

    def image_features(
        self,
        image: Scene,
        photo: Image.Image | None,
        detector: Detector | None = None,
        maps: PhotoMaps | None = None,
    ) -> ImageFeatures:
        if self.network and maps is None:
            assert photo is not None
            maps = self.network.look(photo, image)
        return ImageFeatures(self, image, photo, detector, maps)

    def map_images[Result](
        self,
        work: Callable[[int, ImageFeatures], Result],
        scenes: Sequence[Scene],
        photos: Photos,
        detector: Detector | None = None,
        known: Cells | None = None,
    ) -> Iterator[Result]:
        """Yields `work(index, features)` for each scene, in order, with every device kept busy.

        The backbone does not run again for a scene whose cells are `known`.
        """
        network, known = self.network, known or {}
        places = network.photos_a_call if network else 1

        def each(group: list[int]) -> Iterator[Result]:
            images, is_known = [scenes[index] for index in group], group[0] in known
            decoded = [None if is_known else scene_photo(photos, image) for image in images]
            found: Sequence[PhotoMaps | None] = [None]
            if network and is_known:
                found = [network.recalled(known[index], scenes[index]) for index in group]
            elif network:
                canvases = list(
                    map(network.resizing.canvas, filter(None, decoded), images, strict=True)
                )
                found = network.look_together(canvases, images, places)
            for index, image, photo, maps in zip(group, images, decoded, found, strict=True):
                yield work(index, self.image_features(image, photo, detector, maps))

        kinds = [
            (index in known, network and network.resizing.canvas_size(scene))
            for index, scene in enumerate(scenes)
        ]
        return prefetched_in_groups(each, kinds, places, self.threads)

    def detector(self, name: str | None, limit: int | None) -> Detector:
        from sgg_jax.features.detectors import detector_for

        return detector_for(self.network, self.vocabulary, name, limit)

    def features(self, maps: PhotoMaps | None, scene: Scene, rows: np.ndarray | None) -> Features:
        """Returns the features of a scene's boxes, and of these rows of its unions, or of all."""
        if self.network and maps:
            roi, logits = self.network.objects(maps, scene)
        else:
            size = np.array([scene.width, scene.height], np.float32)
            roi, logits = layout.of_boxes(scene.boxes, size).astype(np.float16), None
        return Features(roi, self.unions(maps, scene, rows), logits, union_rows=rows)

    def unions(self, maps: PhotoMaps | None, scene: Scene, rows: np.ndarray | None) -> np.ndarray:
        pairs = union_pairs(len(scene.boxes), self.spec.directed)
        pairs = pairs if rows is None else pairs[rows]
        if not (self.network and maps):
            return layout.of_pairs(scene.boxes, pairs)
        if not len(pairs):
            return np.empty((0, self.spec.union_dim), self.network.dtype)
        return self.network.unions(maps, scene, pairs)


class MapExtractor(Extractor):
    """Gives the backbone's maps in place of features, for a model with its own RoI heads."""

    def features(self, maps: PhotoMaps | None, scene: Scene, rows: np.ndarray | None) -> Features:
        assert self.network and maps
        logits = self.network.objects(maps, scene)[1] if self.spec.detector_logits else None
        found = self.network.for_model(maps.pooled.cells, scene)
        return Features.of_maps(found, len(scene.boxes))._replace(detector_logits=logits)


class ImageFeatures:
    """Computes features for any boxes in one photo. The backbone runs only once."""

    def __init__(
        self,
        extractor: Extractor,
        image: Scene,
        photo: Image.Image | None,
        detector: Detector | None,
        maps: PhotoMaps | None,
    ) -> None:
        self._extractor, self.maps = extractor, maps
        self._image, self._photo, self._detector = image, photo, detector

    def features(self, scene: Scene, sampler: Sampler | None = None) -> Features:
        return renumbered_features(self._own_features(scene, sampler), self._extractor.to_own)

    def _own_features(self, scene: Scene, sampler: Sampler | None) -> Features:
        return self._extractor.features(self.maps, scene, sampler(scene) if sampler else None)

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
        assert self._detector
        return self._detector(self._photo, self._image, self.maps)

    def detected(self, sampler: Sampler | None = None) -> Example:
        scene, logits, per_class = self.detect()
        if logits is None:
            return self.supplied(scene, sampler)
        # A detection keeps the logits of the proposal that it was regressed from.
        features = self._own_features(scene, sampler)
        features = features._replace(detector_logits=logits, boxes_per_class=per_class)
        return Example(scene, renumbered_features(features, self._extractor.to_own))
