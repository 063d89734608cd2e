"""Scales pixels of any depth to 8 bits. Pillow alone would clip them or drop their low bits."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from jaxtyping import Real, UInt8
from PIL import ExifTags, Image, ImageOps

from sgg_jax.errors import SggError

_WHITES = 1, 2**8, 2**10, 2**12, 2**14, 2**16  # white in floats, and at cameras' usual depths
_NO_DATA = 1e30  # some programs mark a missing pixel with the largest float
_WIDE_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")  # Pillow's names for 16 bits a channel


def in_eight_bits(
    image: Image.Image, reopen: Callable[[], AbstractContextManager[Image.Image]]
) -> Image.Image:
    """Decodes a newly opened image, and returns it upright with 8 bits a channel.

    `reopen` opens the same file again.
    """
    tags, tiles = dict(getattr(image, "tag_v2", {})), list(getattr(image, "tile", ()))
    compressed_tiff = bool(tiles) and tiles[0].codec_name == "libtiff"
    if compressed_tiff:  # libtiff gives this machine's byte order, which Pillow would swap again
        _change_layout(image, lambda name: re.sub(r"B(?=[SF]$)", "N", name))
    upright = ImageOps.exif_transpose(image)

    signed = tags.get(ExifTags.Base.SampleFormat) == (2,)
    if upright.mode[0] in "IF" or (upright.mode == "L" and signed):
        values = np.asarray(upright)
        # Pillow reads every 8-bit number as unsigned, and every 32-bit one as signed.
        if upright.mode in ("L", "I"):
            values = values.view(f"{'i' if signed else 'u'}{values.itemsize}")
        grey = _scaled(values)
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
            grey = 255 - grey
        if "transparency" in upright.info:
            grey[values == upright.info["transparency"]] = 255
        return Image.fromarray(grey)

    # Pillow keeps only the high byte of 16-bit colour, which is nearly 0 in a 10- or 12-bit photo.
    wide = bool(tiles and _WIDE_COLOUR.search(str(tiles[0].args)))
    dark = wide and np.asarray(upright)[..., :3].max() < _WHITES[-2] >> 8
    in_planes = tags.get(ExifTags.Base.PlanarConfiguration) == 2
    if in_planes and 16 in tags.get(ExifTags.Base.BitsPerSample, ()) and (dark or not wide):
        raise SggError("its 16-bit colours are in separate planes; save it interleaved, or as PNG")
    if not dark:
        return upright
    with reopen() as again:
        _change_layout(again, _other_byte_order)
        low = np.asarray(ImageOps.exif_transpose(again))
    pixels = np.array(upright)
    pixels[..., :3] = _scaled(pixels[..., :3] * np.uint16(256) + low[..., :3])
    return Image.fromarray(pixels)


def array_pixels(source: object) -> UInt8[np.ndarray, "rows columns *channels"]:
    """Returns a copy of a grey, RGB or RGBA array, with 8 bits a channel."""
    if not hasattr(source, "__array__"):
        raise SggError(
            f"a photo must be a path, bytes, a PIL image or an array, not {type(source).__name__}; "
            "for several photos, use `stream`"
        )
    try:
        values = np.asarray(source)
    except (TypeError, RuntimeError) as error:  # as for a tensor on a GPU
        raise SggError(f"the photo cannot become a NumPy array ({error})") from None
    if not (values.size and values.ndim >= 2 and values.shape[2:] in ((), (1,), (3,), (4,))):
        raise SggError(f"a photo must have the shape [rows, columns, 3], not {list(values.shape)}")
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.dtype == np.uint8:
        return values.copy()
    if values.dtype.kind not in "iuf" or not (np.isfinite(values).all() and values.min() >= 0):
        raise SggError("a photo's values must be numbers from 0 up, and not normalised or NaN")
    return _scaled(values)


def _change_layout(image: Any, change: Callable[[str], str]) -> None:
    """Changes the raw mode, Pillow's name for how a file's bytes are laid out, before decoding."""
    for index, tile in enumerate(image.tile):
        old = tile.args
        new = change(old) if isinstance(old, str) else (change(old[0]), *old[1:])
        image.tile[index] = tile._replace(args=new)


def _other_byte_order(name: str) -> str:
    little = name[-1] == "L" or (name[-1] == "N" and sys.byteorder == "little")
    return name[:-1] + ("B" if little else "L")


def _scaled(values: Real[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    """Maps values to 0-255. NaN becomes black.

    A file does not say which value is white, so white is the first of `_WHITES` at or above the
    largest value. If none is close, or some values are negative, white is the largest value.
    """
    values = values.astype(np.float32)
    known = np.abs(values) < _NO_DATA
    black, white = values.min(where=known, initial=0), values.max(where=known, initial=-np.inf)
    if black == 0:
        white = next((usual for usual in _WHITES if usual / 8 < white <= usual), white)
    if white <= black:
        return np.zeros(values.shape, np.uint8)
    shares = (np.nan_to_num(values, nan=black).clip(black, white) - black) / (white - black)
    return (256 * shares).clip(max=255).astype(np.uint8)
