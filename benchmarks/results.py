"""Trains one config and prints its rows of docs/results.md.

    python benchmarks/results.py CONFIG:PRESET --data STORE --sample STORE [KEY=VALUE ...]

It trains on `--data`, and scores that store's test split and `--sample`'s.
"""

import argparse
import tempfile
import time

import sgg_jax
from sgg_jax.config import overridden
from sgg_jax.process import tune_process

_ON_SAMPLE = "R@50", "R@100", "ngR@100", "A@100"
_ON_TEST = "R@100", "mR@100", "mR_pooled@100", "zR@100"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--data", required=True)
    parser.add_argument("--sample", required=True)
    flags = parser.parse_intermixed_args()
    changes = {"data": flags.data, **dict(change.split("=", 1) for change in flags.changes)}
    tune_process()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = sgg_jax.train(overridden(sgg_jax.load_config(flags.config), changes), folder)
        seconds = time.perf_counter() - start
    name = " ".join([flags.config, *flags.changes])
    print(f"{name}: {seconds:.0f} s, and the best step is {run.step}")
    print("config | effect | sample", *_ON_SAMPLE, "| test", *_ON_TEST, "| oR at M = 1, 5, 10")
    for effect in dict.fromkeys(["none", run.config.effect]):
        sample = run.evaluate(data=flags.sample, effect=effect, seeds=range(10))
        test = run.evaluate(effect=effect, seeds=range(10))
        cells = [sample.metrics[key] for key in _ON_SAMPLE] + [
            test.metrics[key] for key in _ON_TEST
        ]
        for recalls in filter(None, (test.oracle_recall, test.softmax_oracle_recall)):
            cells += [recalls[count - 1] for count in (1, 5, 10)]
        spread = max(test.std[key] for key in _ON_TEST[:3]) if test.std else 0
        print(name, effect, *(f"{cell:.2f}" for cell in cells), f"± {spread:.2f}", sep=" | ")


if __name__ == "__main__":
    main()
