"""Train and score several models over several seeds, and report them with error bars."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import sgg_jax
from sgg_jax.cli import flags as shared


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="CONFIG[:PRESET][+KEY=VALUE...], a run or a predictions file; the baseline is first",
    )
    add("--out", type=Path, default=Path("comparison"), metavar="DIR", help="default: comparison")
    add("--seeds", type=shared.seeds, metavar="0,1,2", help="training seeds; default: 0,1,2")
    add("--data", metavar="STORE", help="the store to score on; default: the training store")
    add("--split", default="test", help="default: test")
    add("--effects", type=shared.words, metavar="none,tde", help="default: each config's own")
    add("--adjust", action="store_true", help="add rows with logit adjustment")
    add("--metrics", type=shared.words, metavar="R@50,mR@50", help="the tables' columns")
    add("--vrd", type=int, metavar="K", help="VRD protocol: K predicates per pair")
    add("--samples", type=int, default=10, metavar="M", help="for oracle recall; default: 10")
    shared.add_relation_nms(add)
    shared.add_trust_code(add)
    parser.epilog = "Change every config with --config.KEY=VALUE, such as --config.data=STORE."
    flags, changes = shared.parse_with_config(parser, argv)

    from sgg_jax.report.comparison_tables import as_text
    from sgg_jax.report.page import check_report_folder

    check_report_folder(flags.out)
    comparison = sgg_jax.compare(**vars(flags), changes=changes)
    print(as_text(comparison), flush=True)
    page = sgg_jax.write_report(comparison, flags.out)
    print(f"\nwrote {page}, with the tables beside it as .md, .tex and .csv")
