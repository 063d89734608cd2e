"""Refuses combinations that cannot work, and options that the chosen model would ignore."""

from collections.abc import Iterator

from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.errors import SggError
from sgg_jax.models.fusions import bind_fusion
from sgg_jax.settings import Effect, Settings, flattened

_READ_BY_FREQ = (
    "data",
    "task",
    "seed",
    "steps",
    "batch_size",
    "model.head",
    "model.count_pairs",
    "model.count_smoothing",
)


def check_settings(settings: Settings) -> None:
    if settings.task == "sgdet":
        raise SggError("task 'sgdet' needs stored detections, which no extractor makes yet")
    values, defaults = flattened(settings), flattened(Settings())
    for key, reason in _ignored(settings):
        if values[key] != defaults[key]:
            raise SggError(f"{key} = {values[key]!r} would be ignored: {reason}")


def _ignored(settings: Settings) -> Iterator[tuple[str, str]]:
    if settings.model.head == "frequency":
        for key in flattened(settings):
            if key not in _READ_BY_FREQ:
                yield key, "FREQ is a table of counts, with no network, training or effect"
        return
    for name in bind_fusion(settings.model).unused_settings:
        yield f"model.{name}", f"the fusion {settings.model.fusion!r} does not take it"
    if settings.optimizer.name != "adamw":
        yield "optimizer.epsilon", "only AdamW reads it"
    if settings.optimizer.schedule != "plateau":
        for name in ("patience", "threshold", "decay", "max_decays"):
            yield f"optimizer.{name}", "only the plateau schedule reads it"
    if settings.effect == "none" and settings.validation.effect in (None, "none"):
        yield from ((f"effect_{part}", "the effect is 'none'") for part in ("baseline", "subtract"))
    if settings.task == "predcls":
        yield "model.dropout", "only the label decoder has dropout, and PredCls does not run it"


def check_features(settings: Settings, spec: FeatureSpec) -> None:
    if (
        settings.model.head == "frequency"
        and settings.task != "predcls"
        and not spec.detector_logits
    ):
        raise SggError(
            f"FREQ in {settings.task} takes its labels from a detector, "
            f"and {spec.extractor} features have none"
        )


def check_effect(settings: Settings, effect: Effect) -> None:
    if effect.kind != "none" and settings.model.head != "causal":
        raise SggError(f"the effect {effect.kind!r} needs the causal head, which this model lacks")
