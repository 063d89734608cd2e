"""Features from the reference's Faster R-CNN, and from a relation model's heads on top of it."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from sgg_jax.data.detections import Detections
from sgg_jax.data.scenes import Scene, detected_scene, network_scale
from sgg_jax.errors import SggError
from sgg_jax.features.canvas import Canvas
from sgg_jax.features.networks import (
    FEW,
    FeatureMaps,
    PairList,
    PhotoNetwork,
    Rows,
    distinct_unions,
    resized_boxes,
)
from sgg_jax.features.parameters import Converter, Params
from sgg_jax.features.pooling import Pyramid
from sgg_jax.features.rcnn import FasterRcnn
from sgg_jax.features.relation_heads import RelationHeads


def _compiled(module: Any, part: str, method: str, static: tuple[str, ...] = ()) -> Any:
    def apply(params: Params, *inputs: Any, **options: Any) -> Any:
        return module.apply({"params": params[part]}, *inputs, **options, method=method)

    return staticmethod(jax.jit(apply, static_argnames=static))


class DetectorNetwork(PhotoNetwork):
    """Faster R-CNN, whose box head computes the features of both boxes and unions."""

    _look = _compiled(FasterRcnn(), "detector", "look", ("detecting",))
    _describe = _compiled(FasterRcnn(), "detector", "describe")
    _detect = _compiled(FasterRcnn(), "detector", "detect", ("limit",))

    def _converted(self, converter: Converter) -> Params:
        params = converter.faster_rcnn()
        found, named = len(params["classifier"]["bias"]) - 1, len(self.weights.about.classes)
        if found != named:
            raise SggError(f"the detector has {found} classes, but the vocabulary has {named}")
        width = len(params["head"]["fc7"]["bias"])
        self.spec = self._described(width, width, directed=False)
        return {"detector": params}

    def try_out(self, params: Params, canvas: Canvas) -> Any:
        pyramid, candidates = self._look(params, canvas, detecting=True)
        self._detect(params, pyramid, candidates, limit=1)
        return pyramid

    def objects(self, feature_maps: FeatureMaps, scene: Scene) -> tuple[Rows, Rows]:
        return self._in_chunks(self._describe, feature_maps, resized_boxes(scene))

    def unions(self, feature_maps: FeatureMaps, scene: Scene, pairs: PairList) -> Rows:
        unions, which = distinct_unions(resized_boxes(scene), pairs)
        return self._in_chunks(self._describe, feature_maps, unions)[0][which]

    def detect(self, feature_maps: FeatureMaps, scene: Scene, limit: int) -> Detections:
        lane, pyramid, candidates = feature_maps
        padded = jax.device_get(lane.call(self._detect, pyramid, candidates, limit=limit))
        labels, scores, logits, per_class = (rows[padded.labels > 0] for rows in padded)
        per_class = per_class / network_scale(scene)
        found = detected_scene(scene, per_class[np.arange(len(labels)), labels])
        return Detections(replace(found, labels=labels, scores=scores), logits, per_class)


class RelationNetwork(DetectorNetwork):
    """The detector finds and labels the boxes. A relation model's heads compute their features."""

    _objects = _compiled(RelationHeads(), "relation", "objects")
    _unions = _compiled(RelationHeads(), "relation", "unions")

    @staticmethod
    def _describe(params: Params, pyramid: Pyramid, boxes: Array) -> tuple[Array, Array]:
        _, logits = DetectorNetwork._describe(params, pyramid, boxes)
        return RelationNetwork._objects(params, pyramid, boxes), logits

    def _converted(self, converter: Converter) -> Params:
        params, heads = super()._converted(converter), converter.relation_heads()
        widths = (len(heads[f"{name}_head"]["fc7"]["bias"]) for name in ("object", "union"))
        self.spec = self._described(next(widths), next(widths), directed=True)
        return {**params, "relation": heads}

    def try_out(self, params: Params, canvas: Canvas) -> Any:
        pyramid, pairs = super().try_out(params, canvas), jnp.zeros((FEW, 2, 4))
        return self._describe(params, pyramid, pairs[:, 0]), self._unions(params, pyramid, pairs)

    def unions(self, feature_maps: FeatureMaps, scene: Scene, pairs: PairList) -> Rows:
        unordered, which = np.unique(np.sort(pairs, axis=1), axis=0, return_inverse=True)
        both = self._in_chunks(self._unions, feature_maps, resized_boxes(scene)[unordered])
        return both[which, (pairs[:, 0] > pairs[:, 1]).astype(int)]
