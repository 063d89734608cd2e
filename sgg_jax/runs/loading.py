"""From a run folder to a `Run`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sgg_jax._internal import older_formats
from sgg_jax.config import plugins
from sgg_jax.config.schema import Effect, replaced
from sgg_jax.errors import SggError, located
from sgg_jax.models.assembly import Parts
from sgg_jax.models.interface import DataInfo
from sgg_jax.models.layers import AVERAGES
from sgg_jax.models.variables import variable_shapes
from sgg_jax.runs.code import locator
from sgg_jax.runs.folder import RunFolder
from sgg_jax.runs.held_out import TrainingScenes
from sgg_jax.runs.probes import probes_of
from sgg_jax.runs.run import Run

_log = logging.getLogger(__name__)


def load_run(
    workdir: str | Path, fusion: str | Callable[..., Any] | None = None, *, trust_code: bool = False
) -> Run:
    """Loads the checkpoint that did best on validation. The dataset is not needed.

    A run with a user's own parts runs their code. So it loads only if you trained it on this
    machine, or pass `trust_code`.

    Args:
        workdir: The run's folder, or "shipped" for the model that comes with the package.
        fusion: Replaces the run's own. Code that you name here is trusted.
        trust_code: Whether to run the code of a run that someone else trained.
    """
    folder = RunFolder.named(workdir)
    record = folder.record()
    settings, progress = record.config, folder.progress()
    if fusion is not None:
        settings = replaced(settings, {"model.fusion": plugins.reference_to(fusion)})
    parts = Parts(settings, locator(folder.path, trust_code, "fusion" if fusion else None))
    vocabulary, statistics = folder.vocabulary(record), folder.statistics()
    with located(folder.path):
        if fusion is not None and not parts.fuses:
            raise SggError("this model has no fusion to replace")
        data = DataInfo.of(settings, vocabulary, record.features, lambda: statistics, record.maps)
        model = parts.model(data)
        probes, code = probes_of(parts, model), folder.code(record)
    as_trained = all(code.computes_like(key, probes) for key in code.probes)
    if "fusion" not in code.probes:
        names = (one.model.fusion.rpartition(":")[1:] for one in (settings, record.config))
        as_trained &= len(set(names)) == 1
    if not as_trained and fusion is None:
        raise SggError(
            f"{folder.path}: {' or '.join(code.references.values())}, or code that this imports, "
            "has changed since training. Restore it; the run's trained_*.py is what it trained with"
        )
    if not as_trained:
        _log.warning(
            "%s did not train with the fusion that %s now is", folder.path, settings.model.fusion
        )
    variables = folder.variables(progress.best_step, variable_shapes(model))
    if stopped_at := progress.stopped_at(settings):
        _log.warning("%s is unfinished: it has saved step %d", folder.path, stopped_at)

    adjustment, chosen_under = settings.adjustment.strength or 0.0, None
    if settings.adjustment.is_chosen():
        chosen_under = Effect.of(settings)
    known = as_trained and progress.best_score is not None
    temperature = progress.temperature if as_trained else None
    return Run(
        folder.path,
        progress.best_step,
        settings,
        record.features,
        vocabulary,
        statistics,
        parts,
        model,
        variables.pop("params"),
        variables.pop(AVERAGES, {}),
        variables,
        TrainingScenes.of(folder, record),
        (progress.best_adjustment if known else None) if chosen_under else adjustment,
        chosen_under,
        temperature
        or older_formats.temperature(
            record.first_format, lambda: getattr(model.head, "is_bounded", False)
        ),
        stopped_at,
        trust_code,
    )
