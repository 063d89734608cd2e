"""Packing plans, pair sampling and the stream of training batches."""

import itertools

import jax
import numpy as np
import pytest
from helpers import tiny_config, training_batches
from hypothesis import given
from hypothesis import strategies as st

from sgg_jax.config.loading import settings_from
from sgg_jax.data.batch import Item, pack
from sgg_jax.data.dataset import read_dataset
from sgg_jax.data.packing import EMPTY, MAX_SHAPES, Shape, plan_batches
from sgg_jax.data.pairs import annotated_pairs, sample_pairs
from sgg_jax.data.scenes import Example, Features, FeatureSpec, Scene, union_pairs
from sgg_jax.data.store.opening import open_store


@given(
    counts=st.lists(st.integers(0, 50), min_size=1, max_size=120),
    groups=st.integers(1, 4),
    group_size=st.integers(1, 8),
    devices=st.integers(1, 8),
)
def test_each_epoch_has_every_scene_once_in_shapes_that_fit(counts, groups, group_size, devices):
    counts = np.array(counts)
    options = {
        "batch_size": groups * group_size,
        "groups": groups,
        "directed": False,
        "max_pairs": 300,
    }
    plan, on_one = (
        plan_batches(counts, devices=n, **options).shuffled(np.random.default_rng(0))
        for n in (devices, 1)
    )
    assert sorted(plan.slots[plan.slots != EMPTY]) == list(range(len(counts)))
    assert len(set(plan.shapes)) <= MAX_SHAPES
    for slots, shape, alone in zip(plan.slots, plan.shapes, on_one.slots, strict=True):
        assert set(slots[slots != EMPTY]) == set(alone[alone != EMPTY]) != set()
        for row in slots:
            n = counts[row[row != EMPTY]]
            assert n.sum() <= shape.objects
            assert np.minimum(n * (n - 1), 300).sum() <= shape.pairs
            assert np.minimum(n * (n - 1) // 2, 300).sum() <= shape.unions


def assert_little_padding(counts, devices, images):
    for groups, max_pairs in [(devices * images // 8, 1024), (devices, None)]:
        plan = plan_batches(
            counts, batch_size=devices * images, devices=devices, groups=groups, directed=True,
            max_pairs=max_pairs,
        )  # fmt: skip
        _, objects, pairs, _ = devices * np.sum(plan.shapes, axis=0)
        assert counts.sum() > 0.85 * objects
        assert np.minimum(counts * (counts - 1), max_pairs or np.inf).sum() > 0.85 * pairs


layouts = pytest.mark.parametrize(("devices", "images"), [(1, 8), (8, 8), (2, 16), (1, 64)])


@layouts
def test_padding_is_under_15_percent_on_long_tailed_sizes(devices, images):
    counts = 2 + np.random.default_rng(0).gamma(2.6, 4.15, 5000).astype(int)
    assert_little_padding(counts, devices, images)


@pytest.mark.parametrize("name", ["vg150/train", "vg150-all-boxes/test"])
def test_padding_is_under_15_percent_on_visual_genome(real_data, name):
    folder, split = name.split("/")
    counts = np.array([len(s.boxes) for s in read_dataset(real_data / folder).splits[split]])
    for devices, images in layouts.args[1]:
        assert_little_padding(counts, devices, images)


def test_epochs_differ_in_which_scenes_share_a_step():
    counts = np.random.default_rng(0).integers(2, 12, 400)
    plan = plan_batches(counts, batch_size=8, devices=1, groups=1, directed=True)
    epochs = [plan.shuffled(np.random.default_rng(seed)).slots[:, 0] for seed in (0, 1)]
    assert not set(map(frozenset, epochs[0])) & set(map(frozenset, epochs[1]))


def scene_with(objects, relations):
    boxes, labels = np.zeros((objects, 4), np.float32), np.ones(objects, np.int32)
    return Scene(0, 9, 9, boxes, labels, np.array(relations, np.int32).reshape(-1, 3))


def test_training_draws_among_all_of_a_pairs_annotations():
    scene = scene_with(2, [[0, 1, 1], [0, 1, 1], [0, 1, 1], [0, 2, 1], [1, 3, 1]])
    random = np.random.default_rng(0)
    drawn = np.array(
        [sample_pairs(scene, annotated_pairs(scene), random, 9, 9).predicates for _ in range(2000)]
    )
    assert np.bincount(drawn[:, 0]) / 2000 == pytest.approx([0, 0.75, 0.25], abs=0.03)
    assert not drawn[:, 1].any()


@given(st.integers(2, 9), st.integers(1, 80), st.integers(1, 12), st.booleans(), st.integers(0, 99))
def test_sampled_pairs_keep_their_budget_target_and_union(
    objects, max_pairs, max_related, directed, seed
):
    random = np.random.default_rng(seed)
    truth = {pair: int(random.integers(3)) for pair in itertools.permutations(range(objects), 2)}
    scene = scene_with(objects, [[s, p, o] for (s, o), p in truth.items() if p])
    pairs = sample_pairs(scene, annotated_pairs(scene), random, max_pairs, max_related)
    related = min(len(scene.relations), max_related, max_pairs)
    unrelated = min(len(truth) - len(scene.relations), max_pairs - related)
    assert np.count_nonzero(pairs.predicates) == related
    assert len(set(map(tuple, pairs.boxes))) == len(pairs.boxes) == related + unrelated
    assert pairs.predicates.tolist() == [truth[tuple(pair)] for pair in pairs.boxes]

    # Each union feature spells the pair it belongs to.
    example = Example(scene, Features(np.zeros((objects, 1)), union_pairs(objects, directed)))
    spec, count = FeatureSpec("test", 1, 1, 2, directed, False), 2 * len(pairs.boxes)
    batch = pack([[Item(0, example, pairs)] * 2], Shape(2, 20, count, count), spec, classes=2)
    wanted = pairs.boxes if directed else np.sort(pairs.boxes, axis=1)
    np.testing.assert_array_equal(batch.union_features[0, batch.union_index[0]], [*wanted, *wanted])


def test_a_batch_depends_only_on_the_seed_and_its_step(store, one_device):
    def batches(seed, after):
        settings = settings_from(tiny_config(store, {"seed": seed, "sampling.max_pairs": 10}))
        stream = training_batches(open_store(store)["train"], settings, one_device).after(after)
        return jax.device_get(list(itertools.islice(stream, 15 - after)))

    whole = batches(seed=0, after=0)
    np.testing.assert_equal(batches(seed=0, after=7), whole[7:])
    assert not np.array_equal(batches(seed=1, after=0)[0].scene_seed, whole[0].scene_seed)
