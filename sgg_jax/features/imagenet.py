"""Features from an ImageNet ResNet."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sgg_jax.data.scenes import Scene, network_size
from sgg_jax.features import layout
from sgg_jax.features.backbone import STRIDES, ResNet
from sgg_jax.features.canvas import Canvas
from sgg_jax.features.convolution import Maps
from sgg_jax.features.networks import (
    FeatureMaps,
    PairList,
    PhotoNetwork,
    Rows,
    distinct_unions,
    resized_boxes,
)
from sgg_jax.features.parameters import Converter, Params
from sgg_jax.features.pooling import box_means

_RESNET = ResNet(mean=(123.675, 116.28, 103.53), deviation=(58.395, 57.12, 57.375))
_UNION_STAGE = 2


def _stage_means(_: Params, stages: list[Maps], boxes: Array, which: tuple[int, ...]) -> Array:
    """Returns each stage's mean over each box, scaled to a root mean square of one."""
    means = [box_means(stages[stage], STRIDES[stage], boxes).T for stage in which]
    return jnp.hstack(
        [x * jax.lax.rsqrt((x**2).mean(axis=1, keepdims=True) + 1e-12) for x in means]
    )


class ImageNetNetwork(PhotoNetwork):
    """A classifier's backbone. A mean over a box has no position, so layout features are added."""

    _look = staticmethod(
        jax.jit(
            lambda params, canvas, detecting: (_RESNET.apply({"params": params}, canvas), None),
            static_argnames="detecting",
        )
    )
    _objects = staticmethod(jax.jit(partial(_stage_means, which=tuple(range(len(STRIDES))))))
    _unions = staticmethod(jax.jit(partial(_stage_means, which=(_UNION_STAGE,))))

    def _converted(self, converter: Converter) -> Params:
        params = converter.imagenet()
        blocks = [params[f"first{stage}"] for stage in range(len(STRIDES))]
        widths = [len(block.get("conv3", block["conv2"])["bias"]) for block in blocks]
        self.spec = self._described(
            sum(widths) + layout.SPEC.roi_dim, widths[_UNION_STAGE] + layout.SPEC.union_dim, True
        )
        return params

    def try_out(self, params: Params, canvas: Canvas) -> Any:
        return self._look(params, canvas, detecting=False)

    def objects(self, feature_maps: FeatureMaps, scene: Scene) -> tuple[Rows, None]:
        means = self._in_chunks(self._objects, feature_maps, self._clipped(scene))
        size = np.array([scene.width, scene.height], np.float32)
        return np.hstack([means, layout.of_boxes(scene.boxes, size)], dtype=self.dtype), None

    def unions(self, feature_maps: FeatureMaps, scene: Scene, pairs: PairList) -> Rows:
        unions, which = distinct_unions(self._clipped(scene), pairs)
        means = self._in_chunks(self._unions, feature_maps, unions)[which]
        return np.hstack([means, layout.of_pairs(scene.boxes, pairs)], dtype=self.dtype)

    def _clipped(self, scene: Scene) -> Float[np.ndarray, "objects 4"]:
        return resized_boxes(scene).clip(0, np.tile(network_size(scene), 2) - 1)
