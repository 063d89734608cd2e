"""Names for users' own functions, so that a saved config can find them again.

A reference is `package.module:function` or `path/to/file.py:function`.
"""

import importlib.util
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sgg_jax.errors import SggError


def user_code_error(error: Exception, path: Path) -> SggError:
    """Describes an exception by the last line of `path` that it passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    place = f"{path}:{frames[-1].lineno}" if frames else path
    cause = error if isinstance(error, SggError) else f"{type(error).__name__}: {error}"
    return SggError(f"{place}: {cause}")


def load_from_file(path: Path, name: str) -> Any:
    """Runs a Python file and returns what it defines as `name`."""
    if not path.is_file():
        raise SggError(f"{path}: no such file")
    try:
        defined = runpy.run_path(str(path))
    except Exception as error:
        raise user_code_error(error, path) from error
    if name not in defined:
        raise SggError(f"{path}: defines no {name!r}")
    return defined[name]


def resolve(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        return load_from_file(Path(source), name)
    try:
        return getattr(importlib.import_module(source), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise SggError(f"cannot import {reference!r}: {error}") from None


def source_of(reference: str) -> bytes:
    """Returns the text of the file that a reference names, or nothing if there is none.

    For a script or a notebook, it is the text of the function alone.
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


def reference_to(function: str | Callable[..., Any]) -> str:
    """A reference that holds from any working directory."""
    if isinstance(function, str):
        source, _, name = function.rpartition(":")
        return (
            f"{Path(source).expanduser().resolve()}:{name}" if source.endswith(".py") else function
        )
    name = getattr(function, "__qualname__", "")
    if not name.isidentifier():
        raise SggError(f"{function!r} cannot be found again; define it with a top-level `def`")
    if function.__module__ in sys.modules and function.__module__ != "<run_path>":
        return f"{function.__module__}:{name}"
    return reference_to(f"{inspect.getfile(inspect.unwrap(function))}:{name}")
