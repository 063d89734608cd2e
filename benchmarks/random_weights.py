"""Random weights in the layouts of timm's ResNet-50 and of the reference's ResNeXt-101 models."""

import numpy as np
from workloads import FEATURE_DIM, VOCABULARY

from sgg_jax.config.schema import Precision
from sgg_jax.features.weights import Kind, Weights
from sgg_jax.interop.convnets import RELATION

_CHANNELS, _ASPECTS = 256, np.array([0.2323, 0.6337, 1.2848, 3.1509])


class _State(dict[str, np.ndarray]):
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def layer(self, name: str, *shape: int, gain: float = 1.0, bias: bool = True) -> None:
        bound = gain * (6 / np.prod(shape[1:]).item()) ** 0.5
        self[f"{name}.weight"] = (self._random.random(shape, np.float32) - 0.5) * (2 * bound)
        if bias:
            self[f"{name}.bias"] = np.zeros(shape[0], np.float32)

    def norm(self, name: str, width: int) -> None:
        for key, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            self[f"{name}.{key}"] = np.full(width, value, np.float32)

    def conv(self, name: str, norm: str, *shape: int, gain: float = 1.0) -> None:
        self.layer(name, *shape, shape[-1], gain=gain, bias=False)
        self.norm(norm, shape[0])

    def stages(self, prefix: str, depths: tuple[int, ...], first_width: int, groups: int) -> None:
        inputs = 64
        for stage, depth in enumerate(depths):
            inner, outputs = first_width << stage, 256 << stage
            for block in (f"{prefix}layer{stage + 1}.{index}." for index in range(depth)):
                self.conv(block + "conv1", block + "bn1", inner, inputs, 1)
                self.conv(block + "conv2", block + "bn2", inner, inner // groups, 3)
                self.conv(block + "conv3", block + "bn3", outputs, inner, 1, gain=0.1)
                if inputs != outputs:
                    self.conv(block + "downsample.0", block + "downsample.1", outputs, inputs, 1)
                inputs = outputs

    def box_head(self, prefix: str) -> None:
        self.layer(prefix + "fc6", FEATURE_DIM, _CHANNELS * 49)
        self.layer(prefix + "fc7", FEATURE_DIM, FEATURE_DIM)


def random_weights(kind: Kind, precision: Precision) -> Weights:
    state, classes = _State(), len(VOCABULARY.objects) + 1
    if kind == "resnet":
        state.conv("conv1", "bn1", 64, 3, 7)
        state.stages("", (3, 4, 6, 3), first_width=64, groups=1)
        return Weights.of(kind, state, precision)

    state.conv("backbone.body.stem.conv1", "backbone.body.stem.bn1", 64, 3, 7, gain=0.005)
    state.stages("backbone.body.", (3, 4, 23, 3), first_width=256, groups=32)
    for level in range(1, 5):
        state.layer(f"backbone.fpn.fpn_inner{level}", _CHANNELS, 128 << level, 1, 1, gain=0.5)
        state.layer(f"backbone.fpn.fpn_layer{level}", _CHANNELS, _CHANNELS, 3, 3)
    for level in range(5):
        half = (16 << level) * np.stack([_ASPECTS**-0.5, _ASPECTS**0.5], axis=1)
        state[f"rpn.anchor_generator.cell_anchors.{level}"] = np.hstack([-half, half]).astype("f4")
    state.layer("rpn.head.conv", _CHANNELS, _CHANNELS, 3, 3)
    state.layer("rpn.head.cls_logits", 4, _CHANNELS, 1, 1, gain=0.3)
    state.layer("rpn.head.bbox_pred", 16, _CHANNELS, 1, 1, gain=0.05)
    state.box_head("roi_heads.box.feature_extractor.")
    state.layer("roi_heads.box.predictor.cls_score", classes, FEATURE_DIM)
    state.layer("roi_heads.box.predictor.bbox_pred", 4 * classes, FEATURE_DIM, gain=0.3)
    if kind == "relation-heads":
        union = RELATION + "union_feature_extractor."
        state.box_head(RELATION + "box_feature_extractor.")
        state.box_head(union + "feature_extractor.")
        state.layer(union + "feature_extractor.pooler.reduce_channel.0", _CHANNELS, 1024, 3, 3)
        state.layer(union + "rect_conv.0", _CHANNELS // 2, 2, 7, 7)
        state.norm(union + "rect_conv.2", _CHANNELS // 2)
        state.layer(union + "rect_conv.4", _CHANNELS, _CHANNELS // 2, 3, 3)
        state.norm(union + "rect_conv.6", _CHANNELS)
    return Weights.of(kind, state, precision, VOCABULARY.objects)
