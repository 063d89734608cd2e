"""Reads image_data.json, from Visual Genome or written by a user for their own photos."""

from contextlib import suppress

import msgspec

from sgg_jax._internal.files import read_json
from sgg_jax.data.dataset import Side
from sgg_jax.data.scenes import ImageId
from sgg_jax.formats.source import Source

CORRUPT_IDS = {1592, 1722, 4616, 4617}  # their photos in Visual Genome cannot be read


class OfImage(msgspec.Struct, kw_only=True):
    """An entry about one image. In Visual Genome 1.0, `image_id` is called `id`."""

    image_id: ImageId = ""
    id: ImageId | None = None

    def __post_init__(self) -> None:
        if self.image_id == "":
            if self.id is None:
                raise ValueError("has no `image_id` or `id`")
            self.image_id = self.id
        with suppress(msgspec.ValidationError):  # 17 and "17" are the same image
            self.image_id = msgspec.convert(self.image_id, int, strict=False)


class ImageEntry(OfImage):
    width: Side
    height: Side
    file_name: str | None = None
    url: object = None  # a user's file may have a value of any type here

    def photo(self, source: Source) -> str | None:
        return source.photo(self.file_name or f"{self.image_id}.jpg")


def read_images(source: Source) -> list[ImageEntry]:
    return read_json(source.require("image_data.json"), list[ImageEntry])


def usual_val_images(training_images: int) -> int:
    return min(5000, training_images // 10)
