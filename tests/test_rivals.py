"""The reference's two kinds of predictions files give the scores that the run itself has."""

import json

import numpy as np
import pytest
import torch
from helpers import OBJECTS, PREDICATES

import sgg_jax
from sgg_jax import SggError
from sgg_jax.data.scenes import ordered_pairs


class BoxList:
    def __init__(self, boxes, size, **fields):
        self.bbox, self.size, self.mode = torch.tensor(boxes), size, "xyxy"
        self.extra_fields = {name: torch.tensor(np.array(x)) for name, x in fields.items()}


@pytest.fixture(scope="module")
def predicted(run):
    return [(example.scene, run.scores(example)) for example in run.examples()][::-1]


def assert_scores_like_the_run(file, run, dataset):
    found = sgg_jax.evaluate_predictions(file, dataset / "test.jsonl", "predcls").metrics
    own = run.evaluate().metrics
    assert found == pytest.approx({key: own[key] for key in found}) and "ngmR@20" in found


@pytest.mark.parametrize("zipped", [True, False])
def test_eval_results_are_matched_by_their_annotations(run, dataset, predicted, tmp_path, zipped):
    saved, file = {"groundtruths": [], "predictions": []}, tmp_path / "eval_results.pytorch"
    for scene, one in predicted:
        true = {"labels": scene.labels, "relation_tuple": scene.relations[:, [0, 2, 1]]}
        saved["groundtruths"].append(BoxList(scene.boxes, (640, 480), **true))
        objects = {"pred_labels": one.labels, "pred_scores": one.object_scores}
        pairs = {
            "rel_pair_idxs": ordered_pairs(len(one.labels))[::-1],
            "pred_rel_scores": one.predicate_scores[::-1],
        }
        saved["predictions"].append(BoxList(one.boxes, (640, 480), **objects, **pairs))
    torch.save(saved, file, _use_new_zipfile_serialization=zipped)
    assert_scores_like_the_run(file, run, dataset)
    with pytest.raises(SggError, match="image 0: its annotations are those of no scene"):
        sgg_jax.evaluate_predictions(file, dataset / "val.jsonl", "predcls")


def test_custom_predictions_are_scaled_and_matched_by_name(run, dataset, predicted, tmp_path):
    info = {
        "idx_to_files": [f"/photos/{scene.image_id}.jpg" for scene, _ in predicted],
        "ind_to_classes": ["__background__", *OBJECTS[::-1]],
        "ind_to_predicates": ["__background__", *PREDICATES[::-1]],
    }
    entries = {
        index: {
            "bbox": (1.25 * one.boxes).tolist(),
            "bbox_labels": (6 - one.labels).tolist(),
            "bbox_scores": one.object_scores.tolist(),
            "rel_pairs": ordered_pairs(len(one.labels)).tolist(),
            "rel_all_scores": one.predicate_scores[:, [0, 3, 2, 1]].tolist(),
        }
        for index, (_, one) in enumerate(predicted)
    }
    (file := tmp_path / "custom_prediction.json").write_text(json.dumps(entries))
    with pytest.raises(SggError, match=r"custom_data_info\.json: no such file"):
        assert_scores_like_the_run(file, run, dataset)
    (tmp_path / "custom_data_info.json").write_text(json.dumps(info))
    assert_scores_like_the_run(file, run, dataset)
    entries[1]["rel_pairs"][0] = [0, 99]
    file.write_text(json.dumps(entries))
    with pytest.raises(SggError, match="entry 1: its boxes, labels and pairs do not fit"):
        assert_scores_like_the_run(file, run, dataset)


def test_a_file_is_compared_with_a_run_on_the_same_resamplings(run, tmp_path, command):
    file = tmp_path / "rival.jsonl"
    run.evaluate(save_predictions=file)
    rival, own = (found := sgg_jax.compare([file, run.path], tmp_path, samples=2)).rows
    assert rival.name == str(file) and rival.by_seed["R@20"] == own.by_seed["R@20"]
    ids = [row.evaluations[0].matches.image_ids.tolist() for row in (rival, own)]
    assert ids[0] == ids[1] and own.gain_over(rival, "R@20").value == 0
    assert "rival.jsonl" in sgg_jax.write_report(found, tmp_path).read_text()
    assert "at least one config or run" in command("compare", file, "--out", tmp_path)[2]
