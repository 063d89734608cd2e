"""The commands. Each parses its flags, and only then imports and calls the library."""

import argparse
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

from sgg_jax._internal.signals import tidy_termination
from sgg_jax.cli import (
    compare,
    convert,
    evaluate,
    export,
    extract,
    import_checkpoint,
    predict,
    relabel,
    train,
    train_predictor,
)
from sgg_jax.errors import SggError, explaining_memory
from sgg_jax.process import tune_process

_COMMANDS = {
    "convert": convert,
    "extract": extract,
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "export": export,
    "compare": compare,
    "relabel": relabel,
    "import-checkpoint": import_checkpoint,
    "train-predictor": train_predictor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def run(command: str, argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    """Runs one command and returns its exit status."""
    module = _COMMANDS[command]
    parser = _Parser(prog=prog, description=module.__doc__, allow_abbrev=False)
    log = logging.getLogger("sgg_jax")
    log.handlers, log.propagate = [_AboveProgressBars()], False
    log.setLevel(logging.INFO)
    tune_process()
    try:
        with tidy_termination(), explaining_memory("Close other programs, or use a larger machine"):
            module.main(parser, sys.argv[1:] if argv is None else argv)
    except (SggError, OSError) as error:
        named = (
            isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        )
        print("error:", " ".join(str(named or error).splitlines()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def main() -> int:
    """Runs the `sgg` command and returns its exit status."""
    listing = "\n".join(f"  {name:<19}{module.__doc__}" for name, module in _COMMANDS.items())
    parser = _Parser(
        prog="sgg",
        description=f"Scene graph generation.\n\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=_COMMANDS)
    command = parser.parse_args(sys.argv[1:2]).command
    return run(command, sys.argv[2:], prog=f"sgg {command}")
