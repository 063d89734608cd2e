"""Compiles a photo network for every size of photo and every number of boxes."""

from dataclasses import replace

import numpy as np
from PIL import Image

from sgg_jax.data.given_boxes import blank_scene
from sgg_jax.features.detectors import Detector, SeparateDetector
from sgg_jax.features.extractors import Extractor
from sgg_jax.features.networks import FEW, MANY

_WIDTHS = 600, 800, 900, 1000  # at a height of 600, these and their transposes give every canvas


def warm_network(extractor: Extractor, detector: Detector | None) -> None:
    separate = detector if isinstance(detector, SeparateDetector) else None
    network = extractor.network
    if separate:  # the caller's own first photo compiles it for one device
        for _ in range(len(separate.network.lanes) - 1):
            separate(Image.new("RGB", (8, 6)), blank_scene(0, 8, 6, ""), None)
    if network is None:
        return
    images = [blank_scene(0, *size, "") for w in _WIDTHS for size in ((w, 600), (600, w))]
    # The first box is the smallest, so its unions with the others all differ.
    corners = np.arange(MANY + FEW + 1, dtype=np.float32)[:, None] * [0, 0, 3, 3] + [0, 0, 9, 9]
    for image in {network.resizing.canvas_size(one): one for one in images}.values():
        photo = Image.new("RGB", (int(image.width), int(image.height)))
        scene = replace(image, boxes=np.float32(corners), labels=np.ones(len(corners), np.int32))
        for _ in range(len(network.lanes)):
            features = extractor.image_features(image, photo, detector)
            features.features(scene, lambda _: np.arange(MANY + FEW))
            if detector and not separate:
                features.detect()
