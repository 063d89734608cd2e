"""Starts a model from another run's weights. Rows that belong to a class are matched by name."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from flax import traverse_util
from jaxtyping import Int

from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.data.statistics import Statistics
from sgg_jax.data.translation import Renumbering
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.features import layout
from sgg_jax.models.assembly import Parts
from sgg_jax.models.interface import DataInfo, Variables
from sgg_jax.models.model import RelationModel
from sgg_jax.models.variables import declarations, variable_shapes
from sgg_jax.runs.folder import RunFolder
from sgg_jax.runs.held_out import TrainingScenes

_log = logging.getLogger(__name__)
_LEAST_SHARE = 0.01  # a bias or two fits any model by chance
Rows = Int[np.ndarray, " rows"]  # for each new row, the old one that it comes from, or -1


class _Axis(NamedTuple):
    """An axis has some rows of its own, and then as many for each object class or predicate."""

    size: int
    per_object: int
    per_predicate: int


class EarlierRun:
    """The run that `init_from` names. Only its arrays are read, so none of its code is run."""

    def __init__(self, name: str) -> None:
        self._folder = RunFolder.named(name)
        with located("init_from"):
            self._record = self._folder.record()
            self._vocabulary = self._folder.vocabulary(self._record)
            self._step = self._folder.progress().best_step
            self.training_scenes = TrainingScenes.of(self._folder, self._record)

    def with_seen_triples(self, statistics: Statistics, vocabulary: Vocabulary) -> Statistics:
        """Adds the triples that this run trained on, so that they do not pass for zero-shot."""
        seen = Renumbering(self._vocabulary, vocabulary).triples(
            self._folder.statistics().seen_triples
        )
        both = np.vstack([statistics.seen_triples, seen[seen.all(axis=1)]])
        return replace(statistics, seen_triples=np.unique(both, axis=0))

    def carry_over(self, fresh: Variables, parts: Parts, model: RelationModel) -> Variables:
        """Returns `fresh` with this run's weights wherever they fit, and logs which do not.

        Tables that start from counts carry over only between the same classes, and running averages
        only if the features are the same too.
        """
        old = traverse_util.flatten_dict(self._folder.variables(self._step))
        new, data, spec = traverse_util.flatten_dict(fresh), model.data, model.data.features
        counted = {path for path, one in declarations(model).items() if one.counted}
        learned = {path for path in new.keys() - counted if path[0] == "params"}
        sparse = data.related_pairs or self._record.config.model.related_pairs
        if same_classes := data.vocabulary == self._vocabulary and not sparse:
            state = new.keys() - learned if spec == self._record.features else counted
            new |= {p: old[p] for p in state & old.keys() if old[p].shape == new[p].shape}
        if not self._record.maps:  # the RoI heads start from the backbone's
            learned = {path for path in learned if path[1] != "roi_head"}

        names, axes = Renumbering(data.vocabulary, self._vocabulary), _class_axes(parts, data)
        carried, unfit = 0, []
        for path in sorted(learned):
            rows = [self._old_rows(axis, names) for axis in axes[path[1:]]]
            if path in old and (shared_rows := self._layout_rows(spec, new[path], old[path])):
                rows[0], new[path][:] = shared_rows, 0
            if path not in old or old[path].shape != tuple(size for _, size in rows):
                unfit.append("/".join(path[1:]))
                continue
            known = [np.flatnonzero(indices >= 0) for indices, _ in rows]
            taken = old[path][np.ix_(*(r[k] for (r, _), k in zip(rows, known, strict=True)))]
            new[path][np.ix_(*known)] = taken
            carried += taken.size
        share = carried / sum(new[path].size for path in learned)
        if share < _LEAST_SHARE:
            raise SggError(
                f"init_from: almost no weight of {self._folder.path} fits this model; use the "
                "config that it trained with"
            )
        self._report(share, names, unfit, same_classes)
        if spec != (before := self._record.features):
            shared = "; the layout's weights carry over" * (spec.has_layout and before.has_layout)
            _log.warning("init_from: it read %s, and this store has %s%s", before, spec, shared)
        return traverse_util.unflatten_dict(new)

    def _layout_rows(
        self, spec: FeatureSpec, new: np.ndarray, old: np.ndarray
    ) -> tuple[Rows, int] | None:
        """For a kernel on features that share only their layout columns, returns those rows.

        Its other rows start at zero, so the model starts by computing what it did.
        """
        before = self._record.features
        if new.ndim != 2 or new.shape[1:] != old.shape[1:] or len(new) == len(old):
            return None
        for key in ("roi_dim", "union_dim") * (spec.has_layout and before.has_layout):
            if (len(new), len(old)) == (getattr(spec, key), getattr(before, key)):
                shared = getattr(layout.SPEC, key)
                rows = np.r_[np.full(len(new) - shared, -1), len(old) - shared : len(old)]
                return rows, len(old)
        return None

    def _old_rows(self, axis: _Axis, names: Renumbering) -> tuple[Rows, int]:
        """Returns where each row of an axis comes from, and the size that the old axis has."""
        each, numbers, old_count = axis.per_object, names.labels, len(self._vocabulary.objects)
        if not each:
            each, numbers = axis.per_predicate, names.predicates
            old_count = len(self._vocabulary.predicates)
        own = axis.size - each * (len(numbers) - 1)
        rows = own + each * (numbers[1:, None] - 1) + np.arange(each)
        rows[numbers[1:] == 0] = -1
        return np.r_[np.arange(own), rows.ravel()], own + each * old_count

    def _report(
        self, share: float, names: Renumbering, unfit: list[str], same_classes: bool
    ) -> None:
        matched = [(np.count_nonzero(n), len(n) - 1) for n in (names.labels, names.predicates)]
        _log.info(
            "starting from step %d of %s: %.0f%% of the weights, with the rows of %d of %d object "
            "classes and %d of %d predicates; tables of counts are %s",
            self._step, self._folder.path, 100 * share, *matched[0], *matched[1],
            "that run's" if same_classes else "the new data's",
        )  # fmt: skip
        if unfit:
            shown = ", ".join(unfit[:8]) + f" and {len(unfit) - 8} more" * (len(unfit) > 8)
            _log.warning("init_from: these are missing there, or of another shape: %s", shown)


def _class_axes(parts: Parts, data: DataInfo) -> dict[tuple[str, ...], list[_Axis]]:
    """Finds each weight's rows for classes, by how its shape grows with one more of each kind."""

    def shapes(objects: int, predicates: int) -> dict[tuple[str, ...], np.ndarray]:
        sizes = data.classes - 1 + objects, data.predicates - 1 + predicates
        numbered = Vocabulary(*(tuple(map(str, range(size))) for size in sizes))
        params = variable_shapes(parts.model(replace(data, vocabulary=numbered, count=None)))[
            "params"
        ]
        leaves = traverse_util.flatten_dict(params)
        return {path: np.array(leaf.shape, int) for path, leaf in leaves.items()}

    plain, objects, predicates = shapes(0, 0), shapes(1, 0), shapes(0, 1)
    return {
        path: list(map(_Axis, shape, objects[path] - shape, predicates[path] - shape, strict=True))
        for path, shape in plain.items()
    }
