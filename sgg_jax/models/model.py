"""The relation model: any RoI heads, an encoder, a pair head, and a classifier under any PUM."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from sgg_jax import pum
from sgg_jax.config.options import takes
from sgg_jax.config.schema import NO_EFFECT, Effect, PumSettings
from sgg_jax.data.batch import Batch
from sgg_jax.models import blocks
from sgg_jax.models.calling import call, check_shape, repeatable
from sgg_jax.models.interface import INTERNALS, DataInfo, Encoded, Logits, Outputs, PairFeatures
from sgg_jax.models.labelling import predicted_labels
from sgg_jax.models.layers import Dense, RunningAverage
from sgg_jax.models.rows import pair_keys, shared_key
from sgg_jax.ops.boxes import iou

Seeds = UInt32[Array, " seeds"]
_PAPER_WIDTH = 4096  # of a pair's features
# Sampling the classifier's outputs pays once the features are this many times wider, and
# until the outputs are so many that their covariance costs more than the samples.
_PROJECT_ABOVE, _MOST_PROJECTED = 4, 256


def _flat(x: Float[Array, "pairs *nodes width"]) -> Float[Array, "pairs _"]:
    return x.reshape(len(x), -1)


def _in_float32(batch: Batch) -> Batch:
    names = "roi_features", "detector_logits", "union_features"
    batch = jax.tree.map(jnp.asarray, batch)
    return batch._replace(**{name: getattr(batch, name).astype(jnp.float32) for name in names})


class _Distribution(nn.Module):
    """μ and ln σ², each linear in the feature. Where there are several nodes, they share it."""

    precision: str

    @nn.compact
    def __call__(self, x: Float[Array, "pairs *nodes width"]) -> pum.Gaussian:
        layers = (Dense(x.shape[-1], self.precision, name=name) for name in pum.Gaussian._fields)
        return pum.Gaussian(*(_flat(layer(x)) for layer in layers))


class RelationModel(nn.Module):
    data: DataInfo
    encoder: nn.Module
    head: nn.Module
    classifier: nn.Module
    pum_settings: PumSettings = PumSettings()
    precision: str = "float32"
    roi_head: nn.Module | None = None

    @nn.nowrap
    def numbers_per_pair(self) -> int:
        """Roughly the widest array of an evaluation. A covariance is about eight samples' worth."""
        copies = max(self.pum_settings.samples, 8) if self.pum_settings.enabled else 1
        return copies * getattr(self.head, "pair_width", _PAPER_WIDTH)

    def setup(self) -> None:
        self.distribution = _Distribution(self.precision)
        self.object_logits = Dense(self.data.classes, self.precision, "kaiming")

    def __call__(
        self,
        batch: Batch,
        train: bool = False,
        effect: Effect = NO_EFFECT,
        seeds: Seeds | None = None,
    ) -> Outputs:
        """Returns the logits and scores of the batch's pairs.

        Args:
            batch: From `run.batch`.
            train: Needs `rngs={"dropout": key}`, and every collection but "params" to be mutable.
            effect: What to subtract from the prediction, outside training.
            seeds: Under PUM, there is one row of `predicate_scores` for each seed.
        """
        data, batch = self.data, jax.tree.map(jnp.asarray, batch)
        if not train and data.task != "predcls":  # so that no part can read the answer
            batch = batch._replace(labels=jnp.zeros_like(batch.labels))
        logits = batch.detector_logits.astype(jnp.float32)
        if data.detector_labels:
            guessed = predicted_labels(data, logits, batch, train)
            batch = batch._replace(labels=jnp.where(batch.labels > 0, batch.labels, guessed))
        overlapping_only = not train and data.sgdet.pairs == "overlapping"
        if overlapping_only:
            overlap = iou(batch.boxes[batch.subjects], batch.boxes[batch.objects])
            batch = batch._replace(pair_mask=batch.pair_mask & (overlap > 0))

        outputs = self._relate(self._with_own_features(batch, train), train, effect, seeds)
        if overlapping_only:
            unrelated = nn.one_hot(0, data.predicates)
            scores = jnp.where(batch.pair_mask[:, None], outputs.predicate_scores, unrelated)
            outputs = outputs._replace(predicate_scores=scores)
        if data.detector_labels and not train:
            outputs = outputs._replace(object_logits=logits)
        return outputs

    @nn.nowrap
    def _with_own_features(self, batch: Batch, train: bool) -> Batch:
        """Returns the batch with the features of the model's RoI heads, if it has any."""
        if self.roi_head is None:
            return batch
        (roi, union), pairs = call(self.roi_head, batch, train=train), len(batch.pair_mask)
        check_shape("RoI head", roi, objects=len(batch.labels), width=None)
        check_shape("RoI head", union, pairs=pairs, width=None)
        rows = jnp.arange(pairs)
        return batch._replace(roi_features=roi, union_features=union, union_index=rows, maps=None)

    @nn.nowrap
    def _relate(self, batch: Batch, train: bool, effect: Effect, seeds: Seeds | None) -> Outputs:
        encoded, width = self._encode(_in_float32(batch), train, effect), self.numbers_per_pair()
        # Only a head that gives its width promises that no pair depends on another.
        whole = train or self.is_mutable_collection(INTERNALS) or self.is_initializing()
        whole |= not hasattr(self.head, "pair_width")
        if whole or len(batch.pair_mask) * width <= blocks.MOST_NUMBERS:
            return self.classify_pairs(encoded, batch, train, effect, seeds)
        model, variables = self.unbind()

        def classify(encoded: Encoded, block: Batch) -> Any:
            arguments = encoded, block, False, effect, seeds
            return model.apply(variables, *arguments, method="classify_pairs")

        return blocks.in_blocks(classify, encoded, batch, max(blocks.BLOCK_NUMBERS // width, 1))

    @nn.compact
    def _encode(self, batch: Batch, train: bool, effect: Effect) -> Encoded:
        """An encoder with no counterfactual of its own is run again, on the average RoI feature."""
        has_effects = takes(self.head, "effect")

        def encode(batch: Batch) -> Encoded:
            found = call(self.encoder, batch, train=train, effect=effect if has_effects else None)
            context = found.context if isinstance(found, Encoded) else found
            check_shape("encoder", context, objects=len(batch.labels), width=None)
            if isinstance(found, Encoded):
                return found
            if self.data.given_labels:
                return Encoded(context, batch.labels)
            logits = self.object_logits(context)
            return Encoded(context, predicted_labels(self.data, logits, batch, train), logits)

        encoded = encode(batch)
        if not has_effects or takes(self.encoder, "effect"):
            return encoded
        running = RunningAverage(batch.roi_features.shape[1:], name="roi_average")
        if train:
            running.update([batch.roi_features], batch.object_mask)
        average = jnp.broadcast_to(running.row(effect.baseline)[0], batch.roi_features.shape)
        if effect.kind == "none":
            return encoded
        return encoded._replace(counterfactual=encode(batch._replace(roi_features=average)))

    def classify_pairs(
        self, encoded: Encoded, batch: Batch, train: bool, effect: Effect, seeds: Seeds | None
    ) -> Outputs:
        """Runs everything after the encoder."""
        batch, settings, count = _in_float32(batch), self.pum_settings, len(batch.pair_mask)
        pairs = call(self.head, encoded, batch, train=train, effect=effect)
        if not isinstance(pairs, PairFeatures):
            check_shape("head", pairs, pairs=count, width=None)
            pairs = PairFeatures(pairs)
        start = {"initializer": pairs.initializer, "has_bias": pairs.has_bias}
        classify = repeatable(self.classifier, batch=batch, train=train, **start)

        def project(x: Array) -> Array:
            logits = classify(x)
            check_shape("classifier", logits, pairs=count, predicates=self.data.predicates)
            return jnp.concatenate([logits, *(layer(x) for layer in pairs.projections)], axis=-1)

        def decide(*projected: Array) -> tuple[Logits, Logits]:
            if pairs.decide:
                return pairs.decide(*projected)
            logits = pairs.finish(projected[0])
            return logits, nn.softmax(logits)

        versions = [x for x in (pairs.features, pairs.counterfactual) if x is not None]
        gaussians = [self.distribution(x) for x in versions] if settings.enabled else []
        means = [gaussian.mean for gaussian in gaussians] or [_flat(x) for x in versions]
        projected = [project(mean) for mean in means]
        logits, scores = decide(*projected)
        outputs, auxiliary = Outputs(logits, scores[None], encoded.logits), {}
        if train or self.is_mutable_collection(INTERNALS):
            auxiliary = {"context": encoded.context, "features": means[0], **encoded.auxiliary}
            auxiliary |= pairs.auxiliary(projected[0])
        if gaussians:
            self.sow(INTERNALS, "log_variance", gaussians[0].log_variance)
            outputs = outputs._replace(entropy=pum.entropy(gaussians[0]))
        if gaussians and train:
            auxiliary["sampled_logits"] = pum.sampled_logits(
                pair_keys(shared_key(self), batch),
                gaussians[0],
                lambda sample: decide(project(sample))[0],
                settings.training_samples,
            )
            published = getattr(self.head, "published_width", _PAPER_WIDTH)
            auxiliary["relative_width"] = pairs.features.shape[-1] / published
        elif gaussians and settings.samples:
            layers = self.classifier, *pairs.projections
            source, finish = _cheapest_source(gaussians, projected, layers, project)

            def predict(seed: Array) -> Logits:
                keys = pair_keys(jax.random.key(seed), batch)
                return pum.predict(keys, source, lambda z: decide(*finish(z))[1], settings.samples)

            scores = jax.lax.map(predict, jnp.zeros(1, jnp.uint32) if seeds is None else seeds)
            outputs = outputs._replace(predicate_scores=scores)
        return outputs._replace(auxiliary=auxiliary) if train else outputs


def _cheapest_source(
    gaussians: Sequence[pum.Gaussian],
    projected: Sequence[Array],
    layers: Sequence[nn.Module],
    project: Callable[[Array], Array],
) -> tuple[pum.Gaussian | pum.Projected, Callable[[Array], Sequence[Array]]]:
    """Returns what to sample, and a function from a sample to each version's outputs.

    If the layers are affine, their outputs are Gaussian too, and may be far fewer to sample.
    """
    joint = pum.Gaussian(*map(jnp.stack, zip(*gaussians, strict=True)))
    count = len(projected) * projected[0].shape[1]
    pays = count <= _MOST_PROJECTED and joint.noise_width() >= _PROJECT_ABOVE * count
    if pays and all(hasattr(layer, "affine_kernel") for layer in layers):
        kernel = jnp.hstack([layer.affine_kernel() for layer in layers])
        return pum.project(joint, kernel, jnp.stack(projected)), list
    return joint, lambda sample: [project(version) for version in sample]
