"""OWL-ViT, alone or with DINOv2. One pass over a photo gives its features and its detections."""

from typing import Any

import jax
import numpy as np
from flax import traverse_util

from sgg_jax.data.detections import Detections
from sgg_jax.data.scenes import Scene, scene_seed
from sgg_jax.features.mean_networks import MeanNetwork
from sgg_jax.features.networks import PhotoMaps, Rows, applied
from sgg_jax.interop import vits
from sgg_jax.interop.conversion import Tensors
from sgg_jax.ops.nms import CLASS_OVERLAP
from sgg_jax.vision.backbones.vit import OwlVitAndDinov2
from sgg_jax.vision.detectors.adapted import FOLDS, AdaptedOwl
from sgg_jax.vision.interface import Candidates, Maps, Sizes
from sgg_jax.vision.layers import Params

DINOV2, ADAPTED = "dinov2.", "adapted."  # before the names of the tensors that are not OWL-ViT's
MEAN_OF_FOLDS = np.full(FOLDS, 1 / FOLDS, np.float32)
_OVERLAP = 0.5  # of NMS after the adapted head


def fold_of(scene: Scene) -> int:
    return scene_seed(scene.image_id) % FOLDS


def mix_for(scene: Scene, in_training: bool) -> np.ndarray:
    """A training scene gets the head that has not learned it, and any other the mean of all."""
    return np.eye(FOLDS, dtype=np.float32)[fold_of(scene)] if in_training else MEAN_OF_FOLDS


class OwlNetwork(MeanNetwork):
    def _convert(self, state: Tensors) -> None:
        backbone: Any
        backbone, params = vits.owlvit(state)
        channels = {backbone.patch: backbone.tower.width}
        if second := self._under(DINOV2, state):
            dinov2, of_dinov2 = vits.dinov2(Tensors(second), backbone.grid)
            channels[backbone.patch] += dinov2.tower.width
            backbone = OwlVitAndDinov2(backbone, dinov2)
            params = {"owlvit": params, "dinov2": of_dinov2}
        self._add("backbone", backbone, params)
        self._describe(channels)
        heads, of_heads = vits.owlvit_heads(state)
        self._check_classes(heads.classes)
        self._add("by_name", heads, of_heads)
        adapted = traverse_util.unflatten_dict(self._under(ADAPTED, state), sep=".")
        self.is_adapted, detector = bool(adapted), AdaptedOwl(heads)
        self._add(
            "detector", detector, {**(adapted or self._unadapted(detector)), "heads": of_heads}
        )

    def _under(self, prefix: str, state: Tensors) -> dict[str, np.ndarray]:
        names = [name for name in self.weights.tensors if name.startswith(prefix)]
        return {name.removeprefix(prefix): state[name] for name in names}

    def _unadapted(self, detector: AdaptedOwl) -> Params:
        shapes, mix = self.blank_maps(), np.zeros(FOLDS, np.float32)
        found = jax.eval_shape(detector.init, jax.random.key(0), shapes.maps, shapes.sizes, mix)
        params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), found["params"])
        for name in ("labels", "objectness"):
            params[name]["scale"][:] = getattr(detector.bind({}), name).prior_scale
        return params

    def objects(self, photo: PhotoMaps, scene: Scene) -> tuple[Rows, Rows | None]:
        shared = photo.maps, photo.sizes, mix_for(scene, photo.in_training)
        logits = self._in_chunks(photo, "detector", "classify", shared, self.on_canvas(scene))
        return super().objects(photo, scene)[0], logits

    def detect(
        self, photo: PhotoMaps, scene: Scene, limit: int, by_name: bool = False
    ) -> Detections:
        """With `by_name`, it returns what OWL-ViT finds with no adapted head."""
        inputs = photo.maps, photo.sizes, mix_for(scene, photo.in_training)
        found = photo.lane.call(self.candidates, *inputs, by_name=by_name)
        return self.best_of(found, scene, limit, self.overlap(by_name))

    def candidates(
        self, variables: Params, maps: Maps, sizes: Sizes, mix: np.ndarray, by_name: bool
    ) -> Candidates:
        name, inputs = ("by_name", ()) if by_name else ("detector", (mix,))
        options = {"module": self.modules[name], "name": name, "method": "__call__"}
        return applied(variables, maps, sizes, *inputs, **options)

    @staticmethod
    def overlap(by_name: bool) -> float:
        """Returns the IoU at which NMS drops a box."""
        return CLASS_OVERLAP if by_name else _OVERLAP

    def own_tensors(self) -> dict[str, np.ndarray]:
        """Returns what the hub lacks: the names' embeddings, and the mean of the folds' heads."""
        head = {k: x.mean(axis=0) for k, x in self.weights.tensors.items() if k.startswith(ADAPTED)}
        return {vits.QUERIES: self.weights.tensors[vits.QUERIES], **head}

    def label_evidence(self, photo: PhotoMaps, scene: Scene) -> Any:
        shared, boxes = (photo.maps, photo.sizes), self.on_canvas(scene)
        return self._in_chunks(photo, "detector", "label_evidence", shared, boxes)
