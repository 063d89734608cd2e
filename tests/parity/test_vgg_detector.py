"""The VGG16 Faster R-CNN of neural-motifs against its PyTorch original, stage by stage."""

import jax
import numpy as np
import pytest
import torch
from helpers import DETECTOR, VGG_DETECTOR, assert_matches, under, write_dataset
from safetensors.numpy import load_file

import sgg_jax
from sgg_jax.data.photos import read_photo
from sgg_jax.data.scenes import Scene
from sgg_jax.data.store.opening import open_store
from sgg_jax.features.loading import load_network
from sgg_jax.vision.detectors.rcnn import best_proposals

EXPECTED = load_file(VGG_DETECTOR / "expected.safetensors")
CHECKPOINT = VGG_DETECTOR / "vg-faster-rcnn.tar"
PHOTO_FILE = next(f for f in (VGG_DETECTOR / "image.png", DETECTOR / "image.png") if f.exists())
PHOTO = read_photo(PHOTO_FILE)
SCENE = Scene(
    0, *PHOTO.size, EXPECTED["boxes"], np.ones(len(EXPECTED["boxes"]), int), np.empty((0, 3), int)
)
NAMES = [f"o{n}" for n in range(1, EXPECTED["detector.logits"].shape[1])]
SCALE = 592 / max(PHOTO.size)
pytestmark = pytest.mark.usefixtures("only_one_device")


@pytest.fixture(scope="module")
def network(one_device):
    return load_network(str(CHECKPOINT), None, "float32", one_device, NAMES)


def test_the_map_and_the_detectors_own_head(network):
    photo = network.look(PHOTO, SCENE)
    assert_matches(photo.maps[16][0], EXPECTED["map"].transpose(1, 2, 0))
    roi, logits = network.objects(photo, SCENE)
    assert_matches(roi, EXPECTED["detector.roi_features"])
    assert_matches(logits, EXPECTED["detector.logits"])
    assert_matches(
        network.unions(photo, SCENE, EXPECTED["pairs"]), EXPECTED["detector.union_features"]
    )


def test_proposals_and_detections(network):
    """This stage starts from the reference's map, so the backbone's rounding is not added in."""
    cells = EXPECTED["map"].reshape(len(EXPECTED["map"]), -1).T
    photo, rcnn = network.recalled(cells, SCENE), network.modules["detector"]
    propose = jax.jit(lambda *inputs: best_proposals(rcnn.apply(*inputs, method="propose")))
    proposals = propose(network.variables["detector"], photo.maps, photo.sizes).boxes
    # Near-equal scores may swap places.
    nearest = np.abs(EXPECTED["rpn.boxes"][:, None] - proposals).max(axis=-1).argmin(axis=1)
    assert len(set(nearest.tolist())) == len(nearest)
    assert_matches(proposals[nearest], EXPECTED["rpn.boxes"])

    expected = under(EXPECTED, "detections.")
    found, logits, per_class = network.detect(photo, SCENE, len(expected["labels"]))
    assert found.labels.tolist() == expected["labels"].tolist()
    assert_matches(found.scores, expected["scores"])
    assert_matches(logits, expected["logits"])
    assert_matches(found.boxes * SCALE, expected["boxes"])
    assert_matches(per_class * SCALE, expected["boxes_per_class"])


def test_a_relation_models_checkpoint_gives_its_own_directed_unions(tmp_path, one_device):
    detector = torch.load(CHECKPOINT, weights_only=False)["state_dict"]
    state = {f"detector.{name}": x for name, x in detector.items()}
    state |= {f"roi_fmap_obj.{name}": x for name, x in under(detector, "roi_fmap.").items()}
    state |= {name: torch.tensor(x) for name, x in under(EXPECTED, "state.").items()}
    torch.save({"state_dict": {**state, "post_lstm.bias": torch.ones(1)}}, tmp_path / "model.tar")
    network = load_network(str(tmp_path / "model.tar"), None, "float32", one_device, NAMES)
    photo = network.look(PHOTO, SCENE)
    assert_matches(
        network.unions(photo, SCENE, EXPECTED["pairs"]), EXPECTED["relation.union_features"]
    )
    assert_matches(network.objects(photo, SCENE)[0], EXPECTED["detector.roi_features"])


def test_the_command_needs_no_vocabulary_for_a_dataset_of_as_many_classes(tmp_path, command):
    scene = {"image_id": 0, "file": str(PHOTO_FILE), "width": SCENE.width, "height": SCENE.height}
    scene |= {"boxes": SCENE.boxes.tolist(), "labels": NAMES[: len(SCENE.boxes)], "relations": []}
    write_dataset(tmp_path, NAMES, test=[scene])
    flags = "--dataset", tmp_path, "--extractor", CHECKPOINT, "--out", tmp_path
    assert command("extract", *flags, "--precision=float32")[0] == 0
    split = open_store(tmp_path)["test"]
    half = {"rtol": 2e-3, "atol": 2e-3}
    np.testing.assert_allclose(
        split[0].features.detector_logits, EXPECTED["detector.logits"], **half
    )
    np.testing.assert_allclose(
        split.maps[0][0], EXPECTED["map"].reshape(len(EXPECTED["map"]), -1).T, **half
    )

    write_dataset(tmp_path, [*NAMES, "another"])
    with pytest.raises(sgg_jax.SggError, match="does not name its classes"):
        sgg_jax.extract_store(tmp_path, CHECKPOINT, tmp_path / "other.h5")
