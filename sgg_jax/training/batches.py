"""The training batches. Each is a function of the seed and its step, so a run resumes exactly."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sgg_jax._internal.devices import Devices
from sgg_jax.config.plugins import naming_users_lines
from sgg_jax.config.schema import Settings
from sgg_jax.data.batch import Batch, Item, pack
from sgg_jax.data.packing import EMPTY, Plan, Shape, plan_batches
from sgg_jax.data.pairs import (
    Pairs,
    annotated_pairs,
    assigned_labels,
    assigned_pairs,
    overlapping,
    recall_shares,
    sample_pairs,
)
from sgg_jax.data.prefetch import prefetched
from sgg_jax.data.resampling import Visits
from sgg_jax.data.scenes import (
    Example,
    Features,
    Scene,
    ordered_pairs,
    pair_rows,
    union_count,
    union_rows,
)
from sgg_jax.data.store.reading import Split
from sgg_jax.errors import SggError, located
from sgg_jax.features.stored_photos import SplitWithMaps
from sgg_jax.training.sides import NO_FLIP, FlipTargets

_GROUP_SIZE = 8  # the paper's images a device
Sampler = Callable[[Sequence[Scene], np.random.Generator], Sequence[int] | Visits]
_Step = tuple[int, Visits, np.ndarray, Shape]  # with the epoch's scenes, and the slots
_Drawn = tuple[int, Scene, Pairs, np.ndarray | None]


class TrainingBatches:
    """Each epoch, the sampler draws from the scenes that have a relation."""

    def __init__(
        self,
        split: Split,
        settings: Settings,
        sampler: Sampler,
        devices: Devices,
        rewarded: bool = False,
    ) -> None:
        """With `rewarded`, batches carry what is needed to measure their recall."""
        self._with_shares = rewarded or settings.loss.predicates != "drawn"
        self._split, self._settings, self._devices = split, settings, devices
        sampling, rules = settings.sampling, settings.sgdet
        self._limits = (
            rules.max_pairs or sampling.max_pairs,
            rules.max_related or sampling.max_related,
        )
        related = [(i, self._truth(i)) for i in np.flatnonzero(split.relation_counts).tolist()]
        self._indices = np.array([index for index, scene in related if len(scene.relations)], int)
        if not len(self._indices):
            raise SggError("sgdet.pairs is 'overlapping', but no training relation's boxes overlap")
        self._sampler, self._scenes = sampler, [s for _, s in related if len(s.relations)]
        self._max_pairs = np.full(len(split), self._limits[0])
        if split.detections:
            labels = (
                assigned_labels(split.scene(i), split.seen(i)) for i in self._indices.tolist()
            )
            matched = union_count(
                np.array([np.count_nonzero(row) for row in labels]), directed=True
            )
            stored = split.union_counts[self._indices] * (1 if split.spec.directed else 2)
            self._max_pairs[self._indices] = np.minimum(matched, stored).clip(
                max=self._max_pairs[0]
            )
        self._first = self._epoch(0).scenes
        self.plan = self._planned(self._first)

    def _truth(self, index: int) -> Scene:
        """Returns a scene with the relations that training uses."""
        scene = self._split.scene(index)
        if self._settings.sgdet.pairs == "all":
            return scene
        return replace(
            scene, relations=scene.relations[overlapping(scene, scene.relations[:, ::2])]
        )

    def _epoch(self, number: int) -> Visits:
        """Returns the split's scenes that an epoch visits, in order of their index."""
        random = np.random.default_rng([self._settings.seed, 2, number])
        with naming_users_lines():
            found = self._sampler(self._scenes, random)
        drawn, left_out = found if isinstance(found, Visits) else (found, ())
        drawn, count = np.asarray(drawn), len(self._scenes)
        is_list = drawn.ndim == 1 and drawn.size and drawn.dtype.kind in "iu"
        if not (is_list and drawn.min() >= 0 and drawn.max() < count):
            raise SggError(
                f"the sampler must return one or more indices of scenes, from 0 to {count - 1}, "
                f"but gave {np.array2string(drawn, threshold=6)}"
            )
        needed = [(len(self._scenes[index].relations),) for index in drawn] if len(left_out) else []
        if list(map(np.shape, left_out)) != needed:
            raise SggError("the sampler's `left_out` must have a flag for each visit's relations")
        order = np.argsort(drawn, stable=True)
        masks = [np.asarray(left_out[visit], bool) for visit in order] if needed else []
        return Visits(self._indices[drawn[order]], masks)

    def _planned(self, scenes: np.ndarray, shapes: Sequence[Shape] = ()) -> Plan:
        groups, remainder = divmod(self._settings.batch_size, _GROUP_SIZE)
        return plan_batches(
            self._split.object_counts[scenes],
            batch_size=self._settings.batch_size,
            devices=len(self._devices),
            groups=1 if remainder else groups,
            directed=self._split.spec.directed,
            max_pairs=self._max_pairs[scenes],
            compiled=shapes,
        )

    def after(self, steps_done: int) -> Generator[Batch]:
        return prefetched(self._load, self._steps(steps_done))

    def check_finite(self, steps_done: int) -> None:
        """Of the features in the batch that follows that many steps."""
        _, (scenes, _), slots, _ = next(self._steps(steps_done))
        with located(f"{self._settings.data}, {self._split.name} split"):
            for index in scenes[slots[slots != EMPTY]].tolist():
                self._split[index].check_finite()

    def _steps(self, first: int) -> Iterator[_Step]:
        start, epoch, settings = 0, 0, self._settings
        while start < settings.steps:
            scenes, _ = visits = self._epoch(epoch)
            steps = range(start, start - (-len(scenes) // settings.batch_size))
            if first < steps.stop:
                same = np.array_equal(scenes, self._first)
                plan = self.plan if same else self._planned(scenes, self.plan.shapes)
                plan = plan.shuffled(np.random.default_rng([settings.seed, 0, epoch]))
                for step, slots, shape in zip(steps, plan.slots, plan.shapes, strict=True):
                    if step >= first:
                        yield step, visits, slots, shape
            start, epoch = steps.stop, epoch + 1

    def _load(self, job: _Step) -> Batch:
        step, (scenes, left_out), slots, shape = job
        random = np.random.default_rng([self._settings.seed, 1, step])
        # All processes draw for every scene, in sorted order, so that the draws do not depend on
        # which device has which scene. Each then reads the features of its own.
        drawn = {
            slot: self._draw(int(scenes[slot]), random, left_out[slot] if left_out else None)
            for slot in np.sort(slots[slots != EMPTY]).tolist()
        }
        own = self._devices.own(slots).tolist()
        rows = [[drawn[slot] for slot in row if slot != EMPTY] for row in own]
        wanted = [one for row in rows for one in row] or [next(iter(drawn.values()))]
        items = [
            Item(index, Example(scene, features), pairs, shares)
            for (index, scene, pairs, shares), features in zip(
                wanted, self._features([one[0] for one in wanted], step), strict=True
            )
        ]
        remaining, like = iter(items), items[0]
        shards = [[next(remaining) for _ in row] for row in rows]
        classes = len(self._split.vocabulary.objects) + 1
        return self._devices.shard(pack(shards, shape, self._split.spec, classes, like))

    def _draw(self, index: int, random: np.random.Generator, left_out: np.ndarray | None) -> _Drawn:
        split, rules = self._split, self._settings.sgdet
        truth = scene = self._truth(index)
        if split.detections:
            scene = split.seen(index)
            scene = replace(scene, labels=assigned_labels(truth, scene))
        matched = assigned_pairs(truth, scene) if split.detections else annotated_pairs(scene)
        stored, count = split.union_rows(index), len(scene.boxes)
        if stored is not None:
            stored = np.isin(union_rows(ordered_pairs(count), count, split.spec.directed), stored)
        if rules.pairs == "overlapping":
            near = overlapping(scene, ordered_pairs(count))
            near[pair_rows(matched.pairs.boxes, count)] = True
            stored = near if stored is None else stored & near
        if left_out is not None:  # a pair that loses all its relations does not become unrelated
            rows, kept = pair_rows(matched.pairs.boxes, count), ~left_out[matched.relation]
            matched, present = matched.only(kept), np.ones(count * (count - 1), bool)
            present[np.setdiff1d(rows, rows[kept])] = False
            stored = present if stored is None else stored & present
        pairs = sample_pairs(scene, matched, random, *self._limits, stored, rules.matches)
        sizes = count, len(split.vocabulary.predicates) + 1
        shares = recall_shares(truth, matched, pairs, *sizes) if self._with_shares else None
        return index, scene, pairs, shares

    def _features(self, indices: Sequence[int], step: int) -> list[Features]:
        return list(map(self._split.features, indices))


class MapBatches(TrainingBatches):
    """Batches with the backbone's maps. With `flips`, half of the photos are flipped first."""

    def __init__(self, split: SplitWithMaps, flips: FlipTargets | None, *options: Any) -> None:
        if flips or split.maps is None:
            split.photos.check_photos(split)
        self._with_maps, self._flips = split, flips
        super().__init__(split, *options)

    def _features(self, indices: Sequence[int], step: int) -> list[Features]:
        return self._with_maps.features_of([(i, self._is_flipped(i, step)) for i in indices])

    def _is_flipped(self, index: int, step: int) -> bool:
        if self._flips is None:
            return False
        scene, (labels, predicates) = self._split.scene(index), self._flips
        one_sided = NO_FLIP in labels[scene.labels] or NO_FLIP in predicates[scene.relations[:, 1]]
        coin = np.random.default_rng([self._settings.seed, 3, step, index]).random() < 0.5
        return coin and not one_sided
