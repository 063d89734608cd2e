"""The evaluator against the reference's, on made-up scenes."""

import itertools
import json
import random

import pytest
from helpers import ROOT, write_dataset, write_lines

from sgg_jax import evaluate_predictions

OBJECTS, PREDICATES = [f"o{n}" for n in range(4)], [f"p{n}" for n in range(7)]
ZERO_SHOT = [[a, p, b] for a in OBJECTS for p in PREDICATES[::2] for b in OBJECTS[:2]]


def made_up(task):
    """Yields crowded scenes, each with a score for every triple. The last predicate is in none."""
    draw = random.Random(task).random  # the one method whose numbers Python promises to keep

    def below(count):
        return int(draw() * count)

    for index in range(40):
        boxes = []
        for _ in range(2 + below(14)):
            x, y = below(120), below(90)
            boxes.append([x, y, x + 60 + below(120), y + 60 + below(90)])
        labels, pairs = [OBJECTS[below(4)] for _ in boxes], every_pair(boxes)
        ends = [pairs[below(len(pairs))] for _ in range(below(3 * len(boxes)))]
        relations = [[s, PREDICATES[int(6 * draw() ** 2)], o] for s, o in ends]
        scene = {"image_id": index, "width": 320, "height": 240, "boxes": boxes, "labels": labels}

        sources = [*range(len(boxes)), *[below(len(boxes)) for _ in range(4 * (task == "sgdet"))]]
        if task == "sgdet":
            boxes = [[edge + 30 * draw() - 15 for edge in boxes[source]] for source in sources]
        if task != "predcls":
            labels = [labels[s] if draw() < 0.8 else OBJECTS[below(4)] for s in sources]
        triples = [
            [s, p, o, draw() + 0.3 * ([sources[s], p, sources[o]] in relations)]
            for s, o in every_pair(boxes)
            for p in PREDICATES
        ]
        graph = {"image_id": index, "boxes": boxes, "labels": labels, "triples": triples}
        yield scene | {"relations": relations}, graph


def every_pair(boxes):
    return list(itertools.permutations(range(len(boxes)), 2))


@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
def test_the_reference_evaluators_values_on_made_up_scenes(task, tmp_path):
    scenes, graphs = zip(*made_up(task), strict=True)
    write_dataset(tmp_path, OBJECTS, PREDICATES, test=scenes)
    files = write_lines(tmp_path / "graphs.jsonl", graphs), tmp_path / "test.jsonl"
    listed = write_lines(tmp_path / "zero.json", [ZERO_SHOT])
    actual = evaluate_predictions(*files, task, zero_shot=listed).metrics
    expected = json.loads((ROOT / "tests/parity/golden/evaluator.json").read_text())[task]
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-4)
