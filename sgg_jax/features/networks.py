"""The extractors that read photos. Each photo goes through the trunk once, on the next device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from sgg_jax.boxes import enclosing
from sgg_jax.data.detections import Found
from sgg_jax.data.scenes import FeatureSpec, Scene, detected_scene, network_scale, network_size
from sgg_jax.devices import Devices, Lane
from sgg_jax.errors import SggError
from sgg_jax.features import layout
from sgg_jax.features.canvas import Canvas, on_canvas
from sgg_jax.features.convolution import Maps
from sgg_jax.features.parameters import Converter, Params
from sgg_jax.features.pooling import Pyramid, box_means
from sgg_jax.features.rcnn import FasterRcnn
from sgg_jax.features.relation_heads import RelationHeads
from sgg_jax.features.trunk import STRIDES, ResNet
from sgg_jax.features.weights import Weights
from sgg_jax.models.importing.conversion import Tensors

_FEW, _MANY = 32, 128  # boxes a call
Rows = Float[np.ndarray, "rows width"]
PairList = Int[np.ndarray, "pairs 2"]


class Sight(NamedTuple):
    """What the trunk made of a photo, on the device that made it."""

    lane: Lane
    maps: Any
    candidates: Any = None


class PhotoNetwork:
    """Its calls may come from several threads. Scenes are in their own pixels."""

    spec: FeatureSpec

    def __init__(self, weights: Weights, devices: Devices | None = None) -> None:
        self.weights, state = weights, Tensors(weights.tensors)
        self.params = self._converted(Converter(state, weights.about.precision))
        state.check_all_read()
        # Half precision, as in a store, unless the network is asked to be exact.
        self.dtype: type = np.float32 if weights.about.precision == "float32" else np.float16
        devices = devices or Devices()
        self.lanes = devices.lanes(self.params)
        # For one photo, starting a GPU's kernels takes longer than running them.
        self.photos_a_call = 1 if devices.are_cpus else 8
        self._most_for_few = _MANY // 2 if devices.are_cpus else _FEW

    def look(self, photo: Image.Image, scene: Scene, detecting: bool = False) -> Sight:
        return self.look_together([photo], [scene], detecting, places=1)[0]

    def look_together(
        self, photos: Sequence[Image.Image], scenes: Sequence[Scene], detecting: bool, places: int
    ) -> list[Sight]:
        """One call for up to `places` photos of one canvas."""
        canvases = list(map(on_canvas, photos, map(network_size, scenes)))
        canvases += canvases[:1] * (places - len(canvases))
        stacked, lane = jax.tree.map(lambda *each: np.stack(each), *canvases), self.lanes.next()
        seen = lane.call(_for_each, stacked, function=self._look, detecting=detecting)
        return [Sight(lane, *one) for one in seen[: len(scenes)]]

    def objects(self, sight: Sight, scene: Scene) -> tuple[Rows, Rows | None]:
        """Each box's feature, and its logits if there is a detector."""
        raise NotImplementedError

    def unions(self, sight: Sight, scene: Scene, pairs: PairList) -> Rows:
        raise NotImplementedError

    def detect(self, sight: Sight, scene: Scene, limit: int) -> Found:
        raise NotImplementedError

    def _converted(self, converter: Converter) -> Params:
        raise NotImplementedError

    def try_out(self, params: Params, canvas: Canvas) -> Any:
        """Uses every weight."""
        raise NotImplementedError

    _look: Callable[..., tuple[Any, Any]]

    def _in_chunks(self, function: Callable[..., Any], sight: Sight, rows: np.ndarray) -> Any:
        """Applies `function(params, maps, rows)` with a few fixed numbers of rows."""
        results, start = list[Any](), 0
        while not results or start < len(rows):
            size = _MANY if len(rows) - start > self._most_for_few else _FEW
            chunk = np.zeros((size, *rows.shape[1:]), np.float32)
            chunk[: len(rows) - start] = rows[start : start + size]
            options = {"function": function, "dtype": self.dtype}
            results.append(sight.lane.call(_converting, sight.maps, chunk, **options))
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
    """A device converts far more quickly than NumPy, and then has less to send."""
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


def _resized(scene: Scene) -> Float[np.ndarray, "objects 4"]:
    return scene.boxes * network_scale(scene)


def _distinct_unions(
    boxes: Float[np.ndarray, "objects 4"], pairs: PairList
) -> tuple[Float[np.ndarray, "unions 4"], Int[np.ndarray, " pairs"]]:
    """A box that holds several others is the union with each of them."""
    return np.unique(enclosing(boxes[pairs[:, 0]], boxes[pairs[:, 1]]), axis=0, return_inverse=True)


_RESNET = ResNet(mean=(123.675, 116.28, 103.53), deviation=(58.395, 57.12, 57.375))
_UNION_STAGE = 2


def _stage_means(_: Params, stages: list[Maps], boxes: Array, which: tuple[int, ...]) -> Array:
    """Each stage's mean over the box, scaled to a root mean square of one."""
    means = [box_means(stages[stage], STRIDES[stage], boxes).T for stage in which]
    return jnp.hstack(
        [x * jax.lax.rsqrt((x**2).mean(axis=1, keepdims=True) + 1e-12) for x in means]
    )


class ImageNetNetwork(PhotoNetwork):
    """A classifier's trunk. Its means over a box say nothing of place, so layout is appended."""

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

    def objects(self, sight: Sight, scene: Scene) -> tuple[Rows, None]:
        means = self._in_chunks(self._objects, sight, self._clipped(scene))
        size = np.array([scene.width, scene.height], np.float32)
        return np.hstack([means, layout.of_boxes(scene.boxes, size)], dtype=self.dtype), None

    def unions(self, sight: Sight, scene: Scene, pairs: PairList) -> Rows:
        unions, which = _distinct_unions(self._clipped(scene), pairs)
        means = self._in_chunks(self._unions, sight, unions)[which]
        return np.hstack([means, layout.of_pairs(scene.boxes, pairs)], dtype=self.dtype)

    def _clipped(self, scene: Scene) -> Float[np.ndarray, "objects 4"]:
        return _resized(scene).clip(0, np.tile(network_size(scene), 2) - 1)


def _compiled(module: Any, part: str, method: str, static: tuple[str, ...] = ()) -> Any:
    def apply(params: Params, *inputs: Any, **options: Any) -> Any:
        return module.apply({"params": params[part]}, *inputs, **options, method=method)

    return staticmethod(jax.jit(apply, static_argnames=static))


class DetectorNetwork(PhotoNetwork):
    """Faster R-CNN, whose own box head describes both boxes and unions."""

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

    def objects(self, sight: Sight, scene: Scene) -> tuple[Rows, Rows]:
        return self._in_chunks(self._describe, sight, _resized(scene))

    def unions(self, sight: Sight, scene: Scene, pairs: PairList) -> Rows:
        unions, which = _distinct_unions(_resized(scene), pairs)
        return self._in_chunks(self._describe, sight, unions)[0][which]

    def detect(self, sight: Sight, scene: Scene, limit: int) -> Found:
        padded = sight.lane.call(self._detect, sight.maps, sight.candidates, limit=limit)
        padded = jax.device_get(padded)
        labels, scores, logits, per_class = (rows[padded.labels > 0] for rows in padded)
        per_class = per_class / network_scale(scene)
        found = detected_scene(scene, per_class[np.arange(len(labels)), labels])
        return Found(replace(found, labels=labels, scores=scores), logits, per_class)


class RelationNetwork(DetectorNetwork):
    """The detector finds and labels the boxes, and a relation model's own heads describe them."""

    _unions = _compiled(RelationHeads(), "relation", "unions")

    @staticmethod
    def _describe(params: Params, pyramid: Pyramid, boxes: Array) -> tuple[Array, Array]:
        own = RelationHeads().apply(
            {"params": params["relation"]}, pyramid, boxes, method="objects"
        )
        return cast(Array, own), DetectorNetwork._describe(params, pyramid, boxes)[1]

    def _converted(self, converter: Converter) -> Params:
        params, heads = super()._converted(converter), converter.relation_heads()
        widths = (len(heads[f"{name}_head"]["fc7"]["bias"]) for name in ("object", "union"))
        self.spec = self._described(next(widths), next(widths), directed=True)
        return {**params, "relation": heads}

    def try_out(self, params: Params, canvas: Canvas) -> Any:
        pyramid, pairs = super().try_out(params, canvas), jnp.zeros((_FEW, 2, 4))
        return self._describe(params, pyramid, pairs[:, 0]), self._unions(params, pyramid, pairs)

    def unions(self, sight: Sight, scene: Scene, pairs: PairList) -> Rows:
        unordered, which = np.unique(np.sort(pairs, axis=1), axis=0, return_inverse=True)
        both = self._in_chunks(self._unions, sight, _resized(scene)[unordered])
        return both[which, (pairs[:, 0] > pairs[:, 1]).astype(int)]


_NETWORKS = {
    "resnet": ImageNetNetwork,
    "faster-rcnn": DetectorNetwork,
    "relation-heads": RelationNetwork,
}


def network_for(weights: Weights, devices: Devices | None = None) -> PhotoNetwork:
    return _NETWORKS[weights.about.kind](weights, devices)


def checked_network(weights: Weights, devices: Devices | None = None) -> PhotoNetwork:
    """For weights from outside, whose shapes are tried before any work is done."""
    try:
        network = network_for(weights, devices)
        blank = on_canvas(Image.new("RGB", (1, 1)), (800, 600))
        jax.eval_shape(network.try_out, network.params, blank)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        cause = str(error).partition("\n")[0]
        raise SggError(f"its weights do not fit together ({cause})") from None
    return network
