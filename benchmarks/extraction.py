"""Extraction from JPEG files to features in memory, with random weights or the hub's."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from measuring import Figures, matmul_rate, product_operations, timed
from PIL import Image
from random_weights import random_weights
from workloads import BOX_COUNTS, VOCABULARY, random_scene

from sgg_jax._internal.devices import Devices, Lane
from sgg_jax.config.schema import Precision
from sgg_jax.data.photos import photos_in
from sgg_jax.data.scenes import Scene
from sgg_jax.features.extractors import Extractor, ImageFeatures
from sgg_jax.features.loading import load_network, network_for
from sgg_jax.features.weights import Kind

MAX_DETECTIONS = 80
# Each workload's network, and how many unions of its own detections it computes, if it detects.
WORKLOADS: dict[str, tuple[Kind, int | None]] = {
    "resnet50": ("resnet", None),
    "vgg16": ("vgg16", None),
    "dinov2": ("dinov2", None),
    "owlvit+dinov2": ("owlvit+dinov2", None),
    "owlvit+dinov2/sgdet": ("owlvit+dinov2", 64),
    "detector": ("faster-rcnn", None),
    "relation": ("relation-heads", None),
    "detector/sgdet": ("faster-rcnn", 64),
    "detector/sgdet/every-union": ("faster-rcnn", MAX_DETECTIONS**2),
}
_FROM_THE_HUB = "vgg16", "dinov2", "owlvit+dinov2"
_SIZES = (500, 375), (500, 333), (500, 375), (375, 500)  # Visual Genome's commonest


def random_photos(folder: Path) -> list[Scene]:
    random, scenes = np.random.default_rng(0), []
    for index, (count, size) in enumerate(zip(BOX_COUNTS, _SIZES * 2, strict=True)):
        blobs = Image.fromarray(random.integers(0, 256, (40, 40, 3), np.uint8))
        blobs.resize(size).save(file := folder / f"{index}.jpg", quality=90)
        scene = random_scene(index, count, random)
        boxes = (scene.boxes * np.tile(size, 2) / 801).astype(np.float32)
        scenes.append(replace(scene, width=size[0], height=size[1], boxes=boxes, file=str(file)))
    return scenes


def extraction(name: str, precision: Precision) -> Callable[[Sequence[Scene]], list[object]]:
    kind, unions = WORKLOADS[name]
    if kind in _FROM_THE_HUB:
        network = load_network(kind, None, precision, classes=VOCABULARY.objects)
    else:
        network = network_for(random_weights(kind, precision))
    extractor = Extractor(network, VOCABULARY)
    detector = extractor.detector("own", MAX_DETECTIONS) if unions else None

    def sampler(scene: Scene) -> np.ndarray:
        return np.arange(len(scene.boxes) * (len(scene.boxes) - 1) // 2)[:unions]

    def extract(scenes: Sequence[Scene]) -> list[object]:
        def features(index: int, image_features: ImageFeatures) -> object:
            return (
                image_features.detected(sampler)
                if detector
                else image_features.features(scenes[index])
            )

        return list(extractor.map_images(features, scenes, photos_in(Path()), detector))

    return extract


def figures(name: str, repeats: int) -> Figures:
    devices, key, operations = Devices(), f"extract/{name}", list[float]()
    extract, call = extraction(name, "bfloat16"), Lane.call

    def counted(lane: Lane, compiled: Any, *inputs: Any, **options: Any) -> Any:
        traced = call(lane, jax.make_jaxpr(partial(compiled, **options)), *inputs)
        operations.append(product_operations(traced.jaxpr, turns=0))
        return call(lane, compiled, *inputs, **options)

    with tempfile.TemporaryDirectory() as folder:
        scenes = random_photos(Path(folder)) * len(devices) * (1 if devices.are_cpus else 32)
        timing = timed(lambda: extract(scenes), max(repeats // 4, 1))
        with mock.patch.object(Lane, "call", counted):
            extract(scenes)
    share = sum(operations) / timing.seconds / matmul_rate("bfloat16")
    return {
        "images_per_second": {key: len(scenes) / timing.seconds},
        "seconds": {f"compile/{key}": timing.compiling},
        "percent_of_matmul_rate": {key: 100 * share},
    }
