"""From a run folder to a `Run`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from sgg_jax import references
from sgg_jax.errors import SggError, located
from sgg_jax.fusion import FUSIONS
from sgg_jax.models.building import build_model, variable_shapes
from sgg_jax.models.layers import AVERAGES
from sgg_jax.runs.checkpoints import Checkpoints
from sgg_jax.runs.folder import RunFolder
from sgg_jax.runs.run import Run


def load_run(workdir: str | Path, fusion: str | Callable[..., Any] | None = None) -> Run:
    """Loads the checkpoint that did best on validation. The dataset is not needed.

    `fusion` replaces the run's own, or says where a user's function has moved to.
    """
    folder = RunFolder(Path(workdir).expanduser())
    record = folder.record()
    settings = record.config
    if fusion is not None:
        if settings.model.head != "causal":
            raise SggError(f"{folder.path}: this model has no fusion to replace")
        model_settings = msgspec.structs.replace(
            settings.model, fusion=references.reference_to(fusion)
        )
        settings = msgspec.structs.replace(settings, model=model_settings)
    elif settings.model.fusion not in FUSIONS:
        references.check_not_brought(settings.model.fusion, folder.path)
    if not folder.has_checkpoint():
        raise SggError(f"{folder.path}: has no checkpoint; train it first")

    vocabulary = folder.vocabulary()
    with located(folder.path):
        model = build_model(settings, vocabulary)
    with Checkpoints(folder.checkpoints, read_only=True) as checkpoints:
        progress = checkpoints.newest_progress()
        step, chosen = progress["best_step"], progress.get("best_adjustment", 0.0)
        variables = checkpoints.tree(step, "variables", variable_shapes(model, record.features))
    return Run(
        folder.path,
        step,
        settings,
        record.features,
        vocabulary,
        folder.statistics(),
        model,
        variables["params"],
        variables.get(AVERAGES, {}),
        settings.adjustment.strength or chosen,
    )
