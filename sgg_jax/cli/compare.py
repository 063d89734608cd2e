"""Train and score several models over several seeds, and report them with error bars."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path

import sgg_jax
from sgg_jax.cli import flags as shared


def _values_to_try(text: str) -> tuple[str, list[str]]:
    """Splits `KEY=A,B` at the commas that are outside brackets."""
    key, equals, values = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"write {text!r} as KEY=A,B")
    listed = re.split(r",(?![^(\[]*[)\]])", values)
    return key.strip().removeprefix("config."), [one.strip() for one in listed if one.strip()]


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
    add("--names", nargs="+", metavar="NAME", help="what the tables call the models")
    add("--tasks", type=shared.words, metavar="predcls,sgcls,sgdet", help="default: each config's")
    add(
        "--sweep",
        type=_values_to_try,
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="values to try on validation data; repeat it for a grid",
    )
    add("--rank-by", metavar="METRIC", help="what chooses a sweep's winner; default: the config's")
    add("--jobs", type=int, metavar="N", help="runs to train at a time; default: one a device")
    add("--data", metavar="STORE", help="the store to score on; default: the training store")
    add("--split", default="test", help="default: test")
    add("--effects", type=shared.words, metavar="none,tde", help="default: each config's own")
    add("--adjust", action="store_true", help="add rows with logit adjustment")
    add("--metrics", type=shared.words, metavar="R@50,mR@50", help="the tables' columns")
    add("--samples", type=int, default=10, metavar="M", help="for oracle recall; default: 10")
    shared.add_protocol_flags(add)
    shared.add_trust_code(add)
    parser.epilog = "Change every config with --config.KEY=VALUE, such as --config.data=STORE."
    flags, changes = shared.parse_with_config(parser, argv)
    if len(sweep := dict(flags.sweep)) < len(flags.sweep):
        parser.error("--sweep has a key twice; give its values together")
    flags.sweep = sweep

    from sgg_jax.report.comparison_formats import as_text
    from sgg_jax.report.page import check_report_folder

    check_report_folder(flags.out)
    comparison = sgg_jax.compare(**vars(flags), changes=changes)
    print(as_text(comparison), flush=True)
    page = sgg_jax.write_report(comparison, flags.out)
    print(f"\nwrote {page}, with the tables beside it as .md, .tex and .csv")
