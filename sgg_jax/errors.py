"""The error that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager


class SggError(Exception):
    """A fault in a file, a config or a run. Commands print it as one line."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Prefixes errors raised inside with the file, or file and line, that caused them."""
    try:
        yield
    except SggError as error:
        raise SggError(f"{place}: {error}") from None
