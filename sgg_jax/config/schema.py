"""Every setting, with its type and range. The defaults are the fusion paper's.

Users edit an ml_collections config (see `sgg_jax.config.loading`); the library reads these checked,
frozen copies of it.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from sgg_jax.errors import SggError

Task = Literal["predcls", "sgcls", "sgdet"]
EncoderName = Literal["motifs", "vctree", "transformer", "vtranse", "imp", "kern", "rescagcn"]
EffectKind = Literal["none", "tde", "nie", "te"]
Baseline = Literal["average", "zeros"]
Subtract = Literal["logits", "probabilities"]
Precision = Literal["bfloat16", "float32"]

PAPER_ENTROPY_FLOOR = 200.0

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
PositiveAmount = Annotated[float, Meta(gt=0, le=1e30)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Strength = Annotated[float, Meta(ge=0, le=1)]


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class ModelSettings(_Section, frozen=True):
    encoder: EncoderName = "motifs"
    head: Literal["causal", "own", "mlp", "frequency"] = "causal"
    fusion: str = "sum"
    hidden_dim: Positive = 512
    pair_dim: Positive = 4096
    embed_dim: Positive | None = None  # set to the word vectors' width, where there are any
    word_vectors: str | None = None
    label_embeddings: bool | None = None  # on for layout features, unless given
    dropout: Fraction | None = None  # the encoder's published rate, unless given
    rounds: Positive = 3
    heads: Positive = 8
    head_dim: Positive | None = None
    feedforward_dim: Positive | None = None
    object_layers: Positive = 4
    edge_layers: Positive = 2
    pair_layers: Positive = 2
    pair_dropout: Fraction = 0.1
    pair_geometry: bool = True
    merge_dim: Positive = 2048
    merge_factor: Positive = 4
    merge_blocks: Positive = 2
    count_pairs: Literal["overlapping", "all"] = "overlapping"
    count_smoothing: Amount = 0.0
    count_mixing: Annotated[float, Meta(ge=0, le=0.99)] = 0.0
    related_pairs: Positive | None = None  # set by training, where the tables are sparse
    auxiliary_weight: Amount = 1.0
    precision: Precision = "bfloat16"

    def embed_width(self) -> int:
        return self.embed_dim or min(200, self.hidden_dim)

    def head_width(self) -> int:
        return self.head_dim or self.hidden_dim // self.heads


class PumSettings(_Section, frozen=True):
    enabled: bool = False
    samples: Annotated[int, Meta(ge=0, le=1000)] = 8  # K; with none, the mean is classified
    training_samples: Annotated[int, Meta(ge=1, le=1000)] = 8  # N
    sample_weight: Annotated[float, Meta(ge=0, le=1)] = 0.1  # λ
    entropy_weight: Amount = 1e-4  # α
    # γ. Unless given, the paper's, scaled by the features' width over the published model's.
    entropy_floor: Annotated[float, Meta(ge=-1e30, le=1e30)] | None = None


class LossSettings(_Section, frozen=True):
    predicates: Literal["drawn", "all"] = "drawn"  # of a pair with several annotations
    balance: Strength = 0.0  # at 1, every predicate has the same total weight


class AdjustmentSettings(_Section, frozen=True):
    """Logit adjustment, at evaluation. Training and the choice of a checkpoint never involve it."""

    enabled: bool = False
    strength: Strength | None = None  # chosen on validation data, unless given
    metric: Annotated[str, Meta(pattern=r"^(R|mR|mR_pooled|F)@(20|50|100)$")] = "F@100"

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


class SamplingSettings(_Section, frozen=True):
    max_pairs: Positive = 1024
    max_related: Positive = 256
    flips: bool = False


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
    def of(cls, settings: "Settings", kind: EffectKind | None = None) -> "Effect":
        """Returns the config's effect, or another kind with the config's options."""
        return cls(kind or settings.effect, settings.effect_baseline, settings.effect_subtract)


NO_EFFECT = Effect()


class Settings(_Section, frozen=True):
    data: str = "data/vg150"
    photos: str | None = None  # the store's dataset, if it has moved
    init_from: str | None = None  # a run whose weights this one starts from
    task: Task = "predcls"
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
    validation: ValidationSettings = ValidationSettings()


def flattened(settings: Settings | Mapping[str, Any]) -> dict[str, Any]:
    """Settings by dotted key, such as `model.fusion`."""

    def leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in tree.items():
            if isinstance(value, Mapping):
                yield from leaves(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    return dict(
        leaves(settings if isinstance(settings, Mapping) else msgspec.to_builtins(settings), "")
    )


Section = TypeVar("Section", bound=_Section)


def checked(values: Mapping[str, Any], kind: type[Section]) -> Section:
    """Converts plain values, or text that spells them, and names the key of any that is wrong."""
    try:
        return msgspec.convert(msgspec.to_builtins(values, enc_hook=str), kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, key = str(error).rstrip("`").partition(" - at `$.")
        given = flattened(values)
        if key not in given:
            raise SggError(f"in the config: {error}") from None
        if choices := _choices(kind, key):
            cause = f"choose from {', '.join(choices)}"
        raise SggError(f"{key} cannot be {given[key]!r}: {cause}") from None


def _choices(kind: type, key: str) -> list[str]:
    field: Any = msgspec.inspect.type_info(kind)
    for name in key.split("."):
        field = next(inner.type for inner in field.fields if inner.name == name)
    return [value for t in getattr(field, "types", [field]) for value in getattr(t, "values", ())]
