"""Opens a dataset and its photos by name. A name is a folder, or `tfds:NAME`."""

from pathlib import Path
from types import ModuleType

from sgg_jax.data.dataset import Dataset, read_dataset
from sgg_jax.data.photos import Photos, photos_in
from sgg_jax.errors import needing

_TFDS = "tfds:"


def _builders() -> ModuleType:
    with needing("tfds", "a TFDS dataset"):
        from sgg_jax.formats import tfds
    return tfds


def dataset_of(name: str) -> Dataset:
    if name.startswith(_TFDS):
        return _builders().read_dataset(name.removeprefix(_TFDS))
    return read_dataset(Path(name).expanduser())


def photos_of(name: str) -> Photos:
    if name.startswith(_TFDS):
        return _builders().photos(name.removeprefix(_TFDS))
    return photos_in(Path(name).expanduser())


def lasting_name(name: str) -> str:
    """Returns a name that is valid from any working directory."""
    return name if name.startswith(_TFDS) else str(Path(name).expanduser().resolve())
