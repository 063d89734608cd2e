"""The metrics alone: from ranked predictions in memory, and as a whole command from a file."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
from commands import run_command
from measuring import Figures, timed
from workloads import BOX_COUNTS, VOCABULARY, random_scene

from sgg_jax._internal.outputs import write_json
from sgg_jax.data.scenes import Scene
from sgg_jax.evaluation.graphs import Graph
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.evaluation.metrics import evaluate_graphs
from sgg_jax.evaluation.predictions import Prediction, to_graph

_TEST_IMAGES = 26_446


def _predicted(images: int) -> Iterator[tuple[Scene, Graph]]:
    random = np.random.default_rng(0)
    for index, count in enumerate(np.resize(BOX_COUNTS, images).tolist()):
        scene = random_scene(index, count, random)
        scores = random.random((count * (count - 1), len(VOCABULARY.predicates) + 1), np.float32)
        yield (
            scene,
            to_graph(Prediction(index, scene.labels, np.ones(count), scene.boxes, scores, None)),
        )


def metrics_figures(repeats: int) -> Figures:
    predicted, names = list(_predicted(2000)), VOCABULARY.predicates
    timing = timed(lambda: evaluate_graphs(predicted, names, Protocol("predcls")), repeats)
    return {"images_per_second": {"metrics": len(predicted) / timing.seconds}}


def file_figures(_: int) -> Figures:
    """VG150's number of test images with 100 triples each, and a tenth as many."""
    figures: Figures = {"seconds": {}, "peak_megabytes": {}}
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "vocabulary.json"), VOCABULARY)
        file = Path(folder, "both.jsonl")  # each line is an annotation and a prediction
        for images in (_TEST_IMAGES // 10, _TEST_IMAGES):
            with file.open("wb") as lines:
                for scene, graph in _predicted(images):
                    line, names = graph.record(VOCABULARY), VOCABULARY.predicates
                    line["relations"] = [
                        (s, names[p - 1], o) for s, p, o in scene.relations.tolist()
                    ]
                    line |= {"triples": line["triples"][:100], "width": 800, "height": 800}
                    lines.write(msgspec.json.encode(line) + b"\n")
            for task in ("predcls", "sgdet"):
                flags = f"--predictions={file}", f"--annotations={file}", f"--task={task}"
                key = f"file/{task}/{images}-images"
                spent = run_command("evaluate.py", *flags)
                figures["seconds"][key], figures["peak_megabytes"][key] = spent
    return figures
