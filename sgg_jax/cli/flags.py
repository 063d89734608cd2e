"""Flags that several commands share."""

from argparse import Action, ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from typing import Literal, get_args

from sgg_jax.config.schema import EffectKind, ProtocolName

_PREFIX = "--config."


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def seeds(text: str) -> list[int]:
    return [int(word) for word in words(text)]


def strength(text: str) -> float | Literal["auto"]:
    return "auto" if text.lower() == "auto" else 0.0 if text.lower() == "off" else float(text)


def add_trust_code(add: Callable[..., Action]) -> Action:
    return add("--trust-code", action="store_true", help="allow the code in someone else's run")


def add_protocol_flags(add: Callable[..., Action]) -> None:
    add("--vrd", type=int, metavar="K", help="VRD protocol: K predicates per pair")
    add(
        "--protocol",
        choices=get_args(ProtocolName),
        default="visual-genome",
        type=str.lower,
        help="open-images adds its metrics",
    )
    add("--relation-nms", action="store_true", help="give near copies of a pair other predicates")


def add_graph_flags(add: Callable[..., Action]) -> None:
    add("--objects", metavar="cup,kettle", help="look for just these names")
    add("--min-score", type=float, metavar="S", help="the lowest score of a relation, from 0 to 1")


def add_model_flags(add: Callable[..., Action]) -> list[Action]:
    """Adds the flags that say how a trained run is loaded and predicts."""
    adjusting = "logit adjustment; auto chooses it on validation data; default: the config's"
    return [
        add("--effect", choices=get_args(EffectKind), type=str.lower, help="default: the config's"),
        add("--adjustment", type=strength, metavar="auto|off|STRENGTH", help=adjusting),
        add("--fusion", help="another fusion in place of the run's own"),
        add_trust_code(add),
    ]


def parse_with_config(
    parser: ArgumentParser, argv: Sequence[str]
) -> tuple[Namespace, dict[str, str]]:
    """Returns the ordinary flags, and separately the value of each `--config.KEY`."""
    named = dict.fromkeys(word.partition("=")[0] for word in argv if word.startswith(_PREFIX))
    for flag in named:
        parser.add_argument(flag, dest=flag)
    flags = parser.parse_intermixed_args(argv)
    return flags, {flag.removeprefix(_PREFIX): vars(flags).pop(flag) for flag in named}
