"""Turns PyTorch's tensors into the parameters of our photo networks."""

import itertools
from typing import Any

import jax
import numpy as np

from sgg_jax.features.backbone import STRIDES
from sgg_jax.interop.conversion import Tensors

Params = dict[str, Any]
RELATION = "roi_heads.relation."
_EPSILON = 1e-5


class Converter:
    """Rounds kernels to `precision`, and folds each norm into the layer before it."""

    def __init__(self, state: Tensors, precision: str) -> None:
        self._state, self._precision = state, precision

    def imagenet(self) -> Params:
        self._state.ignore("fc.")
        return self._resnet("", self._folded("conv1", "bn1", _EPSILON), _EPSILON)

    def faster_rcnn(self) -> Params:
        body, levels = "backbone.body.", range(len(STRIDES))
        stem = self._folded(body + "stem.conv1", body + "stem.bn1", epsilon=0)
        stem["kernel"] = stem["kernel"][:, ::-1]  # the reference reads BGR
        anchors = [f"rpn.anchor_generator.cell_anchors.{n}" for n in range(len(STRIDES) + 1)]
        return {
            "backbone": self._resnet(body, stem, epsilon=0),
            "fpn": {
                f"{ours}{level}": self._layer(f"backbone.fpn.fpn_{theirs}{level + 1}")
                for ours, theirs in (("inner", "inner"), ("output", "layer"))
                for level in levels
            },
            "rpn": {
                "hidden": self._layer("rpn.head.conv"),
                "objectness": self._layer("rpn.head.cls_logits"),
                "deltas": self._layer("rpn.head.bbox_pred"),
                "anchors": np.stack([self._state[name] for name in anchors]),
            },
            "head": self._box_head("roi_heads.box.feature_extractor."),
            "classifier": self._layer("roi_heads.box.predictor.cls_score"),
            "regressor": self._layer("roi_heads.box.predictor.bbox_pred"),
        }

    def relation_heads(self) -> Params:
        union = RELATION + "union_feature_extractor."
        return {
            "object_head": self._box_head(RELATION + "box_feature_extractor."),
            "union_head": self._box_head(union + "feature_extractor."),
            "reduce": self._layer(union + "feature_extractor.pooler.reduce_channel.0"),
            "mask_conv1": self._layer(union + "rect_conv.0"),
            "mask_norm1": self._norm(union + "rect_conv.2", _EPSILON),
            "mask_conv2": self._layer(union + "rect_conv.4"),
            "mask_norm2": self._norm(union + "rect_conv.6", _EPSILON),
        }

    def _layer(self, name: str) -> Params:
        kernel = self._state[f"{name}.weight"].astype(self._precision, copy=False)
        return {"kernel": kernel, "bias": self._state[f"{name}.bias"]}

    def _box_head(self, prefix: str) -> Params:
        return {name: self._layer(prefix + name) for name in ("fc6", "fc7")}

    def _norm(self, name: str, epsilon: float) -> Params:
        weight, bias, mean, variance = (
            self._state[f"{name}.{key}"]
            for key in ("weight", "bias", "running_mean", "running_var")
        )
        self._state.unread.discard(f"{name}.num_batches_tracked")
        scale = weight / np.sqrt(variance + epsilon)
        return {"scale": scale, "bias": bias - mean * scale}

    def _folded(self, conv: str, norm: str, epsilon: float) -> Params:
        affine = self._norm(norm, epsilon)
        kernel = self._state[f"{conv}.weight"] * affine["scale"][:, None, None, None]
        return {"kernel": kernel.astype(self._precision), "bias": affine["bias"]}

    def _resnet(self, prefix: str, stem: Params, epsilon: float) -> Params:
        layers = (1, 2, 3) if f"{prefix}layer1.0.conv3.weight" in self._state else (1, 2)

        def block(name: str) -> Params:
            found = {
                f"conv{n}": self._folded(f"{name}.conv{n}", f"{name}.bn{n}", epsilon)
                for n in layers
            }
            if f"{name}.downsample.0.weight" in self._state:
                names = f"{name}.downsample.0", f"{name}.downsample.1"
                found["downsample"] = self._folded(*names, epsilon)
            return found

        params = {"stem": stem}
        for stage in range(len(STRIDES)):
            names = (f"{prefix}layer{stage + 1}.{index}" for index in itertools.count())
            params[f"first{stage}"] = block(next(names))
            later = itertools.takewhile(lambda name: f"{name}.conv2.weight" in self._state, names)
            if rest := [block(name) for name in later]:
                params[f"rest{stage}"] = jax.tree.map(lambda *each: np.stack(each), *rest)
        return params
