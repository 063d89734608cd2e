"""Writes photos' graphs as JSON lines, with a picture of each beside them."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from sgg_jax.errors import SggError
from sgg_jax.outputs import written_whole
from sgg_jax.runs.photos import PICTURE_SUFFIX


def write_graphs(graphs: Iterable[Mapping[str, Any]], file: Path, triples_drawn: int) -> None:
    """If a photo turns out to be unreadable, the graphs before it are kept under another name."""
    names: set[str] = set()
    with written_whole(file) as scratch:
        try:
            with scratch.open("wb") as lines:
                for graph in tqdm(graphs, "predict", unit="photo", leave=False, disable=None):
                    lines.write(msgspec.json.encode(graph) + b"\n")
                    phrases = dict.fromkeys(" ".join(row[:3]) for row in graph["named_triples"])
                    tqdm.write(f"{graph['file']}: {'; '.join(list(phrases)[:3]) or 'no relation'}")
                    name = _unused(Path(graph["file"]).stem, names)
                    if triples_drawn:
                        _draw(graph, triples_drawn, file.with_name(name + PICTURE_SUFFIX))
        except SggError as error:
            if not names:
                raise
            kept = scratch.replace(file.with_suffix(".unfinished.jsonl"))
            raise SggError(f"{error}. The graphs so far are in {kept}") from None


def _unused(stem: str, taken: set[str]) -> str:
    """Some file systems ignore case."""
    numbered = (f"{stem}-{number}" for number in itertools.count(len(taken)))
    name = next(n for n in itertools.chain([stem], numbered) if n.casefold() not in taken)
    taken.add(name.casefold())
    return name


def _draw(graph: Mapping[str, Any], triples: int, path: Path) -> None:
    from sgg_jax.report.drawing import draw_graph  # Matplotlib is slow to import

    with written_whole(path) as scratch:
        draw_graph(graph, triples).savefig(scratch, pil_kwargs={"compress_level": 2})
