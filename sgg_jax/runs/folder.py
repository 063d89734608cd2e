"""What a run folder says about its model, apart from the checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.data.statistics import Statistics
from sgg_jax.data.vocabulary import FILE_NAME, Vocabulary, read_vocabulary
from sgg_jax.errors import SggError
from sgg_jax.features.loading import RUN_FILE
from sgg_jax.files import read_json
from sgg_jax.outputs import exclusive, write_json, written_whole
from sgg_jax.runs.checksums import saved_steps
from sgg_jax.settings import Settings, flattened

FORMAT_VERSION = 4
IMPORTED = "imported"  # in place of the fingerprint of a store


class _Versioned(msgspec.Struct, frozen=True):
    format_version: int


class RunRecord(_Versioned, frozen=True):
    config: Settings
    features: FeatureSpec
    store_fingerprint: str
    # `Split.summary` of the splits that training reads. Formats 1 to 3 have none.
    trained_on: dict[str, dict[str, int | str]] = {}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.tensorboard = path / "checkpoints", path / "tensorboard"
        self._record, self._vocabulary = path / "config.json", path / FILE_NAME
        self._statistics = path / "statistics.npz"

    def record(self) -> RunRecord:
        if not self._record.exists():
            cause = "has no config.json" if self.path.is_dir() else "is not a folder"
            raise SggError(f"{self.path}: {cause}, so it is not a run")
        version = read_json(self._record, _Versioned).format_version
        if version > FORMAT_VERSION:
            raise SggError(
                f"{self.path}: run format {version} is newer than this release reads "
                f"({FORMAT_VERSION}); upgrade sgg-jax"
            )
        return read_json(self._record, RunRecord)

    def has_checkpoint(self) -> bool:
        return bool(saved_steps(self.checkpoints))

    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self._vocabulary)

    def statistics(self) -> Statistics:
        return Statistics.load(self._statistics)

    def save_classes(self, vocabulary: Vocabulary, statistics: Statistics) -> None:
        write_json(self._vocabulary, vocabulary)
        statistics.save(self._statistics)

    def save_extractor(self, weights: bytes) -> None:
        with written_whole(self.path / RUN_FILE) as scratch:
            scratch.write_bytes(weights)

    @contextmanager
    def claimed(self, record: RunRecord, vocabulary: Vocabulary) -> Iterator[None]:
        """Holds the folder for training: a new run, or the same run again."""
        with exclusive(self.path / ".lock", f"{self.path}: another process is training this run"):
            if self._record.exists():
                self._check_same_run(self.record(), record, vocabulary)
            elif taken := [
                p for p in (self._vocabulary, self._statistics, self.checkpoints) if p.exists()
            ]:
                raise SggError(f"{self.path}: holds {taken[0].name} but no run; use another folder")
            write_json(self._record, record)
            yield

    def _check_same_run(self, stored: RunRecord, record: RunRecord, vocabulary: Vocabulary) -> None:
        # With no checkpoint there is nothing to lose, as after a run that failed at its start.
        if not self.has_checkpoint():
            return
        old, new = (flattened(msgspec.to_builtins(r)) for r in (stored, record))
        # The store is known by its contents. A cosine and a second stage depend on `steps`.
        fixed = record.config.optimizer.schedule == "cosine" or record.config.reinforcement.steps
        free = ("format_version", "config.data", "config.photos", *["config.steps"] * (not fixed))
        free += ("trained_on",) * (not stored.trained_on)
        changes = [
            "the store holds other data" if key == "store_fingerprint"
            else f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
            for key in old | new
            if old.get(key) != new.get(key) and not key.startswith(free)
        ]  # fmt: skip
        if changes := [*changes, *self.vocabulary().changes_in(vocabulary)]:
            raise SggError(
                f"{self.path}: cannot resume, as {'; '.join(changes)}. Use another --workdir"
            )
