"""From a run folder to a `Run`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from sgg_jax.config import plugins
from sgg_jax.config.schema import Effect, Settings
from sgg_jax.errors import SggError, located
from sgg_jax.models.building import build_model, fusion_probe, variable_shapes
from sgg_jax.models.fusions import is_users_own
from sgg_jax.models.layers import AVERAGES
from sgg_jax.runs.checkpoints import Checkpoints
from sgg_jax.runs.code import code_to_run
from sgg_jax.runs.folder import RunFolder
from sgg_jax.runs.held_out import TrainingScenes
from sgg_jax.runs.run import Run

_log = logging.getLogger(__name__)


def load_run(
    workdir: str | Path, fusion: str | Callable[..., Any] | None = None, *, trust_code: bool = False
) -> Run:
    """Loads the checkpoint that did best on validation. The dataset is not needed.

    `fusion` replaces the run's own. A run with a user's own fusion runs that code, so it loads only
    if you trained it on this machine, name the `fusion`, or pass `trust_code`.
    """
    folder = RunFolder(Path(workdir).expanduser())
    record = folder.record()
    settings, reference = record.config, record.config.model.fusion
    if fusion is not None:
        if settings.model.head != "causal":
            raise SggError(f"{folder.path}: this model has no fusion to replace")
        reference = plugins.reference_to(fusion)
        settings = _with_fusion(settings, reference)
    elif is_users_own(settings.model):
        reference = code_to_run(reference, folder.fusion_copy, trust_code)

    progress, vocabulary = folder.progress(), folder.vocabulary(record)
    with located(folder.path):
        model = build_model(_with_fusion(settings, reference), vocabulary)
        as_trained = record.has_fusion(reference, fusion_probe(model))
    if not as_trained and fusion is None:
        raise SggError(
            f"{folder.path}: its fusion {settings.model.fusion!r}, or code that this imports, has "
            f"changed since training. Restore it; {folder.fusion_copy} is what it trained with"
        )
    if not as_trained:
        _log.warning("%s did not train with the fusion that %s now is", folder.path, reference)
    with Checkpoints(folder.checkpoints, read_only=True) as checkpoints:
        shapes = variable_shapes(model, record.features)
        variables = checkpoints.tree(progress.best_step, "variables", shapes)
    if stopped_at := progress.stopped_at(settings):
        _log.warning("%s is unfinished: it has saved step %d", folder.path, stopped_at)

    adjustment, chosen_under = settings.adjustment.strength or 0.0, None
    if settings.adjustment.is_chosen():
        chosen_under = Effect.of(settings)
    known = as_trained and progress.best_score is not None
    return Run(
        folder.path,
        progress.best_step,
        settings,
        record.features,
        vocabulary,
        folder.statistics(),
        model,
        variables["params"],
        variables.get(AVERAGES, {}),
        TrainingScenes.of(folder, record),
        (progress.best_adjustment if known else None) if chosen_under else adjustment,
        chosen_under,
        stopped_at,
    )


def _with_fusion(settings: Settings, reference: str) -> Settings:
    model = msgspec.structs.replace(settings.model, fusion=reference)
    return msgspec.structs.replace(settings, model=model)
