"""Loads a model once, and turns photos into scene graphs."""

import copy
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sgg_jax._internal.devices import Devices
from sgg_jax._internal.run_files import SHIPPED
from sgg_jax.config.schema import Effect
from sgg_jax.data.dataset import MAX_BOXES
from sgg_jax.data.given_boxes import DETECTOR_SCORES, blank_scene, with_given_boxes
from sgg_jax.data.photos import as_photo
from sgg_jax.data.prefetch import prefetched
from sgg_jax.data.scenes import Example, ImageId, Scene
from sgg_jax.errors import SggError, located
from sgg_jax.evaluation.inference import ROOMS
from sgg_jax.evaluation.seeds import checked_seeds
from sgg_jax.features.detectors import Detector
from sgg_jax.inference import finding, lines
from sgg_jax.inference.calibration import Source
from sgg_jax.inference.cleaning import GIVEN, USUAL_MOST, Rules
from sgg_jax.inference.tiles import Tile, tiles_of, whole
from sgg_jax.inference.warming import warm_network
from sgg_jax.models.label_tables import NAMES
from sgg_jax.runs.loading import load_run
from sgg_jax.runs.records import check_top_k
from sgg_jax.runs.run import Run

type Photo = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Entry = Mapping[str, Any]  # `boxes`, `labels`, and optionally `scores`
FindBoxes = Callable[[Image.Image], Entry]


class PhotoFeatures(NamedTuple):
    """All that the relation model needs for one photo."""

    image: Scene
    source: Source
    run: Run  # with this photo's object names
    tiles: list[Tile]
    examples: list[Example]


class Predictor:
    """Returns a line of `graphs.jsonl` for a path, a file's bytes, a PIL image or an RGB array.

    The first call loads and compiles all that later ones need, as `warm_up` does.

    Args:
        run: A run, or its folder. The default is the shipped model.
        objects: The only object names to look for. The shipped model takes any names.
        detector: "own", "owlvit", "FILE.py:NAME", or a function from a PIL image to a dictionary
            of `boxes`, `labels` and `scores`. The default is the run's own, if it has one.
        max_detections: The most boxes to detect in a photo. The default is 80, or 64 on VGG16.
        min_score: The lowest score of a relation in a clean graph.
        top_k: Gives the plain ranking of that many triples, in place of a clean graph.
        effect: Replaces the config's effect, for example with "tde" or "none".
        seeds: With PUM, one prediction is made for each. The default is ten, or one with `top_k`.
    """

    def __init__(
        self,
        run: Run | str | Path | None = None,
        *,
        objects: str | Sequence[str] | None = None,
        detector: str | FindBoxes | None = None,
        max_detections: int | None = None,
        min_score: float | None = None,
        top_k: int | None = None,
        effect: str | Effect | None = None,
        seeds: Iterable[int] | None = None,
    ) -> None:
        _check_options(objects, detector, max_detections, min_score, top_k)
        run = run if isinstance(run, Run) else load_run(SHIPPED if run is None else run)
        usual = finding.usual_seeds(run) if top_k is None else [0]
        self._seeds = checked_seeds(usual if seeds is None else seeds)
        if len(self._seeds) > 1 and not run.config.pum.enabled:
            raise SggError(
                "several seeds would be ignored: without PUM, a photo has one prediction"
            )
        run.predictor(effect)  # raises on an invalid effect, before a network is loaded
        self._scales, self._extractor = finding.calibration_of(run, effect), run.inputs.extractor
        run, self.objects = finding.looking_for(run, objects)
        self.run = _on_device(run)
        self._detecting = detector, max_detections
        self._effect, self._min_score, self._top_k = effect, min_score, top_k
        self._lock, self._warm = threading.RLock(), set[bool]()
        self._detector: Detector | None = None
        self._roomy: Run | None = None

    def __call__(
        self, photo: Photo, boxes: Entry | None = None, image_id: ImageId | None = None
    ) -> dict[str, Any]:
        """Returns a photo's graph. `boxes` is an entry as in a boxes file, and skips detection."""
        named = _named(photo, 0 if image_id is None else image_id, image_id is None)
        self._warm_up(given=boxes is not None)
        return self.graph(self.features(*named, boxes))

    def stream(self, photos: Iterable[Photo]) -> Iterator[dict[str, Any]]:
        """Yields each photo's graph in order, and works a few photos ahead.

        A photo that is not a file has its place in the stream as its `image_id`.
        """
        if isinstance(photos, str | bytes) or not isinstance(photos, Iterable):
            raise SggError("`stream` takes several photos; for one, call the predictor itself")
        self._warm_up(given=False)
        failures: list[SggError] = []

        def read() -> Iterator[tuple[Image.Image, Scene]]:
            try:
                for number, photo in enumerate(photos):
                    with located(f"photo {number}"):
                        yield _named(photo, number, True)
            except SggError as error:  # the photos before it still get their graphs
                failures.append(error)

        def graphs() -> Iterator[dict[str, Any]]:
            found = prefetched(lambda named: self.features(*named), read(), self.threads)
            yield from map(self.graph, found)
            if failures:
                raise failures[0]

        return graphs()

    def warm_up(self) -> None:
        """Compiles all that any photo can need, with given boxes and without."""
        self._warm_up(given=False)
        self._warm_up(given=True)

    @property
    def threads(self) -> int:
        return self._extractor.threads

    @property
    def detector(self) -> Detector:
        name, limit = self._detecting
        assert not callable(name)
        with self._lock:
            if self._detector is None:
                self._detector = finding.detector_of(self.run, self.objects, name, limit)
        return self._detector

    def features(
        self, photo: Image.Image, image: Scene, entry: Entry | None = None
    ) -> PhotoFeatures:
        """The first half of a call: finds the boxes and their features. Any thread may run it."""
        if entry is None and callable(find := self._detecting[0]):
            with self._lock:  # the user's detector may not be safe in threads
                entry = find(photo)
            with located("the detector's result"):
                return self._given(photo, image, entry)
        if entry is not None:
            return self._given(photo, image, entry)
        tiles = tiles_of(photo.size)
        examples = [self._detected(photo.crop(tile.window), image) for tile in tiles]
        return PhotoFeatures(image, finding.source_of(self.detector), self.run, tiles, examples)

    def graph(self, found: PhotoFeatures) -> dict[str, Any]:
        """The second half of a call: predicts the relations, and chooses among them."""
        image, source, run, tiles, examples = found
        rooms = ROOMS if source == "given" else [self.detector.limit]
        predicted = run.predict_each(examples, self._effect, self._seeds, rooms)
        ranking = lines.ranking(tiles, [each for _, each in predicted])
        ranking = ranking.calibrated(self._scales.get(source))
        scores = np.concatenate([example.scene.scores for example in examples])
        if self._top_k is None:
            rules = self._rules(found)
            ranking = lines.clean(ranking, rules, source == "given")
            line = lines.clean_line(ranking, run.vocabulary)
            line["calibrated"] = source in self._scales
        else:
            line = lines.ranked_line(ranking.best(self._top_k), run.vocabulary)
        if run.config.task == "sgcls" and len(scores) and (self._top_k or source == "given"):
            line[DETECTOR_SCORES] = scores.tolist()
        line |= {"file": image.file} if image.file else {}
        line |= {"width": image.width, "height": image.height}
        return line | ({"model": SHIPPED.name} if run.path == SHIPPED else {})

    def _rules(self, found: PhotoFeatures) -> Rules:
        options, scene = (self._min_score, bool(self.objects)), found.examples[0].scene
        if found.source != "given":
            scale, most = self._scales.get(found.source), USUAL_MOST * len(found.tiles)
            return finding.rules_of(found.run, scale, *options, most)
        # Boxes with scores lower every triple's, so they get the threshold of detections.
        scale = self._scales.get("adapted" if (scene.scores < 1).any() else "given")
        rules = finding.rules_of(found.run, scale, *options, max(USUAL_MOST, len(scene.boxes)))
        return rules._replace(duplicates=GIVEN)

    def _detected(self, photo: Image.Image, image: Scene) -> Example:
        image = replace(image, width=photo.width, height=photo.height)
        features = self._extractor.image_features(image, photo, self.detector)
        if self.run.config.task == "sgdet":
            return features.detected()
        found = features.detect().scene
        known = {k: getattr(found, k)[found.labels > 0] for k in ("boxes", "labels", "scores")}
        return self._for_model(features.given(replace(found, **known), as_detections=False))

    def _given(self, photo: Image.Image, image: Scene, entry: object) -> PhotoFeatures:
        if not isinstance(entry, Mapping):
            raise SggError("the boxes must be a dictionary of `boxes`, `labels` and any `scores`")
        run, labels = self.run, entry.get("labels")
        labels = labels.tolist() if isinstance(labels, np.ndarray) else labels
        if isinstance(labels, list | tuple) and all(isinstance(name, str) for name in labels):
            if run.takes_any_name:
                run = self._with_names(labels[:MAX_BOXES])
            else:
                entry = {**entry, "labels": finding.respelled(run, labels)}
        task = run.config.task
        scene = with_given_boxes(image, entry, run.vocabulary, task, run.features.detector_logits)
        example = self._extractor.image_features(scene, photo).given(scene, task == "sgdet")
        return PhotoFeatures(scene, "given", run, [whole(photo.size)], [self._for_model(example)])

    def _for_model(self, example: Example) -> Example:
        """PredCls reads no logits, and a run with new names would not fit their classes."""
        if self.run.config.task != "predcls":
            return example
        return example._replace(features=example.features._replace(detector_logits=None))

    def _with_names(self, labels: Sequence[str]) -> Run:
        """Returns the run with just these classes. All such runs share one model and its code."""
        with self._lock:
            if self._roomy is None:
                classes = replace(self.run.vocabulary, objects=tuple(map(str, range(MAX_BOXES))))
                model = self.run.parts.model(replace(self.run.model.data, vocabulary=classes))
                strength = self.run.strength(self._effect)
                self._roomy = replace(self.run, model=model, adjustment=strength, chosen_under=None)
            run = copy.copy(self._roomy)
            run.vocabulary = replace(run.vocabulary, objects=()).extended(labels, ())
            run.state = run.state | {
                NAMES: self.run.names.tables(run.vocabulary.objects, MAX_BOXES)
            }
        return run

    def _warm_up(self, given: bool) -> None:
        given |= callable(self._detecting[0])
        with self._lock:
            if given in self._warm:
                return
            detector = None if given else self.detector
            warm_network(self._extractor, detector)
            if given and self.run.takes_any_name:
                self.run.names.encode(["thing"])
            photo, name = Image.new("RGB", (64, 48)), self.run.vocabulary.objects[0]
            for count in ROOMS if given else [0]:
                entry = {"boxes": [[0, 0, 9, 9]] * count, "labels": [name] * count}
                self.graph(self.features(*_named(photo, 0, False), entry if given else None))
            self._warm.add(given)


def _check_options(
    objects: object, detector: object, limit: int | None, min_score: float | None, top_k: int | None
) -> None:
    if top_k is not None:
        check_top_k(top_k)
    finding.check_min_score(min_score)
    if min_score is not None and top_k is not None:
        raise SggError("--min-score would be ignored: --top-k gives the plain ranking")
    if objects is not None and detector not in (None, "owlvit"):
        raise SggError("--objects are found by OWL-ViT, so another detector would be ignored")
    if callable(detector) and limit is not None:
        raise SggError("max_detections would be ignored: the detector is your own function")


def _on_device(run: Run) -> Run:
    """Returns the run with its weights on the first device, so that no call copies them."""
    run = copy.copy(run)
    run.params, run.averages = Devices().first().replicate((run.params, run.averages))
    return run


def _named(source: object, image_id: ImageId, by_file: bool) -> tuple[Image.Image, Scene]:
    """Returns the photo and its scene. With `by_file`, a file's name replaces the id."""
    photo, file = as_photo(source), isinstance(source, str | os.PathLike) and os.fspath(source)
    image_id = Path(file).stem if file and by_file else image_id
    return photo, blank_scene(image_id, *photo.size, file or "")
