"""References to parts, so that a saved config can find them again.

A reference is `package.module:NAME` or `path/to/file.py:NAME`.
"""

import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from sgg_jax.config.schema import Settings, flattened
from sgg_jax.errors import SggError

# The config key that names each kind of part.
KEYS = {
    "roi_head": "model.roi_head",
    "encoder": "model.encoder",
    "head": "model.head",
    "classifier": "model.classifier",
    "fusion": "model.fusion",
    "loss": "loss.name",
    "sampler": "sampling.name",
}
TRAINING_ONLY = {"loss", "sampler"}
_MODULE_PREFIX = "sgg_jax_user_file_"
_users_files: set[str] = set()


def plug_ins(settings: Settings) -> dict[str, str]:
    """Returns the reference of each kind of part that is not named by a built-in name."""
    values = flattened(settings)
    return {kind: values[key] for kind, key in KEYS.items() if ":" in values[key]}


@contextmanager
def naming_users_lines() -> Iterator[None]:
    """Turns an exception that passed through a user's file into an error with its last line."""
    try:
        yield
    except Exception as error:
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if f.filename in _users_files
        ]
        if not frames:
            raise
        cause = error if isinstance(error, SggError) else f"{type(error).__name__}: {error}"
        raise SggError(f"{frames[-1].filename}:{frames[-1].lineno}: {cause}") from error


def load_from_file(path: Path, name: str, copy: Path | None = None) -> Any:
    """Returns what a Python file defines as `name`. Like an import, this runs each file once.

    With `copy`, that file's text runs in its place. It still imports what lies beside `path`.
    """
    if not (file := copy or path).is_file():
        raise SggError(f"{file}: no such file")
    source, path = file.read_bytes(), path.resolve()
    key = _MODULE_PREFIX + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    if key not in sys.modules:
        module = sys.modules[key] = ModuleType(key)
        module.__file__ = str(path)
        _users_files.add(str(file))
        sys.path.append(str(path.parent))
        try:
            with naming_users_lines():
                exec(compile(source, str(file), "exec"), vars(module))
        except BaseException as error:
            del sys.modules[key]
            if isinstance(error, SyntaxError):
                raise SggError(f"{file}:{error.lineno}: SyntaxError: {error.msg}") from error
            raise
        finally:
            sys.path.pop(-1 - sys.path[::-1].index(str(path.parent)))
    if not hasattr(sys.modules[key], name):
        raise SggError(f"{file}: defines no {name!r}")
    return getattr(sys.modules[key], name)


def resolve(reference: str, copy: Path | None = None) -> Any:
    """Returns what a reference names. With `copy`, it is read from that copy of its file."""
    source, _, name = reference.rpartition(":")
    if source.endswith(".py") or copy:
        return load_from_file(Path(source), name, copy)
    try:
        return getattr(importlib.import_module(source), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise SggError(f"cannot import {reference!r}: {error}") from None


def source_of(reference: str) -> bytes:
    """Returns the text of the file that a reference names, or nothing if there is none.

    For a script or a notebook, it is the text of the definition alone.
    """
    source, _, name = reference.rpartition(":")
    with suppress(OSError, ImportError, AttributeError, TypeError, ValueError):
        if source == "__main__":
            return inspect.getsource(getattr(sys.modules[source], name)).encode()
        if source.endswith(".py"):
            return Path(source).read_bytes()
        if (spec := importlib.util.find_spec(source)) and str(spec.origin).endswith(".py"):
            return Path(str(spec.origin)).read_bytes()
    return b""


def can_run_as_file(reference: str) -> bool:
    """Whether a copy of `source_of` works by itself. A part of a package or a script does not."""
    source = reference.rpartition(":")[0]
    return source.endswith(".py") or (source != "__main__" and "." not in source)


def reference_to(part: str | Callable[..., Any]) -> str:
    """Returns a reference that holds from any working directory."""
    if isinstance(part, str):
        source, _, name = part.rpartition(":")
        return f"{Path(source).expanduser().resolve()}:{name}" if source.endswith(".py") else part
    name = getattr(part, "__qualname__", "")
    if not name.isidentifier():
        raise SggError(
            f"{' '.join(repr(part).split())[:80]} cannot be found again; give a top-level `def` or "
            "`class` itself, and put its settings in the config"
        )
    if part.__module__.startswith(_MODULE_PREFIX):
        return f"{sys.modules[part.__module__].__file__}:{name}"
    return f"{part.__module__}:{name}"
