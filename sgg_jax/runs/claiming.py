"""Takes a folder for a new run, or checks that a run may be resumed in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from sgg_jax._internal.locks import exclusive
from sgg_jax._internal.older_formats import kept_settings, keys_to_compare
from sgg_jax.config.plugins import KEYS
from sgg_jax.config.schema import Settings, as_written, flattened, replaced
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.runs.checksums import saved_steps
from sgg_jax.runs.code import Code, copy_of
from sgg_jax.runs.folder import FORMAT_VERSION, RunFolder, RunRecord


@contextmanager
def claimed(
    folder: RunFolder, record: RunRecord, vocabulary: Vocabulary, code: Code
) -> Iterator[None]:
    """Locks the folder for training, if it is free or holds the same run."""
    with exclusive(folder.path / ".lock", f"{folder.path}: another process is training this run"):
        if not folder.record_file.exists():
            if taken := folder.contents():
                raise SggError(
                    f"{folder.path}: holds {taken[0].name} but no run; use another folder"
                )
        elif folder.weights.exists():
            raise SggError(
                f"{folder.path}: holds saved or imported weights, which cannot be resumed. Use "
                "another --workdir, and give this run as init_from"
            )
        # With no checkpoint there is nothing to lose, as after a run that failed at its start.
        elif (stored := folder.record()) and folder.has_checkpoint():
            changes = _changes(stored, record, code, folder)
            if changes := [*changes, *folder.vocabulary(stored).changes_in(vocabulary)]:
                raise SggError(
                    f"{folder.path}: cannot resume, as {'; '.join(changes)}. Use another --workdir"
                )
        yield


def continuing(folder: RunFolder, settings: Settings) -> tuple[Settings, int]:
    """Returns the settings to train with, and the format that the run in the folder began with."""
    if not (folder.record_file.exists() and folder.has_checkpoint()):
        return settings, FORMAT_VERSION
    stored = folder.record()
    kept = kept_settings(stored.first_format, flattened(stored.config), flattened(settings))
    return replaced(settings, kept), stored.first_format


def _changes(stored: RunRecord, record: RunRecord, code: Code, folder: RunFolder) -> list[str]:
    """Describes each difference that would make the resumed run another one."""
    step, settings = saved_steps(folder.checkpoints)[-1], record.config

    def compared(record: RunRecord) -> dict[str, Any]:
        parts = {"features": msgspec.to_builtins(record.features), "trained_on": record.trained_on}
        values = flattened({"config": as_written(record.config), **parts})
        optimizer = record.config.optimizer
        # Milestones that are still ahead may change, and a rate with none behind it was constant.
        values["config.optimizer.milestones"] = [m for m in optimizer.milestones if m < step]
        if optimizer.schedule == "constant":
            values["config.optimizer.schedule"] = "milestones"
        return values

    old, new = compared(stored), compared(record)
    # The store is known by its contents. A cosine and a second stage depend on `steps`.
    fixed = settings.optimizer.schedule == "cosine" or settings.reinforcement.steps
    free = "config.data", "config.photos", *["config.steps"] * (not fixed)
    edited = folder.code(stored).changed_in(code)
    free += tuple(f"config.{KEYS[kind]}" for kind in code.references if kind not in edited)
    changes = ["the store holds other data"] * (
        stored.store_fingerprint != record.store_fingerprint
    )
    changes += [
        f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in sorted(keys_to_compare(stored.format_version, old, new))
        if old.get(key) != new.get(key) and key not in free
    ]
    if not fixed and settings.steps < step:
        changes.append(f"it has done {step:,} steps, and config.steps is now {settings.steps:,}")
    if changes or not edited:
        return changes
    if edited == ["model"]:
        return ["code that its parts import now computes something else"]
    return [
        f"the {kind} {code.references[kind]!r} now computes something else (it trained with the "
        f"code in {copy_of(kind, folder.path)})"
        for kind in edited
    ]
