"""Write photo to graph as one StableHLO file."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import sgg_jax
from sgg_jax._internal.outputs import readable_size
from sgg_jax._internal.run_files import SHIPPED
from sgg_jax.cli.flags import add_graph_flags, add_trust_code
from sgg_jax.errors import SggError


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", nargs="?", default=SHIPPED, help="default: the shipped model")
    add("--out", required=True, type=Path, metavar="FILE")
    add("--overwrite", action="store_true", help="replace that file")
    add_graph_flags(add)
    add_trust_code(add)
    flags = parser.parse_args(argv)
    out = flags.out.expanduser()
    if out.is_dir() or (out.exists() and not flags.overwrite):
        raise SggError(f"{out}: already exists; use another --out, or for a file pass --overwrite")
    run = sgg_jax.load_run(flags.run, trust_code=flags.trust_code)
    sgg_jax.export(run, out, objects=flags.objects, min_score=flags.min_score)
    print(f"wrote {out}, of {readable_size(out.stat().st_size)}")
