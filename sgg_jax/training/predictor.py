"""Trains a predictor like the shipped one: a detector, a relation model and a calibration."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from ml_collections import ConfigDict
from tqdm import tqdm

from sgg_jax._internal.devices import fastest_precision
from sgg_jax._internal.outputs import write_arrays, write_json, written_whole
from sgg_jax.config.loading import load_config, overridden, settings_from
from sgg_jax.config.schema import Settings
from sgg_jax.data.dataset import read_dataset, write_dataset
from sgg_jax.data.noisy_boxes import noisy_scenes
from sgg_jax.data.overlap import scene_hashes
from sgg_jax.data.store.opening import open_store
from sgg_jax.data.store.reading import Split, store_file
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.errors import SggError
from sgg_jax.features.extraction import extract_store
from sgg_jax.features.loading import BOTH, stored_network
from sgg_jax.features.names import NameEncoder
from sgg_jax.features.owl_networks import OwlNetwork
from sgg_jax.inference.calibration import Calibration, Source
from sgg_jax.inference.lines import Ranking, ranking
from sgg_jax.inference.tiles import whole
from sgg_jax.runs.folder import RunFolder
from sgg_jax.runs.loading import load_run
from sgg_jax.runs.run import Run
from sgg_jax.runs.writing import vacant_folder
from sgg_jax.training.calibrating import fitted_scale
from sgg_jax.training.starting import train
from sgg_jax.training.transfer import EarlierRun

_MOST_CALIBRATING, _TRIPLES_KEPT = 2000, 2000  # photos, and the best triples of each


def train_predictor(
    scenes: str | Path, photos: str | Path, out: str | Path, config: ConfigDict | None = None
) -> Run:
    """Trains a run like the shipped one, or resumes that work. No test split is used.

    Args:
        scenes: A dataset folder, which needs no photos. Its training scenes teach the relations.
        photos: A dataset folder with photos and the same classes. Its training scenes adapt the
            detector and calibrate the scores, so the relation model leaves them out.
        out: The new run's folder. Work in progress is kept beside it, in `OUT.partial`.
        config: The relation model's. The default is `photos`.
    """
    target, config = vacant_folder(out).path, config or load_config("photos")
    settings, work = settings_from(config), target.with_name(target.name + ".partial")
    if settings.task != "predcls" or settings.finetune != "none" or settings.adjustment.enabled:
        raise SggError(
            "a predictor's relation model is for PredCls, with no finetune or adjustment"
        )
    folders = [Path(name).expanduser().resolve() for name in (scenes, photos)]
    relating, seeing = map(read_dataset, folders)
    for change in relating.vocabulary.changes_in(seeing.vocabulary):
        raise SggError(f"{photos}: must have the classes of {scenes}, but {change}")
    vocabulary, with_photos = seeing.vocabulary, seeing.splits.get("train", ())
    held_out = {str(scene.image_id) for scene in with_photos}
    others = [s for s in relating.splits.get("train", ()) if str(s.image_id) not in held_out]
    if not (with_photos and others):
        raise SggError(f"{photos} needs training scenes, and {scenes} needs other ones")
    learned = scene_hashes([*others, *with_photos], vocabulary)
    _check_same_work(work, learned, vocabulary)

    if not store_file(work / "photos.h5").exists():
        absolute = (replace(s, file=s.file and str(folders[1] / s.file)) for s in with_photos)
        write_dataset(work / "photos", vocabulary, {"train": absolute})
        # Only the adapted head and the maps are used, so the store gets the fewest features.
        few: Any = {"detector": "own", "only_detections": True, "training_pairs": 2}
        extract_store(
            work / "photos", BOTH, work / "photos.h5", precision=fastest_precision(), **few
        )
    if not store_file(work / "scenes.h5").exists():
        names = NameEncoder()(vocabulary.objects)
        splits = {"train": others, "val": relating.splits.get("val", ())}
        noisy = {name: noisy_scenes(some, names) for name, some in splits.items() if some}
        write_dataset(work / "scenes", vocabulary, noisy)
        extract_store(work / "scenes", "layout", work / "scenes.h5")
    run = train(overridden(config, {"data": str(work / "scenes.h5")}), work / "relations")

    # The store is temporary, and its path would mean nothing on another machine.
    run = replace(run, config=msgspec.structs.replace(run.config, data=Settings().data))
    shutil.rmtree(work / "run", ignore_errors=True)
    folder = RunFolder(run.save(work / "run"))
    folder.save_scene_hashes(np.union1d(learned, _inherited(settings)))
    with open_store(work / "photos.h5", detections=True) as store:
        network = stored_network(store.extractor_weights(), store.name)
        assert isinstance(network, OwlNetwork)
        write_arrays(folder.detector, network.own_tensors(), compressed=False)
        write_json(folder.calibration, _calibration(run, network, store["train"]))
    folder.path.replace(target)
    shutil.rmtree(work)
    return load_run(target, trust_code=True)


def _inherited(settings: Settings) -> np.ndarray:
    if settings.init_from is None:
        return np.empty(0, np.uint64)
    return EarlierRun(settings.init_from).training_scenes.inherited()


def _check_same_work(work: Path, learned: np.ndarray, vocabulary: Vocabulary) -> None:
    """Marks the folder as ours, as it is deleted at the end, and raises if it holds other work."""
    mark = work / "inputs.txt"
    digest = xxhash.xxh3_64_hexdigest(learned.tobytes() + msgspec.json.encode(vocabulary))
    if any(work.glob("*")) and not (mark.exists() and mark.read_text() == digest):
        raise SggError(f"{work}: holds work on other data; delete it, or use another --out")
    with written_whole(mark) as scratch:
        scratch.write_text(digest)


def _calibration(run: Run, network: OwlNetwork, split: Split) -> Calibration:
    """Each photo's boxes come from the copy of the detector's head that left that photo out."""
    assert split.maps is not None
    scenes = [split.scene(index) for index in range(min(len(split), _MOST_CALIBRATING))]
    rankings: dict[Source, list[Ranking]] = {"adapted": [], "by_name": [], "given": []}
    for index, scene in enumerate(tqdm(scenes, "calibrate", unit="photo", disable=None)):
        maps = network.recalled(split.maps[index][0], scene)._replace(in_training=True)
        for source, found in rankings.items():
            boxes = scene
            if source != "given":
                boxes = network.detect(maps, scene, network.usual_detections, source == "by_name")[
                    0
                ]
            example = run.inputs.extractor.image_features(boxes, None).given(boxes, False)
            [(_, predictions)] = run.predict_each([example], None, [0])
            tile = whole((int(scene.width), int(scene.height)))
            found.append(ranking([tile], [predictions]).best(_TRIPLES_KEPT))
    predicates = run.vocabulary.predicates
    return {source: fitted_scale(scenes, found, predicates) for source, found in rankings.items()}
