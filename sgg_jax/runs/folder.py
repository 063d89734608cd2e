"""What a run folder says about its model, apart from the checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import msgspec

from sgg_jax.data.scenes import FeatureSpec
from sgg_jax.data.statistics import Statistics
from sgg_jax.data.vocabulary import FILE_NAME, Vocabulary, read_vocabulary
from sgg_jax.errors import SggError
from sgg_jax.features.loading import RUN_FILE
from sgg_jax.files import read_json, write_json, written_whole
from sgg_jax.settings import Settings, flattened

FORMAT_VERSION = 3
IMPORTED = "imported"  # in place of the fingerprint of a store


class _Versioned(msgspec.Struct, frozen=True):
    format_version: int


class RunRecord(_Versioned, frozen=True):
    config: Settings
    features: FeatureSpec
    store_fingerprint: str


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
        return any(path.name.isdigit() for path in self.checkpoints.glob("*"))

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
    def claimed(self, record: RunRecord) -> Iterator[None]:
        """Holds the folder for training: a new run, or the same run again."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise SggError(f"{self.path}: another process is training this run") from None
        with lock:
            if self._record.exists():
                self._check_same_run(record)
            elif taken := [
                p for p in (self._vocabulary, self._statistics, self.checkpoints) if p.exists()
            ]:
                raise SggError(f"{self.path}: holds {taken[0].name} but no run; use another folder")
            write_json(self._record, record)
            yield

    def _check_same_run(self, record: RunRecord) -> None:
        old, new = (flattened(msgspec.to_builtins(r)) for r in (self.record(), record))
        # The store is known by its fingerprint. A cosine and a second stage depend on `steps`.
        fixed = record.config.optimizer.schedule == "cosine" or record.config.reinforcement.steps
        free = ["format_version", "config.data", "config.photos", *["config.steps"] * (not fixed)]
        changes = [
            "the store holds other data" if key == "store_fingerprint"
            else f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
            for key in old | new
            if old.get(key) != new.get(key) and key not in free
        ]  # fmt: skip
        # With no checkpoint there is nothing to lose, as after a run that failed at its start.
        if changes and any(self.checkpoints.glob("*")):
            raise SggError(
                f"{self.path}: cannot resume, as {'; '.join(changes)}. Use another --workdir"
            )
