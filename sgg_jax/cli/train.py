"""Train a model, or resume the run in its folder."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import sgg_jax
from sgg_jax.cli.flags import parse_with_config


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="CONFIG[:PRESET]",
        help="a config file, or a shipped config's name; the presets are small and demo",
    )
    parser.add_argument("--workdir", metavar="RUN", help="default: runs/CONFIG-PRESET-TASK-SEED")
    add = parser.add_argument_group("on many machines").add_argument
    add("--distributed", action="store_true", help="join the other processes of a SLURM or MPI job")
    add("--coordinator", metavar="HOST:PORT", help="without those: where process 0 listens")
    add("--processes", type=int, metavar="N", help="how many there are")
    add("--process-id", type=int, metavar="I", help="which this one is, from 0")
    parser.epilog = (
        "Set any config key as --config.KEY=VALUE, such as --config.data=STORE, "
        "--config.task=sgcls, --config.steps=1000 or --config.model.fusion=mfb."
    )
    flags, changes = parse_with_config(parser, argv)

    from sgg_jax._internal.devices import join_processes
    from sgg_jax.config.loading import load_config, overridden, run_name, settings_from

    config = overridden(load_config(flags.config), changes)
    name = run_name(flags.config, settings_from(config))
    job = [flags.coordinator, flags.processes, flags.process_id]
    devices = join_processes(*job) if flags.distributed or job != [None] * 3 else None
    run = sgg_jax.train(config, flags.workdir or Path("runs", name), devices)
    print(f"{run.path} is ready, with the weights of step {run.step}")
