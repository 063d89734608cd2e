"""Train a detector, relations and calibration, as for the shipped model."""

from argparse import ArgumentParser
from collections.abc import Sequence

import sgg_jax
from sgg_jax.cli.flags import parse_with_config


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add("--scenes", required=True, metavar="DATASET", help="teaches the relations; needs no photos")
    add("--photos", required=True, metavar="DATASET", help="adapts the detector, and calibrates")
    add("--out", required=True, metavar="RUN")
    add("--config", default="photos", help="the relation model's; default: photos")
    parser.epilog = "Set any config key as --config.KEY=VALUE, such as --config.pum.enabled=True."
    flags, changes = parse_with_config(parser, argv)

    from sgg_jax.config.loading import load_config, overridden

    config = overridden(load_config(flags.config), changes)
    run = sgg_jax.train_predictor(flags.scenes, flags.photos, flags.out, config)
    print(f"{run.path} is ready for `sgg predict`")
