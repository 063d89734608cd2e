"""Turn a trained checkpoint of Scene-Graph-Benchmark.pytorch into a run folder."""

from argparse import ArgumentParser
from collections.abc import Sequence
from typing import get_args

import sgg_jax
from sgg_jax.config.schema import Precision, Task


def main(parser: ArgumentParser, argv: Sequence[str]) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="such as model_0028000.pth")
    add("--workdir", required=True, metavar="RUN", help="the run folder to write")
    add("--task", required=True, choices=get_args(Task), type=str.lower, help="as it was trained")
    add("--vocabulary", required=True, metavar="FILE", help="such as VG-SGG-dicts.json")
    add("--fusion", type=str.lower, help="a causal model's: sum, gate, dist or mfb_gate")
    add("--heads", type=int, help="a Transformer's; default: 8")
    add("--precision", choices=get_args(Precision), default="float32", help="default: float32")
    run = sgg_jax.import_checkpoint(**vars(parser.parse_args(argv)))
    print(f"{run.path} is ready: {run.config.model.encoder} for {run.config.task}")
