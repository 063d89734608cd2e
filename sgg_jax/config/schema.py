"""The settings that every model has, with their types and ranges.

Users edit an ml_collections config, and the library reads these checked, frozen copies of it.
Each part of a model declares its own settings: see `sgg_jax.config.options`.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from sgg_jax.errors import SggError

Task = Literal["predcls", "sgcls", "sgdet"]
EffectKind = Literal["none", "tde", "nie", "te"]
Baseline = Literal["average", "zeros"]
Subtract = Literal["logits", "probabilities"]
ProtocolName = Literal["visual-genome", "open-images"]
Precision = Literal["bfloat16", "float32"]

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
PositiveAmount = Annotated[float, Meta(gt=0, le=1e30)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Strength = Annotated[float, Meta(ge=0, le=1)]


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _WithOptions(_Section, frozen=True, kw_only=True):
    """A section that also holds its parts' own settings, which read as attributes."""

    options: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in self.options:
            raise AttributeError(f"no part has the setting {name!r}")
        return self.options[name]


class ModelSettings(_WithOptions, frozen=True):
    roi_head: str = "own"  # only with `finetune`
    encoder: str = "motifs"
    head: str = "causal"
    classifier: str = "own"
    fusion: str = "sum"
    precision: Precision = "bfloat16"
    word_vectors: str | None = None
    text_labels: bool = False  # whether labels enter as OWL-ViT's embeddings of their names
    count_pairs: Literal["overlapping", "all"] = "overlapping"
    # Who labels the boxes in SGCls and SGDet. Unless given, training chooses by the features.
    labels: Literal["model", "detector"] | None = None
    related_pairs: Positive | None = None  # set by training, where the tables are sparse


class PumSettings(_Section, frozen=True):
    enabled: bool = False
    samples: Annotated[int, Meta(ge=0, le=1000)] = 8  # K; with none, the mean is classified
    training_samples: Annotated[int, Meta(ge=1, le=1000)] = 8  # N
    sample_weight: Annotated[float, Meta(ge=0, le=1)] = 0.1  # λ
    entropy_weight: Amount = 1e-4  # α
    # γ. Unless given, the paper's, scaled by the features' width over the published model's.
    entropy_floor: Annotated[float, Meta(ge=-1e30, le=1e30)] | None = None


class LossSettings(_WithOptions, frozen=True):
    name: str = "cross_entropy"
    predicates: Literal["drawn", "all"] = "drawn"  # of a pair with several annotations
    balance: Strength = 0.0  # at 1, every predicate has the same total weight


class AdjustmentSettings(_Section, frozen=True):
    """Logit adjustment, at evaluation. Training and the choice of a checkpoint never involve it."""

    enabled: bool = False
    strength: Strength | None = None  # chosen on validation data, unless given
    metric: Annotated[str, Meta(pattern=r"^(R|mR|mR_pooled|F)@(20|50|100)$")] = "F@100"
    # If set, a scene with more boxes than this is adjusted more, and one with fewer less.
    usual_boxes: Positive | None = None

    def is_chosen(self) -> bool:
        return self.enabled and self.strength is None


class ReinforcementSettings(_Section, frozen=True):
    """VCTree's second stage, which trains the tree's scorer on recall."""

    steps: Count = 0
    batch_size: Positive = 1
    rollouts: Positive = 5
    rate_per_image: PositiveAmount = 1e-4


class OptimizerSettings(_Section, frozen=True):
    name: Literal["sgd", "adamw"] = "sgd"
    rate_per_image: PositiveAmount = 0.01  # the learning rate is this times the batch size
    momentum: Fraction = 0.9
    epsilon: PositiveAmount = 1e-8
    weight_decay: Amount = 1e-4
    clip_norm: PositiveAmount = 5.0
    warmup_steps: Count = 500
    schedule: Literal["plateau", "cosine", "milestones", "constant"] = "plateau"
    milestones: tuple[Positive, ...] = ()
    patience: Positive = 2
    threshold: Amount = 0.1  # in points of the validation metric
    decay: Annotated[float, Meta(gt=0, le=1)] = 0.1
    max_decays: Positive = 3


class SamplingSettings(_WithOptions, frozen=True):
    name: str = "every_scene"
    max_pairs: Positive = 1024
    max_related: Positive = 256
    flips: bool = False


class SgdetSettings(_Section, frozen=True):
    """The rules in which the papers' two lineages differ. The defaults are the fusion paper's."""

    pairs: Literal["all", "overlapping"] = "all"
    matches: Positive = 4  # the most pairs of detections that a relation trains
    max_pairs: Positive | None = None  # these two replace those of `sampling`
    max_related: Positive | None = None
    nms: Literal["late", "per_class"] = "late"
    nms_overlap: Annotated[float, Meta(gt=0, le=1)] = 0.5


class ValidationSettings(_Section, frozen=True):
    every: Positive = 2000
    metric: Annotated[str, Meta(pattern=r"^(R|ngR|mR|ngmR|mR_pooled|A|F)@(20|50|100)$")] = "R@100"
    effect: EffectKind | None = None  # the config's own effect, unless given


class Effect(_Section, frozen=True):
    """What is subtracted from a prediction at evaluation. Training never involves it."""

    kind: EffectKind = "none"
    baseline: Baseline = "average"
    subtract: Subtract = "logits"

    @classmethod
    def of(cls, settings: Settings, kind: EffectKind | None = None) -> Effect:
        """Returns the config's effect, or another kind with the config's options."""
        return cls(kind or settings.effect, settings.effect_baseline, settings.effect_subtract)


NO_EFFECT = Effect()


class Settings(_Section, frozen=True):
    data: str = "data/vg150"
    photos: str | None = None  # the store's dataset, if it has moved
    init_from: str | None = None  # a run whose weights this one starts from
    task: Task = "predcls"
    finetune: Literal["none", "heads"] = "none"
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    steps: Positive = 50_000
    batch_size: Positive = 64
    effect: EffectKind = "none"
    effect_baseline: Baseline = "average"
    effect_subtract: Subtract = "logits"
    adjustment: AdjustmentSettings = AdjustmentSettings()
    model: ModelSettings = ModelSettings()
    loss: LossSettings = LossSettings()
    pum: PumSettings = PumSettings()
    reinforcement: ReinforcementSettings = ReinforcementSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    sampling: SamplingSettings = SamplingSettings()
    sgdet: SgdetSettings = SgdetSettings()
    validation: ValidationSettings = ValidationSettings()


OPEN_SECTIONS = {"model": ModelSettings, "loss": LossSettings, "sampling": SamplingSettings}


def as_written(settings: Settings) -> dict[str, Any]:
    """Returns nested dictionaries as in a config, with the parts' settings beside the others."""
    values = msgspec.to_builtins(settings)
    for section in OPEN_SECTIONS:
        values[section] |= values[section].pop("options")
    return values


def with_options_apart(values: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `as_written`, so that msgspec can convert the result to `Settings`."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

    values = dict(values)
    for section, kind in OPEN_SECTIONS.items():
        if isinstance(given := values.get(section), Mapping):
            fixed = set(kind.__struct_fields__) - {"options"}
            options = {key: frozen(value) for key, value in given.items() if key not in fixed}
            values[section] = {key: given[key] for key in fixed & set(given)} | {"options": options}
    return values


def flattened(settings: Settings | Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings by dotted key, such as `model.fusion`."""

    def leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in tree.items():
            if isinstance(value, Mapping):
                yield from leaves(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    return dict(leaves(settings if isinstance(settings, Mapping) else as_written(settings), ""))


def replaced(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Returns the settings with new values for some dotted keys."""
    values = as_written(settings)
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        (values[section] if section else values)[name] = value
    return checked(values, Settings)


def checked[Section: _Section](values: Mapping[str, Any], kind: type[Section]) -> Section:
    """Converts plain values, or text that spells them, and names the key of any that is wrong."""
    try:
        plain = with_options_apart(msgspec.to_builtins(values, enc_hook=str))
        return msgspec.convert(plain, kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, key = str(error).rstrip("`").partition(" - at `$.")
        given = flattened(values)
        if key not in given:
            raise SggError(f"in the config: {error}") from None
        field: Any = msgspec.inspect.type_info(kind)
        for name in key.split("."):
            field = next(inner.type for inner in field.fields if inner.name == name)
        raise wrong_value(key, given[key], field, cause) from None


def wrong_value(key: str, value: object, kind: msgspec.inspect.Type, cause: str) -> SggError:
    """Returns the error for a setting. It lists the choices, if the type has any."""
    choices = [str(v) for t in getattr(kind, "types", [kind]) for v in getattr(t, "values", ())]
    cause = f"choose from {', '.join(choices)}" if choices else cause
    return SggError(f"{key} cannot be {value!r}: {cause}")
