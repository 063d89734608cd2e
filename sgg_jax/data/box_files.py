"""Reads a file or list of boxes, and finds which entry belongs to which photo."""

import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from sgg_jax._internal.files import read_lines
from sgg_jax.data.dataset import parse_record
from sgg_jax.data.photo_files import full_path
from sgg_jax.data.scenes import ImageId
from sgg_jax.errors import SggError, located

Parts = tuple[str, ...]


class _Names(msgspec.Struct):
    image_id: ImageId | None = None
    file: Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")] | None = None


class Entry(NamedTuple):
    place: str
    row: str | Mapping[str, Any]  # a line is kept as text until it is used, to save memory
    name: Path  # its `file`, or else its `image_id`
    has_file: bool

    @property
    def fields(self) -> Mapping[str, Any]:
        return _fields(self.row)


class BoxFile:
    """Matches entries to photos, one to one. docs/photos.md has the rules.

    `faults` has a message for each line that cannot be read or has no name.
    """

    def __init__(
        self, source: str | Path | Sequence[Mapping[str, Any]], photos: Sequence[Path]
    ) -> None:
        self.faults: list[str] = []
        rows: Iterable[tuple[str, Any]]
        if isinstance(source, str | Path):
            file = Path(source).expanduser()
            self._name, self._bases, rows = str(source), [Path(), file.parent], read_lines(file)
        else:
            self._name, self._bases = "boxes", [Path()]
            rows = ((f"boxes[{number}]", row) for number, row in enumerate(source))
        entries = list(self._entries(rows))
        if not entries:
            raise SggError(self.faults[0] if self.faults else f"{self._name}: holds no entry")

        self._found: dict[Path, Entry | str] = {}  # a string says why the photo has no entry
        self._entry_folders = _tails({_parts(e.name.parent) for e in entries if e.has_file})
        self._photo_folders = _tails({s[:-1] for photo in photos for s in _spellings(photo)})
        # Only an entry and a photo of the same name can belong together.
        groups: dict[str, tuple[list[Path], list[Entry]]] = defaultdict(lambda: ([], []))
        for photo in photos:
            groups[_first_word(photo)][0].append(photo)
        for entry in entries:
            groups[_first_word(entry.name)][1].append(entry)
        for named_alike, their_entries in groups.values():
            if named_alike and their_entries:
                self._match(named_alike, their_entries)

    def entry(self, photo: Path) -> Entry:
        found = self._found.get(photo, f"{self._name} has no `file` or `image_id` that names it")
        if isinstance(found, str):
            raise SggError(found)
        return found

    def _entries(self, rows: Iterable[tuple[str, Any]]) -> Iterator[Entry]:
        """Yields the entries. Only names are checked here, so other faults fail just one photo."""
        for place, row in rows:
            try:
                with located(place):
                    fields = _fields(row)
                    names = parse_record({k: fields.get(k) for k in ("image_id", "file")}, _Names)
                    if not names.file and names.image_id is None:
                        raise SggError("has no `file` or `image_id`")
            except SggError as error:
                self.faults.append(str(error))
                continue
            name = (names.file or str(names.image_id)).replace("\\", "/")
            yield Entry(place, row, Path(name), bool(names.file))

    def _match(self, photos: list[Path], entries: list[Entry]) -> None:
        """Applies the matching rules, strictest first. Each sees only what is still unmatched."""

        def settle(
            photo_keys: Callable[[Path], Iterable[Hashable]],
            entry_keys: Callable[[Entry], Iterable[Hashable]],
            moved: bool = False,
        ) -> None:
            by_key = defaultdict(list)
            for photo in (photo for photo in photos if photo not in self._found):
                for key in photo_keys(photo):
                    by_key[key].append(photo)
            alike = defaultdict(list)
            claims: dict[Path, list[tuple[Entry, list[Path]]]] = defaultdict(list)
            for entry in entries:
                alike[frozenset(entry_keys(entry))].append(entry)
            entries.clear()
            for keys, same in alike.items():
                named = sorted({photo for key in keys for photo in by_key[key]})
                for photo in named:
                    claims[photo] += [(entry, named) for entry in same[:2]]
                if not named:
                    entries.extend(same)
            for photo, [(entry, named), *others] in claims.items():
                if others:
                    self._found[photo] = f"both {entry.place} and {others[0][0].place} name it"
                elif len(named) > 1:
                    both = f"both {named[0]} and {named[1]}"
                    self._found[photo] = f"{entry.place} fits {both}; give a fuller `file`"
                elif moved and (own := self._own_file(entry, photo)):
                    self._found[photo] = f"{entry.place} is for another photo of that name, {own}"
                else:
                    self._found[photo] = entry

        settle(lambda photo: [_parts(full_path(photo))], self._exact)
        for length in sorted({len(entry.name.parts) for entry in entries}, reverse=True):
            settle(_endings, partial(_name_of_length, length))
        settle(self._moved_photo, self._moved_entry, moved=True)

    def _exact(self, entry: Entry) -> list[Parts]:
        """Returns the full paths of `file`, from the working folder and from the boxes file's."""
        return [_parts(full_path(base / entry.name)) for base in self._bases if entry.has_file]

    # If the photos were moved, an entry's path and its photo's path share only their endings. They
    # match if no other photo or entry shares a longer ending with either of them.
    def _moved_photo(self, photo: Path) -> list[Parts]:
        return [max((_shared(s, self._entry_folders) for s in _spellings(photo)), key=len)]

    def _moved_entry(self, entry: Entry) -> list[Parts]:
        return [_shared(_parts(entry.name), self._photo_folders)] if entry.has_file else []

    def _own_file(self, entry: Entry, photo: Path) -> Path | None:
        """Returns an existing file that fits the entry's path better than `photo`, or None."""
        whole, parts = full_path(photo), entry.name.parts
        endings = [
            parts[n:] for n in range(len(parts)) if parts[n:] != whole.parts[n - len(parts) :]
        ]
        paths = [base / entry.name for base in self._bases]
        paths += [folder.joinpath(*ending) for ending in endings for folder in whole.parents]
        there = filter(os.path.isfile, paths)
        return next((path for path in there if path.resolve() != photo.resolve()), None)


def _fields(row: object) -> Mapping[str, Any]:
    if isinstance(row, str):
        try:
            row = json.loads(row)  # accepts NaN, so that such a line still names its photo
            msgspec.json.encode(row)  # refuses text that is not Unicode, such as "\ud800"
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise SggError(f"cut off, or not one whole {{...}} record a line ({cause})") from None
    if not isinstance(row, Mapping):
        raise SggError("not one {...} record; give one for each photo")
    return row


def _parts(path: Path) -> Parts:
    """Returns a path's parts in Unicode form NFC, as file systems differ in storing accents."""
    return tuple(unicodedata.normalize("NFC", part) for part in path.parts)


def _first_word(path: Path) -> str:
    """Returns the file name up to its first dot, which is the same with or without a suffix."""
    return unicodedata.normalize("NFC", path.name).partition(".")[0]


def _spellings(photo: Path) -> set[Parts]:
    """Returns the photo's absolute path, with and without links to folders resolved."""
    return {_parts(photo.absolute()), _parts(full_path(photo))}


def _endings(photo: Path) -> set[Parts]:
    """Returns every ending of the photo's path, with and without its suffix."""
    return _tails(_spellings(photo) | _spellings(photo.parent / photo.stem))


def _name_of_length(length: int, entry: Entry) -> list[Parts]:
    return [_parts(entry.name)] if len(entry.name.parts) == length else []


def _tails(paths: Iterable[Parts]) -> set[Parts]:
    return {parts[start:] for parts in paths for start in range(len(parts))}


def _shared(file: Parts, folders: set[Parts]) -> Parts:
    """Returns the longest ending of `file` whose folders are in `folders`, or else its name."""
    return next((file[n:] for n in range(len(file)) if file[n:-1] in folders), file[-1:])
