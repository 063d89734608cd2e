"""Trains and scores what a comparison still lacks."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from sgg_jax.comparison import checks
from sgg_jax.comparison.entries import Entry, PredictionsFile, Training, plan_entries
from sgg_jax.comparison.jobs import train_side_by_side
from sgg_jax.comparison.published import published_beside
from sgg_jax.comparison.results import Comparison, Row, Trial
from sgg_jax.comparison.rows import Scorer
from sgg_jax.comparison.scoring import Test, scored_file
from sgg_jax.config.schema import ProtocolName, Task
from sgg_jax.errors import SggError, located
from sgg_jax.evaluation import open_images
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.seeds import checked_seeds

_SHOWN = "R@100", "mR@100", "F@100", "ngR@100", "zR@100", "A@100"
_HEADLINE = "R@50", "R@100", "mR@50", "mR@100", "F@50", "F@100"
_FOR_VRD = "predicate@50", "relationship@50", "relationship@100", "phrase@50", "phrase@100"
_FOR_OPEN_IMAGES = "mR@50", *open_images.KEYS


def compare(
    models: Sequence[str | Path],
    out: str | Path = "comparison",
    *,
    names: Sequence[str] | None = None,
    seeds: Iterable[int] | None = None,
    changes: Mapping[str, Any] | None = None,
    tasks: Sequence[str] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    rank_by: str | None = None,
    jobs: int | None = None,
    data: str | Path | None = None,
    split: str = "test",
    effects: Sequence[str] | None = None,
    adjust: bool = False,
    metrics: Sequence[str] | None = None,
    vrd: int | None = None,
    protocol: ProtocolName = "visual-genome",
    relation_nms: bool = False,
    samples: int = 10,
    trust_code: bool = False,
) -> Comparison:
    """Trains and scores several models over several seeds. Call it again to resume.

    The arguments that are not listed below are as for `Run.evaluate` and `load_run`.

    Args:
        models: Each is a run's folder, a predictions file, or `CONFIG[:PRESET][+KEY=VALUE...]`.
            The first is the baseline.
        out: The folder that keeps the runs and their scores.
        names: What the tables call the models.
        seeds: The training seeds of each config.
        changes: New values for every config, by dotted key.
        tasks: Each config is trained for all of these, in place of its own.
        sweep: The values to try, by dotted key. Only each model's best point is scored on `split`.
        rank_by: The validation metric that chooses that point. By default it is the config's own.
        jobs: How many runs train at a time. By default, one for each device.
        effects: There is a row for each, in place of the config's own.
        adjust: Whether to add rows with logit adjustment.
        metrics: The tables' columns.
        samples: Predictions an image, for PUM's means and oracle recall.
    """
    folder = Path(out).expanduser()
    if jobs is not None and jobs < 1:
        raise SggError("--jobs must be at least 1")
    if rank_by and not sweep:
        raise SggError("--rank-by would be ignored without --sweep")
    with located("the samples"):
        checked_seeds(range(samples))
    asked = list(dict.fromkeys(task.lower() for task in tasks or ()))
    chosen = None if seeds is None else checked_seeds(seeds)
    training = Training(folder / "runs", chosen, changes or {}, asked, sweep or {})
    planned = plan_entries(models, training, names, trust_code)
    entries = [entry for entry in planned if isinstance(entry, Entry)]
    present = [task for task in get_args(Task) if any(entry.task == task for entry in entries)]
    protocols = [Protocol(task, vrd, protocol, relation_nms) for task in present]
    own = _FOR_OPEN_IMAGES if protocol == "open-images" else _FOR_VRD if vrd else ()
    columns = checks.checked_metrics(metrics, protocols) if metrics else own
    rank_by = rank_by and checks.checked_metrics([rank_by], protocols)[0]
    for entry in entries:
        checks.checked_effects(entry, effects)

    scorers = {}
    for rules in protocols:
        test = Test(data, split, rules, samples)
        of_task = [entry for entry in entries if entry.task == rules.task]
        scenes = checks.shared_split(of_task, test, adjust)
        checks.check_finished_runs(of_task, scenes, test, trust_code)
        for points in _sweeps(of_task):
            with located("a sweep is ranked on validation data"):
                checks.shared_split(points, test._replace(data=None, split="val"))
        scorers[rules.task] = Scorer(test, scenes, folder / "scores", trust_code)
    files = [
        (file, scored_file(file.path, scorers[file.task].scenes, scorers[file.task].test))
        for file in planned
        if isinstance(file, PredictionsFile)
    ]

    train_side_by_side({p: job for entry in entries for p, job in entry.runs.items() if job}, jobs)
    trials: list[Trial] = []
    swept = {entry for points in _sweeps(entries) for entry in points}
    winners = [entry for entry in entries if entry not in swept]
    for points in _sweeps(entries):
        metric = rank_by or _own_metric(points[0], adjust)
        tried = [(scorers[entry.task].trial(entry, metric, adjust), entry) for entry in points]
        tried.sort(key=lambda one: -np.mean(one[0].scores))
        trials += [trial for trial, _ in tried]
        winners.append(tried[0][1])
    rows: list[Row] = []
    for entry in winners:
        rows += scorers[entry.task].rows(entry, checks.checked_effects(entry, effects), adjust)
    checks.warn_of_other_rules(winners)
    published = []
    for task, scorer in scorers.items():
        measured = [(row.settings, row.effect) for row in rows if row.protocol.task == task]
        published += published_beside(measured, scorer.scenes, scorer.test.protocol)
    rows += [scorers[file.task].file_row(file, evaluation) for file, evaluation in files]
    order = [entry.name for entry in planned]
    rows.sort(key=lambda row: (present.index(row.protocol.task), order.index(row.model)))
    shown, headline = list(columns or _SHOWN), list(columns or _HEADLINE)
    shown = [key for key in shown if any(key in row.by_seed for row in rows)]
    return Comparison(rows, published, shown, headline, split, data, trials)


def _sweeps(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Returns the points of each model and task that has several."""
    groups: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        groups.setdefault((entry.name, entry.task), []).append(entry)
    return [points for points in groups.values() if len(points) > 1]


def _own_metric(entry: Entry, adjust: bool) -> str:
    settings = entry.settings
    is_adjusted = adjust or settings.adjustment.enabled
    return settings.adjustment.metric if is_adjusted else settings.validation.metric
