"""Models with PUM: their training, their seeds and oracle recall."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from helpers import (
    PREDICATES,
    assert_trees_close,
    first_batch,
    new_model,
    read_lines,
    tiny_config,
    total_loss,
    write_dataset,
)
from scipy.special import softmax

import sgg_jax
from sgg_jax import SggError
from sgg_jax._internal.devices import AXIS
from sgg_jax.config.loading import settings_from
from sgg_jax.config.schema import Effect, replaced
from sgg_jax.data.scenes import ordered_pairs
from sgg_jax.evaluation.inference import Predictor
from sgg_jax.evaluation.predictions import Prediction, softmax_draws
from sgg_jax.models.assembly import Parts
from sgg_jax.models.variables import variable_shapes
from sgg_jax.ops.boxes import iou

SEEDS = [4, 0, 9]


@pytest.fixture(scope="module")
def sampling(store, tmp_path_factory, one_device):
    """Wide enough to sample its outputs, and noisy enough for its seeds to disagree."""
    changes = {"pum.samples": 2, "model.pair_dim": 32}
    config = tiny_config(store, changes, "dist_pum:small")
    return sgg_jax.train(config, tmp_path_factory.mktemp("pum"), one_device)


@pytest.fixture(scope="module")
def records(dataset):
    return read_lines(dataset / "test.jsonl")


@pytest.fixture(scope="module")
def evaluation(sampling):
    return sampling.evaluate(seeds=SEEDS)


@pytest.mark.slow
def test_no_sample_and_no_hinge_is_training_on_the_mean_alone(store):
    changes = {"pum.sample_weight": 0, "pum.entropy_weight": 0}
    twin, variables = new_model(tiny_config(store, changes, "imp_pum:small"))
    plain, _ = new_model(tiny_config(store, name="imp:small"))
    _, batch = first_batch(store, 4)
    batch = batch._replace(predicates=np.arange(len(batch.predicates)) % 4)

    def folded(params):
        """φ(μ) is one affine layer, which makes the twin a plain model."""
        mean, last = params["distribution"]["mean"], params["classifier"]
        kernel, bias = (
            jax.numpy.dot(mean[k], last["kernel"], precision="highest") for k in ("kernel", "bias")
        )
        return {
            "encoder": params["encoder"],
            "classifier": {"kernel": kernel, "bias": bias + last["bias"]},
        }

    def loss_and_gradient(model, change):
        def loss(params, batch):
            return total_loss(model, {"params": change(params)}, batch, jax.random.key(0))[0]

        mapped = jax.vmap(jax.value_and_grad(loss), (None, 0), axis_name=AXIS)
        return jax.jit(mapped)(variables["params"], jax.tree.map(lambda x: x[None], batch))

    actual = loss_and_gradient(twin, lambda params: params)
    assert_trees_close(actual, loss_and_gradient(plain, folded), rtol=1e-4, atol=1e-6)
    assert not any(map(np.any, jax.tree.leaves(actual[1]["distribution"]["log_variance"])))


@pytest.mark.parametrize(
    ("name", "floor"),
    [("dist_pum", 200), ("kern_pum", 200), ("rescagcn_pum", 200),
     ("imp_pum:small", 200 * 128 / 512),
     ("dist_pum:small", 200 * 256 / 4096), ("kern_pum:small", 200 * 16 / 512)],
)  # fmt: skip
def test_the_entropy_floor_scales_with_the_width(run, name, floor):
    settings = settings_from(sgg_jax.load_config(name))
    model, batch = Parts(settings).model(run.model.data), run.batch([run.examples()[0]])
    widths = []

    def trace(variables):
        options = {"train": True, "rngs": {"dropout": jax.random.key(0)}, "mutable": True}
        widths.append(model.apply(variables, batch, **options)[0].auxiliary["relative_width"])

    jax.eval_shape(trace, variable_shapes(model))
    assert [200 * width for width in widths] == [floor]


@pytest.mark.slow
def test_sampled_outputs_and_sampled_features_have_one_distribution(sampling, store, monkeypatch):
    model = Parts(replaced(sampling.config, {"pum.samples": 1000})).model(sampling.model.data)
    _, batch = first_batch(store, 2)

    def scores(project_above):
        monkeypatch.setattr("sgg_jax.models.model._PROJECT_ABOVE", project_above)
        seeds = np.arange(20, dtype=np.uint32)
        apply = jax.jit(lambda v, b: model.apply(v, b, effect=Effect("tde"), seeds=seeds)[:2])
        return (np.asarray(x)[..., batch.pair_mask, :] for x in apply(sampling.variables, batch))

    (at_mean, exact), (_, direct) = scores(0), scores(1000)
    assert not np.array_equal(exact, direct)
    np.testing.assert_allclose(exact.mean(axis=0), direct.mean(axis=0), atol=3e-3)
    assert exact.std(axis=0).mean() == pytest.approx(direct.std(axis=0).mean(), rel=0.1)
    assert np.abs(softmax(at_mean, axis=1) - direct.mean(axis=0)).max() > 6e-3


def test_samples_depend_only_on_the_seed_and_the_scene(sampling, records, tmp_path, one_device):
    write_dataset(tmp_path, test=records[:4:-1])
    other = sampling.examples(data=sgg_jax.extract_store(tmp_path, "layout", tmp_path))
    counts = np.array([len(example.scene.boxes) for example in other])
    predictor = Predictor(sampling.model, Effect("tde"), one_device)
    for index, predictions in predictor.read(
        sampling.variables, other, counts, np.arange(len(counts)), 4, SEEDS
    ):
        for seed, prediction in zip(SEEDS, predictions, strict=True):
            alone = sampling.scores(records[-1 - index], seed=seed).predicate_scores
            np.testing.assert_allclose(prediction.predicate_scores, alone, atol=1e-5)
        assert np.abs(predictions[0].predicate_scores - alone).max() > 1e-3


def test_several_seeds_give_the_mean_and_spread_of_each_alone(sampling, evaluation):
    assert sgg_jax.load_run(sampling.path).evaluate(seeds=SEEDS) == evaluation
    alone = [sampling.evaluate(seeds=[seed]).metrics for seed in SEEDS]
    assert alone[1] == sampling.evaluate().metrics
    for key, mean in evaluation.metrics.items():
        values = [metrics[key] for metrics in alone]
        assert (mean, evaluation.std[key]) == pytest.approx(
            (np.mean(values), np.std(values, ddof=1))
        )
    assert evaluation.std["R@100"] > 0


def test_oracle_recall_against_plain_sets(sampling, records, evaluation):
    for cut, actual in [
        (20, evaluation.oracle_recall_at["oR@20"]),
        (999, evaluation.oracle_recall),
    ]:
        recalls = []
        for record in records:
            found, labels = set(), record["labels"]
            boxes = np.array(record["boxes"])
            alike = iou(boxes[:, None], boxes) >= 0.5
            alike &= np.equal.outer(labels, labels)
            for seed in SEEDS:
                for s, p, o, _ in sampling.predict(record, top_k=cut, seed=seed)["triples"]:
                    found |= {
                        row
                        for row, (a, q, b) in enumerate(record["relations"])
                        if p == q and alike[s, a] and alike[o, b]
                    }
                recalls.append(100 * len(found) / len(record["relations"]))
        assert actual == pytest.approx(np.reshape(recalls, (-1, 3)).mean(axis=0))
    assert evaluation.oracle_recall[0] < evaluation.oracle_recall[-1]
    assert evaluation.softmax_oracle_recall is None


def test_without_pum_oracle_recall_is_flat_and_softmax_draws_rise(run):
    plain, several = run.evaluate(), run.evaluate(seeds=range(6))
    assert several.metrics == plain.metrics and not any(several.std.values())
    assert several.oracle_recall == pytest.approx([plain.metrics["R@100"]] * 6)
    drawn = several.softmax_oracle_recall
    assert drawn == sorted(drawn) and drawn[-1] > drawn[0]


def test_softmax_draws_follow_the_real_predicates_probabilities():
    scores = np.float32([[0.9, 0.06, 0.03, 0.01], [0.2, -0.1, 0.0, 0.8]])
    prediction = Prediction(7, np.array([1, 2]), np.ones(2), np.zeros((2, 4)), scores, None)
    drawn = np.array([graph.triples[:, 1] for graph in softmax_draws(prediction, range(3000))])
    assert np.bincount(drawn[:, 0]) / 3000 == pytest.approx([0, 0.6, 0.3, 0.1], abs=0.03)
    assert (drawn[:, 1] == 3).all()


def test_each_pairs_entropy_top_predicates_and_predictions(sampling, run, records):
    record = max(records, key=lambda record: len(record["boxes"]))
    predictions = [sampling.scores(record, seed=seed) for seed in SEEDS]
    rows, pairs = (
        ordered_pairs(len(record["boxes"])).tolist(),
        sampling.uncertainty(record, SEEDS, top=2)["pairs"],
    )
    assert sorted([pair["subject"], pair["object"]] for pair in pairs) == rows
    for pair in pairs:
        row = rows.index([pair["subject"], pair["object"]])
        each = np.array([prediction.predicate_scores[row, 1:] for prediction in predictions])
        ranked = sorted(zip(PREDICATES, each.mean(axis=0), strict=True), key=lambda item: -item[1])
        assert dict(pair["top"]) == pytest.approx(dict(ranked[:2]), abs=1e-6)
        assert pair["predictions"] == [PREDICATES[index] for index in each.argmax(axis=1)]
    assert any(len(set(pair["predictions"])) > 1 for pair in pairs)

    params = jax.tree.map(np.copy, sampling.params)
    params["distribution"]["log_variance"]["kernel"] *= 0
    params["distribution"]["log_variance"]["bias"][:] = np.log(4)
    fixed = dataclasses.replace(sampling, params=params).uncertainty(record, SEEDS)["pairs"]
    assert fixed[0]["entropy"] == pytest.approx(16 * np.log(2 * np.pi * np.e * 4))
    [first, *_] = run.uncertainty(record, [0, 1])["pairs"]
    assert first["entropy"] is None and first["predictions"] == [first["top"][0][0]] * 2


def test_the_command_reports_spread_oracle_recall_and_uncertainty(
    sampling, evaluation, records, command, tmp_path
):
    out, saved = tmp_path / "out.json", tmp_path / "uncertainty.jsonl"
    flags = "--seeds", "4, 0,9", "--json", out, "--save-uncertainty", saved
    status, table, _ = command("evaluate", "--workdir", sampling.path, *flags)
    result = json.loads(out.read_text())
    assert status == 0 and result["std"].keys() == result["metrics"].keys()
    assert (result["std"], result["oracle_recall"]) == (evaluation.std, evaluation.oracle_recall)
    assert f"{result['metrics']['R@50']:.2f} ± {result['std']['R@50']:.2f}" in table
    assert re.search(rf"^3 .* {result['oracle_recall'][2]:.2f}$", table, re.MULTILINE)
    [line] = [line for line in read_lines(saved) if line["image_id"] == records[0]["image_id"]]
    expected = sampling.uncertainty(records[0], SEEDS)["pairs"]
    assert [p["predictions"] for p in line["pairs"]] == [p["predictions"] for p in expected]


@pytest.mark.parametrize("seeds", [[], [1, 1], [-1], [2**32], range(10**9)])
def test_seeds_that_cannot_work_are_refused(run, seeds):
    with pytest.raises(SggError, match="seed"):
        run.evaluate(seeds=seeds)
