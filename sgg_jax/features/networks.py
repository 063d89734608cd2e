"""The base class of the networks that read photos. Devices take the photos in turn."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from sgg_jax._internal.devices import Devices, Lane
from sgg_jax.config.schema import Precision
from sgg_jax.data.detections import Detections
from sgg_jax.data.scenes import FeatureMaps, FeatureSpec, MapSpec, Scene, detected_scene
from sgg_jax.errors import SggError
from sgg_jax.features.weights import Weights
from sgg_jax.interop.conversion import Tensors
from sgg_jax.models.calling import call
from sgg_jax.ops.boxes import enclosing
from sgg_jax.ops.nms import CLASS_OVERLAP, best_detections
from sgg_jax.vision.interface import Candidates, Maps
from sgg_jax.vision.layers import Params, rounded
from sgg_jax.vision.pooling import cell_count, concatenated, described
from sgg_jax.vision.resizing import Canvas, Resizing, ShorterSide

FEW, MANY = 32, 128  # the two numbers of boxes per call that are compiled
_MOST_CACHED = 1 << 21  # numbers in a photo's map
_BLANK = Scene(0, 800, 600, np.zeros((2, 4), np.float32), np.ones(2, np.int32), np.empty((0, 3)))
Rows = Float[np.ndarray, "rows width"]
PairList = Int[np.ndarray, "pairs 2"]


class PhotoMaps(NamedTuple):
    """The backbone's output for one photo, kept on the device that computed it."""

    lane: Lane
    maps: Maps
    sizes: Int[np.ndarray, "1 2"]
    pooled: FeatureMaps  # the maps that RoI heads pool, for boxes in the canvas's pixels
    in_training: bool = False  # whether the network's adapted head may have learned this photo


class PhotoNetwork:
    """Computes features from photos, in any thread. Boxes are in the scene's own pixels.

    A subclass adds its modules in `_convert`, the first of them as "backbone".
    """

    spec: FeatureSpec
    roi_head: ClassVar[str] = "plain"  # the built-in RoI heads that suit it
    usual_detections: ClassVar[int] = 80
    has_class_boxes: ClassVar[bool] = False  # whether a detection has a box for each class

    def __init__(self, weights: Weights, devices: Devices | None = None) -> None:
        self.weights, state = weights, Tensors(weights.tensors)
        self.precision: Precision = weights.about.precision
        # Results are in half precision, as in a store, unless the network's precision is float32.
        self.dtype: type = np.float32 if self.precision == "float32" else np.float16
        self.modules, self.variables = dict[str, Any](), Params()
        devices = devices or Devices()
        self.lanes = devices.lanes(self.variables)  # each copies them on its first use
        self._convert(state)
        state.check_all_read()
        # For one photo, starting a GPU's kernels takes longer than running them.
        self.photos_a_call = 1 if devices.are_cpus else 8
        self._most_for_few = MANY // 2 if devices.are_cpus else FEW

    def _convert(self, state: Tensors) -> None:
        raise NotImplementedError

    def _add(self, name: str, module: nn.Module, params: Params, **state: Params) -> None:
        self.modules[name] = module
        self.variables[name] = {"params": rounded(params, self.precision), **state}

    def _describe_maps(self, channels: dict[int, int], pooled: tuple[int, ...]) -> None:
        """Notes each map's channels by stride, and the strides that RoI heads pool."""
        self.resizing: Resizing = getattr(self.modules["backbone"], "resizing", ShorterSide())
        self.channels, self._strides = channels, pooled
        cells = cell_count(self.resizing.largest(), pooled)
        self.map_spec = MapSpec(len(pooled), cells, channels[pooled[0]])
        one_grid = len(channels) == 1 and not isinstance(self.resizing, ShorterSide)
        self.maps_fit_a_store = one_grid and cells * self.map_spec.channels <= _MOST_CACHED

    def _describe_features(self, roi_dim: int, union_dim: int, directed: bool) -> None:
        about = self.weights.about
        sizes = roi_dim, union_dim, directed, bool(about.classes)
        self.spec = FeatureSpec(about.kind, 1, *sizes, about.digest)

    def look(self, photo: Image.Image, scene: Scene) -> PhotoMaps:
        return self.look_together([self.resizing.canvas(photo, scene)], [scene], places=1)[0]

    def look_together(
        self, canvases: Sequence[Canvas], scenes: Sequence[Scene], places: int
    ) -> list[PhotoMaps]:
        """Runs the backbone in one call on up to `places` canvases of the same size."""
        padded = [*canvases, *[canvases[0]] * (places - len(canvases))]
        stacked, lane = jax.tree.map(lambda *each: np.stack(each), *padded), self.lanes.next()
        found = lane.call(self.looked_at, stacked)
        return [
            self._photo_maps(lane, x, cells, s)
            for (x, cells), s in zip(found, scenes, strict=False)
        ]

    def looked_at(self, variables: Params, canvases: Canvas) -> list[tuple[Maps, Any]]:
        return _looked_at(variables, canvases, **self._looking())

    def _looking(self) -> dict[str, Any]:
        # Maps that a store may keep are rounded as it keeps them, so that both give one result.
        dtype = self.dtype if self.maps_fit_a_store else np.float32
        options = {"strides": self._strides, "resizing": self.resizing, "dtype": dtype}
        return {"backbone": self.modules["backbone"], **options}

    def recalled(self, cells: Float[np.ndarray, "cells channels"], scene: Scene) -> PhotoMaps:
        """Returns what `look` did, from the cells that a store has kept."""
        lane, [stride], (_, height) = self.lanes.next(), self._strides, self.resizing.largest()
        grid = cells.reshape(1, -(-height // stride), -1, cells.shape[-1])
        return self._photo_maps(lane, {stride: lane.put(grid)}, lane.put(cells), scene)

    def _photo_maps(self, lane: Lane, maps: Any, cells: Any, scene: Scene) -> PhotoMaps:
        sizes = np.array([self.resizing.photo_size(scene)], np.int32)
        return PhotoMaps(lane, maps, sizes, self._laid_out(cells, scene, 1.0))

    def for_model(self, cells: Float[Any, "cells channels"], scene: Scene) -> FeatureMaps:
        """Returns a photo's maps as a model's RoI heads read them, with the boxes of a batch."""
        scale = self.resizing.scale(scene) / self.spec.scale(scene)
        return self._laid_out(np.asarray(cells.astype(self.dtype, copy=False)), scene, scale[:2])

    def _laid_out(self, cells: Any, scene: Scene, scale: Any) -> FeatureMaps:
        rule = self.resizing
        size = np.array(rule.photo_size(scene), np.int32)
        return described(cells, self._strides, rule, rule.canvas_size(scene), size, scale)

    def objects(self, photo: PhotoMaps, scene: Scene) -> tuple[Rows, Rows | None]:
        """Returns each box's feature, and its logits if there is a detector."""
        raise NotImplementedError

    def unions(self, photo: PhotoMaps, scene: Scene, pairs: PairList) -> Rows:
        raise NotImplementedError

    def detect(self, photo: PhotoMaps, scene: Scene, limit: int) -> Detections:
        raise NotImplementedError

    def head_variables(self) -> Params:
        """Returns any variables that the RoI heads named by `roi_head` start from."""
        return {}

    def blank_maps(self) -> PhotoMaps:
        """Returns the shapes of a photo's maps, and computes nothing."""
        canvas = self.resizing.canvas(Image.new("RGB", (8, 6)), _BLANK)
        stacked = jax.tree.map(lambda array: array[None], canvas)
        [(maps, cells)] = _looked_at.eval_shape(self.variables, stacked, **self._looking())
        return self._photo_maps(self.lanes.next(), maps, cells, _BLANK)

    def try_out(self) -> None:
        """Traces every module, which checks the shapes of the weights."""
        self._try_heads(self.blank_maps())

    def _try_heads(self, shapes: PhotoMaps) -> None:
        """Traces every other module, on maps of these shapes."""

    def _traced(self, name: str, method: str, *inputs: Any) -> Any:
        options = {"module": self.modules[name], "name": name, "method": method}
        return applied.eval_shape(self.variables, *inputs, **options)

    def _call(self, photo: PhotoMaps, name: str, method: str, *inputs: Any, **options: Any) -> Any:
        options |= {"module": self.modules[name], "name": name, "method": method}
        return photo.lane.call(applied, *inputs, **options)

    def _in_chunks(
        self, photo: PhotoMaps, name: str, method: str, shared: tuple[Any, ...], *rows: np.ndarray
    ) -> Any:
        """Calls a module on `shared` and on chunks of the rows. Fixed sizes limit compiling."""
        results, start, count = list[Any](), 0, len(rows[0])
        while not results or start < count:
            size = MANY if count - start > self._most_for_few else FEW
            chunks = [np.resize(x[start : start + size], (size, *x.shape[1:])) for x in rows]
            results.append(self._call(photo, name, method, *shared, *chunks, dtype=self.dtype))
            start += size
        return jax.tree.map(lambda *each: np.concatenate(each)[:count], *jax.device_get(results))

    def on_canvas(self, scene: Scene) -> Float[np.ndarray, "objects 4"]:
        return (scene.boxes * self.resizing.scale(scene)).astype(np.float32)

    def best_of(
        self, candidates: Candidates, scene: Scene, limit: int, overlap: float = CLASS_OVERLAP
    ) -> Detections:
        """Returns the candidates that NMS keeps, in the scene's pixels."""
        padded = jax.device_get(_best(candidates, limit, overlap))
        labels, scores, per_class, logits = jax.tree.map(itemgetter(padded[0] > 0), padded)
        per_class = per_class / self.resizing.scale(scene)
        boxes = per_class[np.arange(len(labels)), labels % per_class.shape[1]]
        found = replace(detected_scene(scene, boxes), labels=labels, scores=scores)
        return Detections(found) if logits is None else Detections(found, logits, per_class)

    def _check_classes(self, found: int) -> None:
        if found - 1 != (named := len(self.weights.about.classes)):
            raise SggError(f"the detector has {found - 1} classes, but the vocabulary has {named}")


@partial(jax.jit, static_argnames=("module", "name", "method", "dtype"))
def applied(
    variables: Params, *inputs: Any, module: nn.Module, name: str, method: str, dtype: Any = None
) -> Any:
    """Calls one of a network's modules. Casting on the device is far faster than in NumPy."""
    found = module.apply(variables[name], *inputs, method=method)
    return jax.tree.map(lambda x: x.astype(dtype or x.dtype), found)


@partial(jax.jit, static_argnames=("backbone", "strides", "resizing", "dtype"))
def _looked_at(
    variables: Params,
    canvas: Canvas,
    backbone: nn.Module,
    strides: tuple[int, ...],
    resizing: Resizing,
    dtype: type,
) -> list[tuple[Maps, Any]]:
    """Returns for each photo its maps, and the cells of those with these strides."""
    images = canvas.pixels.astype(np.float32)
    maps = call(backbone.bind(variables["backbone"]), images, sizes=canvas.size)
    maps = {stride: x.astype(dtype) for stride, x in maps.items()}
    cells = concatenated({stride: maps[stride] for stride in strides}, resizing)
    return [({s: x[n : n + 1] for s, x in maps.items()}, cells[n]) for n in range(len(images))]


@partial(jax.jit, static_argnames=("limit", "overlap"))
def _best(candidates: Candidates, limit: int, overlap: float) -> tuple[Any, ...]:
    rows, labels, scores = best_detections(candidates.scores, candidates.boxes, limit, overlap)
    return labels, scores, *jax.tree.map(itemgetter(rows), (candidates.boxes, candidates.logits))


def distinct_unions(
    boxes: Float[np.ndarray, "objects 4"], pairs: PairList
) -> tuple[Float[np.ndarray, "unions 4"], Int[np.ndarray, " pairs"]]:
    """Returns the distinct union boxes, and each pair's index among them. Many pairs share one."""
    return np.unique(enclosing(boxes[pairs[:, 0]], boxes[pairs[:, 1]]), axis=0, return_inverse=True)
