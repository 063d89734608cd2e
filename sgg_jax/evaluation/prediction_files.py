"""Scores any tool's predictions file. Nothing here needs JAX."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sgg_jax._internal.files import read_arrays
from sgg_jax._internal.run_files import SCENES_FILE, SHIPPED
from sgg_jax.config.schema import ProtocolName, Task
from sgg_jax.data.dataset import names_found, read_scenes
from sgg_jax.data.frames import Predicted, Sample, check_given, check_predicted_frame
from sgg_jax.data.overlap import check_unseen
from sgg_jax.data.scenes import Scene
from sgg_jax.data.vocabulary import FILE_NAME, ClassIndex, Vocabulary, read_vocabulary
from sgg_jax.errors import SggError, located
from sgg_jax.evaluation.graphs import Graph, read_graphs
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import Evaluation, evaluate_graphs
from sgg_jax.evaluation.protocols import graph_to_score, listed_graph_to_score
from sgg_jax.evaluation.rivals import reader_for
from sgg_jax.evaluation.zero_shot import ZeroShot

_log = logging.getLogger(__name__)


def evaluate_predictions(
    predictions: str | Path,
    annotations: str | Path,
    task: Task,
    vocabulary: str | Path | None = None,
    zero_shot: str | Path | None = None,
    vrd: int | None = None,
    *,
    protocol: ProtocolName = "visual-genome",
    relation_nms: bool = False,
) -> Evaluation:
    """Scores a predictions file against annotations, and returns the metrics in percent.

    Args:
        predictions: A JSON lines file with one predicted graph per line, or the reference's
            eval_results.pytorch or custom_prediction.json.
        annotations: A JSON lines file with one true scene per line.
        task: "predcls", "sgcls" or "sgdet".
        vocabulary: A file of class names. The default is the `vocabulary.json` beside the
            annotations, or else the names that occur in them.
        zero_shot: A JSON list of ["subject", "predicate", "object"]. zR needs it.
        vrd: Adds VRD's metrics, with this many predicates per pair.
        protocol: "open-images" adds that benchmark's metrics.
        relation_nms: Whether to apply relation NMS first.
    """
    rules = Protocol(task, vrd, protocol, relation_nms)
    annotations = Path(annotations)
    if vocabulary is None and annotations.with_name(FILE_NAME).exists():
        vocabulary = annotations.with_name(FILE_NAME)
    classes = (
        names_found([annotations]) if vocabulary is None else read_vocabulary(Path(vocabulary))
    )
    # With no list of classes, a name that the annotations lack counts as a miss, not an error.
    objects = ClassIndex("object class", classes.objects, grow=vocabulary is None)
    predicates = ClassIndex("predicate", classes.predicates, grow=vocabulary is None)
    unseen = None if zero_shot is None else ZeroShot.read(Path(zero_shot), objects, predicates)
    known, scenes = {*objects, *predicates}, read_scenes(annotations, classes)
    checked = paired(Path(predictions), scenes, annotations, classes, rules, (objects, predicates))
    evaluation = evaluate_graphs(checked, classes.predicates, rules, unseen)
    if added := [name for name in (*objects, *predicates) if name not in known]:
        _log.warning("%s lacks %d predicted names, such as %r", annotations, len(added), added[0])
    return evaluation


def paired(
    path: Path,
    scenes: Iterator[Scene],
    annotations: object,
    classes: Vocabulary,
    protocol: Protocol,
    indices: tuple[ClassIndex, ClassIndex],
) -> Iterator[tuple[Scene, Graph]]:
    """Yields each scene with its graph in a predictions file, and then raises if they do not fit.

    `annotations` names the scenes in a message. `indices` number the file's classes.
    """
    graphs: Iterator[tuple[str, Graph]]
    if read_rival := reader_for(path):
        found = read_rival(path, every := list(scenes), *indices)
        scenes, graphs = iter(every), ((at, graph_to_score(one, protocol)) for at, one in found)
    else:
        listed = read_graphs(path, *indices)
        graphs = ((at, listed_graph_to_score(at, one, protocol)) for at, one in listed)
    joined = _held_out(_joined(scenes, graphs, annotations), classes, annotations)
    return _in_checked_frame(joined, protocol.task, path)


def _joined(
    scenes: Iterator[Scene], graphs: Iterator[tuple[str, Graph]], annotations: object
) -> Iterator[tuple[Scene, Graph]]:
    """Yields each scene with its graph. Scenes are buffered only if the files' orders differ."""
    waiting: dict[str, Scene] = {}
    for place, graph in graphs:
        while str(graph.image_id) not in waiting:
            scene = next(scenes, None)
            if scene is None:
                raise SggError(f"{place}: image {graph.image_id!r} is not in {annotations}")
            waiting[str(scene.image_id)] = scene
        yield waiting.pop(str(graph.image_id)), graph
    for remaining in (waiting.values(), scenes):
        yield from ((scene, Graph.empty(scene.image_id)) for scene in remaining)


def _held_out(
    images: Iterator[tuple[Scene, Graph]], classes: Vocabulary, annotations: object
) -> Iterator[tuple[Scene, Graph]]:
    """Yields the images, and then raises if the shipped model predicted its own training scenes."""
    scenes = []
    for scene, graph in images:
        if graph.model == SHIPPED.name:
            scenes.append(scene)
        yield scene, graph
    if scenes:
        hashes = read_arrays(SHIPPED / SCENES_FILE, ["hashes"])["hashes"]
        with located(annotations):
            check_unseen(scenes, classes, hashes, "the scenes that the shipped model trained on")


def _in_checked_frame(
    images: Iterator[tuple[Scene, Graph]], task: Task, predictions: Path
) -> Iterator[tuple[Scene, Graph]]:
    """Yields the images, and then raises if the boxes have the wrong coordinates or task."""
    sample = Sample[Predicted]()
    for scene, graph in images:
        if len(graph.boxes) and sample.takes_next():
            scores = np.full(len(graph.boxes), -np.inf)
            np.maximum.at(scores, graph.triples[:, ::2], graph.scores[:, None])
            sample.items.append(Predicted.best(scene, graph.boxes, graph.labels, scores))
        yield scene, graph
    with located(predictions):
        check_predicted_frame(sample.items)
        if task != "sgdet":
            check_given(sample.items, labels_too=task == "predcls")
