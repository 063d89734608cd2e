"""Class names and their indices. Index 0 is the background, so the first name has index 1."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
from jaxtyping import Int

from sgg_jax._internal.files import read_json
from sgg_jax.errors import SggError, located

FILE_NAME = "vocabulary.json"
MAX_CLASSES = 1_000_000  # of either kind


def _canonical(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _check_count(classes: int) -> None:
    if classes > MAX_CLASSES:
        raise SggError(f"{classes:,} classes of one kind; the limit is {MAX_CLASSES:,}")


class ClassIndex(dict[str, int]):
    """Looks indices up by name. An unknown name is an error, or with `grow` gets a new index."""

    def __init__(self, kind: str, names: Iterable[str], grow: bool = False) -> None:
        super().__init__((_canonical(name), index) for index, name in enumerate(names, 1))
        self._kind, self._grow = kind, grow

    def __missing__(self, name: str) -> int:
        name = _canonical(name)
        if name not in self and not self._grow:
            raise SggError(f"the {self._kind} {name!r} is not in the vocabulary")
        _check_count(len(self) + (name not in self))
        return self.setdefault(name, len(self) + 1)

    def renumbering(self, names: Sequence[str]) -> Int[np.ndarray, " classes"]:
        """Returns 0 for the background, then the index of each name. An unknown name gets 0."""
        return np.array([0, *(self.get(_canonical(name), 0) for name in names)], np.int32)


@dataclass(frozen=True)
class Vocabulary:
    objects: tuple[str, ...]
    predicates: tuple[str, ...]

    def __post_init__(self) -> None:
        _check_count(max(len(self.objects), len(self.predicates)))

    @cached_property
    def object_index(self) -> ClassIndex:
        return ClassIndex("object class", self.objects)

    @cached_property
    def predicate_index(self) -> ClassIndex:
        return ClassIndex("predicate", self.predicates)

    def extended(self, objects: Iterable[str], predicates: Iterable[str]) -> Vocabulary:
        """Returns a copy with any new names appended in alphabetical order. No index changes."""
        new_objects = set(map(_canonical, objects)).difference(self.object_index)
        new_predicates = set(map(_canonical, predicates)).difference(self.predicate_index)
        return Vocabulary(
            (*self.objects, *sorted(new_objects)), (*self.predicates, *sorted(new_predicates))
        )

    def changes_in(self, other: Vocabulary) -> Iterator[str]:
        """Yields a message about the first difference in each of the two lists."""
        for kind in ("objects", "predicates"):
            names = itertools.zip_longest(getattr(self, kind), getattr(other, kind))
            for index, (old, new) in enumerate(names):
                if old != new:
                    yield f"vocabulary.{kind}[{index}] was {old!r} and is now {new!r}"
                    break


class _Listed(msgspec.Struct):
    objects: tuple[str, ...] | None = None
    predicates: tuple[str, ...] | None = None
    label_to_idx: dict[str, int] | None = None
    predicate_to_idx: dict[str, int] | None = None


def _names(
    key: str, listed: tuple[str, ...] | None, numbered: dict[str, int] | None
) -> tuple[str, ...]:
    if listed is not None:
        return listed
    if numbered is None:
        raise SggError(f"lacks the list `{key}`")
    names = {index: name for name, index in numbered.items() if index}
    if sorted(names) != list(range(1, len(names) + 1)):
        raise SggError(f"its {key} are not numbered 1, 2, 3 and so on")
    return tuple(names[index] for index in sorted(names))


def read_vocabulary(path: Path) -> Vocabulary:
    """Reads our vocabulary.json, or a dictionary such as VG-SGG-dicts.json."""
    file = read_json(path, _Listed)
    with located(path):
        vocabulary = Vocabulary(
            _names("objects", file.objects, file.label_to_idx),
            _names("predicates", file.predicates, file.predicate_to_idx),
        )
        for names in (vocabulary.objects, vocabulary.predicates):
            for name, count in Counter(map(_canonical, names)).items():
                if count > 1:
                    raise SggError(f"{name!r} is listed {count} times")
                if name == "__background__":
                    raise SggError("remove '__background__'; the background class is implied")
    return vocabulary
