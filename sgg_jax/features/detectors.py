"""Finds a photo's boxes: with the extractor's own detector, with OWL-ViT, or with a user's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from sgg_jax._internal.devices import fastest_precision
from sgg_jax.config.options import accepted
from sgg_jax.config.plugins import naming_users_lines, reference_to
from sgg_jax.data.dataset import MAX_BOXES
from sgg_jax.data.detections import Detections
from sgg_jax.data.scenes import Scene
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.features.loading import load_by_name
from sgg_jax.features.names import NameEncoder
from sgg_jax.features.networks import PhotoMaps, PhotoNetwork
from sgg_jax.features.owl_networks import OwlNetwork
from sgg_jax.features.own_networks import first_variables, own_module
from sgg_jax.vision.interface import Candidates


class Detector:
    """Its labels are numbers of the vocabulary, or 0 for a class that is not in it."""

    limit = PhotoNetwork.usual_detections
    has_class_boxes = False

    def __call__(self, photo: Image.Image | None, scene: Scene, maps: Any) -> Detections:
        raise NotImplementedError

    def limited_to(self, limit: int | None) -> Self:
        self.limit = limit or self.limit
        return self


def detector_for(
    network: PhotoNetwork | None, vocabulary: Vocabulary, name: str | None, limit: int | None
) -> Detector:
    """With no name, it is the network's own detector, or else OWL-ViT."""
    check_limit(limit)
    has_own = network is not None and network.spec.detector_logits
    name = name or ("own" if has_own else "owlvit")
    detector: Detector
    if name == "own" or (name == "owlvit" and isinstance(network, OwlNetwork)):
        if network is None or not has_own:
            kind = network.spec.extractor if network else "layout"
            raise SggError(f"{kind} features have no detector; use owlvit")
        detector, limit = _Own(network, vocabulary), limit or network.usual_detections
    elif name == "owlvit":
        detector = SeparateDetector.of_names(vocabulary.objects, vocabulary, network)
    elif ":" in name and network is not None:
        detector = _Users(name, network, vocabulary)
    else:
        raise SggError(
            f"unknown detector {name!r}; choose own or owlvit, or with a backbone name your own "
            "as FILE.py:NAME"
        )
    return detector.limited_to(limit)


def check_limit(limit: int | None) -> None:
    if limit is not None and not 1 <= limit <= MAX_BOXES:
        raise SggError(f"the most detections an image must be from 1 to {MAX_BOXES}")


class _Own(Detector):
    def __init__(self, network: PhotoNetwork, vocabulary: Vocabulary) -> None:
        self.network, self.has_class_boxes = network, network.has_class_boxes
        self.labels = vocabulary.object_index.renumbering(network.weights.about.classes)

    def __call__(self, photo: Image.Image | None, scene: Scene, maps: Any) -> Detections:
        found = self._detect(photo, scene, maps)
        return found._replace(scene=replace(found.scene, labels=self.labels[found.scene.labels]))

    def _detect(self, photo: Image.Image | None, scene: Scene, maps: PhotoMaps) -> Detections:
        return self.network.detect(maps, scene, self.limit)


class SeparateDetector(_Own):
    """An OWL-ViT that looks at the photo by itself, beside the extractor."""

    network: OwlNetwork

    @classmethod
    def of_names(
        cls,
        names: Sequence[str],
        vocabulary: Vocabulary,
        beside: PhotoNetwork | None,
        embed: Callable[[Sequence[str]], np.ndarray] | None = None,
    ) -> SeparateDetector:
        """Returns OWL-ViT as it was published, looking for these names of the vocabulary."""
        precision = beside.precision if beside else fastest_precision()
        network = load_by_name((embed or NameEncoder())(names), tuple(names), precision)
        return cls(network, vocabulary)

    @property
    def by_name(self) -> bool:
        return not self.network.is_adapted

    def _detect(self, photo: Image.Image | None, scene: Scene, maps: Any) -> Detections:
        assert photo is not None
        own = self.network.look(photo, scene)
        return Detections(self.network.detect(own, scene, self.limit, self.by_name).scene)


class _Users(Detector):
    def __init__(self, name: str, network: PhotoNetwork, vocabulary: Vocabulary) -> None:
        self._network, self._classes = network, len(vocabulary.objects) + 1
        supplied: Any = {"classes": self._classes, "names": tuple(vocabulary.objects)}
        module = own_module("detector", reference_to(name), **supplied)
        shapes = network.blank_maps()
        maps = jax.tree.map(lambda x: jnp.zeros(x.shape), shapes.maps)
        self._variables = jax.device_put(first_variables(module, maps, shapes.sizes))
        self._find = jax.jit(partial(self._candidates, module))

    def _candidates(self, module: Any, variables: Any, maps: Any, sizes: Any) -> Candidates:
        maps = jax.tree.map(lambda x: x.astype("float32"), maps)
        found = module.apply(variables, maps, **accepted(module, {"sizes": sizes}))
        boxes, scores, *_ = found if isinstance(found, tuple) and len(found) > 1 else ((), ())
        shapes = [getattr(x, "shape", ()) for x in (boxes, scores)]
        rows = shapes[1][:1]
        fitting = [(*rows, *middle, 4) for middle in ((), (1,), (self._classes,))]
        if shapes[1][1:] != (self._classes,) or shapes[0] not in fitting:
            raise SggError(
                "the detector must return boxes of shape [boxes, 4] or [boxes, classes, 4], and "
                f"scores of shape [boxes, classes={self._classes}], but gave {shapes}"
            )
        return Candidates(boxes.reshape(*rows, -1, 4).clip(0, jnp.tile(sizes[0], 2) - 1), scores)

    def __call__(self, photo: Image.Image | None, scene: Scene, maps: PhotoMaps) -> Detections:
        with naming_users_lines():
            candidates = self._find(self._variables, maps.maps, maps.sizes)
        return self._network.best_of(candidates, scene, self.limit)
