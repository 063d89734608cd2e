"""Loads a photo network from a name, a file, a store or a run."""

import logging
from pathlib import Path

import jax
from PIL import Image

from sgg_jax._internal.devices import Devices
from sgg_jax.config.schema import Precision
from sgg_jax.data.vocabulary import read_vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.features.canvas import on_canvas
from sgg_jax.features.imagenet import ImageNetNetwork
from sgg_jax.features.networks import PhotoNetwork
from sgg_jax.features.parameters import RELATION
from sgg_jax.features.reference import DetectorNetwork, RelationNetwork
from sgg_jax.features.weights import (
    Weights,
    download,
    is_hub_name,
    read_checkpoint,
    read_safetensors,
)

_log = logging.getLogger(__name__)
RUN_FILE = "extractor.safetensors"
_NETWORKS = {
    "resnet": ImageNetNetwork,
    "faster-rcnn": DetectorNetwork,
    "relation-heads": RelationNetwork,
}


def network_for(weights: Weights, devices: Devices | None = None) -> PhotoNetwork:
    return _NETWORKS[weights.about.kind](weights, devices)


def checked_network(weights: Weights, devices: Devices | None = None) -> PhotoNetwork:
    """Builds the network and checks that its weights' shapes fit. Use it for a user's weights."""
    try:
        network = network_for(weights, devices)
        blank = on_canvas(Image.new("RGB", (1, 1)), (800, 600))
        jax.eval_shape(network.try_out, network.params, blank)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        cause = str(error).partition("\n")[0]
        raise SggError(f"its weights do not fit together ({cause})") from None
    return network


def stored_network(
    data: bytes, place: object, devices: Devices | None = None, precision: Precision | None = None
) -> PhotoNetwork:
    with located(place):
        return network_for(Weights.from_bytes(data, precision), devices)


def run_network(
    run: Path, precision: Precision | None = None, devices: Devices | None = None
) -> PhotoNetwork:
    return stored_network((run / RUN_FILE).read_bytes(), run / RUN_FILE, devices, precision)


def load_network(
    name: str,
    vocabulary: str | Path | None = None,
    precision: Precision | None = None,
    devices: Devices | None = None,
) -> PhotoNetwork:
    """Loads a timm ResNet, a run's extractor, or a detector's checkpoint with its `vocabulary`."""
    path = Path(name).expanduser()
    is_checkpoint = path.suffix in (".pth", ".pt")
    if is_checkpoint and vocabulary is None:
        raise SggError(f"{path}: does not name its classes; give --vocabulary VG-SGG-dicts.json")
    if vocabulary is not None and not is_checkpoint:
        raise SggError("--vocabulary would be ignored: only a detector's checkpoint needs one")
    if (path / RUN_FILE).exists():
        return run_network(path, precision, devices)
    precision = precision or "bfloat16"
    if vocabulary is not None:
        classes, tensors = read_vocabulary(Path(vocabulary)).objects, read_checkpoint(path)
        own = {key: tensor for key, tensor in tensors.items() if not key.startswith(RELATION)}
        if len(own) < len(tensors):
            _log.info("using the detector's box head; `sgg import-checkpoint` uses the model's")
        weights = Weights.of("faster-rcnn", own, precision, classes)
    elif is_hub_name(name) or (path.suffix == ".safetensors" and path.is_file()):
        file = download(name) if is_hub_name(name) else path
        with located(file):
            weights = Weights.of("resnet", read_safetensors(file.read_bytes()), precision)
    else:
        raise SggError(
            f"unknown extractor {name!r}; give layout, resnet50, resnet18, timm/NAME, a ResNet's "
            ".safetensors, a detector's .pth, or the folder of a run on photos"
        )
    with located(name):
        return checked_network(weights, devices)
