"""Takes a folder for a new run, or checks that a run may be resumed in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from sgg_jax._internal.locks import exclusive
from sgg_jax._internal.older_formats import resumed_settings
from sgg_jax.config.schema import flattened
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.runs.checksums import saved_steps
from sgg_jax.runs.folder import RunFolder, RunRecord


@contextmanager
def claimed(folder: RunFolder, record: RunRecord, vocabulary: Vocabulary) -> Iterator[None]:
    """Locks the folder for training, if it is free or holds the same run."""
    with exclusive(folder.path / ".lock", f"{folder.path}: another process is training this run"):
        if not folder.record_file.exists():
            if taken := folder.contents():
                raise SggError(
                    f"{folder.path}: holds {taken[0].name} but no run; use another folder"
                )
        # With no checkpoint there is nothing to lose, as after a run that failed at its start.
        elif (stored := folder.record()) and folder.has_checkpoint():
            changes = _changes(stored, record, folder)
            if changes := [*changes, *folder.vocabulary(stored).changes_in(vocabulary)]:
                raise SggError(
                    f"{folder.path}: cannot resume, as {'; '.join(changes)}. Use another --workdir"
                )
        yield


def continuing(folder: RunFolder, record: RunRecord) -> RunRecord:
    """Returns the record, with what it must keep from a run that is already in the folder."""
    if not (folder.record_file.exists() and folder.has_checkpoint()):
        return record
    stored = folder.record()
    settings = resumed_settings(stored.first_format, stored.config, record.config)
    return msgspec.structs.replace(record, config=settings, first_format=stored.first_format)


def _changes(stored: RunRecord, record: RunRecord, folder: RunFolder) -> list[str]:
    """Describes each difference that would make the resumed run another one."""
    step, settings = saved_steps(folder.checkpoints)[-1], record.config

    def compared(record: RunRecord) -> dict[str, Any]:
        parts = {name: getattr(record, name) for name in ("config", "features", "trained_on")}
        values, optimizer = flattened(msgspec.to_builtins(parts)), record.config.optimizer
        # Milestones that are still ahead may change, and a rate with none behind it was constant.
        values["config.optimizer.milestones"] = [m for m in optimizer.milestones if m < step]
        if optimizer.schedule == "constant":
            values["config.optimizer.schedule"] = "milestones"
        return values

    old, new = compared(stored), compared(record)
    # The store is known by its contents. A cosine and a second stage depend on `steps`.
    fixed = settings.optimizer.schedule == "cosine" or settings.reinforcement.steps
    free = "config.data", "config.photos", *["config.steps"] * (not fixed)
    same_fusion = stored.has_fusion(settings.model.fusion, record.fusion_probe)
    free += ("config.model.fusion",) * same_fusion
    changes = ["the store holds other data"] * (
        stored.store_fingerprint != record.store_fingerprint
    )
    changes += [
        f"{key} was {old[key]!r} and is now {new.get(key)!r}"
        for key in old
        if old[key] != new.get(key) and key not in free
    ]
    if not fixed and settings.steps < step:
        changes.append(f"it has done {step:,} steps, and config.steps is now {settings.steps:,}")
    if not same_fusion and stored.config.model.fusion == settings.model.fusion:
        changes.append(
            f"the fusion {settings.model.fusion!r} now computes something else (it trained with "
            f"the code in {folder.fusion_copy})"
        )
    return changes
