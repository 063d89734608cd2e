"""Writes photos' graphs as JSON lines, with a picture of each beside them."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from sgg_jax._internal.outputs import written_whole
from sgg_jax.data.photo_files import PICTURE_SUFFIX
from sgg_jax.errors import SggError

_NAME_BYTES = 200  # a file name may have 255 bytes, and the suffix needs some


def check_no_results(file: Path, pictures: bool) -> None:
    """Raises if the folder has earlier graphs, or pictures that new ones could replace."""
    earlier = sorted(file.parent.glob(f"*{PICTURE_SUFFIX}")) if pictures else []
    if found := next(filter(Path.exists, [file, *earlier]), None):
        raise SggError(f"{found}: already exists; use another --out, or pass --overwrite")


def write_graphs(graphs: Iterable[Mapping[str, Any]], file: Path, triples_drawn: int) -> None:
    """Writes every graph, even if `graphs` ends with an error, which is then raised.

    If there is no graph before that error, an earlier file stays as it is.
    """
    names: set[str] = set()
    failure = None
    with written_whole(file) as scratch, scratch.open("wb") as lines:
        try:
            for graph in tqdm(graphs, "predict", unit="photo", leave=False, disable=None):
                lines.write(msgspec.json.encode(graph) + b"\n")
                phrases = dict.fromkeys(" ".join(row[:3]) for row in graph["named_triples"])
                tqdm.write(f"{graph['file']}: {'; '.join(list(phrases)[:3]) or 'no relation'}")
                stem = Path(graph["file"]).stem.encode()[:_NAME_BYTES].decode(errors="ignore")
                name = _unused(stem, names)
                if triples_drawn:
                    _draw(graph, triples_drawn, file.with_name(name + PICTURE_SUFFIX))
        except SggError as error:
            if not names:
                raise
            failure = error
    if failure:
        raise SggError(f"{failure}. The other photos' graphs are in {file}")


def _unused(stem: str, taken: set[str]) -> str:
    """Returns a name not in `taken`, and adds it. Ignores case, as some file systems do."""
    numbered = (f"{stem}-{number}" for number in itertools.count(len(taken)))
    name = next(n for n in itertools.chain([stem], numbered) if n.casefold() not in taken)
    taken.add(name.casefold())
    return name


def _draw(graph: Mapping[str, Any], triples: int, path: Path) -> None:
    from sgg_jax.report.drawing import draw_graph  # Matplotlib is slow to import

    with written_whole(path) as scratch:
        draw_graph(graph, triples).savefig(scratch, pil_kwargs={"compress_level": 2})
