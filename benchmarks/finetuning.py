"""A training step with `finetune=heads` at the papers' widths, from generated maps in memory."""

from typing import Any, NamedTuple

import jax
import numpy as np
from measuring import Figures, matmul_rate, product_operations, timed
from workloads import BOX_COUNTS, FEATURE_DIM, VOCABULARY, random_scene

from sgg_jax._internal.devices import Devices
from sgg_jax.config.loading import load_config, overridden, settings_from
from sgg_jax.data.batch import Item, pack
from sgg_jax.data.packing import Shape
from sgg_jax.data.pairs import annotated_pairs, sample_pairs
from sgg_jax.data.scenes import Example, Features, FeatureSpec, MapSpec, network_scale
from sgg_jax.models.assembly import Parts
from sgg_jax.models.interface import DataInfo
from sgg_jax.models.variables import initial_variables
from sgg_jax.training.objective import supervised
from sgg_jax.training.step import build_step, initial_state
from sgg_jax.vision.backbones.resnet import STRIDES, Fpn
from sgg_jax.vision.backbones.vgg import STRIDE, Vgg
from sgg_jax.vision.pooling import cell_count, described
from sgg_jax.vision.resizing import Resizing

_SPEC = FeatureSpec("random", 1, FEATURE_DIM, FEATURE_DIM, False, True, weights="random")


class Workload(NamedTuple):
    config: str
    roi_head: str
    resizing: Resizing
    strides: tuple[int, ...]
    channels: int
    precision: str = "bfloat16"


_MOTIFS = Workload("motifs", "fpn", Fpn.resizing, STRIDES, 256)
WORKLOADS = {
    "motifs/heads": _MOTIFS,
    "motifs/heads/float32": _MOTIFS._replace(precision="float32"),
    "smn/heads": Workload("smn", "vgg", Vgg.resizing, (STRIDE,), 512),
}


def training_step(workload: Workload) -> tuple[Any, Any, Any]:
    """Returns the step, its first state, and a batch in which every pair is trained."""
    config, roi_head, rule, strides, channels, precision = workload
    changes = {"model.roi_head": roi_head, "model.roi_dim": FEATURE_DIM, "finetune": "heads"}
    changes |= {"model.precision": precision}
    settings, devices = settings_from(overridden(load_config(config), changes)), Devices()
    maps = MapSpec(len(strides), cell_count(rule.largest(), strides), channels)
    parts, data = Parts(settings), DataInfo.of(settings, VOCABULARY, _SPEC, maps=maps)
    model, random = parts.model(data), np.random.default_rng(0)

    def item(index: int, count: int) -> Item:
        scene = random_scene(index, count, random)
        cells = random.random((maps.cells, channels), np.float32).astype(np.float16)
        size, scale = np.array(rule.photo_size(scene)), rule.scale(scene) / network_scale(scene)
        found = described(cells, strides, rule, rule.canvas_size(scene), size, scale[:2])
        pairs = sample_pairs(scene, annotated_pairs(scene), random, count**2, count**2)
        return Item(index, Example(scene, Features.of_maps(found, count)), pairs)

    items = [item(*one) for one in enumerate(BOX_COUNTS)]
    pairs = sum(len(one.pairs.boxes) for one in items)
    shape = Shape(len(items), sum(BOX_COUNTS), pairs, pairs // 2)
    batch = devices.shard(pack([items] * len(devices), shape, data.packed, data.classes))
    state = devices.replicate(initial_state(initial_variables(model, 0), settings))
    return build_step(model, settings, devices, supervised(parts, model, None)), state, batch


def figures(name: str, repeats: int) -> Figures:
    (step, state, batch), key = training_step(WORKLOADS[name]), f"train/{name}"
    operations = product_operations(jax.make_jaxpr(step)(state, batch).jaxpr, max(BOX_COUNTS))

    def train() -> Any:
        nonlocal state
        state, _ = step(state, batch)
        return state

    timing, devices = timed(train, max(repeats // 3, 1)), len(Devices())
    share = devices * operations / timing.seconds / matmul_rate(WORKLOADS[name].precision)
    return {
        "images_per_second": {key: devices * len(BOX_COUNTS) / timing.seconds},
        "seconds": {f"compile/{key}": timing.compiling},
        "percent_of_matmul_rate": {key: 100 * share},
    }
