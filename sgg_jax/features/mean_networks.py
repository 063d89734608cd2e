"""Networks whose features are means over boxes: ResNets, DINOv2 and users' own backbones."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sgg_jax.data.scenes import Scene
from sgg_jax.features import layout
from sgg_jax.features.networks import PairList, PhotoMaps, PhotoNetwork, Rows, distinct_unions
from sgg_jax.interop import convnets, vits
from sgg_jax.interop.conversion import Tensors
from sgg_jax.vision.backbones.resnet import STRIDES
from sgg_jax.vision.interface import Boxes, Maps
from sgg_jax.vision.pooling import box_means, unit_rows

_UNION_STRIDE = 16


class _Means(nn.Module):
    """Returns each map's mean over each box, scaled to a root mean square of one."""

    def __call__(self, maps: Maps, boxes: Boxes) -> Float[Array, "boxes channels"]:
        return jnp.hstack([unit_rows(box_means(maps[s][0], s, boxes)) for s in sorted(maps)])


class MeanNetwork(PhotoNetwork):
    """A mean over a box has no position, so layout features are added."""

    def _describe(self, channels: dict[int, int]) -> None:
        """A box has the means of all maps, and a union that of the map nearest to stride 16."""
        stride = min(channels, key=lambda stride: abs(np.log(stride / _UNION_STRIDE)))
        self._add("means", _Means(), {})
        self._describe_maps(channels, (stride,))
        widths = (
            sum(channels.values()) + layout.SPEC.roi_dim,
            channels[stride] + layout.SPEC.union_dim,
        )
        self._describe_features(*widths, directed=True)

    def objects(self, photo: PhotoMaps, scene: Scene) -> tuple[Rows, Rows | None]:
        means = self._in_chunks(photo, "means", "__call__", (photo.maps,), self.on_canvas(scene))
        size = np.array([scene.width, scene.height], np.float32)
        return np.hstack([means, layout.of_boxes(scene.boxes, size)], dtype=self.dtype), None

    def unions(self, photo: PhotoMaps, scene: Scene, pairs: PairList) -> Rows:
        unions, which = distinct_unions(self.on_canvas(scene), pairs)
        maps = {stride: photo.maps[stride] for stride in self._strides}
        means = self._in_chunks(photo, "means", "__call__", (maps,), unions)[which]
        return np.hstack([means, layout.of_pairs(scene.boxes, pairs)], dtype=self.dtype)

    def on_canvas(self, scene: Scene) -> Float[np.ndarray, "objects 4"]:
        last = np.array(self.resizing.photo_size(scene) * 2, np.float32) - 1
        return super().on_canvas(scene).clip(0, last)


class ResNetNetwork(MeanNetwork):
    def _convert(self, state: Tensors) -> None:
        backbone, params = convnets.timm_resnet(state)
        self._add("backbone", backbone, params)
        self._describe({s: one.features for s, one in zip(STRIDES, backbone.stages, strict=True)})


class Dinov2Network(MeanNetwork):
    def _convert(self, state: Tensors) -> None:
        backbone, params = vits.dinov2(state)
        self._add("backbone", backbone, params)
        self._describe({backbone.patch: backbone.tower.width})
