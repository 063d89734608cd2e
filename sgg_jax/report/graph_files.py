"""Writes photos' graphs as JSON lines, with a picture and any other formats of each."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from sgg_jax._internal.locks import exclusive
from sgg_jax._internal.outputs import writing_to, written_whole
from sgg_jax.data.photo_files import PICTURE_SUFFIX
from sgg_jax.errors import SggError
from sgg_jax.report.graph_formats import Line, as_dot, as_node_link, as_text

FILE_NAME = "graphs.jsonl"
FORMATS: dict[str, tuple[str, Callable[[Line], bytes]]] = {
    "text": (".graph.txt", lambda graph: as_text(graph).encode()),
    "dot": (".graph.dot", lambda graph: as_dot(graph).encode()),
    "node-link": (".graph.json", lambda graph: msgspec.json.encode(as_node_link(graph))),
}
_NAME_BYTES = 200  # a file name may have 255 bytes, and the suffix needs some
Skip = Callable[[Path], bool]


class _Done(msgspec.Struct):
    """A line of the journal, from which a stopped job resumes."""

    file: str
    stamp: list[int]
    name: str  # of its picture and other files
    graph: msgspec.Raw


def stamp(path: Path) -> list[int]:
    """Returns numbers that change when the file does."""
    with suppress(OSError):
        return [(found := path.stat()).st_size, found.st_mtime_ns]
    return []


class GraphFolder:
    """One job's results. Each graph goes into a journal at once, and into the file at the end."""

    def __init__(
        self, folder: Path, job: object, formats: Sequence[str], triples_drawn: int, overwrite: bool
    ) -> None:
        """`job` has all that the graphs depend on. Only an equal job resumes from the journal."""
        self.file, self._journal = folder / FILE_NAME, folder / ".graphs.partial"
        self._formats, self._drawn = [FORMATS[name] for name in formats], triples_drawn
        self._job = msgspec.json.encode([job, formats, triples_drawn], enc_hook=str) + b"\n"
        self._resumes = self._journal.exists() and self._journal_starts_with(self._job)
        suffixes = [PICTURE_SUFFIX] * bool(triples_drawn) + [end for end, _ in self._formats]
        earlier = [self.file, self._journal, *(p for s in suffixes for p in folder.glob(f"*{s}"))]
        if not (overwrite or self._resumes) and (found := next(filter(Path.exists, earlier), None)):
            other = ", from a stopped job with other options" * (found == self._journal)
            raise SggError(
                f"{found}: already exists{other}; use another --out, or pass --overwrite"
            )

    def _journal_starts_with(self, line: bytes) -> bool:
        with self._journal.open("rb") as lines:
            return lines.readline() == line

    def write(self, predict: Callable[[Skip], Iterable[Mapping[str, Any]]]) -> None:
        """Writes the graphs of `predict(skip)`. If they end with an error, it is then raised.

        If there is no graph before that error, an earlier file stays as it is.
        """
        done, has_graph = self._finished(), dict[str, bool]()  # in the photos' order

        def skip(photo: Path) -> bool:
            file = str(photo)
            has_graph[file] = file in done and done[file][0] == stamp(photo)
            return has_graph[file]

        graphs, failure = predict(skip), None
        busy = f"{self.file.parent}: another process is writing graphs there"
        with exclusive(self.file.with_name(".graphs.lock"), busy), writing_to(self._journal):
            if not self._resumes:
                self._journal.write_bytes(self._job)
            elif done:
                tqdm.write(f"resuming after {len(done):,} photos")
            try:
                self._add(graphs, {file: name for file, (_, name, _) in done.items()}, has_graph)
            except SggError as error:
                failure = error
            if files := [file for file, has in has_graph.items() if has]:
                self._finish(files)
            self._journal.unlink()
        if failure:
            kept = f". The other photos' graphs are in {self.file}" * bool(files)
            raise SggError(f"{failure}{kept}")

    def _add(
        self, graphs: Iterable[Line], names: dict[str, str], has_graph: dict[str, bool]
    ) -> None:
        taken = {name.casefold() for name in names.values()}
        with self._journal.open("ab") as journal:
            for graph in tqdm(graphs, "predict", unit="photo", leave=False, disable=None):
                file = graph["file"]
                phrases = dict.fromkeys(" ".join(row[:3]) for row in graph["named_triples"])
                tqdm.write(f"{file}: {'; '.join(list(phrases)[:3]) or 'no relation'}")
                name = names.get(file) or _unused(Path(file).stem, taken)
                self._write_beside(graph, name)
                line = _Done(file, stamp(Path(file)), name, msgspec.Raw(msgspec.json.encode(graph)))
                # The line break comes first, so that it ends any line that a kill cut off.
                journal.write(b"\n" + msgspec.json.encode(line))
                journal.flush()
                has_graph[file] = True

    def _write_beside(self, graph: Line, name: str) -> None:
        for suffix, encode in self._formats:
            with written_whole(self.file.with_name(name + suffix)) as scratch:
                scratch.write_bytes(encode(graph))
        if self._drawn:
            from sgg_jax.report.drawing import draw_graph  # Matplotlib is slow to import

            with written_whole(self.file.with_name(name + PICTURE_SUFFIX)) as scratch:
                draw_graph(graph, self._drawn).savefig(scratch, pil_kwargs={"compress_level": 1})

    def _finished(self, always: bool = False) -> dict[str, tuple[list[int], str, int]]:
        """Returns each photo's stamp and name in the journal, and where its line starts."""
        found, start = {}, 0
        if always or self._resumes:
            with self._journal.open("rb") as lines:
                for line in lines:
                    with suppress(msgspec.DecodeError, UnicodeDecodeError):
                        done = msgspec.json.decode(line, type=_Done)
                        found[done.file] = done.stamp, done.name, start
                    start += len(line)
        return found

    def _finish(self, files: Sequence[str]) -> None:
        done = self._finished(always=True)
        with (
            written_whole(self.file) as scratch,
            scratch.open("wb") as lines,
            self._journal.open("rb") as journal,
        ):
            for file in files:
                journal.seek(done[file][2])
                lines.write(
                    bytes(msgspec.json.decode(journal.readline(), type=_Done).graph) + b"\n"
                )


def _unused(stem: str, taken: set[str]) -> str:
    """Returns a name not in `taken`, and adds it. Ignores case, as some file systems do."""
    stem = stem.encode()[:_NAME_BYTES].decode(errors="ignore")
    numbered = (f"{stem}-{number}" for number in itertools.count(len(taken)))
    name = next(n for n in itertools.chain([stem], numbered) if n.casefold() not in taken)
    taken.add(name.casefold())
    return name
