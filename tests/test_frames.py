"""Boxes in another frame are refused with the likely cause. Stray boxes and poor models are not."""

import numpy as np
import pytest
from helpers import OBJECTS, write_dataset, write_lines

import sgg_jax
from sgg_jax import SggError


def scenes_of_many_sizes(count=80):
    random, scenes = np.random.default_rng(0), []
    for index in range(count):
        size = [(500, 375), (333, 500), (800, 600), (500, 333)][index % 4]
        centres, sides = random.uniform(0.1, 0.9, (6, 2)), random.uniform(0.1, 0.6, (6, 2))
        boxes = np.hstack([centres - sides / 2, centres + sides / 2]).clip(0, 1) * np.tile(size, 2)
        scenes.append({
            "image_id": index, "width": size[0], "height": size[1], "boxes": boxes.round().tolist(),
            "labels": random.choice(OBJECTS, 6).tolist(), "relations": [[0, "near", 1]],
        })  # fmt: skip
    return scenes


SCENES = scenes_of_many_sizes()
FRAMES = {
    "x, y, width, height": lambda b, size: np.c_[b[:, :2], b[:, 2:] - b[:, :2]],
    "centre x, centre y": lambda b, size: np.c_[(b[:, :2] + b[:, 2:]) / 2, b[:, 2:] - b[:, :2]],
    "normalised": lambda b, size: b / np.tile(size, 2),
    "600 pixels on the shorter side": lambda b, size: b * 600 / min(size),
    "1,024 pixels on the longer side": lambda b, size: b * 1024 / max(size),
    "y1?, x": lambda b, size: b[:, [1, 0, 3, 2]],
}


def changed(change):
    return [
        {**s, "boxes": change(np.array(s["boxes"]), (s["width"], s["height"])).tolist()}
        for s in SCENES
    ]


def score(folder, predicted, task):
    write_dataset(folder, test=SCENES)
    graphs = [{**scene, "triples": [[0, "near", 1, 1]]} for scene in predicted]
    files = write_lines(folder / "graphs.jsonl", graphs), folder / "test.jsonl"
    return sgg_jax.evaluate_predictions(*files, task).metrics["R@100"]


@pytest.mark.parametrize("task", ["predcls", "sgdet"])
@pytest.mark.parametrize("cause", FRAMES)
def test_predictions_in_another_frame_are_refused(tmp_path, cause, task):
    with pytest.raises(SggError, match=rf"graphs.jsonl: its boxes seem to be .*{cause}"):
        score(tmp_path, changed(FRAMES[cause]), task)


@pytest.mark.parametrize("cause", ["600 pixels on the shorter side", "normalised"])
def test_detections_in_another_frame_are_refused(tmp_path, cause):
    listed = [
        {key: scene[key] for key in ("image_id", "boxes", "labels")} | {"scores": [0.9] * 6}
        for scene in changed(FRAMES[cause])
    ]
    write_dataset(tmp_path, test=SCENES)
    file = write_lines(tmp_path / "found.jsonl", listed)
    with pytest.raises(SggError, match=rf"found.jsonl.*{cause}"):
        sgg_jax.extract_store(tmp_path, "layout", tmp_path, detections=file)


@pytest.mark.parametrize("cause", ["1,024 pixels on the longer side", "y1?, x"])
def test_annotations_in_another_frame_are_refused(tmp_path, cause):
    write_dataset(tmp_path, train=changed(FRAMES[cause]))
    with pytest.raises(SggError, match=rf"train.jsonl.*{cause}"):
        sgg_jax.extract_store(tmp_path, "layout", tmp_path)


def test_a_file_of_one_task_does_not_pass_as_an_easier_one(tmp_path):
    random = np.random.default_rng(0)
    detected = changed(lambda boxes, _: boxes + random.uniform(-12, 12, boxes.shape))
    relabelled = [{**s, "labels": [*s["labels"][:3], "cat", "cat", "cat"]} for s in SCENES]
    for predicted, task, right in (
        (detected, "predcls", "sgdet"),
        (detected, "sgcls", "sgdet"),
        (relabelled, "predcls", "sgcls"),
    ):
        with pytest.raises(SggError, match=f"pass --task {right}"):
            score(tmp_path, predicted, task)
        assert score(tmp_path, predicted, right) > 80


def test_a_poor_model_and_a_few_stray_boxes_are_legal(tmp_path):
    random = np.random.default_rng(0)
    guessed = [{**s, "boxes": SCENES[index - 4]["boxes"]} for index, s in enumerate(SCENES)]
    assert score(tmp_path, guessed, "sgdet") < 5
    assert score(tmp_path, changed(lambda boxes, _: boxes + 45), "sgdet") < 20

    def with_a_stray(boxes, size):
        return np.r_[boxes[:5], boxes[5:] + np.array([0, 0, *size]) * (random.random() < 0.2)]

    assert score(tmp_path, changed(with_a_stray), "predcls") == 100
    write_dataset(tmp_path, test=changed(with_a_stray))
    assert sgg_jax.extract_store(tmp_path, "layout", tmp_path).exists()
