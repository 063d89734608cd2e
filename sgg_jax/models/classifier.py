"""What every learned model ends with: the predicate classifier, deterministic or behind PUM."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from sgg_jax import pum
from sgg_jax._internal import devices
from sgg_jax.config.schema import NO_EFFECT, PAPER_ENTROPY_FLOOR, Effect, ModelSettings, PumSettings
from sgg_jax.data.batch import Batch
from sgg_jax.losses.cross_entropy import Targets, cross_entropy
from sgg_jax.models import blocks
from sgg_jax.models.interface import INTERNALS, Encoded, Encoder, Outputs
from sgg_jax.models.layers import Dense
from sgg_jax.models.rows import pair_keys

Logits = Float[Array, "pairs predicates"]
Seeds = UInt32[Array, " seeds"]
# From each version's projected features to the logits and the scores.
Decide = Callable[[Sequence[Float[Array, "pairs outputs"]]], tuple[Logits, Logits]]

# Sampling the classifier's outputs pays once the features are this many times wider, and
# until the outputs are so many that their covariance costs more than the samples.
_PROJECT_ABOVE, _MOST_PROJECTED = 4, 256


def mean_cross_entropy(
    logits: Float[Array, "rows classes"], targets: Targets, mask: Bool[Array, " rows"]
) -> Float[Array, ""]:
    """This device's share of the mean over the global batch."""
    return devices.share_of_mean(cross_entropy(logits, targets), mask)


def without_effect(logits_of: Callable[[Float[Array, "pairs outputs"]], Logits]) -> Decide:
    def decide(projected: Sequence[Array]) -> tuple[Logits, Logits]:
        logits = logits_of(projected[0])
        return logits, nn.softmax(logits)

    return decide


def _flat(x: Float[Array, "pairs *nodes width"]) -> Float[Array, "pairs _"]:
    return x.reshape(len(x), -1)


class _Distribution(nn.Module):
    """μ and ln σ², each linear in the feature. Where there are several nodes, they share it."""

    precision: str

    @nn.compact
    def __call__(self, x: Float[Array, "pairs *nodes width"]) -> pum.Gaussian:
        layers = (Dense(x.shape[-1], self.precision, name=name) for name in pum.Gaussian._fields)
        return pum.Gaussian(*(_flat(layer(x)) for layer in layers))


class RelationModel(nn.Module):
    encoder: Encoder
    pum_settings: PumSettings

    @property
    def settings(self) -> ModelSettings:
        return self.encoder.settings

    @property
    def classes(self) -> int:
        return self.encoder.classes

    @property
    def given_labels(self) -> bool:
        return self.encoder.given_labels

    def pair_width(self) -> int:
        """The numbers in one pair's features."""
        raise NotImplementedError

    def width_ratio(self) -> float:
        """That width as a share of the published model's."""
        raise NotImplementedError

    @nn.nowrap
    def numbers_per_pair(self) -> int:
        """Roughly the widest array of an evaluation. A covariance is about eight samples' worth."""
        copies = max(self.pum_settings.samples, 8) if self.pum_settings.enabled else 1
        return copies * self.pair_width()

    @nn.nowrap
    def entropy_floor(self) -> float:
        floor = self.pum_settings.entropy_floor
        return PAPER_ENTROPY_FLOOR * self.width_ratio() if floor is None else floor

    def setup(self) -> None:
        self.distribution = _Distribution(self.settings.precision)

    def __call__(
        self,
        batch: Batch,
        train: bool = False,
        effect: Effect = NO_EFFECT,
        seeds: Seeds | None = None,
    ) -> Outputs:
        encoded, width = self.encoder(batch, train, effect), self.numbers_per_pair()
        whole = train or self.is_mutable_collection(INTERNALS)
        if whole or len(batch.pair_mask) * width <= blocks.MOST_NUMBERS:
            return self.classify_pairs(encoded, batch, train, effect, seeds)
        model, variables = self.unbind()

        def classify(encoded: Encoded, block: Batch) -> Any:
            arguments = encoded, block, False, effect, seeds
            return model.apply(variables, *arguments, method="classify_pairs")

        return blocks.in_blocks(classify, encoded, batch, max(blocks.BLOCK_NUMBERS // width, 1))

    def classify_pairs(
        self, encoded: Encoded, batch: Batch, train: bool, effect: Effect, seeds: Seeds | None
    ) -> Outputs:
        """Runs everything after the encoder. Outside training, no pair depends on another."""
        raise NotImplementedError

    @nn.nowrap
    def classify(
        self,
        encoded: Encoded,
        versions: Sequence[Float[Array, "pairs *nodes width"]],
        layers: Sequence[Dense],
        decide: Decide,
        batch: Batch,
        train: bool,
        seeds: Seeds | None,
    ) -> tuple[Outputs, Float[Array, "pairs outputs"]]:
        """Projects each version of the features by `layers`, side by side, and decides.

        Also returns the first version's projection, which under PUM is that of its mean.
        """

        def project(x: Array) -> Array:
            return jnp.concatenate([layer(x) for layer in layers], axis=-1)

        gaussians = [self.distribution(x) for x in versions] if self.pum_settings.enabled else []
        means = [gaussian.mean for gaussian in gaussians] or [_flat(x) for x in versions]
        projected = [project(mean) for mean in means]
        logits, scores = decide(projected)
        entropy = pum.entropy(gaussians[0]) if gaussians else None
        if gaussians:
            self.sow(INTERNALS, "log_variance", gaussians[0].log_variance)
        outputs = Outputs(logits, scores[None], encoded.factual.logits, entropy)

        if train:
            losses = dict(encoded.losses)
            if gaussians:
                losses["predicate"] = self._uncertain_loss(gaussians[0], project, decide, batch)
            else:
                losses["predicate"] = mean_cross_entropy(logits, batch.predicates, batch.pair_mask)
            if outputs.object_logits is not None:
                losses["object"] = mean_cross_entropy(
                    outputs.object_logits, batch.labels, batch.object_mask
                )
            return outputs._replace(losses=losses), projected[0]
        if not gaussians or not self.pum_settings.samples:
            return outputs, projected[0]

        joint = pum.Gaussian(*map(jnp.stack, zip(*gaussians, strict=True)))
        source: pum.Gaussian | pum.Projected = joint
        finish: Callable[[Array], Array] = project
        count = len(versions) * projected[0].shape[1]
        if count <= _MOST_PROJECTED and joint.noise_width() >= _PROJECT_ABOVE * count:
            kernel = jnp.hstack([layer.rounded_kernel() for layer in layers])
            source, finish = pum.project(joint, kernel, jnp.stack(projected)), lambda x: x

        def probabilities_of(sample: Array) -> Array:
            return decide(list(finish(sample)))[1]

        def predict(seed: Array) -> Logits:
            keys = pair_keys(jax.random.key(seed), batch)
            return pum.predict(keys, source, probabilities_of, self.pum_settings.samples)

        scores = jax.lax.map(predict, jnp.zeros(1, jnp.uint32) if seeds is None else seeds)
        return outputs._replace(predicate_scores=scores), projected[0]

    @nn.nowrap
    def _uncertain_loss(
        self,
        gaussian: pum.Gaussian,
        project: Callable[[Array], Array],
        decide: Decide,
        batch: Batch,
    ) -> Float[Array, ""]:
        losses = pum.uncertainty_aware_loss(
            pair_keys(self.make_rng("dropout"), batch),
            gaussian,
            lambda sample: decide([project(sample)])[0],
            batch.predicates,
            samples=self.pum_settings.training_samples,
            sample_weight=self.pum_settings.sample_weight,
            entropy_weight=self.pum_settings.entropy_weight,
            entropy_floor=self.entropy_floor(),
        )
        return devices.share_of_mean(losses, batch.pair_mask)
