"""A user's own backbone or detector: a Flax module, named as FILE.py:NAME or MODULE:NAME."""

import tempfile
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from sgg_jax.config import plugins
from sgg_jax.config.options import accepted
from sgg_jax.config.schema import Precision
from sgg_jax.config.trust import is_trusted, trust
from sgg_jax.errors import SggError
from sgg_jax.features.mean_networks import MeanNetwork
from sgg_jax.features.weights import Weights
from sgg_jax.interop.conversion import Tensors
from sgg_jax.vision.layers import Params
from sgg_jax.vision.resizing import ShorterSide

_SOURCE = "source"  # the tensor that holds the text of the backbone's file


def own_module(kind: str, reference: str, copy: Path | None = None, **supplied: Any) -> nn.Module:
    """Builds the module, with those of the `supplied` fields that it has."""
    found = plugins.resolve(reference, copy)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise SggError(f"the {kind} {reference!r} must be a subclass of flax.linen.Module")
    try:
        return found(**accepted(found, supplied))
    except TypeError as error:
        raise SggError(
            f"the {kind} {reference!r} needs a default for each field: {error}"
        ) from None


def first_variables(module: Any, inputs: Any, sizes: np.ndarray) -> Params:
    """Returns what the module's `pretrained()` gives, or else random weights."""
    with plugins.naming_users_lines():
        if hasattr(module, "pretrained"):
            return jax.device_get(module.pretrained())
        options = accepted(module, {"sizes": sizes})
        return jax.device_get(jax.jit(module.init)(jax.random.key(0), inputs, **options))


def _blank(backbone: nn.Module) -> tuple[np.ndarray, np.ndarray]:
    size = getattr(backbone, "resizing", ShorterSide()).largest()
    return np.zeros((1, *size[::-1], 3), np.float32), np.array([size], np.int32)


def own_weights(name: str, precision: Precision) -> Weights:
    """Returns a backbone's weights with its code, which this user now trusts."""
    reference = plugins.reference_to(name)
    backbone, source = (
        own_module("backbone", reference, precision=precision),
        plugins.source_of(reference),
    )
    tensors = traverse_util.flatten_dict(first_variables(backbone, *_blank(backbone)), sep="/")
    trust(reference, source)
    tensors[_SOURCE] = np.frombuffer(source, np.uint8)
    return Weights.of("plug-in", tensors, precision, reference=reference)


def check_trusted(weights: Weights) -> None:
    """Raises if the weights come with code that this user has not extracted with."""
    reference = weights.about.reference
    if weights.about.kind == "plug-in" and not is_trusted(reference, _source(weights)):
        raise SggError(
            f"reading photos would run the backbone {reference!r}, and nothing shows that you "
            "extracted with it here. If you trust it, pass --trust-code to `sgg evaluate` or `sgg "
            "predict` (in Python, trust_code=True). To train, extract the store again"
        )


def _source(weights: Weights) -> bytes:
    return weights.tensors[_SOURCE].tobytes()


class OwnNetwork(MeanNetwork):
    def _convert(self, state: Tensors) -> None:
        reference, source = self.weights.about.reference, _source(self.weights)
        with tempfile.TemporaryDirectory() as folder:
            copy = None
            if plugins.source_of(reference) != source:
                if not plugins.can_run_as_file(reference):
                    raise SggError(f"the backbone {reference!r} has changed since extraction")
                (copy := Path(folder, "stored_backbone.py")).write_bytes(source)
            backbone = own_module("backbone", reference, copy, precision=self.precision)
        state.ignore("")
        tensors = {name: x for name, x in self.weights.tensors.items() if name != _SOURCE}
        variables = traverse_util.unflatten_dict(tensors, sep="/")
        self.modules["backbone"], self.variables["backbone"] = backbone, variables
        images, sizes = _blank(backbone)
        with plugins.naming_users_lines():
            options = accepted(backbone, {"sizes": sizes})
            maps = jax.eval_shape(backbone.apply, variables, images, **options)
        self._describe(_checked_channels(maps, images.shape))


def _checked_channels(maps: Any, images: tuple[int, ...]) -> dict[int, int]:
    if not (isinstance(maps, dict) and maps and all(isinstance(s, int) and s > 0 for s in maps)):
        raise SggError("the backbone must return a dictionary from each stride to its map")
    for stride, found in maps.items():
        wanted = 1, *(-(-side // stride) for side in images[1:3])
        if (shape := getattr(found, "shape", ()))[:-1] != wanted:
            raise SggError(
                f"for images of shape {images}, the backbone's map at stride {stride} must have "
                f"the shape {(*wanted, 'channels')}, but has {shape}"
            )
    return {stride: found.shape[-1] for stride, found in maps.items()}
