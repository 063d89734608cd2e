"""Training with `finetune=heads`: from stored maps and from photos, with flips, on many devices."""

import shutil

import h5py
import jax
import numpy as np
import pytest
from helpers import (
    OBJECTS,
    VGG_DETECTOR,
    assert_trees_close,
    read_lines,
    tiny_config,
    write_dataset,
)
from PIL import ImageOps

import sgg_jax
from sgg_jax import SggError
from sgg_jax._internal.devices import Devices
from sgg_jax.config.loading import settings_from
from sgg_jax.data.pairs import every_scene, overlapping
from sgg_jax.data.photos import read_photo
from sgg_jax.data.scenes import ordered_pairs
from sgg_jax.data.store.opening import open_store
from sgg_jax.features.loading import stored_network
from sgg_jax.features.stored_photos import SplitWithMaps, StoredPhotos
from sgg_jax.models.assembly import Parts
from sgg_jax.models.variables import blank_batch, rate_shares, variable_shapes
from sgg_jax.runs.checkpoints import Checkpoints
from sgg_jax.training.batches import MapBatches
from sgg_jax.training.flips import randomly_flipped
from sgg_jax.training.sides import flips_for
from sgg_jax.training.starting import data_info

pytestmark = pytest.mark.usefixtures("only_one_device")
HEADS = {"finetune": "heads", "steps": 4, "validation.every": 2, "batch_size": 4}


@pytest.fixture(scope="module")
def vgg(photos, tmp_path_factory):
    """A store with maps, from the narrow VGG16 detector."""
    folder = tmp_path_factory.mktemp("vgg")
    names = write_dataset(folder, [*OBJECTS, *"abcdef"]) / "vocabulary.json"
    options = {"vocabulary": names, "detections": photos / "detections.jsonl", "training_pairs": 2}
    checkpoint = VGG_DETECTOR / "vg-faster-rcnn.tar"
    return sgg_jax.extract_store(photos, checkpoint, folder, precision="float32", **options)


@pytest.fixture(scope="module")
def source(vgg):
    store = open_store(vgg)
    return StoredPhotos(store, None, lambda: stored_network(store.extractor_weights(), "store"))


def test_a_flipped_scene_has_the_maps_of_its_mirrored_photo_and_mirrored_boxes(
    vgg, source, photos, one_device
):
    settings = settings_from(tiny_config(vgg, {**HEADS, "sampling.flips": True, "batch_size": 8}))
    split = SplitWithMaps(open_store(vgg)["train"], source)
    flips = flips_for(settings, split)
    flips = flips._replace(labels=np.arange(6), predicates=np.arange(4))  # as if none had a side
    batch = next(MapBatches(split, flips, settings, every_scene, one_device).after(0))
    batch = jax.tree.map(lambda x: x[0], batch)
    assert 0 < batch.maps.flipped.sum() < 8
    seen = jax.device_get(jax.jit(lambda b: randomly_flipped(b, None, split.spec, flips))(batch))
    by_first_box = {round(1.25 * float(s.boxes[0].sum())): s for s in split.scenes()}
    for image, start in enumerate(seen.object_start):
        scene = by_first_box[round(float(batch.boxes[start].sum()))]
        photo, box = read_photo(photos / scene.file), 1.25 * scene.boxes[0]
        if seen.maps.flipped[image]:
            photo, box = ImageOps.mirror(photo), [800 - box[2], box[1], 800 - box[0], box[3]]
        cells = source.network.look(photo, scene).pooled.cells
        np.testing.assert_allclose(seen.maps.cells[image], cells, rtol=2e-3, atol=2e-3)
        np.testing.assert_allclose(seen.boxes[start], box)
        np.testing.assert_allclose(seen.maps.stride[image], 16 * 800 / 592, rtol=1e-6)


def test_a_scene_with_a_predicate_that_has_no_mirror_is_never_flipped(vgg, source, one_device):
    settings = settings_from(tiny_config(vgg, {**HEADS, "sampling.flips": True}))
    split = SplitWithMaps(open_store(vgg)["train"], source)
    flips = flips_for(settings, split)._replace(
        labels=np.arange(6), predicates=np.array([0, 1, -1, 3])
    )
    batches = MapBatches(split, flips, settings, every_scene, one_device)
    for index, scene in enumerate(split.scenes()):
        ever = any(batches._is_flipped(index, step) for step in range(20))
        assert ever == (2 not in scene.relations[:, 1])


def test_stored_maps_train_with_no_photos_and_resume_exactly(vgg, photos, tmp_path, one_cpu):
    changes = {**HEADS, "photos": str(tmp_path / "gone"), "optimizer.schedule": "constant"}
    changes |= {"task": "sgdet", "sgdet.pairs": "overlapping", "sgdet.nms": "per_class"}

    def trained(name, steps):
        config = tiny_config(vgg, {**changes, "steps": steps, "validation.every": 99}, "imp:small")
        return sgg_jax.train(config, tmp_path / name, one_cpu)

    whole = trained("whole", 4)
    assert trained("resumed", 2).step == 2
    trained("resumed", 4)
    trees = []
    for name in ("whole", "resumed"):
        with Checkpoints(tmp_path / name / "checkpoints", read_only=True) as checkpoints:
            trees.append(checkpoints.tree(4, "variables"))
    assert_trees_close(*trees)
    assert (whole.config.model.roi_head, whole.config.model.roi_dim) == ("vgg", 32)

    # The heads are copies of the detector's, which have moved a little.
    start = whole.inputs.extractor.network.head_variables()["params"]["union_head"]["fc6"]["kernel"]
    moved = np.abs(whole.params["roi_head"]["union_head"]["fc6"]["kernel"] - start).max()
    assert 0 < moved < 0.1 * 4 * 4e-3  # at a tenth of Adam's largest steps

    example = whole.examples()[0]
    graph, pairs = whole.predict(example), ordered_pairs(len(example.scene.boxes))
    near = pairs[overlapping(example.scene, pairs)].tolist()
    assert sorted([s, o] for s, _, o, _ in graph["triples"]) == near and len(near) < len(pairs)
    line = read_lines(photos / "detections.jsonl")[-3]
    [direct] = sgg_jax.predict_photos(whole, photos / line["file"], boxes=[line], top_k=100)
    scores = [sorted(triple[3] for triple in one["triples"]) for one in (direct, graph)]
    assert scores[0] == pytest.approx(scores[1], rel=0.02)  # the store has half precision
    with pytest.raises(SggError, match="if the dataset has moved"):
        sgg_jax.train(tiny_config(vgg, {**changes, "sampling.flips": True}), tmp_path / "flips")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smn_pum", "vctree_hl"])
def test_eight_devices_train_from_flipped_photos_as_one_does(photos, tmp_path, name):
    store = sgg_jax.extract_store(
        photos, photos / "resnet.safetensors", tmp_path, precision="float32"
    )
    assert open_store(store)["train"].maps is None
    changes = {**HEADS, "steps": 2, "batch_size": 6, "task": "sgcls", "model.roi_dim": 8}
    changes |= {"sampling.flips": True, "optimizer.name": "sgd", "sampling.max_pairs": 8}
    changes |= {"reinforcement.steps": 1} if name == "vctree_hl" else {}
    config = tiny_config(store, changes, f"{name}:small")
    one, eight = (
        sgg_jax.train(config, tmp_path / str(n), Devices(jax.devices("cpu")[:n])) for n in (1, 8)
    )
    assert_trees_close(eight.variables, one.variables, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["imp", "smn_pum", "kern", "dist", "penet", "best"])
def test_each_kind_of_model_takes_the_heads_features_at_its_lineages_rate(vgg, source, name):
    changes = {"finetune": "heads", "model.roi_head": "fpn", "model.roi_dim": 12, "task": "sgcls"}
    settings = settings_from(tiny_config(vgg, changes, "imp" if name == "imp" else f"{name}:small"))
    data = data_info(settings, open_store(vgg)["train"], source.network.map_spec)
    model = Parts(settings).model(data)
    outputs = jax.eval_shape(model.apply, variable_shapes(model), blank_batch(data))
    assert outputs.predicate_scores.shape == (1, 7, 4)
    rates = rate_shares(model)
    copies = [rates["roi_head"].pop(head) for head in ("object_head", "union_head")]
    assert set(jax.tree.leaves(copies)) == {0.1 if name == "imp" else 1}
    assert set(jax.tree.leaves(rates)) == {1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.roi_dim": 8}, "copies of the backbone's, which are 32 wide"),
        ({"finetune": "none", "model.roi_rate": 0.5}, "model.roi_rate = 0.5 would be ignored"),
        ({"finetune": "none", "model.roi_head": "vgg"}, "finetune is 'none'"),
        ({"sgdet.matches": 1}, "the task is predcls"),
    ],
)
def test_settings_that_cannot_work_are_refused(vgg, tmp_path, changes, message):
    with pytest.raises(SggError, match=message):
        sgg_jax.train(tiny_config(vgg, {**HEADS, **changes}), tmp_path)


def test_features_with_no_backbone_cannot_be_fine_tuned(store, tmp_path):
    with pytest.raises(SggError, match="finetune needs a backbone, and layout features have none"):
        sgg_jax.train(tiny_config(store, HEADS), tmp_path)


def test_a_damaged_map_is_named(vgg, tmp_path):
    with h5py.File(shutil.copy(vgg, tmp_path / "store.h5"), "r+") as file:
        file["train/maps"][3, 0, 0] += 1
    with pytest.raises(SggError, match="train/maps is damaged at scene 3"):
        open_store(tmp_path)["train"].maps[3]
