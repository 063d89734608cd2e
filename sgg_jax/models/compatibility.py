"""Refuses combinations that cannot work, and options that the chosen model would ignore."""

import logging
from collections.abc import Iterator

from sgg_jax.config.schema import Effect, Settings, flattened
from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.errors import SggError
from sgg_jax.models.encoders.registry import ENCODERS
from sgg_jax.models.fusions import bind_fusion
from sgg_jax.models.mlp_head import MlpHead

_log = logging.getLogger(__name__)
_READ_BY_FREQ = (
    "data",
    "photos",
    "task",
    "seed",
    "steps",
    "batch_size",
    "model.head",
    "model.count_pairs",
    "model.count_smoothing",
    "adjustment.enabled",
    "adjustment.strength",
    "adjustment.metric",
)
_READ_BY_EVERY_MODEL = {"encoder", "head", "hidden_dim", "precision"}
_READ_BY_CAUSAL = {"fusion", "pair_dim", "count_pairs", "count_smoothing", "auxiliary_weight"}
_MERGE_SETTINGS = {"merge_dim", "merge_factor", "merge_blocks"}
_READ_BY_SCHEDULE = {
    "plateau": {"patience", "threshold", "decay", "max_decays"},
    "milestones": {"milestones", "decay"},
    "cosine": set[str](),
    "constant": set[str](),
}


def check_settings(settings: Settings) -> None:
    values, defaults = flattened(settings), flattened(Settings())
    for key, reason in ignored_settings(settings):
        if values[key] != defaults[key]:
            raise SggError(f"{key} = {values[key]!r} would be ignored: {reason}")
    if settings.task == "sgdet" and settings.validation.metric.startswith("A@"):
        raise SggError(
            f"validation.metric = {settings.validation.metric!r} needs the true boxes, which SGDet "
            "does not have"
        )
    if settings.optimizer.schedule == "milestones":
        _check_milestones(settings)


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


def ignored_settings(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields each key that nothing would read, with the reason."""
    keys = list(flattened(settings))

    def section(name: str) -> set[str]:
        return {key.partition(".")[2] for key in keys if key.startswith(f"{name}.")}

    def unread(name: str, names: set[str], reason: str) -> Iterator[tuple[str, str]]:
        return ((f"{name}.{key}", reason) for key in sorted(names))

    model, optimizer = settings.model, settings.optimizer
    if settings.task != "sgdet":
        yield "photos", "only SGDet reads photos"
    if not settings.adjustment.enabled:
        yield from unread("adjustment", section("adjustment"), "adjustment.enabled is false")
    if settings.adjustment.strength is not None:
        yield "adjustment.metric", "adjustment.strength is given"
    if model.head == "frequency":
        reason = "FREQ is a table of counts, with no network, training or effect"
        yield from ((key, reason) for key in keys if key not in _READ_BY_FREQ)
        return

    described = f"{model.encoder} with the {model.head} head in {settings.task}"
    if model.head == "causal":
        described += f" and the fusion {model.fusion!r}"
    yield from unread(
        "model", section("model") - _read_by(settings), f"{described} does not use it"
    )
    if model.head != "causal":
        yield "effect", "an effect needs the causal head"
        if settings.validation.effect != "none":
            yield "validation.effect", "an effect needs the causal head"
    if settings.effect == "none" and settings.validation.effect in (None, "none"):
        yield from ((f"effect_{part}", "the effect is 'none'") for part in ("baseline", "subtract"))
    if not settings.pum.enabled:
        yield from unread("pum", section("pum"), "pum.enabled is false")
    if model.encoder != "vctree":
        yield from unread("reinforcement", section("reinforcement"), "only VCTree has a tree")
    if not settings.reinforcement.steps:
        yield from unread("reinforcement", section("reinforcement"), "reinforcement.steps is 0")
    if optimizer.name != "adamw":
        yield "optimizer.epsilon", "only AdamW reads it"
    unused = set().union(*_READ_BY_SCHEDULE.values()) - _READ_BY_SCHEDULE[optimizer.schedule]
    yield from unread("optimizer", unused, f"the {optimizer.schedule} schedule does not read it")


def _read_by(settings: Settings) -> set[str]:
    model, given_labels = settings.model, settings.task == "predcls"
    encoder = ENCODERS[model.encoder]
    read = _READ_BY_EVERY_MODEL | encoder.reads(model, given_labels)
    if "head_dim" in read and model.head_dim is None and model.hidden_dim % model.heads:
        raise SggError("model.heads must divide model.hidden_dim, unless model.head_dim is set")
    if model.head != "own" and encoder.joined_by is None:
        raise SggError(
            f"{model.encoder} gives no object context, which the {model.head} head needs"
        )
    if model.head == "mlp":
        return read | MlpHead.reads(model, given_labels)
    if model.head == "causal":
        return (
            read | _READ_BY_CAUSAL | _MERGE_SETTINGS.difference(bind_fusion(model).unused_settings)
        )
    if encoder.own_head is None:
        raise SggError(f"{model.encoder} has no head of its own; set model.head to 'causal'")
    return read | encoder.own_head.reads(model, given_labels)


def check_features(settings: Settings, spec: FeatureSpec) -> None:
    # Our own extractors' detections always have logits.
    lacking = settings.task == "sgcls" or (settings.task == "sgdet" and spec.is_users_own)
    if settings.model.head == "frequency" and lacking and not spec.detector_logits:
        raise SggError(f"FREQ in {settings.task} needs a detector's labels, and {spec} have none")


def check_effect(settings: Settings, effect: Effect) -> None:
    if effect.kind != "none" and settings.model.head != "causal":
        raise SggError(f"the effect {effect.kind!r} needs the causal head, which this model lacks")
    relabels = ENCODERS[settings.model.encoder].relabels_given
    if effect.kind == "nie" and settings.task == "predcls" and not relabels:
        _log.warning("NIE is zero when labels are given, so every predicate ties")
