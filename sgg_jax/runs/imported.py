"""Turns a trained checkpoint of Scene-Graph-Benchmark.pytorch into a run folder."""

from pathlib import Path

import msgspec

from sgg_jax.config.schema import Precision, Task
from sgg_jax.data.statistics import count_statistics
from sgg_jax.data.vocabulary import read_vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.features.loading import checked_network
from sgg_jax.features.weights import Weights
from sgg_jax.interop.checkpoints import read_checkpoint
from sgg_jax.interop.convnets import RELATION
from sgg_jax.interop.predictor import import_predictor
from sgg_jax.models.assembly import Parts
from sgg_jax.runs.code import Code
from sgg_jax.runs.folder import IMPORTED, RunRecord
from sgg_jax.runs.loading import load_run
from sgg_jax.runs.run import Run
from sgg_jax.runs.writing import vacant_folder, writing_run

_PREDICTOR = RELATION + "predictor."


def import_checkpoint(
    checkpoint: str | Path,
    workdir: str | Path,
    *,
    task: Task,
    vocabulary: str | Path,
    fusion: str | None = None,
    heads: int | None = None,
    precision: Precision = "float32",
) -> Run:
    """The file says neither its task, its class names, its fusion nor its number of heads.

    A missing or unused weight is an error. A causal model's effect is TDE.
    """
    path, folder = Path(checkpoint).expanduser(), vacant_folder(workdir)
    classes, tensors = read_vocabulary(Path(vocabulary).expanduser()), read_checkpoint(path)
    head = {k.removeprefix(_PREDICTOR): v for k, v in tensors.items() if k.startswith(_PREDICTOR)}
    rest = {name: tensor for name, tensor in tensors.items() if not name.startswith(_PREDICTOR)}
    options = {k: v for k, v in (("fusion", fusion), ("heads", heads)) if v is not None}
    with located(path):
        if not head:
            raise SggError(
                "holds no relation model; a detector alone is for `sgg extract --extractor`"
            )
        imported = import_predictor(head, task=task, precision=precision, **options)
        found, named = imported.model.data.predicates - 1, len(classes.predicates)
        if found != named:
            raise SggError(f"has {found} predicates, but {vocabulary} has {named}")
        network = checked_network(Weights.of("relation-heads", rest, precision, classes.objects))
    parts = Parts(imported.settings)
    settings = msgspec.structs.replace(
        parts.settings, effect="tde" if parts.has_effects else "none"
    )
    code, statistics = Code.of(parts, imported.model), count_statistics([], classes)
    record = RunRecord.new(settings, network.spec, IMPORTED, {}, code.probes)
    with writing_run(folder, record, classes, statistics, imported.variables, code):
        folder.save_extractor(network.weights.to_bytes())
    return load_run(folder.path)
