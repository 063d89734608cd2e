"""ResNet and ResNeXt, and the feature pyramid on top of them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from sgg_jax.features.canvas import Canvas
from sgg_jax.features.convolution import Conv, Maps, looped_on_cpu, max_pool

STRIDES = 4, 8, 16, 32
Inside = Bool[Array, "rows columns"]


class _Block(nn.Module):
    """A basic block, or a bottleneck with its stride in the 3 × 3 layer."""

    stride: int = 1

    @nn.compact
    def __call__(self, x: Maps, before: Inside, after: Inside) -> Maps:
        if self.has_variable("params", "conv3"):
            y = nn.relu(Conv(name="conv1")(x)) * before
            y = Conv(name="conv3")(nn.relu(Conv(self.stride, name="conv2")(y)))
        else:
            y = Conv(name="conv2")(nn.relu(Conv(self.stride, name="conv1")(x * before)) * after)
        if self.has_variable("params", "downsample"):
            x = Conv(self.stride, name="downsample")(x)
        elif self.stride > 1:
            x = x[:, :: self.stride, :: self.stride]
        return nn.relu(x + y)


def _repeated(stacked: Any, x: Maps, inside: Inside) -> Maps:
    """Applies a stage's blocks after the first. They have equal shapes, so a scan runs them."""

    def block(x: Maps, params: Any) -> tuple[Any, None]:
        return _Block(parent=None).apply({"params": params}, x, inside, inside), None

    return looped_on_cpu(lambda x, unroll: jax.lax.scan(block, x, stacked, unroll=unroll)[0], x)


class ResNet(nn.Module):
    """Returns the four stages' outputs."""

    mean: tuple[float, ...]  # of each of R, G and B, from 0 to 255
    deviation: tuple[float, ...]

    @nn.compact
    def __call__(self, canvas: Canvas) -> list[Maps]:
        x = (canvas.pixels - np.array(self.mean, np.float32)) / np.array(self.deviation, np.float32)
        x = jnp.moveaxis(x, 2, 0) * canvas.before(canvas.size)
        x, stages = max_pool(nn.relu(Conv(2, name="stem")(x))), []
        for stage, stride in enumerate(STRIDES):
            before, after = canvas.inside(max(stride // 2, STRIDES[0])), canvas.inside(stride)
            x = _Block(2 if stage else 1, name=f"first{stage}")(x, before, after)
            if self.has_variable("params", f"rest{stage}"):
                x = _repeated(self.variables["params"][f"rest{stage}"], x, after)
            stages.append(x)
        return stages


class Fpn(nn.Module):
    """Returns P2 to P5, with zeros outside the photo's cells."""

    @nn.compact
    def __call__(self, stages: list[Maps], canvas: Canvas) -> list[Maps]:
        levels, above = [], None
        for level in reversed(range(len(stages))):
            x, inside = Conv(name=f"inner{level}")(stages[level]), canvas.inside(STRIDES[level])
            above = x if above is None else x + above.repeat(2, axis=1).repeat(2, axis=2)
            levels.append(Conv(name=f"output{level}")(above * inside) * inside)
        return levels[::-1]
