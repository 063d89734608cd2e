"""Word vectors for class names, from a text file in GloVe's format."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from sgg_jax.errors import SggError
from sgg_jax.files import read_lines

_log = logging.getLogger(__name__)


def read_word_vectors(path: Path, names: Sequence[str]) -> Float[np.ndarray, "names width"]:
    """A name takes its own vector, or else its longest word's. Rows with neither are NaN."""
    spellings = [
        (name, name.lower(), max(name.lower().replace("_", " ").split() or [""], key=len))
        for name in names
    ]
    wanted = {word for words in spellings for word in words}
    vectors: dict[str, np.ndarray] = {}
    width = 0
    for place, line in read_lines(path):
        word, *rest = line.split(maxsplit=1)
        if word not in wanted or word in vectors:
            continue
        try:
            vector = np.array("".join(rest).split(), np.float32)
        except ValueError as error:
            raise SggError(f"{place}: not a word followed by numbers ({error})") from None
        width = width or len(vector)
        if len(vector) != width or not width or not np.isfinite(vector).all():
            raise SggError(f"{place}: expected {width or 'some'} finite numbers after {word!r}")
        vectors[word] = vector
    if not vectors:
        raise SggError(f"{path}: has a vector for none of the class names")

    table = np.full((len(names), width), np.nan, np.float32)
    for row, words in enumerate(spellings):
        if found := [word for word in words if word in vectors]:
            table[row] = vectors[found[0]]
        else:
            _log.warning("%s has no vector for %r, which starts at random", path, names[row])
    return table
