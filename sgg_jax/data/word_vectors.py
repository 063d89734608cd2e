"""Word vectors for class names, from a text file in GloVe's or word2vec's format."""

import itertools
import logging
import re
import statistics
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from sgg_jax._internal.files import read_lines
from sgg_jax.errors import SggError, located

_log = logging.getLogger(__name__)
_FIELD = re.compile(r"[^ \t\n]+")  # a no-break space at a token's edge is part of it
_INNER_SPACE = re.compile(r"(?<=\S)\s(?=\S)")
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_HEADER = re.compile(r"\s*[0-9]+\s+[0-9]+\s*")  # word2vec's count of tokens, and their width
_SAMPLE_LINES = 20
_EXPECTED = "expected UTF-8 text, with a word and then its numbers on each line"


def read_word_vectors(path: Path, names: Sequence[str]) -> Float[np.ndarray, "names width"]:
    """Returns each name's own vector, or else its longest word's. Rows with neither are NaN.

    A fault in a line that no name needs is ignored, since public files have such lines.
    """
    spellings = [
        (name, name.lower(), max(name.lower().replace("_", " ").split() or [""], key=len))
        for name in map(_plain, names)
    ]
    width, lines = _lines_of(path, {word for words in spellings for word in words})
    if not lines:
        raise SggError(f"{path}: has a vector for none of the class names; {_EXPECTED}")

    table = np.full((len(names), width), np.nan, np.float32)
    for row, words in enumerate(spellings):
        if found := [lines[word] for word in words if word in lines]:
            place, fields = found[0]
            with located(f"{place}: the vector for {names[row]!r}"):
                table[row] = _vector(fields, width)
        else:
            _log.warning("%s has no vector for %r, which starts at random", path, names[row])
    return table


def read_phrase_vectors(path: Path, names: Sequence[str]) -> Float[np.ndarray, "names width"]:
    """Returns the mean vector of each name's known words. Rows with no known word are NaN."""
    phrases = [name.lower().replace("_", " ").split() for name in names]
    words = sorted({word for phrase in phrases for word in phrase})
    vectors = np.ma.masked_invalid(read_word_vectors(path, words))
    means = [vectors[[words.index(word) for word in phrase]].mean(axis=0) for phrase in phrases]
    return np.ma.stack(means).filled(np.nan).astype(np.float32)


def _lines_of(path: Path, tokens: Collection[str]) -> tuple[int, dict[str, tuple[str, list[str]]]]:
    """Returns the vectors' width, and the place and the values of each token that is there."""
    lines = ((place, _plain(line)) for place, line in read_lines(path, errors="replace"))
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    if sample and _HEADER.fullmatch(sample[0][1]):
        del sample[0]
    # A token may hold spaces, so only the width tells where it ends.
    widths = [width for _, line in sample if (width := _numbers_at_end(line))]
    if not widths:
        raise SggError(f"{path}: holds no word vectors; {_EXPECTED}")
    width = statistics.mode(widths)

    first_words = {token.partition(" ")[0] for token in tokens}
    whole: dict[str, tuple[str, list[str]]] = {}
    damaged: dict[str, tuple[str, list[str]]] = {}
    for place, line in itertools.chain(sample, lines):
        if not (first := _FIELD.search(line)) or first[0] not in first_words:
            continue
        fields = _FIELD.findall(line)
        if len(fields) > width and (token := " ".join(fields[:-width])) in tokens:
            whole.setdefault(token, (place, fields[-width:]))
        elif first[0] in tokens and (len(fields) <= width or _NUMBER.fullmatch(fields[1])):
            damaged.setdefault(first[0], (place, fields[1:]))
    return width, damaged | whole


def _plain(text: str) -> str:
    """Returns the text with composed accents, and ordinary spaces between its words."""
    return text if text.isascii() else _INNER_SPACE.sub(" ", unicodedata.normalize("NFC", text))


def _numbers_at_end(line: str) -> int:
    return len(list(itertools.takewhile(_NUMBER.fullmatch, _FIELD.findall(line)[:0:-1])))


def _vector(fields: Sequence[str], width: int) -> list[float]:
    if len(fields) != width:
        raise SggError(f"expected {width} numbers, but found {len(fields)}")
    largest = float(np.finfo(np.float32).max)
    for field in fields:
        if not _NUMBER.fullmatch(field) or abs(float(field)) > largest:
            raise SggError(f"{field[:20]!r} is not a finite number")
    return [float(field) for field in fields]
