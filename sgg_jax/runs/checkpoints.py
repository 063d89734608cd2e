"""Orbax checkpoints: the two newest, to resume from, and the best on validation, to evaluate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp

from sgg_jax.errors import SggError


class _KeepListed(ocp.checkpoint_managers.PreservationPolicy):
    def __init__(self) -> None:
        self.steps: set[int] = set()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        return [checkpoint.step in self.steps for checkpoint in checkpoints]


class Checkpoints:
    """Each checkpoint has named pytrees and a JSON `progress`, whose `best_step` is kept too."""

    def __init__(self, folder: Path, read_only: bool = False) -> None:
        self._folder, self._keep = folder, _KeepListed()
        options = ocp.CheckpointManagerOptions(
            save_root_metadata=False,
            create=not read_only,
            cleanup_tmp_directories=not read_only,
            preservation_policy=self._keep,
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, progress: dict[str, Any], **trees: Any) -> None:
        """The writing goes on in the background, so give trees that no step will donate."""
        self._manager.wait_until_finished()
        self._keep.steps = {step, progress["best_step"]}
        if (previous := self.latest_step()) is not None:
            self._keep.steps |= {previous, self.progress(previous)["best_step"]}
        items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
        arguments = ocp.args.Composite(progress=ocp.args.JsonSave(progress), **items)
        self._manager.save(step, args=arguments, force=True)

    def progress(self, step: int) -> dict[str, Any]:
        return self._restore(step, "progress", ocp.args.JsonRestore())

    def tree(self, step: int, name: str, like: Any) -> Any:
        """Restores NumPy arrays with the structure and shapes of `like`, or fails."""
        empty = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), like)
        restored = self._restore(step, name, ocp.args.StandardRestore(empty))
        for (path, wanted), found in zip(
            jax.tree.leaves_with_path(empty), jax.tree.leaves(restored), strict=True
        ):
            if np.shape(found) != wanted.shape:
                raise SggError(
                    f"{self._folder / str(step)}: {jax.tree_util.keystr(path)} has shape "
                    f"{np.shape(found)}, but the run's config needs {wanted.shape}"
                )
        return restored

    def _restore(self, step: int, name: str, arguments: Any) -> Any:
        self._manager.wait_until_finished()
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**{name: arguments}))[name]
        except Exception as error:  # Orbax and TensorStore raise many kinds
            cause = " ".join(str(error).split())[:300]
            raise SggError(f"{self._folder / str(step)}: cannot read {name} ({cause})") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()
