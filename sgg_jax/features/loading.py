"""Loads a photo network from a name, a file, a store or a run."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final

import numpy as np
from flax.errors import FlaxError

from sgg_jax._internal.devices import Devices, fastest_precision
from sgg_jax._internal.files import read_arrays
from sgg_jax.config.schema import Precision
from sgg_jax.data.vocabulary import read_vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.features.hub import is_hub_name, mapped_safetensors, model_file
from sgg_jax.features.mean_networks import Dinov2Network, ResNetNetwork
from sgg_jax.features.names import NameEncoder
from sgg_jax.features.networks import PhotoNetwork
from sgg_jax.features.owl_networks import DINOV2, OwlNetwork
from sgg_jax.features.own_networks import OwnNetwork, check_trusted, own_weights
from sgg_jax.features.rcnn_networks import FpnNetwork, Vgg16Network, VggNetwork
from sgg_jax.features.weights import About, Kind, Weights
from sgg_jax.interop.checkpoints import read_checkpoint
from sgg_jax.interop.convnets import RELATION
from sgg_jax.interop.vits import QUERIES, TEXT_PREFIXES
from sgg_jax.vision.detectors.adapted import FOLDS

_log = logging.getLogger(__name__)
RUN_FILE = "extractor.safetensors"
BOTH: Final = "owlvit+dinov2"
_VG150_CLASSES = 150
_NETWORKS: dict[Kind, type[PhotoNetwork]] = {
    "resnet": ResNetNetwork,
    "vgg16": Vgg16Network,
    "dinov2": Dinov2Network,
    "owlvit": OwlNetwork,
    "owlvit+dinov2": OwlNetwork,
    "plug-in": OwnNetwork,
    "faster-rcnn": FpnNetwork,
    "relation-heads": FpnNetwork,
    "vgg-faster-rcnn": VggNetwork,
    "vgg-relation-heads": VggNetwork,
}
# A tensor that only this kind of the hub's files has. Any other file is taken for a ResNet.
_MARKS: dict[str, Kind] = {
    "pre_logits.fc1.weight": "vgg16",
    "embeddings.cls_token": "dinov2",
    "box_head.dense0.weight": "owlvit",
}
_VGG_HEADS = "roi_fmap.1.", "roi_fmap_obj.", "union_boxes."


def network_for(weights: Weights, devices: Devices | None = None) -> PhotoNetwork:
    return _NETWORKS[weights.about.kind](weights, devices)


def checked_network(weights: Weights, devices: Devices | None = None) -> PhotoNetwork:
    """Builds the network and checks that its weights' shapes fit. Use it for a user's weights."""
    try:
        network = network_for(weights, devices)
        network.try_out()
    except (TypeError, ValueError, IndexError, ZeroDivisionError, FlaxError) as error:
        cause = str(error).partition("\n")[0].partition(" (https:")[0]
        raise SggError(f"its weights do not fit together ({cause})") from None
    return network


def stored_network(
    data: bytes,
    place: object,
    devices: Devices | None = None,
    precision: Precision | None = None,
    trust_code: bool = False,
) -> PhotoNetwork:
    with located(place):
        weights = Weights.from_bytes(data, precision)
        if not trust_code:
            check_trusted(weights)
        return network_for(weights, devices)


def load_network(
    name: str,
    vocabulary: str | Path | None = None,
    precision: Precision | None = None,
    devices: Devices | None = None,
    classes: Sequence[str] = (),
) -> PhotoNetwork:
    """Loads what `--extractor` names.

    `vocabulary` names a checkpoint's classes. `classes` are the dataset's, for OWL-ViT to find.
    """
    path = Path(name).expanduser()
    is_checkpoint = path.suffix in (".pth", ".pt", ".tar")
    if vocabulary is not None and not is_checkpoint:
        raise SggError("--vocabulary would be ignored: only a detector's checkpoint needs one")
    if (file := path / RUN_FILE).exists():
        return stored_network(file.read_bytes(), file, devices, precision)
    precision = precision or "bfloat16"
    if is_checkpoint:
        kind, tensors = _detector_tensors(read_checkpoint(path))
        weights = Weights.of(kind, tensors, precision, _names(path, tensors, vocabulary, classes))
    elif name == BOTH or is_hub_name(name) or (path.suffix == ".safetensors" and path.is_file()):
        weights = _hub_weights(name, precision, tuple(classes))
    elif ":" in name:
        weights = own_weights(name, precision)
    else:
        raise SggError(
            f"unknown extractor {name!r}; give layout, {BOTH}, owlvit, dinov2, vgg16, resnet50, "
            "resnet18, timm/NAME, such a model's .safetensors, a detector's .pth or .tar, the "
            "folder of a run on photos, or your own backbone as FILE.py:NAME"
        )
    with located(name):
        return checked_network(weights, devices)


def _names(
    path: Path, tensors: Mapping[str, np.ndarray], file: str | Path | None, classes: Sequence[str]
) -> tuple[str, ...]:
    """Returns a checkpoint's class names. Without a file, they are the dataset's if as many."""
    if file is not None:
        return read_vocabulary(Path(file).expanduser()).objects
    biases = [
        x for name, x in tensors.items() if name.endswith(("score_fc.bias", "cls_score.bias"))
    ]
    if [len(bias) - 1 for bias in biases] != [len(classes)]:
        raise SggError(f"{path}: does not name its classes; give --vocabulary VG-SGG-dicts.json")
    # The published detectors have VG150's classes in alphabetical order.
    names = tuple(sorted(classes) if len(classes) == _VG150_CLASSES else classes)
    first = ", ".join(map(repr, names[:3]))
    _log.warning("taking the detector's classes to be %s and so on; --vocabulary sets them", first)
    return names


def _detector_tensors(tensors: Mapping[str, np.ndarray]) -> tuple[Kind, dict[str, np.ndarray]]:
    """Returns a checkpoint's kind, and those of its tensors that compute features."""
    if "score_fc.weight" in tensors:
        return "vgg-faster-rcnn", dict(tensors)
    if "detector.score_fc.weight" in tensors:  # a relation model of neural-motifs
        heads = {RELATION + k: x for k, x in tensors.items() if k.startswith(_VGG_HEADS)}
        own = {
            k.removeprefix("detector."): x for k, x in tensors.items() if k.startswith("detector.")
        }
        return "vgg-relation-heads", own | heads
    own = {key: tensor for key, tensor in tensors.items() if not key.startswith(RELATION)}
    if len(own) < len(tensors):
        _log.info("using the detector's box head; `sgg import-checkpoint` uses the model's")
    return "faster-rcnn", own


def hub_tensors(name: str) -> tuple[Kind, dict[str, np.ndarray]]:
    """Reads a model of the hub, or a copy of its file. OWL-ViT's text tower is left out."""
    if name == BOTH:
        second = {DINOV2 + key: x for key, x in hub_tensors("dinov2")[1].items()}
        return BOTH, hub_tensors("owlvit")[1] | second
    with located(path := model_file(name)):
        tensors = mapped_safetensors(path)
    kind: Kind = next((kind for mark, kind in _MARKS.items() if mark in tensors), "resnet")
    return kind, {key: x for key, x in tensors.items() if not key.startswith(TEXT_PREFIXES)}


def _hub_weights(name: str, precision: Precision, classes: tuple[str, ...]) -> Weights:
    kind, tensors = hub_tensors(name)
    if _NETWORKS[kind] is not OwlNetwork:
        return Weights.of(kind, tensors, precision)
    queries = NameEncoder("owlvit" if name == BOTH else name)(classes)
    return Weights.of(kind, {**tensors, QUERIES: queries}, precision, classes)


def load_detector(file: Path, classes: tuple[str, ...]) -> OwlNetwork:
    """Loads the hub's OWL-ViT and DINOv2, under the result of `OwlNetwork.own_tensors`."""
    own = read_arrays(file, [QUERIES])
    head = {k: np.broadcast_to(x, (FOLDS, *x.shape)) for k, x in own.items() if k != QUERIES}
    tensors = hub_tensors(BOTH)[1] | own | head
    with located(file):  # no store records these weights, so they need no digest
        return OwlNetwork(Weights(About(BOTH, classes, fastest_precision(), ""), tensors))


def load_by_name(queries: np.ndarray, classes: tuple[str, ...], precision: Precision) -> OwlNetwork:
    """Loads the hub's OWL-ViT, to find the classes whose names have these embeddings."""
    tensors = hub_tensors("owlvit")[1] | {QUERIES: queries}
    return OwlNetwork(Weights(About("owlvit", classes, precision, ""), tensors))
