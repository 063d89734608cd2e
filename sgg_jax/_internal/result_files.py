"""Checks output paths, so that a result overwrites only an earlier result of the same kind."""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from sgg_jax._internal.files import open_file
from sgg_jax.errors import SggError

Kind = Literal["scores", "predictions", "uncertainty", "report"]
Output = tuple[str | Path | None, Kind | None]  # with no kind, an existing file is not checked

# How our files start. Other tools write the same formats with another key order or spacing.
_OBJECTS = rb'\{"image_id":[^\n]*?,"boxes":\[[^"]*\],"labels":\['
_STARTS: dict[Kind, bytes] = {
    "scores": rb'(?s)\{\n  "task": "\w+",\n.*?\n  "metrics": \{.*?\n  "per_predicate": \{',
    "predictions": _OBJECTS + rb'[^\n]*?\],"box_scores":\[[^"]*\],"triples":\[',
    "uncertainty": _OBJECTS + rb'[^\n]*?\],"pairs":\[(\]|\{"subject":)',
    "report": (
        rb"(predcls|sgcls|sgdet)[^\n]* images with "
        rb"|% Needs \\usepackage\{booktabs(,graphicx)?\}\.\r?\n"
        rb"|model,source,metric,seeds,|<!doctype html>[^\0]{0,300}<title>Comparison</title>"
    ),
}
_BYTES_READ = 1 << 17  # more than the boxes and labels of an image at the limit


def check_outputs(outputs: Iterable[Output], inputs: Iterable[str | Path | None] = ()) -> None:
    """Raises if an output is an input, another output, or an existing file of another kind."""
    taken = {Path(path).expanduser().resolve(): "an input" for path in inputs if path}
    for output, kind in outputs:
        if output is None:
            continue
        path = Path(output).expanduser().resolve()
        if use := taken.get(path) or "a folder" * path.is_dir():
            raise SggError(f"{output} is also {use}, and would be overwritten")
        if kind and path.is_file() and not _is_ours(path, kind):
            raise SggError(
                f"{output} exists, and is not an earlier result of this kind; choose another name, "
                "or delete it"
            )
        taken[path] = "another output"


def _is_ours(path: Path, kind: Kind) -> bool:
    """Whether the file is an earlier result of this kind, or is empty, as one from `mktemp` is."""
    try:
        with open_file(path, "rb") as file:
            start = file.read(_BYTES_READ)
    except OSError, EOFError, zlib.error:
        return False
    return not start or re.match(_STARTS[kind], start) is not None
