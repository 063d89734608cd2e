"""Runs a model over scenes and turns its outputs into graphs."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sgg_jax.data.batch import Batch, Item, pack
from sgg_jax.data.packing import EMPTY, Shape, plan_batches
from sgg_jax.data.pairs import candidate_pairs
from sgg_jax.data.prefetch import prefetched
from sgg_jax.data.scenes import Example, Examples, FeatureSpec, Scene, ordered_pairs, union_count
from sgg_jax.devices import Devices
from sgg_jax.errors import SggError
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.metrics import KS
from sgg_jax.models.building import Variables
from sgg_jax.models.interface import Outputs, best_label
from sgg_jax.models.layers import with_rounded_kernels
from sgg_jax.settings import Effect


class Reading(NamedTuple):
    """What a model makes of a batch, or of one scene."""

    labels: Int[Array, " objects"]
    object_scores: Float[Array, " objects"]
    triple_scores: Float[Array, "pairs predicates-1"]  # without the background


def read_outputs(outputs: Outputs, batch: Batch) -> Reading:
    """A triple's score is the product of its subject's, predicate's and object's."""
    if outputs.object_logits is None:
        labels, scores = batch.labels, jnp.ones(len(batch.labels))
    else:
        labels = best_label(outputs.object_logits)
        scores = nn.softmax(outputs.object_logits)[:, 1:].max(axis=1)
    pair_scores = scores[batch.subjects] * scores[batch.objects]
    return Reading(labels, scores, pair_scores[:, None] * outputs.predicate_scores[:, 1:])


def to_graph(scene: Scene, reading: Reading, depth: int = max(KS)) -> Graph:
    """Keeps each pair's best predicate and the `depth` best triples: all that a metric reads."""
    scores = np.asarray(reading.triple_scores)
    if not np.isfinite(scores).all():
        raise SggError(f"image {scene.image_id!r}: the model's scores are not finite")
    rest = np.append(scores, np.float32("inf"))  # the cut where `depth` is 0
    cut = max(scores.size - depth, 0)
    kept = scores >= np.partition(rest, cut)[cut]
    kept[np.arange(len(scores)), scores.argmax(axis=1)] = True
    pair, predicate = np.divmod(np.flatnonzero(kept), scores.shape[1])
    subjects, objects = ordered_pairs(len(scene.boxes))[pair].T
    triples = np.column_stack([subjects, predicate + 1, objects])
    return Graph(scene.image_id, scene.boxes, np.asarray(reading.labels), triples, scores[kept])


class Predictor:
    """A model with one effect, compiled once for each batch shape."""

    def __init__(self, model: Any, spec: FeatureSpec, effect: Effect, devices: Devices) -> None:
        self._spec, self._classes, self._devices = spec, model.classes, devices

        def predict(variables: Variables, batch: Batch) -> Reading:
            return read_outputs(model.apply(variables, batch, effect=effect), batch)

        self._predict = devices.map_shards(predict)
        self._round = jax.jit(partial(with_rounded_kernels, precision=model.settings.precision))

    def prepared(self, variables: Variables) -> Variables:
        """The variables on the devices, in the form that is quickest to read many times."""
        return self._round(self._devices.replicate(variables))

    def read(
        self,
        variables: Variables,
        examples: Examples,
        object_counts: Int[np.ndarray, " scenes"],
        batch_size: int,
    ) -> Iterator[tuple[int, Reading]]:
        """Yields every scene's index and reading, in the order of their batches."""
        if not len(object_counts):
            return
        devices = len(self._devices)
        plan = plan_batches(
            object_counts,
            batch_size=-(-min(batch_size, len(object_counts)) // devices) * devices,
            devices=devices,
            groups=devices,
            directed=self._spec.directed,
        )
        variables = self.prepared(variables)

        def load(step: tuple[np.ndarray, Shape]) -> tuple[Batch, Batch]:
            slots, shape = step
            shards = [[_item(i, examples[i]) for i in row if i != EMPTY] for row in slots.tolist()]
            batch = pack(shards, shape, self._spec, self._classes)
            return batch, self._devices.shard(batch)

        # The devices work on one batch while the caller takes the one before.
        running: Iterator[tuple[int, Reading]] = iter(())
        for batch, on_devices in prefetched(load, zip(plan.slots, plan.shapes, strict=True)):
            previous, running = running, _unpacked(batch, self._predict(variables, on_devices))
            yield from previous
        yield from running

    def read_one(self, variables: Variables, example: Example) -> Reading:
        # Rounded up, so that scenes of many sizes share a few compilations.
        objects = -(-max(len(example.scene.boxes), 1) // 16) * 16
        pairs, unions = (union_count(objects, directed) for directed in (True, self._spec.directed))
        shards = [[_item(0, example)], *[[]] * (len(self._devices) - 1)]
        batch = pack(shards, Shape(1, objects, pairs, unions), self._spec, self._classes)
        [(_, reading)] = _unpacked(batch, self._predict(self._devices.replicate(variables), batch))
        return reading


def _item(index: int, example: Example) -> Item:
    return Item(index, example, candidate_pairs(example.scene))


def _unpacked(batch: Batch, packed: Reading) -> Iterator[tuple[int, Reading]]:
    shards = zip(batch.scene_index, batch.object_count, *jax.device_get(packed), strict=True)
    for indices, counts, labels, object_scores, triple_scores in shards:
        objects = pairs = slice(0, 0)
        for index, count in zip(indices.tolist(), counts.tolist(), strict=True):
            objects = slice(objects.stop, objects.stop + count)
            pairs = slice(pairs.stop, pairs.stop + count * (count - 1))
            if index != EMPTY:
                yield index, Reading(labels[objects], object_scores[objects], triple_scores[pairs])
