"""Writes weights that did not come from training here as a finished run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sgg_jax.data.statistics import Statistics
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.models.interface import Variables
from sgg_jax.runs.claiming import claimed
from sgg_jax.runs.code import Code
from sgg_jax.runs.folder import RunFolder, RunRecord


def vacant_folder(workdir: str | Path) -> RunFolder:
    folder = RunFolder(Path(workdir).expanduser())
    if folder.path.is_file() or any(folder.path.glob("*")):
        raise SggError(f"{folder.path}: already exists; use another folder")
    return folder


@contextmanager
def writing_run(
    folder: RunFolder,
    record: RunRecord,
    vocabulary: Vocabulary,
    statistics: Statistics,
    variables: Variables,
    code: Code,
) -> Iterator[None]:
    """The block adds any other files. The weights come last, and make the run whole."""
    with claimed(folder, record, vocabulary, code):
        folder.save_record(record, vocabulary)
        folder.save_classes(vocabulary, statistics)
        code.keep(folder.path)
        yield
        folder.save_variables(variables)
