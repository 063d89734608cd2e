"""The error that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager


class SggError(Exception):
    """A fault in a file, a config or a run. Commands print it as one line."""


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """Wraps the import of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SggError(
            f"{purpose} needs {error.name}; in the checkout, run `pip install '.[{extra}]'`"
        ) from None


@contextmanager
def located(place: object) -> Iterator[None]:
    """Prefixes errors raised inside with the file, or file and line, that caused them."""
    try:
        yield
    except SggError as error:
        raise SggError(f"{place}: {error}") from None
