"""Refuses settings that cannot work, and settings that nothing would read."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from sgg_jax.config.plugins import KEYS
from sgg_jax.config.schema import OPEN_SECTIONS, Settings, checked, flattened, replaced
from sgg_jax.errors import SggError
from sgg_jax.models.assembly import Parts

_READ_BY_FREQ = (
    "data",
    "photos",
    "task",
    "seed",
    "steps",
    "batch_size",
    "model.head",
    "model.count_pairs",
    "adjustment.enabled",
    "adjustment.strength",
    "adjustment.metric",
    "adjustment.usual_boxes",
    "sgdet.pairs",
    "sgdet.nms",
    "sgdet.nms_overlap",
)
_READ_BY_SCHEDULE = {
    "plateau": {"patience", "threshold", "decay", "max_decays"},
    "milestones": {"milestones", "decay"},
    "cosine": set[str](),
    "constant": set[str](),
}


def checked_settings(values: Mapping[str, Any], inherited: Collection[str] = ()) -> Settings:
    """Checks every key, type and range, and adds the defaults of the parts' own settings.

    A key that nothing would read is an error, unless it is `inherited` from a config file.
    """
    settings, defaults = checked(values, Settings), flattened(Settings())
    parts = Parts(settings)
    settings = _with_read_options(parts, inherited)
    while ignored := {
        key: reason
        for key, reason in _ignored(settings, parts)
        if flattened(settings)[key] != defaults[key]
    }:
        for key in [key for key in ignored if key not in inherited]:
            raise SggError(f"{key} = {flattened(settings)[key]!r} would be ignored: {ignored[key]}")
        settings = replaced(settings, {key: defaults[key] for key in ignored})
        if ignored.keys() & KEYS.values():  # a part that is dropped takes its settings with it
            settings = _with_read_options(Parts(settings), flattened(settings))
    if settings.task == "sgdet" and settings.validation.metric.startswith("A@"):
        raise SggError(
            f"validation.metric = {settings.validation.metric!r} needs the true boxes, which SGDet "
            "does not have"
        )
    if settings.optimizer.schedule == "milestones":
        _check_milestones(settings)
    return settings


def unknown_key(key: str, known: Collection[str]) -> SggError:
    return SggError(f"unknown config key {key!r}; {_hint(key, known) or 'see docs/training.md'}")


def _hint(key: str, known: Collection[str]) -> str:
    name = key.rpartition(".")[2]
    close = [other for other in known if other.rpartition(".")[2] == name]
    close += difflib.get_close_matches(key, known, n=1, cutoff=0.75)
    return f"did you mean {close[0]!r}?" if close else ""


def _with_read_options(parts: Parts, inherited: Collection[str]) -> Settings:
    sections = {name: _with_options(parts, name, inherited) for name in OPEN_SECTIONS}
    return replace(parts.settings, **sections)


def _with_options(parts: Parts, name: str, inherited: Collection[str]) -> Any:
    """Returns a section with exactly the settings that its parts read."""
    section, (read, stored) = getattr(parts.settings, name), parts.options(name)
    for option, value in section.options.items():
        if option not in read and (key := f"{name}.{option}") not in inherited:
            known = [*(f"{name}.{one}" for one in read), *flattened(Settings())]
            listed = f" The parts' settings are: {', '.join(read)}." if read else ""
            raise SggError(
                f"{key} = {value!r} would be ignored: {parts.described(name)} does not use it."
                f"{listed} {_hint(key, known).replace('did', 'Did', 1)}".strip()
            )
    return replace(section, options=stored)


def _check_milestones(settings: Settings) -> None:
    milestones, warmup = list(settings.optimizer.milestones), settings.optimizer.warmup_steps
    if not milestones:
        raise SggError(
            "the milestones schedule needs optimizer.milestones; for a rate that never falls, set "
            "optimizer.schedule to 'constant'"
        )
    if len(set(milestones)) < len(milestones):
        raise SggError(f"optimizer.milestones = {milestones} has a step twice")
    if min(milestones) < warmup or max(milestones) >= settings.steps:
        raise SggError(
            f"optimizer.milestones = {milestones} must lie between the end of the warm-up "
            f"(optimizer.warmup_steps = {warmup}) and the last step (steps = {settings.steps})"
        )


def _ignored(settings: Settings, parts: Parts) -> Iterator[tuple[str, str]]:
    """Yields each key of the schema that nothing would read, with the reason."""
    keys = list(flattened(Settings()))

    def section(name: str) -> set[str]:
        return {key.partition(".")[2] for key in keys if key.startswith(f"{name}.")}

    def unread(name: str, names: set[str], reason: str) -> Iterator[tuple[str, str]]:
        return ((f"{name}.{key}", reason) for key in sorted(names))

    optimizer = settings.optimizer
    if settings.task != "sgdet":
        yield from unread("sgdet", section("sgdet"), f"the task is {settings.task}")
    if settings.task == "predcls":
        yield "model.labels", "PredCls is given the labels"
    if settings.finetune == "none":
        yield "model.roi_head", "finetune is 'none'"
        if settings.task != "sgdet":
            yield "photos", "only SGDet and fine-tuning read photos"
    if not settings.adjustment.enabled:
        yield from unread("adjustment", section("adjustment"), "adjustment.enabled is false")
    if settings.adjustment.strength is not None:
        yield "adjustment.metric", "adjustment.strength is given"
    if not parts.learns:
        reason = "FREQ is a table of counts, with no network, training or effect"
        yield from ((key, reason) for key in keys if key not in _READ_BY_FREQ)
        return

    unused = f"{parts.described('model')} does not use it"
    if not parts.fuses:
        yield "model.fusion", unused
    if "embed_dim" not in parts.options("model")[0]:
        yield "model.word_vectors", unused
    if settings.model.text_labels:
        yield "model.word_vectors", "model.text_labels embeds the labels"
    if not parts.has_effects:
        yield "effect", "an effect needs the causal head"
        if settings.validation.effect != "none":
            yield "validation.effect", "an effect needs the causal head"
    if settings.effect == "none" and settings.validation.effect in (None, "none"):
        yield from ((f"effect_{part}", "the effect is 'none'") for part in ("baseline", "subtract"))
    if not settings.pum.enabled:
        yield from unread("pum", section("pum"), "pum.enabled is false")
    if not parts.explores:
        yield from unread("reinforcement", section("reinforcement"), "only VCTree has a tree")
    if not settings.reinforcement.steps:
        yield from unread("reinforcement", section("reinforcement"), "reinforcement.steps is 0")
    if optimizer.name != "adamw":
        yield "optimizer.epsilon", "only AdamW reads it"
    names = set().union(*_READ_BY_SCHEDULE.values()) - _READ_BY_SCHEDULE[optimizer.schedule]
    yield from unread("optimizer", names, f"the {optimizer.schedule} schedule does not read it")
