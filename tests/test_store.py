"""The feature store, the layout extractor, the demo's scenes and the statistics."""

import shutil
from collections import Counter
from dataclasses import replace

import h5py
import numpy as np
import pytest
from helpers import random_records, read_lines, write_dataset
from hypothesis import given
from hypothesis import strategies as st

from sgg_jax import SggError, extract_store
from sgg_jax.data import demo
from sgg_jax.data.dataset import read_dataset
from sgg_jax.data.scenes import Scene, ordered_pairs, union_pairs, union_rows
from sgg_jax.data.statistics import count_statistics
from sgg_jax.data.store.opening import open_store
from sgg_jax.data.vocabulary import Vocabulary
from sgg_jax.features import layout


def scene_of(boxes, labels=None, relations=()):
    labels = np.array(labels or [1] * len(boxes), np.int32)
    rows = np.array(relations, np.int32).reshape(-1, 3)
    return Scene(0, 640, 480, np.array(boxes, np.float32).reshape(-1, 4), labels, rows)


def test_a_store_gives_back_every_scene_with_its_own_features(tmp_path, monkeypatch):
    monkeypatch.setattr("sgg_jax.features.layout._PAIRS_PER_CHUNK", 40)
    monkeypatch.setattr("sgg_jax.data.store.writing._BUFFER_BYTES", 30_000)
    records = random_records(30, 0, fewest=0)
    [other] = random_records(1, 1)
    records[3] |= {"image_id": "ünï", "file": "images/ünï.jpg"}
    write_dataset(tmp_path, train=records, val=[], test=[other | {"image_id": 10**30}])
    with open_store(extract_store(tmp_path, "layout", tmp_path / "out.h5")) as store:
        assert (len(store["train"]), len(store["val"])) == (30, 0)
        assert store["test"].scene(0).image_id == str(10**30)
        for record, (scene, features) in zip(records, store["train"], strict=True):
            assert (scene.image_id, scene.file) == (record["image_id"], record.get("file", ""))
            assert scene.boxes.tolist() == record["boxes"]
            assert [store.vocabulary.objects[i - 1] for i in scene.labels] == record["labels"]
            named = [[s, store.vocabulary.predicates[p - 1], o] for s, p, o in scene.relations]
            assert named == record["relations"]
            alone = layout.extract([scene])
            np.testing.assert_array_equal(features.roi, alone.roi.astype(np.float16))
            np.testing.assert_array_equal(features.union, alone.union.astype(np.float16))


@given(st.integers(0, 12), st.booleans())
def test_each_pair_finds_its_union(objects, directed):
    pairs = ordered_pairs(objects)
    found = union_pairs(objects, directed)[union_rows(pairs, objects, directed)]
    np.testing.assert_array_equal(found, pairs if directed else np.sort(pairs, axis=1))


def test_a_store_is_not_overwritten_unasked_or_by_a_failed_extraction(
    tmp_path, dataset, monkeypatch
):
    out = extract_store(dataset, "layout", tmp_path / "store.h5")
    before = out.read_bytes()
    with pytest.raises(SggError, match="already exists"):
        extract_store(dataset, "layout", out)

    def overflowing(scenes, extract=layout.extract):
        features = extract(scenes)
        features.roi[len(scenes[0].boxes)] = 1e5
        return features

    monkeypatch.setattr(layout, "extract", overflowing)
    second = read_lines(dataset / "train.jsonl")[1]["image_id"]
    with pytest.raises(SggError, match=f"image {second}: its roi features .* half precision"):
        extract_store(dataset, "layout", out, overwrite=True)
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_bytes() == before


def test_a_newer_or_foreign_or_cut_off_store_is_refused(tmp_path, store):
    with h5py.File(shutil.copy(store, tmp_path / "newer"), "a") as file:
        file.attrs["format_version"] += 1
    h5py.File(tmp_path / "foreign", "w").close()
    (tmp_path / "cut").write_bytes(store.read_bytes()[:-999])
    for name, cause in [
        ("newer", "upgrade"),
        ("foreign", "not a feature store"),
        ("cut", "readable"),
    ]:
        with pytest.raises(SggError, match=f"{name}: .*{cause}"):
            open_store(tmp_path / name)


def test_the_fingerprint_follows_the_training_data(tmp_path, dataset, store):
    same = open_store(extract_store(dataset, "layout", tmp_path / "same")).fingerprint
    other = write_dataset(tmp_path / "other", train=random_records(48, 5))
    assert same == open_store(store).fingerprint
    assert same != open_store(extract_store(other, "layout", other)).fingerprint


sides = st.integers(0, 900)
boxes = st.builds(
    lambda x, y, w, h: [x, y, x + w, y + h], *[st.integers(-50, 700)] * 2, sides, sides
)


@given(st.lists(boxes, max_size=4))
def test_layout_features_are_bounded_and_pairs_ignore_their_place_in_the_image(corners):
    scene = scene_of(corners)
    features, moved = (
        layout.extract([scene]),
        layout.extract([replace(scene, boxes=scene.boxes + 64)]),
    )
    assert features.roi.shape == (len(corners), layout.SPEC.roi_dim)
    assert (np.abs(features.roi) <= 1).all() and (np.abs(features.union) <= 1).all()
    np.testing.assert_array_equal(features.union, moved.union)


def test_layout_features_never_read_labels_or_relations(dataset):
    scene = read_dataset(dataset).splits["train"][0]
    blank = replace(scene, labels=scene.labels * 0, relations=scene.relations[:0])
    np.testing.assert_equal(layout.extract([blank]), layout.extract([scene]))


def test_statistics_on_a_worked_example():
    corners = [[0, 0, 10, 10], [5, 5, 20, 20], [100, 100, 120, 120]]
    related = scene_of(corners, [1, 2, 2], [[0, 1, 1], [0, 1, 1], [0, 2, 2]])
    only_apart = scene_of(corners, [1, 2, 1], [[0, 2, 2]])
    vocabulary = Vocabulary(("a", "b"), ("on", "near"))

    overlapping = count_statistics([related, only_apart], vocabulary)
    assert overlapping.counts[1, 2].tolist() == [2, 2, 0]
    assert overlapping.counts[2, 1].tolist() == [2, 0, 0]
    assert overlapping.counts[1, 1].tolist() == [1, 0, 0]
    assert overlapping.probabilities()[1, 2].tolist() == [0.5, 0.5, 0]
    assert sorted(overlapping.seen_triples.tolist()) == [[1, 1, 2], [1, 2, 1], [1, 2, 2]]

    # Subject 1 has counts [4, 2, 0], object 1 [4, 0, 0] and all pairs [11, 2, 0].
    smoothed = overlapping.probabilities(smoothing=10)
    np.testing.assert_allclose(smoothed[1, 1], [1, 0, 0])
    expected = np.array([4 * 4 / 11, 2 * 2 / 2, 0])
    np.testing.assert_allclose(
        smoothed[1, 2], ([2, 2, 0] + 10 * expected / expected.sum()) / 14, rtol=1e-6
    )

    every = count_statistics([related, only_apart], vocabulary, overlapping_only=False)
    assert every.counts[1, 2].tolist() == [5, 2, 1]
    assert every.counts[1, 1].tolist() == [3, 0, 1]


def test_the_demo_depends_on_its_seed_alone_and_has_a_long_tail():
    (first, extract), (_, extract_again), (other, _) = map(demo.draw, (0, 0, 1))
    train = first.dataset.splits["train"]
    np.testing.assert_equal(extract("train", 0), extract_again("train", 0))
    assert not np.array_equal(train[0].boxes, other.dataset.splits["train"][0].boxes)
    counts = sorted(Counter(p for scene in train for p in scene.relations[:, 1]).values())
    assert len(counts) == len(first.dataset.vocabulary.predicates)
    assert counts[-1] > 20 * counts[0]
