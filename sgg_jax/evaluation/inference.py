"""Runs a model over scenes, a packed batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Bool, Float, Int

from sgg_jax._internal.devices import Devices
from sgg_jax.config.schema import Effect
from sgg_jax.data.batch import Batch, Item, pack
from sgg_jax.data.dataset import MAX_BOXES
from sgg_jax.data.packing import EMPTY, Shape, plan_batches
from sgg_jax.data.pairs import candidate_pairs
from sgg_jax.data.prefetch import prefetched
from sgg_jax.data.scenes import Example, Examples, Scene, union_count
from sgg_jax.errors import SggError
from sgg_jax.evaluation.predictions import Prediction
from sgg_jax.models.interface import INTERNALS, Variables
from sgg_jax.models.labelling import Objects, final_objects
from sgg_jax.models.variables import with_rounded_kernels

ROOMS = 16, 40, 80, 160, MAX_BOXES
_IMAGES_PER_DEVICE = 64
# In the widest array of a batch, which sets the memory needed. More would not speed a CPU up.
_NUMBERS_PER_CPU, _NUMBERS_PER_ACCELERATOR = 1 << 24, 1 << 26

# One prediction for each seed, or only one where the model is deterministic.
Predictions = list[Prediction]


class _Packed(NamedTuple):
    objects: Objects
    predicate_scores: Float[Array, "#seeds pairs predicates"]
    entropy: Float[Array, " pairs"] | None
    inputs_finite: Bool[Array, ""]  # a sigmoid can turn an infinite feature into a plausible score


class Predictor:
    """A model with one effect, compiled once for each batch shape and number of seeds."""

    def __init__(self, model: Any, effect: Effect, devices: Devices) -> None:
        self._model, self._spec, self._devices = model, model.data.packed, devices

        def predict(shared: tuple[Variables, Array], batch: Batch) -> _Packed:
            variables, seeds = shared
            outputs = model.apply(variables, batch, effect=effect, seeds=seeds)
            objects = final_objects(model.data, outputs.object_logits, batch)
            features = batch.roi_features, batch.detector_logits, batch.union_features
            finite = jnp.array([jnp.isfinite(rows).all() for rows in features]).all()
            return _Packed(objects, outputs.predicate_scores, outputs.entropy, finite)

        self._predict = devices.map_shards(predict)
        self._predict_one = devices.first().map_shards(predict)
        self._sown = jax.jit(lambda *inputs: model.apply(*inputs, mutable=INTERNALS)[1])
        self._round = jax.jit(partial(with_rounded_kernels, model))

    def prepared(self, variables: Variables) -> Variables:
        """The variables on the devices, in the form that is quickest to read many times."""
        return self._round(self._devices.replicate(variables))

    def read(
        self,
        variables: Variables,
        examples: Examples,
        object_counts: Int[np.ndarray, " scenes"],
        indices: Int[np.ndarray, " scenes"],
        batch_size: int | None = None,
        seeds: Sequence[int] = (0,),
    ) -> Iterator[tuple[int, Predictions]]:
        """Yields the index and predictions of each of `indices`, in the order of their batches."""
        if not len(object_counts):
            return
        devices = len(self._devices)
        batch_size = batch_size or devices * self._images_that_fit(object_counts)
        plan = plan_batches(
            object_counts,
            batch_size=-(-min(batch_size, len(object_counts)) // devices) * devices,
            devices=devices,
            groups=devices,
            directed=self._spec.directed,
        )
        shared = self.prepared(variables), self._devices.replicate(np.array(seeds, np.uint32))

        def load(step: tuple[np.ndarray, Shape]) -> tuple[list[list[Item]], Batch]:
            slots, shape = step
            rows = (indices[row[row != EMPTY]].tolist() for row in slots)
            shards = [[_item(index, examples[index]) for index in row] for row in rows]
            return shards, self._devices.shard(
                pack(shards, shape, self._spec, self._model.data.classes)
            )

        # The devices work on one batch while the caller takes the one before.
        running: Iterator[tuple[int, Predictions]] = iter(())
        for shards, batch in prefetched(load, zip(plan.slots, plan.shapes, strict=True), devices):
            previous, running = running, self._unpacked(shards, self._predict(shared, batch))
            yield from previous
        yield from running

    def predict_each(
        self,
        variables: Variables,
        examples: Iterable[Example],
        seeds: Sequence[int] = (0,),
        rooms: Sequence[int] = ROOMS,
    ) -> Iterator[tuple[Scene, Predictions]]:
        """One scene at a time and on one device, for scenes whose sizes are not known ahead.

        A scene is padded to the first of `rooms` that holds its boxes. Each is compiled once.
        """
        shared = self._devices.first().replicate((variables, np.array(seeds, np.uint32)))
        for example in examples:
            shards, batch = self._alone(example, rooms)
            [(_, predictions)] = self._unpacked(shards, self._predict_one(shared, batch))
            yield example.scene, predictions

    def internals(self, variables: Variables, example: Example) -> dict[str, np.ndarray]:
        """Returns what the model's parts sow, by name. Rows of padding are left out."""
        [[item]], batch = self._alone(example)
        batch = jax.tree.map(itemgetter(0), batch)
        real = {
            len(batch.pair_mask): len(item.pairs.boxes),
            len(batch.labels): len(example.scene.boxes),
        }
        sown = traverse_util.flatten_dict(self._sown(variables, batch).get(INTERNALS, {}))
        found = {path[-1]: np.asarray(values[0]) for path, values in sown.items()}
        return {name: x[: real.get(len(x))] if x.ndim else x for name, x in found.items()}

    def _alone(
        self, example: Example, rooms: Sequence[int] = ROOMS
    ) -> tuple[list[list[Item]], Batch]:
        objects = next(room for room in rooms if room >= len(example.scene.boxes))
        pairs, unions = union_count(objects, True), union_count(objects, self._spec.directed)
        shards, shape = [[_item(0, example)]], Shape(1, objects, pairs, unions)
        return shards, pack(shards, shape, self._spec, self._model.data.classes)

    def _images_that_fit(self, object_counts: Int[np.ndarray, " scenes"]) -> int:
        pairs = max(union_count(object_counts, directed=True).mean(), 1)
        room = _NUMBERS_PER_CPU if self._devices.are_cpus else _NUMBERS_PER_ACCELERATOR
        fit = room / (pairs * self._model.numbers_per_pair())
        if maps := self._model.data.maps:
            fit = min(fit, room / (maps.cells * maps.channels))
        return int(np.clip(fit, 1, _IMAGES_PER_DEVICE))

    def _unpacked(
        self, shards: Sequence[Sequence[Item]], packed: _Packed
    ) -> Iterator[tuple[int, Predictions]]:
        packed = jax.device_get(packed)
        for device, items in enumerate(shards):
            found, scores, entropy, inputs_finite = jax.tree.map(itemgetter(device), packed)
            if not inputs_finite:
                for item in items:
                    item.example.check_finite()
            objects = pairs = slice(0, 0)
            for item in items:
                scene = item.example.scene
                objects = slice(objects.stop, objects.stop + len(scene.boxes))
                pairs = slice(pairs.stop, pairs.stop + len(item.pairs.boxes))
                labels, confidence, boxes = (array[objects] for array in found)
                detected = item.example.features.boxes_per_class is not None
                boxes = boxes / self._spec.scale(scene) if detected else scene.boxes
                finite = np.isfinite(scores[:, pairs]).all() and np.isfinite(confidence).all()
                if not (finite and inputs_finite):
                    raise SggError(f"image {scene.image_id!r}: the model's scores are not finite")
                spread = None if entropy is None else entropy[pairs]
                predictions = [
                    Prediction(scene.image_id, labels, confidence, boxes, of_seed[pairs], spread)
                    for of_seed in scores
                ]
                yield item.scene_index, predictions


def _item(index: int, example: Example) -> Item:
    if example.features.union_rows is not None:
        raise SggError(f"image {example.scene.image_id!r}: has only a sample of its unions")
    return Item(index, example, candidate_pairs(example.scene))
