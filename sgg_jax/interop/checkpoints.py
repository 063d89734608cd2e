"""Reads the weights in a file that `torch.save` wrote, with NumPy alone.

The published checkpoints have the format from before PyTorch 1.6, which PyTorch itself loads only
by running the file's code. Here nothing that a file names is imported or called.
"""

import math
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from sgg_jax.errors import SggError, located

_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2", "LongStorage": "<i8",
    "IntStorage": "<i4", "ShortStorage": "<i2", "CharStorage": "i1", "ByteStorage": "u1",
    "BoolStorage": "?", "BFloat16Storage": ml_dtypes.bfloat16,
}  # fmt: skip
ReadStorage = Callable[[str], Any]  # from a storage's key to its bytes


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype
    start: int  # not zero in a view of another storage, which PyTorch 0.3 could write


class _Call:
    """Stands for a call that the file asks for. It has the function's name, and the arguments."""

    arguments: tuple[Any, ...]
    state: Any = None  # an object's attributes

    def __new__(cls, *arguments: Any, **_: Any) -> _Call:
        call = super().__new__(cls)
        call.arguments = arguments
        return call

    def _ignore(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    __setitem__ = append = extend = _ignore


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> type:
        return type(name, (dict if name == "OrderedDict" else _Call,), {})

    def persistent_load(self, saved: tuple[Any, ...]) -> _Storage | None:
        if saved[0] != "storage":
            return None
        _, kind, key, _, _, *view = saved
        if kind.__name__ not in _DTYPES:
            raise SggError(f"holds a {kind.__name__}, which is not supported")
        self.dtypes[key] = np.dtype(_DTYPES[kind.__name__])
        return _Storage(key, self.dtypes[key], view[0][1] if any(view) else 0)


def read_checkpoint(path: Path) -> dict[str, np.ndarray]:
    """Returns a checkpoint's model in float32. Its optimiser and other entries are skipped."""
    with opened(path) as (saved, array):
        state = isinstance(saved, dict) and saved.get("model", saved.get("state_dict", saved))
        if not isinstance(state, dict):
            raise SggError("holds no dictionary of weights")
        return {k.removeprefix("module."): array(k, x) for k, x in state.items()}


@contextmanager
def opened(path: Path) -> Iterator[tuple[Any, Callable[[str, Any], np.ndarray]]]:
    """Yields what was saved, and a function from a name and a tensor in it to a float32 array.

    An object of any other class than a dictionary has only its `state`.
    """
    if not path.is_file():
        raise SggError(f"{path}: no such file")
    with located(path), path.open("rb") as file:
        try:
            saved, read = (_zipped if file.peek(2)[:2] == b"PK" else _unzipped)(file)
            yield saved, partial(_array, read=read)
        except SggError:
            raise
        except Exception as error:  # a damaged file can fail in any part of the reader
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise SggError(f"cut off, or not a PyTorch checkpoint ({cause})") from error


def _zipped(file: IO[bytes]) -> tuple[Any, ReadStorage]:
    archive = zipfile.ZipFile(file)
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
        raise SggError("is a compressed archive, and not a PyTorch checkpoint; unpack it first")
    folder = archive.namelist()[0].partition("/")[0]
    saved = _Unpickler(archive.open(f"{folder}/data.pkl")).load()
    return saved, lru_cache(8)(lambda key: archive.read(f"{folder}/data/{key}"))


def _unzipped(file: IO[bytes]) -> tuple[Any, ReadStorage]:
    """Five pickles come first. Each storage follows, after the number of its elements."""
    if _Unpickler(file).load() != _OLD_MAGIC:
        raise ValueError("it does not start as one")
    readers = [_Unpickler(file) for _ in range(4)]
    _, _, saved, keys = (reader.load() for reader in readers)
    end, data, storages = file.tell(), np.memmap(file, mode="r"), {}
    for key in keys:
        start = end + 8
        end = start + int.from_bytes(data[end:start], "little") * readers[2].dtypes[key].itemsize
        if end > len(data):
            raise EOFError("its tensors end early")
        storages[key] = data[start:end]
    return saved, storages.__getitem__


def _array(name: str, value: Any, read: ReadStorage) -> np.ndarray:
    if type(value).__name__.startswith("_rebuild_parameter"):
        value = value.arguments[0]
    if type(value).__name__ not in ("_rebuild_tensor", "_rebuild_tensor_v2"):
        raise SggError(f"not a checkpoint of plain tensors: {name!r} is something else")
    (key, dtype, start), offset, shape, strides = value.arguments[:4]
    data, size = read(key), dtype.itemsize
    if math.prod(shape) * size > len(data):
        raise SggError(f"the weight {name!r} is larger than its data")
    # NumPy checks that the view lies within the data.
    view = np.ndarray(shape, dtype, data, (start + offset) * size, [s * size for s in strides])
    return np.array(view, np.float32, order="C")
