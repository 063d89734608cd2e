"""Faster R-CNN and an imported checkpoint against the PyTorch reference, stage by stage."""

import json

import jax
import numpy as np
import pytest
import torch
from helpers import DETECTOR, assert_matches, checkpoint_vocabulary, under, write_dataset
from safetensors.numpy import load_file

import sgg_jax
from sgg_jax import SggError
from sgg_jax.data.photos import read_photo
from sgg_jax.data.scenes import Scene, network_scale, pair_rows
from sgg_jax.data.store.opening import open_store
from sgg_jax.features.loading import load_network
from sgg_jax.vision.detectors.rcnn import best_proposals

EXPECTED = load_file(DETECTOR / "expected.safetensors")
CHECKPOINT, PHOTO = DETECTOR / "model_final.pth", read_photo(DETECTOR / "image.png")
SCENE = Scene(0, *PHOTO.size, EXPECTED["boxes"], EXPECTED["labels"], np.empty((0, 3), int))
LIMIT = len(EXPECTED["detections.labels"])


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return checkpoint_vocabulary(tmp_path_factory.mktemp("names"))


@pytest.fixture(scope="module")
def detector(vocabulary, one_device):
    return load_network(str(CHECKPOINT), vocabulary, "float32", one_device)


@pytest.fixture(scope="module")
def imported(vocabulary, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    return {
        task: sgg_jax.import_checkpoint(
            CHECKPOINT, folder / task, task=task, vocabulary=vocabulary, fusion="sum"
        )
        for task in ("predcls", "sgcls", "sgdet")
    }


pytestmark = pytest.mark.usefixtures("only_one_device")


@pytest.mark.parametrize("spare", [0, 128], ids=["its own canvas", "a larger canvas"])
def test_pyramid_and_proposals(detector, spare):
    pixels, size = detector.resizing.canvas(PHOTO, SCENE)
    pixels = np.pad(pixels, ((0, spare // 4), (0, spare), (0, 0)))

    def stages(variables, images, sizes):
        maps = detector.modules["backbone"].apply(variables["backbone"], images, sizes)
        rcnn = detector.modules["detector"].bind(variables["detector"])
        return maps, best_proposals(rcnn.propose(maps, sizes))

    maps, proposals = jax.device_get(jax.jit(stages)(detector.variables, pixels[None], size[None]))
    levels = [maps[stride][0].transpose(2, 0, 1) for stride in sorted(maps)]
    for name, level in (("p4", levels[2]), ("p5", levels[3]), ("p6", levels[3][:, ::2, ::2])):
        _, rows, columns = EXPECTED[f"fpn.{name}"].shape
        assert_matches(level[:, :rows, :columns], EXPECTED[f"fpn.{name}"])
    assert_matches(proposals.objectness, EXPECTED["rpn.objectness"])
    # Near-equal scores may swap places.
    distances = np.abs(EXPECTED["rpn.proposals"][:, None] - proposals.boxes).max(axis=-1)
    nearest = distances.argmin(axis=1)
    assert len(set(nearest)) == len(nearest)
    assert_matches(proposals.boxes[nearest], EXPECTED["rpn.proposals"])
    assert_matches(proposals.objectness[nearest], EXPECTED["rpn.objectness"])


def test_the_detectors_own_head_and_its_detections(detector):
    feature_maps = detector.look(PHOTO, SCENE)
    roi, logits = detector.objects(feature_maps, SCENE)
    assert_matches(roi, EXPECTED["detector.roi_features"])
    assert_matches(logits, EXPECTED["detector.logits"])
    unions = detector.unions(feature_maps, SCENE, EXPECTED["pairs"])
    assert_matches(unions, EXPECTED["detector.union_features"])

    found, logits, per_class = detector.detect(feature_maps, SCENE, LIMIT)
    expected = under(EXPECTED, "detections.")
    assert found.labels.tolist() == expected["labels"].tolist()
    assert_matches(found.scores, expected["scores"])
    assert_matches(logits, expected["logits"])
    assert_matches(found.boxes * network_scale(SCENE), expected["boxes"])
    assert_matches(per_class * network_scale(SCENE), expected["boxes_per_class"])


def test_the_relation_models_own_heads(imported):
    network = imported["predcls"].inputs.extractor.network
    feature_maps = network.look(PHOTO, SCENE)
    assert_matches(network.objects(feature_maps, SCENE)[0], EXPECTED["relation.roi_features"])
    unions = network.unions(feature_maps, SCENE, EXPECTED["pairs"])
    assert_matches(unions, EXPECTED["relation.union_features"])


def given(run):
    labels = [run.vocabulary.objects[label - 1] for label in SCENE.labels]
    return {"file": DETECTOR / "image.png", "boxes": SCENE.boxes, "labels": labels}


@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
def test_from_the_png_to_the_ranked_graph(imported, task):
    run, expected = imported[task], under(EXPECTED, f"{task}.")
    options = {"max_detections": LIMIT} if task == "sgdet" else {"boxes": [given(run)]}
    [graph] = sgg_jax.predict_photos(run, DETECTOR / "image.png", top_k=9999, **options)

    assert graph["labels"] == [run.vocabulary.objects[i - 1] for i in expected["labels"]]
    assert_matches(graph["boxes"], expected["boxes"])
    assert_matches(graph["box_scores"], expected["scores"])
    probabilities = expected["predicate_probabilities"][:, 1:]
    scores = probabilities.max(axis=1) * expected["scores"][expected["pairs"]].prod(axis=1)
    wanted = {
        (subject, run.vocabulary.predicates[predicate], object_): score
        for (subject, object_), predicate, score in zip(
            expected["pairs"].tolist(), probabilities.argmax(axis=1), scores, strict=True
        )
    }
    assert {tuple(t[:3]): t[3] for t in graph["triples"]} == pytest.approx(wanted, rel=1e-4)
    assert [t[3] for t in graph["triples"]] == pytest.approx(scores, rel=1e-4)
    if task != "sgdet":
        prediction = run.scores({**given(run), "width": SCENE.width, "height": SCENE.height})
        rows = pair_rows(expected["pairs"], len(SCENE.boxes))
        assert_matches(prediction.predicate_scores[rows], expected["predicate_probabilities"])


def test_a_store_made_by_an_imported_run_gives_the_same_graphs(imported, tmp_path):
    """Up to the store's half precision, with the unions of the detections computed afresh."""
    run = imported["sgdet"]
    scene = {**given(run), "boxes": SCENE.boxes.tolist(), "file": str(DETECTOR / "image.png")}
    scene |= {"image_id": 0, "width": SCENE.width, "height": SCENE.height}
    scene["relations"] = [[0, run.vocabulary.predicates[0], 1]]
    write_dataset(tmp_path, **vars(run.vocabulary), test=[scene])
    store = sgg_jax.extract_store(
        tmp_path, run.path, tmp_path, detector="own", max_detections=LIMIT, training_pairs=4
    )
    assert open_store(store, detections=True)["test"].union_counts.tolist() == [0]
    for task, run in imported.items():
        prediction, expected = run.scores(run.examples(data=store)[0]), under(EXPECTED, f"{task}.")
        rows = pair_rows(expected["pairs"], len(expected["labels"]))
        assert prediction.labels.tolist() == expected["labels"].tolist()
        assert_matches(prediction.boxes, expected["boxes"])
        wanted = expected["predicate_probabilities"]
        np.testing.assert_allclose(prediction.predicate_scores[rows], wanted, atol=1e-3)
    assert not any(key.startswith("zR") for key in run.evaluate(data=store).metrics)


class RunsCode:
    def __reduce__(self):
        return print, ("the file's code ran",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("module.rpn.head.conv.bias"), "lacks the weight 'rpn.head.conv"),
        (lambda state: state.update(extra=torch.ones(1)), "no use for the weights extra"),
        (lambda state: state.update(extra=RunsCode()), "not a checkpoint of plain tensors"),
        (
            lambda state: state.update({"module.backbone.fpn.fpn_inner2.weight": torch.ones(3, 3)}),
            "do not fit together",
        ),
        (lambda s: [s.pop(k) for k in list(s) if ".relation." in k], "holds no relation model"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(vocabulary, tmp_path, command, change, message):
    saved = torch.load(CHECKPOINT, weights_only=False)
    change(saved["model"])
    torch.save(saved, tmp_path / "changed.pth")
    flags = (
        "--workdir",
        tmp_path / "run",
        "--vocabulary",
        vocabulary,
        "--task=sgdet",
        "--fusion=sum",
    )
    status, out, errors = command("import-checkpoint", tmp_path / "changed.pth", *flags)
    assert (status, out) == (1, "") and "changed.pth" in errors and message in errors
    assert not (tmp_path / "run").exists()


def test_an_old_style_file_with_its_optimiser_and_vg150s_dictionary(imported, vocabulary, tmp_path):
    saved = torch.load(CHECKPOINT, weights_only=False)
    saved["optimizer"] = torch.optim.SGD([torch.ones(1)], 0.1, 0.9).state_dict()
    torch.save(saved, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    names = json.loads(vocabulary.read_text())
    numbered = {
        f"{ours}_to_idx": {name: n for n, name in reversed(list(enumerate(names[kind], 1)))}
        for ours, kind in (("label", "objects"), ("predicate", "predicates"))
    }
    (tmp_path / "dicts.json").write_text(json.dumps(numbered))
    options = {"task": "sgdet", "vocabulary": tmp_path / "dicts.json", "fusion": "sum"}
    run = sgg_jax.import_checkpoint(tmp_path / "old.pth", tmp_path / "run", **options)
    same = imported["sgdet"]
    assert (run.features, run.vocabulary) == (same.features, same.vocabulary)
    with pytest.raises(SggError, match="already exists"):
        sgg_jax.import_checkpoint(tmp_path / "old.pth", tmp_path / "run", **options)
