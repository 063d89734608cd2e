"""sgg compare: its statistics, its resuming, and its tables and figures."""

import base64
import csv
import itertools
import json
import os
import re
import shutil
import signal
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import after_step, random_records, read_lines, write_dataset
from scipy import stats

import sgg_jax
from sgg_jax import SggError
from sgg_jax.comparison.entries import Training, plan_entries
from sgg_jax.comparison.published import published_beside
from sgg_jax.config.loading import settings_from
from sgg_jax.evaluation.matching import Protocol
from sgg_jax.fusion import contributions, dist_fusion
from sgg_jax.report import comparison_figures, comparison_formats, run_figures
from sgg_jax.runs.curves import logged_curves
from sgg_jax.runs.run import Run

pytestmark = pytest.mark.usefixtures("only_one_device")
ODD = ["$5 <b>&_{", "left of", "=near|$"]
SHORT = "+steps=20+batch_size=8+validation.every=10+model.hidden_dim=8+model.pair_dim=16"
MODELS = ["freq:small", "dist_pum:small" + SHORT]


@pytest.fixture(scope="module")
def odd_store(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("odd"), {"above": ODD[0], "near": ODD[2]}
    sizes = {"train": 48, "val": 8, "test": 40}
    splits = {name: random_records(n, seed) for seed, (name, n) in enumerate(sizes.items())}
    for record in itertools.chain(*splits.values()):
        record["relations"] = [[s, names.get(p, p), o] for s, p, o in record["relations"]]
    return sgg_jax.extract_store(write_dataset(folder, predicates=ODD, **splits), "layout", folder)


@pytest.fixture(scope="module")
def compared(odd_store, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    options = {"effects": ["none", "tde"], "adjust": True, "samples": 3}
    return out, sgg_jax.compare(MODELS, out, seeds=[0, 1], changes={"data": odd_store}, **options)


def test_means_and_deviations_are_those_of_each_runs_own_evaluation(compared):
    rows = compared[1].rows
    assert [(len(row.runs), row.effect, bool(row.adjustments)) for row in rows] == [
        (1, "none", False), (1, "none", True),
        (2, "none", False), (2, "none", True), (2, "tde", False), (2, "tde", True),
    ]  # fmt: skip
    row = rows[-2]
    each = [sgg_jax.load_run(path).evaluate(effect="tde", seeds=range(3)) for path in row.runs]
    for key in each[0].metrics:
        parts = [key.replace("F", name) for name in ("R", "mR")]  # F is that of the two means
        values = [stats.hmean([one.metrics[part] for part in parts]) for one in each]
        assert row.interval(key).value == pytest.approx(np.mean(values), abs=1e-9)
        assert row.std(key) == pytest.approx(np.std(values, ddof=1), abs=1e-9)
    gains = [one.oracle_recall[-1] - one.oracle_recall[0] for one in each]
    assert row.by_seed["oR_gain"] == pytest.approx(gains)
    assert min(gains) > 0
    thirds = [row.interval(f"mR_{third}@100").value for third in ("head", "body", "tail")]
    assert np.mean(thirds) == pytest.approx(row.interval("mR@100").value)
    assert row.gain_over(row, "R@100") == (0, 0, 0)


@pytest.mark.slow
def test_the_command_goes_on_from_what_is_stored(compared, odd_store, command, monkeypatch):
    out, comparison = compared
    evaluate, splits = Run.evaluate, []
    monkeypatch.setattr(
        Run, "evaluate", lambda run, split, **k: splits.append(split) or evaluate(run, split, **k)
    )
    monkeypatch.setattr("sgg_jax.training.loop.build_step", None)
    flags = ["--seeds", "0,1", "--effects", "none,TDE", "--adjust", "--samples", "3"]
    status, text, _ = command("compare", *MODELS, *flags, "--out", out, "--config.data", odd_store)
    assert status == 0
    assert "test" not in splits
    assert comparison_formats.as_text(comparison) in text

    page = (out / "comparison.html").read_text()
    sources = re.findall(r'(?:src|href)="([^,"]*),?([^"]*)"', page)
    assert {kind for kind, _ in sources} == {"data:image/svg+xml;base64"}
    assert len(re.findall("<h3>", page)) == 9
    assert any(b"$5 &lt;b&gt;" in base64.b64decode(svg) for _, svg in sources)
    with (out / "comparison.csv").open() as file:
        lines = {(line["model"], line["metric"]): line for line in csv.DictReader(file)}
    last = comparison.rows[-1]
    found = [float(lines[last.name, "mR@50"][key]) for key in ("gain", "gain_low", "gain_high")]
    assert found == pytest.approx(last.gain_over(comparison.rows[1], "mR@50"), abs=1e-4)


@pytest.mark.slow
def test_a_stopped_comparison_ends_as_an_unbroken_one(compared, odd_store, tmp_path, monkeypatch):
    options = {"seeds": [0], "changes": {"data": odd_store}, "samples": 3}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, 7, lambda _: os.kill(os.getpid(), signal.SIGINT))
        sgg_jax.compare(MODELS, tmp_path, **options)
    with pytest.raises(SggError, match="is unfinished"):
        sgg_jax.compare(list((tmp_path / "runs").iterdir()), tmp_path)
    resumed, whole = sgg_jax.compare(MODELS, tmp_path, **options).rows[1], compared[1].rows[-2]
    assert resumed.by_seed == {key: values[:1] for key, values in whole.by_seed.items()}


def test_finished_runs_of_one_config_are_seeds_of_one_row(compared, tmp_path):
    out, comparison = compared
    row = comparison.rows[-2]
    copies = [shutil.copytree(path, tmp_path / f"mine_seed{n}") for n, path in enumerate(row.runs)]
    [found] = sgg_jax.compare([*copies, f"{copies[0]}/"], out, samples=3).rows
    assert (found.name, found.by_seed) == ("mine, TDE", row.by_seed)
    with pytest.raises(SggError, match="have the same config and seed"):
        sgg_jax.compare([copies[0], row.runs[0]], out)


def test_stored_scores_serve_only_their_own_test_scenes_and_only_if_whole(run, dataset, tmp_path):
    def images(count):
        folder = write_dataset(tmp_path / "other", test=read_lines(dataset / "test.jsonl")[:count])
        return sgg_jax.extract_store(folder, "layout", folder, overwrite=True)

    def compared(data):
        return sgg_jax.compare([run.path], tmp_path, data=data, samples=1).images

    assert [compared(images(count)) for count in (2, 1)] == [2, 1]
    for path in (tmp_path / "scores").iterdir():
        path.write_bytes(path.read_bytes()[:99])
    assert compared(tmp_path / "other") == 1


def test_runs_on_other_features_are_not_seeds_of_one_row(run, tmp_path):
    def copy(seed, **changes):
        record = json.loads((run.path / "config.json").read_text()) | changes
        record["config"]["seed"] = seed
        path = shutil.copytree(run.path, tmp_path / str(seed))
        (path / "config.json").write_text(json.dumps(record))
        return path

    older, other = (
        copy(1, trained_on={}, format_version=3),
        copy(2, trained_on={"train": {"features": "0"}}),
    )
    assert len(plan_entries([run.path, older], Training(tmp_path))) == 1
    assert len(plan_entries([run.path, other], Training(tmp_path))) == 2


def test_a_change_drops_the_settings_that_it_makes_idle(tmp_path):
    [entry] = plan_entries(["best:small+model.head=own+steps=1e+3"], Training(tmp_path, [4]))
    assert entry.name == "best:small model.head=own steps=1e+3"
    assert entry.settings.steps == 1000 and "count_mixing" not in entry.settings.model.options
    assert [p.name for p in entry.runs] == ["best-small-model.head=own-steps=1e%2B3-predcls-4"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("dist:small dust:small", "unknown config 'dust'"),
        ("dist:small runs/none", "runs/none: is not a folder"),
        ("dist:small sum:small+stesp=3", "did you mean 'steps'"),
        ("dist:small imp:small+model.pair_dim=3", "would be ignored"),
        ("dist:small --tasks predcls,sgdet", "needs stored detections"),
        ("dist:small --tasks sgcls --config.task=sgcls", "as --tasks alone"),
        ("dist:small sum:small --names A", "give 2 names, one for each of these: dist:small; sum"),
        ("dist:small sum:small --names A A", "two models in predcls would have the name 'A'"),
        ("dist:small --sweep steps=3", "two or more values of steps"),
        ("dist:small --sweep steps=3,x", "steps cannot be 'x'"),
        ("dist:small --sweep loss.gama=1,2", "loss.gama would be ignored"),
        ("dist:small --sweep steps=3,4 --config.steps=5", "both set and swept"),
        ("dist:small --sweep steps=3,4 --rank-by G@100", "unknown metric 'G@100'"),
        ("dist:small --rank-by F@100", "without --sweep"),
        ("dist:small --metrics wmAP_rel", "unknown metric"),
        ("dist:small configs/dist.py:small", "no such file"),
        ("dist:small motifs:small --effects tde", "motifs:small: the effect 'tde' needs"),
        ("dist:small --effects tdee", "effect cannot be 'tdee': choose from"),
        ("dist:small --metrics R@10", "unknown metric 'R@10'"),
        ("dist:small --config.seed=3", "as --seeds"),
        ("dist:small --seeds 1,1", "a seed repeats"),
        ("dist:small --samples 0", "the samples: give 1 to 100"),
        ("dist:small --split dev", "has no 'dev' split"),
        ("dist:small sum:small+data={odd}", "differ in their test scenes or classes"),
        ("{run}", "data would be ignored: every model is a finished run"),
    ],
)
def test_a_mistake_is_named_before_anything_trains(
    line, cause, command, store, odd_store, run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    words = line.format(odd=odd_store, run=run.path).split()
    status, _, errors = command("compare", *words, f"--config.data={store}")
    assert status == 1
    assert re.fullmatch(rf"error: .*{cause}.*\n", errors)
    assert not list(tmp_path.iterdir())


def test_names_stay_text_in_every_format(compared, tmp_path):
    name, comparison = "=a_b|<i>50% & [x] $y$", compared[1]
    rows = [replace(comparison.rows[0], name=name), comparison.rows[1]]
    sgg_jax.write_report(replace(comparison, rows=rows), tmp_path)
    expected = {
        "csv": "\n'=a_b|<i>50% & [x] $y$,measured,",
        "md": r"| =a_b\|\<i\>50% \& \[x\] \$y\$ |",
        "tex": r"=a\_b\textbar{}\textless{}i\textgreater{}50\% \& {[}x] \$y\$ & 1 & ",
        "html": "<td>=a_b|&lt;i&gt;50% &amp; [x] $y$</td>",
    }
    for suffix, text in expected.items():
        assert text in (tmp_path / f"comparison.{suffix}").read_text()
    images = re.findall(r'base64,([^"]*)', (tmp_path / "comparison.html").read_text())
    drawn = [ElementTree.fromstring(base64.b64decode(image)) for image in images]
    assert {*ODD, name} <= {text for image in drawn for text in image.itertext()}


def test_published_figures_stand_only_beside_their_own_protocol(compared):
    def split(objects, predicates, relation_counts):
        classes = SimpleNamespace(objects=range(objects), predicates=range(predicates))
        return SimpleNamespace(vocabulary=classes, relation_counts=np.array(relation_counts))

    settings = [settings_from(sgg_jax.load_config(name)) for name in ("dist", "motifs", "best")]
    models = list(zip(settings, ["tde", "none", "none"], strict=True))
    whole, predcls = split(150, 50, [5] * 26_446), Protocol("predcls")
    found = published_beside(models, whole, predcls)
    assert [(one.name, one.metrics["R@100"]) for one in found] == [
        ("motifs dist TDE", 62.06), ("motifs", 67.01),
    ]  # fmt: skip
    assert [one.metrics["mR@50"] for one in published_beside(models, whole, Protocol("sgdet"))] == [
        6.75
    ]
    assert not published_beside(models, split(150, 50, [5] * 3616), predcls)
    assert not published_beside(models, split(100, 70, [7638]), Protocol("predcls", vrd=70))
    assert published_beside(models, split(100, 70, [7638]), Protocol("predcls", vrd=1))
    text = comparison_formats.as_text(replace(compared[1], published=found))
    assert re.search(r"^motifs \(published: .*\) +n/a +67.01 +16.08 +n/a", text, re.MULTILINE)


def test_the_figures_show_the_runs_own_numbers(compared):
    comparison = compared[1]
    old, new = comparison.rows[0], comparison.rows[2]
    [axes] = comparison_figures.predicate_gain(comparison, new.name).axes
    names = [label.get_text() for label in axes.get_xticklabels()]
    assert names == [ODD[index] for index in np.argsort(-comparison.training_counts)]
    for name, bar in zip(names, axes.patches, strict=True):
        before, after = (
            np.mean([one.per_predicate[name].recall["R@100"] for one in row.evaluations])
            for row in (old, new)
        )
        assert bar.get_height() == pytest.approx(after - before)

    run, wrong = sgg_jax.load_run(old.runs[0]), []
    for example in run.examples():
        best = {(s, o): p for s, p, o, _ in run.predict(example)["triples"]}
        true = [(ODD[p - 1], best[s, o]) for s, p, o in example.scene.relations]
        wrong += [f"{a} → {b}" for a, b in true if a != b]
    [axes] = comparison_figures.confusions(comparison).axes
    bars = zip(axes.get_yticklabels(), axes.patches, strict=True)
    assert {a.get_text(): b.get_width() for a, b in bars} == {w: wrong.count(w) for w in wrong}
    with pytest.raises(SggError, match="needs the causal head"):
        run_figures.branch_shares(run, example)


def test_the_branches_add_up_to_the_prediction(run):
    example = run.examples()[0]
    logits = run.internals(example)["contributions"].sum(axis=1)
    scores = run.scores(example, "none").predicate_scores
    np.testing.assert_allclose(np.diff(logits), np.diff(np.log(scores)), atol=1e-5)

    branches, expected = np.random.default_rng(0).normal(size=(3, 4)), np.zeros((3, 4))
    for order in itertools.permutations(range(3)):
        present = np.zeros((3, 4))
        for index in order:
            before, present[index] = dist_fusion(*present.copy()), branches[index]
            expected[index] += (dist_fusion(*present.copy()) - before) / 6
    np.testing.assert_allclose(contributions(dist_fusion, *branches), expected, atol=1e-6)


def test_a_log_that_was_cut_off_is_read_up_to_there(run, tmp_path):
    whole = logged_curves(run.path)
    assert whole["val/R@100"][run.step] == pytest.approx(
        run.evaluate("val", effect="none").metrics["R@100"]
    )
    [log] = (shutil.copytree(run.path, tmp_path / "run") / "tensorboard").iterdir()
    log.write_bytes(log.read_bytes()[:-9])
    cut = logged_curves(tmp_path / "run")
    assert sum(map(len, cut.values())) == sum(map(len, whole.values())) - 1
