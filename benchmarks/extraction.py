"""Times extraction from JPEG files to features in memory, with random weights of the real sizes.

    python benchmarks/extraction.py [WORKLOAD ...] [--precision float32] [--photos N]

docs/performance.md describes each workload and has the current figures.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from random_weights import random_weights
from workloads import BOX_COUNTS, VOCABULARY, random_scene

from sgg_jax.data.photos import photos_in
from sgg_jax.data.scenes import Scene
from sgg_jax.devices import Devices
from sgg_jax.features.extractors import MAX_DETECTIONS, Extractor, View
from sgg_jax.features.networks import network_for
from sgg_jax.features.weights import Kind
from sgg_jax.process import tune_process
from sgg_jax.settings import Precision

# Each workload's network, and how many unions of its own detections it computes, if it detects.
WORKLOADS: dict[str, tuple[Kind, int | None]] = {
    "resnet50": ("resnet", None),
    "detector": ("faster-rcnn", None),
    "relation": ("relation-heads", None),
    "detector/sgdet": ("faster-rcnn", 64),
    "detector/sgdet/every-union": ("faster-rcnn", MAX_DETECTIONS**2),
}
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
    extractor = Extractor(network_for(random_weights(kind, precision)), VOCABULARY)
    detector = extractor.detector("own", MAX_DETECTIONS) if unions else None

    def sampler(scene: Scene) -> np.ndarray:
        return np.arange(len(scene.boxes) * (len(scene.boxes) - 1) // 2)[:unions]

    def extract(scenes: Sequence[Scene]) -> list[object]:
        def features(index: int, view: View) -> object:
            return view.detected(sampler) if detector else view.features(scenes[index])

        return list(extractor.map_views(features, scenes, photos_in(Path()), detector))

    return extract


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--precision", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--photos", type=int, default=8, help="timed, after compiling")
    flags = parser.parse_args()
    tune_process()
    print(f"{Devices()}, {flags.precision}")
    with tempfile.TemporaryDirectory() as folder:
        scenes = random_photos(Path(folder))
        timed = [scenes[index % len(scenes)] for index in range(flags.photos)]
        for name in flags.workloads or WORKLOADS:
            extract, start = extraction(name, flags.precision), time.perf_counter()
            for scene in scenes:
                extract([scene] * (1 if len(Devices()) == 1 else 8 * len(Devices())))
            compiled = time.perf_counter()
            extract(timed)
            rate = len(timed) / (time.perf_counter() - compiled)
            print(
                f"{name:<28}{rate:>8.2f} images/s, after a first pass of {compiled - start:.0f} s"
            )


if __name__ == "__main__":
    main()
