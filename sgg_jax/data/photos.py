"""Reads photos as they are displayed: upright, and in RGB."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

from PIL import ExifTags, Image

from sgg_jax.data.pixels import array_pixels, in_eight_bits
from sgg_jax.data.scenes import Scene
from sgg_jax.errors import SggError, located

SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".bmp", ".gif", ".tif",
    ".tiff", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".jpf", ".jpx", ".ppm", ".pgm",
    ".pbm", ".pnm", ".pfm",
)  # fmt: skip
# Camera raw files, and other photos that need a decoder of their own.
UNREAD_SUFFIXES = (
    ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mrw", ".nef",
    ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f", ".dcm",
    ".exr", ".hdr", ".jxl", ".jxr", ".pcx", ".psd", ".qoi", ".tga",
)  # fmt: skip
_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000", "PPM"
_HEIC_HEADER = re.compile(rb"....ftyp(....)*he[iv][cxms]", re.DOTALL)
_ASPECT_TOLERANCE = 0.02

PhotoFile = Path | bytes
Photos = Callable[[Scene], PhotoFile]


@contextmanager
def _opened(file: PhotoFile) -> Iterator[Image.Image]:
    with located(file if isinstance(file, Path) else "its photo"):
        # Many raw files are TIFFs, of which Pillow would read only the small preview.
        if isinstance(file, Path) and file.suffix.lower() in UNREAD_SUFFIXES:
            raise SggError(f"{file.suffix} files cannot be read; export the photo as JPEG or PNG")
        try:
            # Given a name, Pillow maps a TIFF into memory, and scrambles it if it is rotated.
            source = file.open("rb") if isinstance(file, Path) else io.BytesIO(file)
            with source, Image.open(source, formats=_formats(source)) as image:
                yield image
        except SggError:
            raise
        except FileNotFoundError:
            raise SggError("no such file") from None
        except Image.UnidentifiedImageError:
            raise SggError("not a readable photo (damaged, or of an unsupported kind)") from None
        except Exception as error:  # on a damaged file, decoders raise errors of many kinds
            raise SggError(f"not a readable photo ({str(error).strip()})") from None


def _formats(source: IO[bytes]) -> tuple[str, ...]:
    """Returns the formats that Pillow may try. The HEIC plug-in is loaded only for such a file."""
    if not _HEIC_HEADER.match(source.read(48)):
        return _FORMATS
    from pillow_heif import register_heif_opener

    # It turns a photo upright and resets the EXIF tag, so the photo is not turned twice.
    register_heif_opener()
    return ("HEIF",)


def displayed_size(file: PhotoFile) -> tuple[int, int]:
    """Returns the width and height as displayed. Only the header is read."""
    with _opened(file) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        # For a TIFF, Pillow has already swapped the width and height.
        return image.size[::-1] if sideways and image.format != "TIFF" else image.size


def read_photo(file: PhotoFile) -> Image.Image:
    """Returns the photo upright and in RGB. Transparent pixels become white."""
    with _opened(file) as opened:
        return _in_rgb(in_eight_bits(opened, lambda: _opened(file)))


def as_photo(source: object) -> Image.Image:
    """Returns an RGB photo from a path, a file's bytes, a PIL image or an array.

    The result shares no memory with an image or array, so the caller may reuse that.
    """
    if isinstance(source, str | os.PathLike):
        return read_photo(Path(source).expanduser())
    if isinstance(source, bytes | bytearray | memoryview):
        return read_photo(bytes(source))
    if not isinstance(source, Image.Image):
        return _in_rgb(Image.fromarray(array_pixels(source)))
    try:
        image = source.copy()
        if not all(image.size):
            raise SggError("the image has no pixels")
        return _in_rgb(in_eight_bits(image, lambda: nullcontext(image)))
    except (OSError, ValueError) as error:
        raise SggError(f"not a readable photo ({error})") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def check_size(stated: tuple[float, float], found: tuple[float, float]) -> None:
    """Raises if the two sizes differ in aspect ratio. A scaled copy of a photo is allowed."""
    (width, height), (photo_width, photo_height) = stated, found
    mismatch = abs(width * photo_height / (height * photo_width) - 1)
    if mismatch > _ASPECT_TOLERANCE + 1 / min(found):
        raise SggError(
            f"its boxes are for {width:g} × {height:g} pixels, but the photo is displayed at "
            f"{photo_width:g} × {photo_height:g}"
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
