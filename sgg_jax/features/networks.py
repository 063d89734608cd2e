"""The base class of the networks that read photos. Devices take the photos in turn."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from sgg_jax._internal.devices import Devices, Lane
from sgg_jax.data.detections import Detections
from sgg_jax.data.scenes import FeatureSpec, Scene, network_scale, network_size
from sgg_jax.features.canvas import Canvas, on_canvas
from sgg_jax.features.parameters import Converter, Params
from sgg_jax.features.weights import Weights
from sgg_jax.interop.conversion import Tensors
from sgg_jax.ops.boxes import enclosing

FEW, _MANY = 32, 128  # the two numbers of boxes per call that are compiled
Rows = Float[np.ndarray, "rows width"]
PairList = Int[np.ndarray, "pairs 2"]


class FeatureMaps(NamedTuple):
    """The backbone's output for one photo, kept on the device that computed it."""

    lane: Lane
    maps: Any
    candidates: Any = None


class PhotoNetwork:
    """Computes features from photos, in any thread. Boxes are in the scene's own pixels."""

    spec: FeatureSpec

    def __init__(self, weights: Weights, devices: Devices | None = None) -> None:
        self.weights, state = weights, Tensors(weights.tensors)
        self.params = self._converted(Converter(state, weights.about.precision))
        state.check_all_read()
        # Results are in half precision, as in a store, unless the network's precision is float32.
        self.dtype: type = np.float32 if weights.about.precision == "float32" else np.float16
        devices = devices or Devices()
        self.lanes = devices.lanes(self.params)
        # For one photo, starting a GPU's kernels takes longer than running them.
        self.photos_a_call = 1 if devices.are_cpus else 8
        self._most_for_few = _MANY // 2 if devices.are_cpus else FEW

    def look(self, photo: Image.Image, scene: Scene, detecting: bool = False) -> FeatureMaps:
        return self.look_together([photo], [scene], detecting, places=1)[0]

    def look_together(
        self, photos: Sequence[Image.Image], scenes: Sequence[Scene], detecting: bool, places: int
    ) -> list[FeatureMaps]:
        """Runs the backbone in one call on up to `places` photos with the same canvas size."""
        canvases = list(map(on_canvas, photos, map(network_size, scenes)))
        canvases += canvases[:1] * (places - len(canvases))
        stacked, lane = jax.tree.map(lambda *each: np.stack(each), *canvases), self.lanes.next()
        seen = lane.call(_for_each, stacked, function=self._look, detecting=detecting)
        return [FeatureMaps(lane, *one) for one in seen[: len(scenes)]]

    def objects(self, feature_maps: FeatureMaps, scene: Scene) -> tuple[Rows, Rows | None]:
        """Returns each box's feature, and its logits if there is a detector."""
        raise NotImplementedError

    def unions(self, feature_maps: FeatureMaps, scene: Scene, pairs: PairList) -> Rows:
        raise NotImplementedError

    def detect(self, feature_maps: FeatureMaps, scene: Scene, limit: int) -> Detections:
        raise NotImplementedError

    def _converted(self, converter: Converter) -> Params:
        raise NotImplementedError

    def try_out(self, params: Params, canvas: Canvas) -> Any:
        """Runs every layer once, so that tracing it checks the shapes of all weights."""
        raise NotImplementedError

    _look: Callable[..., tuple[Any, Any]]

    def _in_chunks(
        self, function: Callable[..., Any], feature_maps: FeatureMaps, rows: np.ndarray
    ) -> Any:
        """Applies `function(params, maps, rows)` in chunks of fixed sizes, to limit compiling."""
        results, start = list[Any](), 0
        while not results or start < len(rows):
            size = _MANY if len(rows) - start > self._most_for_few else FEW
            chunk = np.zeros((size, *rows.shape[1:]), np.float32)
            chunk[: len(rows) - start] = rows[start : start + size]
            options = {"function": function, "dtype": self.dtype}
            results.append(feature_maps.lane.call(_converting, feature_maps.maps, chunk, **options))
            start += size
        return jax.tree.map(
            lambda *each: np.concatenate(each)[: len(rows)], *jax.device_get(results)
        )

    def _described(self, roi_dim: int, union_dim: int, directed: bool) -> FeatureSpec:
        about = self.weights.about
        has_logits = about.kind != "resnet"
        return FeatureSpec(about.kind, 1, roi_dim, union_dim, directed, has_logits, about.digest)


@partial(jax.jit, static_argnames=("function", "dtype"))
def _converting(*inputs: Any, function: Callable[..., Any], dtype: type) -> Any:
    """Calls `function` and casts its results on the device, which is far faster than in NumPy."""
    return jax.tree.map(lambda result: result.astype(dtype), function(*inputs))


@partial(jax.jit, static_argnames=("function", "detecting"))
def _for_each(
    params: Params, stacked: Canvas, function: Callable[..., Any], detecting: bool
) -> Any:
    look, count = partial(function, params, detecting=detecting), len(stacked.size)
    if count == 1:
        return [look(jax.tree.map(itemgetter(0), stacked))]
    seen = jax.vmap(look)(stacked)
    return [jax.tree.map(itemgetter(index), seen) for index in range(count)]


def resized_boxes(scene: Scene) -> Float[np.ndarray, "objects 4"]:
    return scene.boxes * network_scale(scene)


def distinct_unions(
    boxes: Float[np.ndarray, "objects 4"], pairs: PairList
) -> tuple[Float[np.ndarray, "unions 4"], Int[np.ndarray, " pairs"]]:
    """Returns the distinct union boxes, and each pair's index among them. Many pairs share one."""
    return np.unique(enclosing(boxes[pairs[:, 0]], boxes[pairs[:, 1]]), axis=0, return_inverse=True)
