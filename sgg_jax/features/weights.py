"""An extractor's weights: where they come from, and the form in which stores and runs keep them."""

import hashlib
from collections.abc import Mapping
from typing import Literal, NamedTuple

import msgspec
import numpy as np
import safetensors.numpy

from sgg_jax.config.schema import Precision
from sgg_jax.errors import SggError

Kind = Literal[
    "resnet", "vgg16", "dinov2", "owlvit", "owlvit+dinov2", "plug-in",
    "faster-rcnn", "relation-heads", "vgg-faster-rcnn", "vgg-relation-heads",
]  # fmt: skip
_ABOUT = "about"


class About(msgspec.Struct, frozen=True):
    kind: Kind
    classes: tuple[str, ...]  # a detector's
    precision: Precision
    digest: str
    reference: str = ""  # to a user's own backbone


class Weights(NamedTuple):
    """Tensors keep PyTorch's names and layouts, so that stored ones outlive our own."""

    about: About
    tensors: Mapping[str, np.ndarray]

    @classmethod
    def of(
        cls,
        kind: Kind,
        tensors: Mapping[str, np.ndarray],
        precision: Precision,
        classes: tuple[str, ...] = (),
        reference: str = "",
    ) -> Weights:
        tensors = {name: np.asarray(tensors[name], order="C") for name in sorted(tensors)}
        digest = hashlib.sha256(msgspec.json.encode([classes, list(tensors)]))
        for tensor in tensors.values():
            digest.update(tensor.ravel().view(np.uint8).data)
        return cls(About(kind, classes, precision, digest.hexdigest()[:16], reference), tensors)

    def to_bytes(self) -> bytes:
        about = np.frombuffer(msgspec.json.encode(self.about), np.uint8)
        return safetensors.numpy.save({**self.tensors, _ABOUT: about})

    @classmethod
    def from_bytes(cls, data: bytes, precision: Precision | None = None) -> Weights:
        """Reads the result of `to_bytes`. A given `precision` replaces the stored one."""
        tensors = read_safetensors(data)
        try:
            about = msgspec.json.decode(tensors.pop(_ABOUT).tobytes(), type=About)
        except KeyError, msgspec.DecodeError, UnicodeDecodeError:
            raise SggError("damaged: it does not say what network it holds") from None
        precision = precision or about.precision
        weights = cls.of(about.kind, tensors, precision, about.classes, about.reference)
        if weights.about.digest != about.digest:
            raise SggError("damaged: its weights do not match their checksum")
        return weights


def read_safetensors(data: bytes) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load(data)
    except safetensors.SafetensorError as error:
        raise SggError(f"damaged or cut off ({error})") from None
