"""Reading JSON and NumPy archives, with errors that name the file and line."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from zipfile import ZipFile

import ijson
import msgspec

from sgg_jax.errors import SggError, located

if TYPE_CHECKING:
    import numpy as np


MAX_LINE_BYTES = 64 << 20
MAX_JSON_BYTES = 2 << 30
_UNREADABLE = (UnicodeDecodeError, EOFError, gzip.BadGzipFile, zlib.error)


def open_file(path: Path, mode: str) -> Any:
    """Opens a file, through gzip if its name ends in .gz."""
    opener: Any = gzip.open if path.suffix == ".gz" else open
    return opener(path, mode)


def _decode[T](text: str, kind: type[T]) -> T:
    try:
        # Not strict, because data frames write the index 1 as 1.0 or "1".
        return msgspec.json.decode(text, type=kind, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SggError(_explained(str(error), text.rstrip())) from None


def _explained(cause: str, text: str) -> str:
    """Replaces the byte offset in msgspec's message by the text there, such as a NaN."""
    if found := re.fullmatch(r"(JSON is malformed.*) \(byte (\d+)\)", cause):
        before = text.encode()[: int(found[2])].decode(errors="ignore")
        line = f" on line {len(f'{before}.'.splitlines())}" * ("\n" in text)
        return f"{found[1]}, at {text[len(before) :][:20]!r}{line}"
    return cause


def read_lines(path: Path, errors: str = "strict") -> Iterator[tuple[str, str]]:
    """Yields `FILE:LINE` and the text of each non-blank line. `errors` goes to `decode`."""
    number = 1
    if not path.exists():
        raise SggError(f"{path}: no such file")
    # Lines are split before they are decoded, so that a decoding error names the right line.
    with io.TextIOWrapper(open_file(path, "rb"), "latin-1") as file:
        try:
            while line := file.readline(MAX_LINE_BYTES + 1):
                if len(line) > MAX_LINE_BYTES:
                    raise SggError(f"{path}:{number}: over {MAX_LINE_BYTES:,} bytes long")
                text = line.encode("latin-1").decode("utf-8-sig", errors)
                if text.strip():
                    yield f"{path}:{number}", text
                number += 1
        except _UNREADABLE as error:
            raise SggError(f"{path}:{number}: cut off or not UTF-8 text ({error})") from None


def read_json_lines[T](path: Path, kind: type[T]) -> Iterator[tuple[str, T]]:
    """Yields `FILE:LINE` and the record on each line."""
    for place, line in read_lines(path):
        with located(place):
            if not line.rstrip().endswith("}"):
                raise SggError("cut off, or not one whole {...} record a line")
            record = _decode(line, kind)
        yield place, record


def read_json[T](path: Path, kind: type[T]) -> T:
    with _reading(path) as file, located(path):
        if _unpacked_size(path) > MAX_JSON_BYTES:
            unpacked = " unpacked" if path.suffix == ".gz" else ""
            raise SggError(f"over {MAX_JSON_BYTES:,} bytes long{unpacked}")
        return _decode(file.read().decode(), kind)


def _unpacked_size(path: Path) -> int:
    """Returns the file's size. A .gz file is measured unpacked, up to just past the limit."""
    if path.suffix != ".gz":
        return path.stat().st_size
    with gzip.open(path) as file:
        return file.seek(MAX_JSON_BYTES + 1)  # stops at the end, and keeps nothing in memory


def read_arrays(path: Path, needed: Sequence[str]) -> "dict[str, np.ndarray]":
    """Returns every array of an .npz file, checked against the archive's own checksums."""
    import numpy as np  # slow to import

    with path.open("rb") as file:
        try:
            # `np.load` stops reading where an array's header says, and so can miss the checksum.
            with ZipFile(file) as archive:
                parts = {name: io.BytesIO(archive.read(name)) for name in archive.namelist()}
            arrays = {name.removesuffix(".npy"): np.load(part) for name, part in parts.items()}
            return {name: arrays[name] for name in [*needed, *arrays]}
        except Exception:  # zipfile and NumPy raise many kinds
            raise SggError(f"{path}: damaged or cut off") from None


def stream_json[T](path: Path, kind: type[T]) -> Iterator[T]:
    """Yields the entries of a JSON list, without loading the whole file."""
    with _reading(path) as file:
        for index, value in enumerate(ijson.items(file, "item", use_float=True)):
            yield converted(value, kind, f"{path}: entry {index}")


def stream_json_members[T](path: Path, kind: type[T]) -> Iterator[tuple[str, T]]:
    """Yields the keys and values of a JSON object, without loading the whole file."""
    with _reading(path) as file:
        for key, value in ijson.kvitems(file, "", use_float=True):
            yield key, converted(value, kind, f"{path}: entry {key!r}")


def converted[T](value: object, kind: type[T], place: str) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SggError(f"{place}: {error}") from None


@contextmanager
def _reading(path: Path) -> Iterator[IO[bytes]]:
    """Opens a JSON file, skips any byte-order mark, and turns read errors into `SggError`."""
    if not path.exists():
        raise SggError(f"{path}: no such file")
    try:
        with open_file(path, "rb") as file:
            if file.peek(3).startswith(codecs.BOM_UTF8):
                file.read(3)
            yield file
    except (*_UNREADABLE, ijson.JSONError) as error:
        cause = str(error).partition("\n")[0]
        raise SggError(f"{path}: cut off, or not JSON in UTF-8 ({cause})") from None
