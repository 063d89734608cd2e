"""Networks whose features come from fc6 and fc7: Faster R-CNNs, and ImageNet's VGG16."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from sgg_jax.data.detections import Detections
from sgg_jax.data.scenes import FeatureMaps, Scene
from sgg_jax.features.networks import FEW, PairList, PhotoMaps, PhotoNetwork, Rows, distinct_unions
from sgg_jax.interop import convnets
from sgg_jax.interop.conversion import Tensors
from sgg_jax.vision.backbones import resnet, vgg
from sgg_jax.vision.interface import Boxes
from sgg_jax.vision.layers import Params
from sgg_jax.vision.pooling import crop
from sgg_jax.vision.roi_heads import BoxHead, FpnHeads, RoiHeads, VggHeads


class _BoxHeadNetwork(PhotoNetwork):
    """One box head computes the features of both boxes and unions."""

    box_head: ClassVar[Sequence[str]]  # PyTorch's names of fc6 and fc7

    def _backbone(self, state: Tensors) -> None:
        """Adds VGG16. A subclass may have another backbone."""
        backbone, params = convnets.vgg(state)
        self._add("backbone", backbone, params)
        self._describe_maps({vgg.STRIDE: backbone.widths[-1]}, (vgg.STRIDE,))

    def _head(self, state: Tensors) -> tuple[BoxHead, Params]:
        params = convnets.box_head(state, self.box_head)
        width = len(params["fc7"]["bias"])
        self._describe_features(width, width, directed=False)
        return BoxHead(width, self.precision), params

    def _described(self, photo: PhotoMaps, boxes: np.ndarray) -> tuple[Rows, Rows | None]:
        return self._in_chunks(photo, "detector", "describe", (photo.pooled,), boxes)

    def objects(self, photo: PhotoMaps, scene: Scene) -> tuple[Rows, Rows | None]:
        return self._described(photo, self.on_canvas(scene))

    def unions(self, photo: PhotoMaps, scene: Scene, pairs: PairList) -> Rows:
        unions, which = distinct_unions(self.on_canvas(scene), pairs)
        return self._described(photo, unions)[0][which]

    def head_variables(self) -> Params:
        params = convnets.box_head(Tensors(self.weights.tensors), self.box_head)
        return {"params": {"object_head": params, "union_head": params}}

    def _try_heads(self, shapes: PhotoMaps) -> None:
        self._traced("detector", "describe", shapes.pooled, np.zeros((FEW, 4), np.float32))


class _Cropping(nn.Module):
    head: BoxHead

    def describe(self, maps: FeatureMaps, boxes: Boxes) -> tuple[Any, None]:
        return self.head(crop(maps, boxes, jnp.zeros(len(boxes), int))), None


class Vgg16Network(_BoxHeadNetwork):
    """ImageNet's VGG16, used as the detector's would be. It has no logits and finds no boxes."""

    roi_head, box_head = "vgg", convnets.TIMM_BOX_HEAD

    def _convert(self, state: Tensors) -> None:
        state.ignore("head.fc.")
        self._backbone(state)
        head, params = self._head(state)
        self._add("detector", _Cropping(head), {"head": params})


class _DetectorNetwork(_BoxHeadNetwork):
    """A Faster R-CNN. If a relation model's heads come with it, they compute the features."""

    has_class_boxes = True
    detector: ClassVar[Callable[..., tuple[Any, Params]]]
    heads: ClassVar[tuple[type[RoiHeads], Callable[[Tensors], Params]]]

    def _convert(self, state: Tensors) -> None:
        self._backbone(state)
        head, of_head = self._head(state)
        detector, params = type(self).detector(state, head)
        self._check_classes(detector.classes)
        self._add("detector", detector, {**params, "head": of_head})
        if self.weights.about.kind.endswith("relation-heads"):
            module, convert = self.heads
            variables = convert(state)
            width = len(variables["params"]["object_head"]["fc7"]["bias"])
            self._add("heads", module(self.precision, width), **variables)
            self._describe_features(width, width, directed=True)

    def objects(self, photo: PhotoMaps, scene: Scene) -> tuple[Rows, Rows | None]:
        features, logits = super().objects(photo, scene)
        if "heads" in self.modules:
            rows = self.on_canvas(scene), np.zeros(len(scene.boxes), np.int32)
            features = self._in_chunks(photo, "heads", "objects", (photo.pooled,), *rows)
        return features, logits

    def unions(self, photo: PhotoMaps, scene: Scene, pairs: PairList) -> Rows:
        if "heads" not in self.modules:
            return super().unions(photo, scene, pairs)
        unordered, which = np.unique(np.sort(pairs, axis=1), axis=0, return_inverse=True)
        image = np.zeros(len(unordered), np.int32)
        rows = self.on_canvas(scene)[unordered], image, photo.sizes[image]
        both = self._in_chunks(photo, "heads", "both_ways", (photo.pooled,), *rows)
        return both[which, (pairs[:, 0] > pairs[:, 1]).astype(int)]

    def detect(self, photo: PhotoMaps, scene: Scene, limit: int) -> Detections:
        anchors = self._call(photo, "detector", "propose", photo.maps, photo.sizes)
        candidates = self._call(photo, "detector", "refine", photo.pooled, anchors, photo.sizes)
        return self.best_of(candidates, scene, limit)

    def head_variables(self) -> Params:
        if "heads" not in self.modules:
            return super().head_variables()
        return self.heads[1](Tensors(self.weights.tensors))

    def _try_heads(self, shapes: PhotoMaps) -> None:
        anchors = self._traced("detector", "propose", shapes.maps, shapes.sizes)
        self._traced("detector", "refine", shapes.pooled, anchors, shapes.sizes)
        if "heads" in self.modules:
            maps, ends = shapes.pooled, np.zeros((1, 2, 4), np.float32)
            self._traced("heads", "objects", maps, ends[0, :1], np.zeros(1, np.int32))
            self._traced("heads", "both_ways", maps, ends, np.zeros(1, np.int32), shapes.sizes)


class FpnNetwork(_DetectorNetwork):
    """The detector of Scene-Graph-Benchmark.pytorch."""

    roi_head, box_head = "fpn", convnets.FPN_BOX_HEAD
    detector, heads = convnets.fpn_detector, (FpnHeads, convnets.fpn_heads)

    def _backbone(self, state: Tensors) -> None:
        backbone, params = convnets.fpn(state)
        self._add("backbone", backbone, params)
        self._describe_maps(dict.fromkeys(resnet.STRIDES, backbone.features), resnet.STRIDES)


class VggNetwork(_DetectorNetwork):
    """The detector of neural-motifs. It passes on unregressed boxes, best first."""

    roi_head, box_head, usual_detections = "vgg", convnets.VGG_BOX_HEAD, 64
    detector, heads = convnets.vgg_detector, (VggHeads, convnets.vgg_heads)

    def detect(self, photo: PhotoMaps, scene: Scene, limit: int) -> Detections:
        found, logits, per_class = super().detect(photo, scene, limit)
        assert logits is not None and per_class is not None
        order = np.argsort(-found.scores, kind="stable")
        columns: Any = {"boxes": per_class[:, 0], "labels": found.labels, "scores": found.scores}
        found = replace(found, **{name: column[order] for name, column in columns.items()})
        return Detections(found, logits[order], per_class[order])
