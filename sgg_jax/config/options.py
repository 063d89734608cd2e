"""A part's own settings: the fields of a Flax module, or the keyword arguments of a function."""

import ast
import inspect
import math
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from sgg_jax.config.schema import wrong_value
from sgg_jax.errors import SggError

# The library passes these to any part that has an argument or a field of that name.
_SUPPLIED = {"parent", "name", "data", "precision", "fusion", "batch", "train", "effect", "outputs"}
_EMPTY = inspect.Parameter.empty


class Option(NamedTuple):
    argument: str
    kind: Any
    default: Any

    def value(self, key: str, given: Any) -> Any:
        """Returns the checked value for the config key `key`. None stands for the default."""
        if given is None:
            if self.default is _EMPTY:
                raise SggError(f"{key} has no default; set it in the config, or as --config.{key}")
            return self.default
        value = given
        if isinstance(given, str) and self.kind is not str:  # text from a command line
            with suppress(ValueError, SyntaxError):
                value = ast.literal_eval(given)
        try:
            value = msgspec.convert(value, self.kind, strict=False)
        except msgspec.ValidationError as error:
            raise wrong_value(
                key, given, msgspec.inspect.type_info(self.kind), str(error)
            ) from None
        if not is_plain(value := tuple(value) if isinstance(value, list) else value):
            raise SggError(f"{key} cannot be {given!r}: give text, finite numbers or true or false")
        return value


def is_plain(value: Any) -> bool:
    """Whether a run's config.json can hold the value."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)


def inputs_of(part: Callable[..., Any]) -> list[str]:
    """Returns the names of the arguments that a function, or a module's call, must be given."""
    return [
        name
        for name, one in _parameters(part).items()
        if one.default is _EMPTY and one.kind <= one.POSITIONAL_OR_KEYWORD and name not in _SUPPLIED
    ]


def declared_options(part: Callable[..., Any]) -> dict[str, Option]:
    """Returns the settings of a class or a function. One whose default is code is left out."""
    inputs = () if isinstance(part, type) else inputs_of(part)
    return {
        name: Option(name, _kind(one), one.default)
        for name, one in _parameters(part).items()
        if name not in {*_SUPPLIED, *inputs}
        and one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
        and (one.default is _EMPTY or isinstance(one.default, float) or is_plain(one.default))
    }


def accepted(part: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of the offered keyword arguments that the part names."""
    return {name: value for name, value in offered.items() if takes(part, name)}


def takes(part: Callable[..., Any], argument: str) -> bool:
    return argument in _parameters(part)


def _parameters(part: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(part, annotation_format=Format.FORWARDREF).parameters
    except ValueError:  # a built-in function may have no signature
        return {}


def _kind(parameter: inspect.Parameter) -> Any:
    """Returns the annotation, or else the default's type. A whole number admits fractions too."""
    annotation = parameter.annotation
    if annotation is not _EMPTY and not isinstance(annotation, str | ForwardRef):
        return annotation
    kind = type(parameter.default)
    return int | float if kind is int else kind if kind in (bool, float, str, tuple) else Any
