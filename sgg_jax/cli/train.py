"""Train a model, or resume the run in its folder."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import sgg_jax

_PREFIX = "--config."


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="CONFIG[:PRESET]",
        help="a config file, or a shipped config's name; the presets are small and demo",
    )
    parser.add_argument("--workdir", metavar="RUN", help="default: runs/CONFIG-PRESET-TASK-SEED")
    parser.epilog = (
        "Set any config key as --config.KEY=VALUE, such as --config.data=STORE, "
        "--config.task=sgcls, --config.steps=1000 or --config.model.fusion=mfb."
    )
    keys = {
        word.partition("=")[0].removeprefix(_PREFIX) for word in argv if word.startswith(_PREFIX)
    }
    for key in keys:
        parser.add_argument(_PREFIX + key, dest=_PREFIX + key)
    flags = vars(parser.parse_args(argv))

    from sgg_jax.config import load_config, overridden, settings_from, split_config_name

    config = overridden(load_config(flags["config"]), {key: flags[_PREFIX + key] for key in keys})
    settings, (file, preset) = settings_from(config), split_config_name(flags["config"])
    name = f"{file.stem}-{preset or 'paper'}-{settings.task}-{settings.seed}"
    run = sgg_jax.train(config, flags["workdir"] or Path("runs", name))
    print(f"{run.path} is ready, with the weights of step {run.step}")
