"""Reading photos as they are displayed: upright, and in RGB."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from sgg_jax.data.scenes import Scene
from sgg_jax.errors import SggError, located

SUFFIXES = ".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"
_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF"
_ASPECT_TOLERANCE = 0.02

PhotoFile = Path | bytes
Photos = Callable[[Scene], PhotoFile]


@contextmanager
def _opened(file: PhotoFile) -> Iterator[Image.Image]:
    name = file if isinstance(file, Path) else "its photo"
    try:
        # Given a name, Pillow maps a TIFF into memory, and then scrambles one that lies sideways.
        source = file.open("rb") if isinstance(file, Path) else io.BytesIO(file)
        with source, Image.open(source, formats=_FORMATS) as image:
            yield image
    except FileNotFoundError:
        raise SggError(f"{name}: no such file") from None
    except Image.UnidentifiedImageError:
        raise SggError(f"{name}: not a readable photo ({', '.join(_FORMATS)})") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SggError(f"{name}: not a readable photo ({error})") from None


def displayed_size(file: PhotoFile) -> tuple[int, int]:
    """Width and height, from the header alone."""
    with _opened(file) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        # Pillow has turned a TIFF's size already.
        return image.size[::-1] if sideways and image.format != "TIFF" else image.size


def read_photo(file: PhotoFile) -> Image.Image:
    """What is transparent becomes white."""
    with _opened(file) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def check_size(stated: tuple[float, float], found: tuple[int, int]) -> None:
    """A photo may be a scaled copy of the one that was annotated, but no other shape."""
    (width, height), (photo_width, photo_height) = stated, found
    mismatch = abs(width * photo_height / (height * photo_width) - 1)
    if mismatch > _ASPECT_TOLERANCE + 1 / min(found):
        raise SggError(
            f"its boxes are for {width:g} × {height:g} pixels, but the photo is displayed at "
            f"{photo_width} × {photo_height}"
        )


def photos_in(folder: Path) -> Photos:
    def photo(scene: Scene) -> Path:
        if not scene.file:
            raise SggError("has no `file`; without photos, use --extractor layout")
        return folder / scene.file.replace("\\", "/")

    return photo


def check_photo(photos: Photos, scene: Scene) -> None:
    with located(f"image {scene.image_id!r}"):
        check_size((scene.width, scene.height), displayed_size(photos(scene)))


def scene_photo(photos: Photos, scene: Scene) -> Image.Image:
    with located(f"image {scene.image_id!r}"):
        photo = read_photo(photos(scene))
        check_size((scene.width, scene.height), photo.size)
        return photo
