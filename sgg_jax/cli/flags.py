"""Flags that several commands share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any, Literal

_PREFIX = "--config."


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def seeds(text: str) -> list[int]:
    return [int(word) for word in words(text)]


def strength(text: str) -> float | Literal["auto"]:
    return "auto" if text.lower() == "auto" else 0.0 if text.lower() == "off" else float(text)


ADJUSTMENT: dict[str, Any] = {
    "type": strength,
    "metavar": "auto|off|STRENGTH",
    "help": "logit adjustment; auto chooses it on validation data; default: the config's",
}
TRUST_CODE: dict[str, Any] = {
    "action": "store_const",
    "const": True,
    "help": "run the code of a run that someone else trained",
}


def parse_with_config(
    parser: ArgumentParser, argv: Sequence[str]
) -> tuple[Namespace, dict[str, str]]:
    """The flags, and the value of each `--config.KEY`."""
    named = dict.fromkeys(word.partition("=")[0] for word in argv if word.startswith(_PREFIX))
    for flag in named:
        parser.add_argument(flag, dest=flag)
    flags = parser.parse_intermixed_args(argv)
    return flags, {flag.removeprefix(_PREFIX): getattr(flags, flag) for flag in named}
