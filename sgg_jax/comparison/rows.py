"""Scores one model under all its seeds: its rows, or its trial in a sweep."""

import logging
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from sgg_jax.comparison.bootstrap import THIRDS, mean_over_runs, resampled_recalls
from sgg_jax.comparison.entries import Entry, PredictionsFile
from sgg_jax.comparison.results import Row, Trained, Trial
from sgg_jax.comparison.scoring import Test, scored
from sgg_jax.data.store.reading import Split
from sgg_jax.errors import SggError
from sgg_jax.evaluation.metrics import Evaluation
from sgg_jax.runs.folder import RunFolder
from sgg_jax.runs.loading import load_run
from sgg_jax.runs.run import Run
from sgg_jax.training.starting import train

_log = logging.getLogger(__name__)


class _Scored(NamedTuple):
    evaluation: Evaluation
    strength: float = 0.0


class Scorer:
    """Scores the models of one task on the same scenes, and keeps the scores in `folder`."""

    def __init__(self, test: Test, scenes: Split, folder: Path, trust_code: bool) -> None:
        self.test, self.scenes, self._folder, self._trust_code = test, scenes, folder, trust_code
        self._counts: np.ndarray | None = None  # the first run's, which tell common from rare

    def rows(self, entry: Entry, effects: Sequence[str], adjust: bool) -> list[Row]:
        """Returns a row for each effect, and another for each that is adjusted."""
        variants: dict[tuple[str, bool], list[_Scored]] = {}
        trained = []
        for run in self._runs(entry):
            entry.parts = run.parts
            trained.append(_described(run))
            if self._counts is None:
                self._counts = _training_counts(run, self.scenes)
            for effect in effects:
                for is_adjusted, variant in self._variants(run, effect, adjust).items():
                    evaluation = scored(variant, effect, self.test, self._folder)
                    found = variants.setdefault((effect, is_adjusted), [])
                    found.append(_Scored(evaluation, variant.strength()))
        return [self._row(entry, found, *key, trained) for key, found in variants.items()]

    def file_row(self, file: PredictionsFile, evaluation: Evaluation) -> Row:
        return self._row(file, [_Scored(evaluation)], "none", False, [])

    def trial(self, entry: Entry, metric: str, adjust: bool) -> Trial:
        """Scores each seed on validation data, with its own effect and any adjustment."""
        test, scores = self.test._replace(data=None, split="val", samples=1), []
        for run in self._runs(entry):
            *_, last = self._variants(run, effect := run.config.effect, adjust, test).values()
            evaluation = scored(last, effect, test, self._folder)
            thirds = _thirds(_training_counts(run, self.scenes))
            found = resampled_recalls(evaluation, test.protocol, thirds, 0).metrics
            if metric not in found:
                raise SggError(f"{run.path}: has no {metric} on validation data to be ranked by")
            scores.append(float(found[metric][0]))
        return Trial(entry.name, entry.task, entry.point, metric, scores)

    def _runs(self, entry: Entry) -> Iterator[Run]:
        """Trains or loads each seed's run."""
        codes = []
        for path, job in entry.runs.items():
            _log.info("%s: %s", entry.name, path)
            run = train(job.config(), path) if job else load_run(path, trust_code=self._trust_code)
            codes.append(RunFolder(path).code(run.training_scenes.record))
            if edited := codes[0].changed_in(codes[-1]):
                raise SggError(
                    f"{path}: its {edited[0]} was edited after the first seed of {entry.name}"
                )
            yield run

    def _variants(
        self, run: Run, effect: str, adjust: bool, test: Test | None = None
    ) -> dict[bool, Run]:
        """Returns the run without adjustment, and with it where it or the caller asks."""
        variants, data = {False: run.adjusted(0)}, (test or self.test).data
        if run.config.adjustment.enabled:
            variants[True] = run.adjusted(run.strength(effect, data))
        elif adjust:
            variants[True] = run.adjusted(run.adjusted("auto", effect, data).strength(effect))
        return variants

    def _row(
        self,
        entry: Entry | PredictionsFile,
        found: Sequence[_Scored],
        effect: str,
        is_adjusted: bool,
        trained: list[Trained],
    ) -> Row:
        protocol, counts = self.test.protocol, self._counts
        assert counts is not None
        words = [entry.name, *[effect.upper()] * (effect != "none"), *["adjusted"] * is_adjusted]
        name = ", ".join(words + ["relation NMS"] * protocol.relation_nms)
        seed = zlib.crc32(f"row {name}".encode())
        each = [resampled_recalls(one.evaluation, protocol, _thirds(counts), seed) for one in found]
        # Rows of one model share its runs, and so share their draws of them.
        random = np.random.default_rng(zlib.crc32(entry.name.encode()))
        return Row(
            name,
            entry.name,
            protocol,
            effect,
            list(entry.runs) if isinstance(entry, Entry) else [],
            [one.strength for one in found] if is_adjusted else None,
            entry.parts if isinstance(entry, Entry) else None,
            trained,
            [one.evaluation for one in found],
            {key: [float(one.metrics[key][0]) for one in each] for key in each[0].metrics},
            mean_over_runs(each, random),
            dict(zip(self.scenes.vocabulary.predicates, counts.tolist(), strict=True)),
        )


def _described(run: Run) -> Trained:
    scenes = run.training_scenes.record.trained_on.get("train", {}).get("scenes")
    parameters = sum(leaf.size for leaf in jax.tree.leaves(run.params))
    return Trained(str(run.features), int(scenes) if scenes else None, parameters, run.step)


def _thirds(counts: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(-counts, kind="stable")) * len(THIRDS) // len(counts)


def _training_counts(run: Run, scenes: Split) -> np.ndarray:
    """Counts the split's predicates in training. An imported checkpoint gets the split's own."""
    own = run.vocabulary.predicate_index.renumbering(scenes.vocabulary.predicates)[1:]
    counts = np.r_[0, run.statistics.predicate_counts][own]
    return counts if counts.any() else scenes.predicate_counts()
