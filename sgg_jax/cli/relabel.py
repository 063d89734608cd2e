"""Write a dataset relabelled by a run's scores, with IETrans."""

from argparse import ArgumentParser
from collections.abc import Sequence

import sgg_jax
from sgg_jax.cli.flags import add_trust_code


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a PredCls run")
    add("--dataset", required=True, help="the dataset that it trained on")
    add("--out", required=True, metavar="DATASET", help="the folder to write")
    add("--internal", type=float, default=0.7, metavar="SHARE", help="default: 0.7")
    add("--external", type=float, default=1.0, metavar="SHARE", help="default: 1")
    add_trust_code(add)
    flags = vars(parser.parse_args(argv))
    run = sgg_jax.load_run(flags.pop("run"), trust_code=flags.pop("trust_code"))
    relations, changed, added = sgg_jax.relabel(run, **flags)
    print(f"wrote {flags['out']}: {changed:,} of {relations:,} relations changed, {added:,} added")
