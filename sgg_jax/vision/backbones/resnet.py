"""ResNet and ResNeXt, and the feature pyramid on top of them.

Batch norm is frozen, so it is part of each convolution. Every layer masks the canvas's padding with
zeros, so no result depends on the size of the canvas.
"""

from typing import NamedTuple

import flax.linen as nn

from sgg_jax.vision.interface import Images, Maps, Sizes
from sgg_jax.vision.layers import (
    IMAGENET_DEVIATION,
    IMAGENET_MEAN,
    Conv,
    Inside,
    Planes,
    channels_first,
    channels_last,
    inside,
    max_pool,
    normalised,
    repeated,
)
from sgg_jax.vision.resizing import ShorterSide

STRIDES = 4, 8, 16, 32


class Stage(NamedTuple):
    blocks: int
    features: int
    bottleneck: int | None = None  # the inner width. None is for basic blocks.
    groups: int = 1
    projects: bool = True  # whether its first block has a convolution in the shortcut


class _Block(nn.Module):
    """A basic block, or a bottleneck with its stride in the 3 × 3 layer."""

    stage: Stage
    stride: int = 1
    projects: bool = False

    @nn.compact
    def __call__(self, x: Planes, before: Inside, after: Inside) -> Planes:
        _, features, bottleneck, groups, _ = self.stage
        if bottleneck:
            y = nn.relu(Conv(bottleneck, 1, name="conv1")(x)) * before
            y = nn.relu(Conv(bottleneck, 3, self.stride, groups, name="conv2")(y))
            y = Conv(features, 1, name="conv3")(y)
        else:
            y = nn.relu(Conv(features, 3, self.stride, name="conv1")(x * before))
            y = Conv(features, 3, name="conv2")(y * after)
        if self.projects:
            return nn.relu(y + Conv(features, 1, self.stride, name="downsample")(x))
        return nn.relu(y + x[:, :: self.stride, :: self.stride])


def _inside(images: Images, sizes: Sizes, stride: int) -> Inside:
    rows, columns = (-(-side // stride) for side in images.shape[1:3])
    return inside(ShorterSide().extent(sizes, stride), rows, columns)


class ResNet(nn.Module):
    """Returns its four stages' outputs. The defaults are ResNet-50's."""

    stem: int = 64
    stages: tuple[Stage, ...] = tuple(
        Stage(blocks, 256 << n, 64 << n) for n, blocks in enumerate((3, 4, 6, 3))
    )
    mean: tuple[float, ...] = IMAGENET_MEAN
    deviation: tuple[float, ...] = IMAGENET_DEVIATION

    resizing = ShorterSide()

    @nn.compact
    def __call__(self, images: Images, sizes: Sizes) -> Maps:
        x = channels_first(normalised(images, self.mean, self.deviation))
        x *= inside(sizes, *images.shape[1:3])
        x, maps = max_pool(nn.relu(Conv(self.stem, 7, 2, name="stem")(x))), {}
        for index, (stage, stride) in enumerate(zip(self.stages, STRIDES, strict=True)):
            before, after = (_inside(images, sizes, s) for s in (max(stride // 2, 4), stride))
            x = _Block(stage, 2 if index else 1, stage.projects, name=f"first{index}")(
                x, before, after
            )
            if stage.blocks > 1:
                block = _Block(stage, parent=None)
                x = repeated(self, f"rest{index}", block, stage.blocks - 1, x, after, after)
            maps[stride] = channels_last(x)
        return maps


class Fpn(nn.Module):
    """Returns P2 to P5, with zeros outside the photo's cells."""

    body: ResNet
    features: int = 256

    resizing = ShorterSide()

    @nn.compact
    def __call__(self, images: Images, sizes: Sizes) -> Maps:
        stages, maps, above = self.body(images, sizes), {}, None
        for level, stride in reversed(list(enumerate(STRIDES))):
            x = Conv(self.features, 1, name=f"inner{level}")(channels_first(stages[stride]))
            above = x if above is None else x + above.repeat(2, axis=1).repeat(2, axis=2)
            kept = _inside(images, sizes, stride)
            x = Conv(self.features, 3, name=f"output{level}")(above * kept)
            maps[stride] = channels_last(x * kept)
        return dict(sorted(maps.items()))
