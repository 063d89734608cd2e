"""Orbax checkpoints: the two newest, to resume from, and the best on validation, to evaluate."""

import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import jax
import msgspec
import numpy as np
import orbax.checkpoint as ocp

from sgg_jax._internal.files import converted, read_json
from sgg_jax._internal.older_formats import upgraded_weight_name
from sgg_jax._internal.outputs import check_room
from sgg_jax.errors import SggError, shortened
from sgg_jax.runs.checksums import add_file, has_file, verify, write_checksums
from sgg_jax.runs.progress import Progress
from sgg_jax.runs.trees import arranged, by_name

_METADATA_BYTES = 1 << 20
_VALIDATED = "progress/validated.json"


class _KeepListed(ocp.checkpoint_managers.PreservationPolicy):
    def __init__(self) -> None:
        self.steps: set[int] = set()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        return [checkpoint.step in self.steps for checkpoint in checkpoints]


@contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """Orbax takes its folder's path for a glob pattern, and under `lr[2]` would save no weight."""
    if not re.search(r"[*?[\\]", folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, folder.name)).symlink_to(folder)
        yield link


@contextmanager
def _without_waiting_advice() -> Iterator[None]:
    """Orbax advises saving less often whenever it was waited for, which we do on purpose."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Waiting for previous save")

    log = logging.getLogger("absl")
    log.addFilter(is_wanted)
    try:
        yield
    finally:
        log.removeFilter(is_wanted)


def _cause(error: Exception) -> str:
    """Returns the message without the settings, source lines and arrays that Orbax appends."""
    cause = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
    return shortened(cause, 400)


class Checkpoints:
    """Each checkpoint has named pytrees and a JSON `progress`, whose `best_step` is kept too."""

    def __init__(self, folder: Path, read_only: bool = False) -> None:
        self._folder, self._keep, self._open = folder, _KeepListed(), ExitStack()
        self._verified: set[tuple[int, str]] = set()
        self._saving = 0, 0  # the step being written, and its best step
        options = ocp.CheckpointManagerOptions(
            save_root_metadata=False,
            create=not read_only,
            cleanup_tmp_directories=not read_only,
            preservation_policy=self._keep,
            async_options=ocp.AsyncOptions(post_finalization_callback=self._add_checksums),
        )
        folder.mkdir(exist_ok=True)
        plain = self._open.enter_context(_plain_path(folder.resolve()))
        try:
            self._manager = self._open.enter_context(ocp.CheckpointManager(plain, options=options))
        except (ValueError, TypeError, LookupError) as error:
            raise SggError(
                f"{folder}: a step's _CHECKPOINT_METADATA file is damaged ({_cause(error)}). "
                "Delete that file; the weights do not need it"
            ) from error

    def _add_checksums(self) -> None:
        """Orbax calls this in the background, before the checkpoint gets its name."""
        step, best_step = self._saving
        [unnamed] = self._folder.glob(f"{step}{ocp.path.step.TMP_DIR_SUFFIX}*")
        write_checksums(unnamed, best_step)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (SggError, OSError, ValueError) as error:  # TensorStore raises the last
            raise SggError(
                f"cannot save step {self._saving[0]} in {self._folder} ({_cause(error)}). Earlier "
                "checkpoints are kept. Run the same command to resume"
            ) from error

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, progress: Progress, **trees: Any) -> None:
        """Saves the step of `progress`, and returns once it is on the disk."""
        step = progress.step
        self._saving = step, progress.best_step
        self._keep.steps = {*self._saving, self.latest_step() or 0}
        state = msgspec.to_builtins(progress)
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        arguments = ocp.args.Composite(progress=ocp.args.JsonSave(state), **items)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(trees)) + _METADATA_BYTES
        with self._writing(), _without_waiting_advice():
            # Orbax would find out later, and log hundreds of tracebacks.
            check_room(self._folder / str(step), size)
            self._manager.save(step, args=arguments, force=True)
            self._manager.wait_until_finished()

    def save_validation(self, progress: Progress) -> None:
        """Replaces the progress of a saved step by that after its validation."""
        add_file(self._folder / str(progress.step), _VALIDATED, progress, progress.best_step)

    def newest_progress(self) -> Progress:
        step = self.latest_step() or 0
        saved, place = (
            self._restore(step, "progress", ocp.args.JsonRestore()),
            self._folder / str(step),
        )
        if has_file(place, _VALIDATED):
            return read_json(place / _VALIDATED, Progress)
        return converted(saved, Progress, str(place))

    def tree(self, step: int, name: str, like: Any = None) -> Any:
        """Restores NumPy arrays. If `like` is given, they must have its structure and shapes."""
        place = self._folder / str(step)
        with self._reading(step, name):
            metadata = ocp.StandardCheckpointHandler().metadata(
                self._manager.directory / str(step) / name
            )
        empty = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), metadata.tree)
        restored = by_name(self._restore(step, name, ocp.args.StandardRestore(empty)))
        found = {upgraded_weight_name(key): array for key, array in restored.items()}
        return arranged(found, like, f"{place}: cannot read {name}")

    def _restore(self, step: int, name: str, arguments: Any) -> Any:
        with self._reading(step, name):
            return self._manager.restore(step, args=ocp.args.Composite(**{name: arguments}))[name]

    @contextmanager
    def _reading(self, step: int, name: str) -> Iterator[None]:
        try:
            if (step, name) not in self._verified:
                verify(self._folder / str(step), name)
                self._verified.add((step, name))
            yield
        except SggError as error:
            raise SggError(
                f"cannot read {name}: {error}. The run's `sgg train` goes back to a whole "
                "checkpoint, if there is one"
            ) from None
        except Exception as error:  # Orbax and TensorStore raise many kinds
            place = self._folder / str(step)
            raise SggError(f"{place}: cannot read {name} ({_cause(error)})") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._writing():
            self._open.close()
