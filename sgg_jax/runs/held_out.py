"""Keeps a run from being scored on the scenes that it trained on."""

import logging
from typing import NamedTuple

import numpy as np

from sgg_jax._internal.older_formats import has_scene_hashes
from sgg_jax.data.overlap import Hashes, check_unseen, scene_hashes
from sgg_jax.data.store.opening import open_store
from sgg_jax.data.store.reading import Split
from sgg_jax.errors import SggError
from sgg_jax.runs.folder import IMPORTED, RunFolder, RunRecord

_log = logging.getLogger(__name__)
_UNKNOWN = (
    "is from an earlier release, which did not record its training scenes, and its store has "
    "changed or moved"
)


class TrainingScenes(NamedTuple):
    run: str
    record: RunRecord
    hashes: Hashes | None  # older runs and imported checkpoints have none

    @classmethod
    def of(cls, folder: RunFolder, record: RunRecord) -> TrainingScenes:
        kept = has_scene_hashes(record.format_version) and record.store_fingerprint != IMPORTED
        return cls(str(folder.path), record, folder.scene_hashes() if kept else None)

    def check_held_out(self, split: Split, own_store: bool) -> None:
        """Raises if a validation or test split contains any of the run's training scenes.

        `own_store` is true if the split is from the run's default store, not one from --data.
        """
        if split.name == "train" or self.record.store_fingerprint == IMPORTED:
            return
        if (hashes := self._known()) is not None:
            where = f"the scenes that {self.run} trained on"
            check_unseen(split.scenes(), split.vocabulary, hashes, where)
            return
        unknown = f"{self.run} {_UNKNOWN}"
        if own_store:
            raise SggError(f"{unknown}. If these scenes are held out, pass this store as --data")
        _log.warning("%s, so nothing checks that it never trained on these scenes", unknown)

    def inherited(self) -> Hashes:
        """Returns the hashes, for a new run that takes over these weights."""
        if (hashes := self._known()) is not None:
            return hashes
        if self.record.store_fingerprint != IMPORTED:
            _log.warning("%s %s, so the new run cannot refuse them", self.run, _UNKNOWN)
        return np.empty(0, np.uint64)

    def _known(self) -> Hashes | None:
        """Returns the saved hashes, or those of the run's store if it is unchanged, or None."""
        if self.hashes is not None:
            return self.hashes
        settings = self.record.config
        try:
            with open_store(settings.data, settings.task == "sgdet") as store:
                if store.fingerprint == self.record.store_fingerprint:
                    return scene_hashes(store["train"].scenes(), store.vocabulary)
        except SggError:
            pass
        return None
