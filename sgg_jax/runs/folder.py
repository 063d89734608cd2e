"""What a run folder holds."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from sgg_jax._internal.files import converted, read_arrays, read_json
from sgg_jax._internal.older_formats import upgraded_record
from sgg_jax._internal.outputs import write_arrays, write_json, written_whole
from sgg_jax._internal.run_files import SCENES_FILE, SHIPPED, WEIGHTS_FILE
from sgg_jax.config.plugins import KEYS, plug_ins
from sgg_jax.config.schema import Settings, as_written, flattened, with_options_apart
from sgg_jax.data.overlap import Hashes
from sgg_jax.data.scenes import FeatureSpec, MapSpec
from sgg_jax.data.statistics import Statistics
from sgg_jax.data.vocabulary import FILE_NAME, Vocabulary, read_vocabulary
from sgg_jax.errors import SggError
from sgg_jax.features.loading import RUN_FILE
from sgg_jax.runs.checksums import saved_steps
from sgg_jax.runs.code import Code, copy_of
from sgg_jax.runs.probes import Probe
from sgg_jax.runs.progress import Progress
from sgg_jax.runs.trees import arranged, by_name

if TYPE_CHECKING:
    from sgg_jax.runs.checkpoints import Checkpoints

FORMAT_VERSION = 7
IMPORTED, SAVED = "imported", "saved"  # in place of a store's fingerprint, if not trained here
# These say where things are, or no longer matter, so a user may edit them.
_EDITABLE = "config.data", "config.photos", "config.model.fusion", "config.seed"


class _Versioned(msgspec.Struct, frozen=True):
    format_version: int


class RunRecord(_Versioned, frozen=True):
    config: Settings
    features: FeatureSpec
    store_fingerprint: str
    trained_on: dict[str, dict[str, int | str]]  # `Split.summary` of the splits that training reads
    probes: dict[str, Probe]  # of a user's own code
    first_format: int  # the version that the run began with
    checksums: dict[str, int] | None  # added when it is saved
    maps: MapSpec | None = None  # if the model has its own RoI heads

    @classmethod
    def new(
        cls,
        config: Settings,
        features: FeatureSpec,
        store_fingerprint: str,
        trained_on: dict[str, dict[str, int | str]],
        probes: Mapping[str, Probe],
        maps: MapSpec | None = None,
    ) -> RunRecord:
        about = config, features, store_fingerprint, trained_on, dict(probes)
        return cls(FORMAT_VERSION, *about, FORMAT_VERSION, None, maps)


def _checksum(value: object) -> int:
    return zlib.crc32(msgspec.json.encode(value, order="sorted"))


def _settings_checksum(stored: dict[str, Any]) -> int:
    """Reads the record as plain JSON, so that a later release's new settings change nothing."""
    values = flattened({part: stored[part] for part in ("config", "features")})
    return _checksum({key: value for key, value in values.items() if key not in _EDITABLE})


def _vocabulary_checksum(vocabulary: Vocabulary) -> int:
    return _checksum([vocabulary.objects, vocabulary.predicates])


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.tensorboard = path / "checkpoints", path / "tensorboard"
        self.record_file = path / "config.json"
        self._vocabulary, self._statistics = path / FILE_NAME, path / "statistics.npz"
        self._scenes = path / SCENES_FILE
        self.weights = path / WEIGHTS_FILE  # in place of checkpoints, if it was not trained here
        self._progress = path / "progress.json"  # beside those weights, for their temperature
        # The last two are only in a run that `train_predictor` made.
        self.detector, self.calibration = path / "detector.npz", path / "calibration.json"

    @classmethod
    def named(cls, name: str | Path) -> RunFolder:
        """Returns the folder that a user names. "shipped" is ours, unless there is such a path."""
        path = Path(name).expanduser()
        return cls(SHIPPED if name == SHIPPED.name and not path.exists() else path)

    def contents(self) -> list[Path]:
        """Returns those that exist of the files that a run writes after its record."""
        files = self._vocabulary, self._statistics, *(copy_of(kind, self.path) for kind in KEYS)
        weights = self.path / RUN_FILE, self.checkpoints, self.weights
        return [path for path in (*files, *weights) if path.exists()]

    def record(self) -> RunRecord:
        file = self.record_file
        if not file.exists():
            cause = "has no config.json" if self.path.is_dir() else "is not a folder"
            raise SggError(f"{self.path}: {cause}, so it is not a run")
        version = read_json(file, _Versioned).format_version
        if version > FORMAT_VERSION:
            raise SggError(
                f"{self.path}: run format {version} is newer than this release reads "
                f"({FORMAT_VERSION}); upgrade sgg-jax"
            )
        stored = read_json(file, dict[str, Any])
        values = upgraded_record(stored | {"format_version": version})
        config = with_options_apart(
            converted(values.get("config"), dict[str, Any], f"{file}: config")
        )
        record = converted({**values, "config": config}, RunRecord, str(file))
        if record.checksums is not None and record.checksums.get("settings") != _settings_checksum(
            stored
        ):
            raise SggError(
                f"{file}: is damaged, or was edited after training. Restore it; only `data` and "
                "`photos` may change"
            )
        return record

    def save_record(self, record: RunRecord, vocabulary: Vocabulary) -> None:
        stored = msgspec.to_builtins(record) | {"config": as_written(record.config)}
        sums = {"settings": _settings_checksum(stored), FILE_NAME: _vocabulary_checksum(vocabulary)}
        write_json(self.record_file, stored | {"checksums": sums})

    def code(self, record: RunRecord) -> Code:
        """Returns the user's own code that the run trained with. None of it is run."""
        references = plug_ins(record.config)
        copies = {kind: copy_of(kind, self.path) for kind in references}
        sources = {
            kind: copy.read_bytes() if copy.exists() else b"" for kind, copy in copies.items()
        }
        return Code(references, sources, record.probes)

    def has_checkpoint(self) -> bool:
        return self.weights.exists() or bool(saved_steps(self.checkpoints))

    def progress(self) -> Progress:
        """Returns the progress as of the newest checkpoint."""
        if not self.has_checkpoint():
            raise SggError(f"{self.path}: has no checkpoint; train it first")
        if self.weights.exists():
            return read_json(self._progress, Progress) if self._progress.exists() else Progress()
        with self._read_checkpoints() as checkpoints:
            return checkpoints.newest_progress()

    def variables(self, step: int, like: Any = None) -> Any:
        """Returns NumPy arrays. If `like` is given, they must have its structure and shapes."""
        if self.weights.exists():
            return arranged(read_arrays(self.weights, []), like, f"{self.weights}: does not fit")
        with self._read_checkpoints() as checkpoints:
            return checkpoints.tree(step, "variables", like)

    def save_temperature(self, temperature: float | None) -> None:
        write_json(self._progress, Progress(temperature=temperature))

    def save_variables(self, variables: Any) -> None:
        write_arrays(self.weights, by_name(variables), compressed=False)

    def _read_checkpoints(self) -> Checkpoints:
        from sgg_jax.runs.checkpoints import Checkpoints  # Orbax is slow to import

        return Checkpoints(self.checkpoints, read_only=True)

    def vocabulary(self, record: RunRecord) -> Vocabulary:
        found = read_vocabulary(self._vocabulary)
        if record.checksums and record.checksums.get(FILE_NAME) != _vocabulary_checksum(found):
            raise SggError(f"{self._vocabulary}: is damaged, or was edited after training")
        return found

    def statistics(self) -> Statistics:
        return Statistics.load(self._statistics)

    def scene_hashes(self) -> Hashes:
        return read_arrays(self._scenes, ["hashes"])["hashes"]

    def save_scene_hashes(self, hashes: Hashes) -> None:
        write_arrays(self._scenes, {"hashes": hashes}, compressed=False)

    def save_classes(self, vocabulary: Vocabulary, statistics: Statistics) -> None:
        write_json(self._vocabulary, vocabulary)
        statistics.save(self._statistics)

    def save_extractor(self, weights: bytes) -> None:
        with written_whole(self.path / RUN_FILE) as scratch:
            scratch.write_bytes(weights)
