"""Finds and reads pretrained models: on the Hugging Face hub, or a user's copy of one."""

import json
import logging
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from sgg_jax.errors import SggError

_log = logging.getLogger(__name__)
_WEIGHTS = "model.safetensors"


class _Model(NamedTuple):
    repository: str
    revision: str | None = None
    megabytes: int | None = None


_HUB = {
    "resnet18": _Model("timm/resnet18.a1_in1k", None, 47),
    "resnet50": _Model("timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef", 102),
    "vgg16": _Model("timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f", 553),
    "dinov2": _Model("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", 88),
    "owlvit": _Model("google/owlvit-base-patch32", "cbc355fb364588351c5d51c7f74465e8e7ec6f72", 613),
}


def is_hub_name(name: str) -> bool:
    return name in _HUB or name.startswith("timm/")


def model_file(model: str, file: str | None = None) -> Path:
    """Returns a model's weights, or another of its files. `model` is a hub name or a path."""
    if is_hub_name(model):
        return download(model, file or _WEIGHTS)
    path = Path(model).expanduser()
    return path.with_name(file) if file else path


def download(name: str, file: str = _WEIGHTS) -> Path:
    """Returns a file of a model on the hub, which is cached after the first use."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, revision, megabytes = _HUB.get(name, _Model(name))
    if file == _WEIGHTS and not try_to_load_from_cache(repository, file, revision=revision):
        size = f" ({megabytes} MB)" if megabytes else ""
        _log.info("downloading %s%s from the Hugging Face hub; this happens once", repository, size)
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # the hub's client and its HTTP library raise many kinds
        cause = str(error).partition("\n")[0]
        raise SggError(
            f"cannot download {repository} ({cause}). Offline, copy the hub's cache from another "
            "machine. An extractor can also be the path of a model.safetensors"
        ) from error


def mapped_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Returns a file's tensors. Those in float32 are views, which are read only if used."""
    try:
        opened = safetensors.safe_open(path, "numpy")  # checks the header against the file's size
    except safetensors.SafetensorError as error:
        raise SggError(f"damaged or cut off ({error})") from None
    data = np.asarray(np.memmap(path, mode="r"))
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start].tobytes())

    def tensor(name: str) -> np.ndarray:
        if header[name]["dtype"] != "F32":
            return opened.get_tensor(name)
        shape, offset = header[name]["shape"], start + header[name]["data_offsets"][0]
        return np.frombuffer(data, "<f4", math.prod(shape), offset).reshape(shape)

    return {name: tensor(name) for name in opened.offset_keys()}
