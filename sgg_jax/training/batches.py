"""The training batches. Each is a function of the seed and its step, so a run resumes exactly."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from sgg_jax._internal.devices import Devices
from sgg_jax.config.schema import Settings
from sgg_jax.data.batch import Batch, Item, pack
from sgg_jax.data.packing import EMPTY, Shape, plan_batches
from sgg_jax.data.pairs import (
    Pairs,
    annotated_pairs,
    assigned_labels,
    assigned_pairs,
    recall_shares,
    sample_pairs,
)
from sgg_jax.data.prefetch import prefetched
from sgg_jax.data.scenes import Example, Scene, ordered_pairs, union_count, union_rows
from sgg_jax.data.store.reading import Split
from sgg_jax.errors import located

_GROUP_SIZE = 8  # the paper's images a device
_Step = tuple[int, np.ndarray, Shape]
_Drawn = tuple[int, Scene, Pairs, np.ndarray | None]


class TrainingBatches:
    """Visits every scene that has a relation once an epoch."""

    def __init__(
        self, split: Split, settings: Settings, devices: Devices, rewarded: bool = False
    ) -> None:
        """With `rewarded`, batches carry what is needed to measure their recall."""
        self._with_shares = rewarded or settings.loss.predicates != "drawn"
        self._split, self._settings, self._devices = split, settings, devices
        self._scenes = np.flatnonzero(split.relation_counts)
        max_pairs: Any = settings.sampling.max_pairs
        if split.detections:
            labels = (assigned_labels(split.scene(i), split.seen(i)) for i in self._scenes.tolist())
            matched = np.array([np.count_nonzero(row) for row in labels])
            max_pairs = np.minimum(union_count(matched, directed=True), max_pairs)
            stored = split.union_counts[self._scenes] * (1 if split.spec.directed else 2)
            max_pairs = np.minimum(stored, max_pairs)
        groups, remainder = divmod(settings.batch_size, _GROUP_SIZE)
        self.plan = plan_batches(
            split.object_counts[self._scenes],
            batch_size=settings.batch_size,
            devices=len(devices),
            groups=1 if remainder else groups,
            directed=split.spec.directed,
            max_pairs=max_pairs,
        )

    def after(self, steps_done: int) -> Generator[Batch, None, None]:
        return prefetched(self._load, self._steps(steps_done))

    def check_finite(self, steps_done: int) -> None:
        """Of the features in the batch that follows that many steps."""
        _, slots, _ = next(self._steps(steps_done))
        with located(f"{self._settings.data}, {self._split.name} split"):
            for index in self._scenes[slots[slots != EMPTY]].tolist():
                self._split[index].check_finite()

    def _steps(self, step: int) -> Iterator[_Step]:
        while step < self._settings.steps:
            epoch, first = divmod(step, len(self.plan.slots))
            plan = self.plan.shuffled(np.random.default_rng([self._settings.seed, 0, epoch]))
            for slots, shape in zip(plan.slots[first:], plan.shapes[first:], strict=True):
                yield step, slots, shape
                step += 1

    def _load(self, job: _Step) -> Batch:
        step, slots, shape = job
        random = np.random.default_rng([self._settings.seed, 1, step])
        # All processes draw for every scene, in sorted order, so that the draws do not depend on
        # which device has which scene. Each then reads the features of its own.
        drawn = {
            slot: self._draw(int(self._scenes[slot]), random)
            for slot in np.sort(slots[slots != EMPTY]).tolist()
        }
        own = self._devices.own(slots).tolist()
        shards = [[self._item(*drawn[slot]) for slot in row if slot != EMPTY] for row in own]
        like = None if any(shards) else self._item(*next(iter(drawn.values())))
        classes = len(self._split.vocabulary.objects) + 1
        return self._devices.shard(pack(shards, shape, self._split.spec, classes, like))

    def _draw(self, index: int, random: np.random.Generator) -> _Drawn:
        split, sampling = self._split, self._settings.sampling
        truth = scene = split.scene(index)
        if split.detections:
            scene = split.seen(index)
            scene = replace(scene, labels=assigned_labels(truth, scene))
        matched = assigned_pairs(truth, scene) if split.detections else annotated_pairs(scene)
        stored, count = split.union_rows(index), len(scene.boxes)
        if stored is not None:
            stored = np.isin(union_rows(ordered_pairs(count), count, split.spec.directed), stored)
        limits = sampling.max_pairs, sampling.max_related
        pairs = sample_pairs(scene, matched, random, *limits, stored)
        sizes = count, len(split.vocabulary.predicates) + 1
        shares = recall_shares(truth, matched, pairs, *sizes) if self._with_shares else None
        return index, scene, pairs, shares

    def _item(self, index: int, scene: Scene, pairs: Pairs, shares: np.ndarray | None) -> Item:
        return Item(index, Example(scene, self._split.features(index)), pairs, shares)
