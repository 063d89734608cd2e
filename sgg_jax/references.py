"""Names for users' own functions, so that a saved config can find them again.

A reference is `package.module:function` or `path/to/file.py:function`.
"""

import importlib
import inspect
import itertools
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import all_suffixes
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


def check_not_brought(reference: str, run: Path) -> None:
    """A run may come from a stranger, so it must not name code that came with it."""
    source, folder = reference.rpartition(":")[0], run.resolve()
    if source.endswith(".py"):
        # Training records a resolved path. Any other could lead to wherever the run now is.
        path = Path(source)
        brought = path != path.resolve() or path.is_relative_to(folder)
    else:
        brought = any(file.resolve().is_relative_to(folder) for file in _module_files(source))
    if brought:
        raise SggError(
            f"{run}: its fusion may be code that came with it; if you trust that, pass "
            f"--fusion {reference}"
        )


def _module_files(name: str) -> Iterator[Path]:
    """Every file that importing it could run, its packages' included. Nothing is imported."""
    parts = name.split(".")
    for root, depth, suffix in itertools.product(sys.path, range(len(parts)), all_suffixes()):
        module = Path(root, *parts[: depth + 1])
        yield from filter(Path.is_file, (Path(f"{module}{suffix}"), module / f"__init__{suffix}"))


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
