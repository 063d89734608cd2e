"""Several tasks in one table, sweeps, and runs that train side by side."""

import csv
import itertools
import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import read_lines

import sgg_jax
from sgg_jax import SggError
from sgg_jax.comparison.entries import Training, plan_entries
from sgg_jax.comparison.jobs import shares
from sgg_jax.comparison.published import Published
from sgg_jax.report import comparison_formats
from sgg_jax.report.comparison_tables import method_tables
from sgg_jax.report.style import looks
from sgg_jax.runs.run import Run

pytestmark = pytest.mark.usefixtures("only_one_device")


@pytest.fixture(scope="module")
def two_tasks(run, store, dataset, tmp_path_factory):
    """FREQ and a run in PredCls. For the tables, their rows then stand in for SGCls too."""
    out, models = tmp_path_factory.mktemp("two-tasks"), [run.path, "freq:small"]
    options = {"changes": {"data": store}, "effects": ["none", "tde"], "samples": 1}
    one = sgg_jax.compare(models, out, names=["Ours", "Counts & 1"], **options)
    other = replace(one.protocol, task="sgcls")
    quoted = Published("Theirs", "a paper", {"R@100": 100.0}, "sgcls")
    return replace(one, rows=[*one.rows, replace(one.rows[1], protocol=other)], published=[quoted])


def test_the_papers_table_has_the_tasks_side_by_side_and_the_best_in_bold(two_tasks):
    text = comparison_formats.as_latex(two_tasks, "my results")
    table = text[: text.index(r"\end{table*}")]
    assert r"\label{tab:my-results}" in table
    assert r" & \multicolumn{3}{c}{PredCls} & \multicolumn{3}{c}{SGCls} \\" in table
    assert "Model" + " & R@50/100 & mR@50/100 & F@50/100" * 2 in table
    lines = [re.split(r" & |\\,/\\,", line[:-3]) for line in table.splitlines() if r"\,/" in line]
    cells = {name: scores for name, *scores in lines}
    assert list(cells) == ["Ours", "Ours, TDE", r"Counts \& 1", "Theirs (published: a paper)"]
    rows = two_tasks.of_task("predcls").rows
    for column, key in enumerate(["R@50", "R@100", "mR@50", "mR@100", "F@50", "F@100"]):
        values = [round(row.evaluations[0].metrics[key], 1) for row in rows]
        expected = [rf"\textbf{{{x}}}" if x == max(values) else str(x) for x in values]
        assert [scores[column] for scores in cells.values()] == [*expected, "--"]
    assert cells["Ours"][6:] == ["--"] * 6
    assert cells["Theirs (published: a paper)"][7] == "100.0"
    gains = text[text.index("predcls-gains") :]
    assert "$-$" in gains and not re.search(r"-\d+\.\d", gains)
    with pytest.raises(SggError, match="several tasks"):
        two_tasks["Ours, TDE"]


def test_a_gain_is_over_the_baseline_under_the_same_effect(two_tasks):
    plain, tde, counts = two_tasks.of_task("predcls").rows
    adjusted = replace(tde, name="Ours, TDE, adjusted", adjustments=[0.5])
    others = [replace(row, name=f"B{n}", model="B") for n, row in enumerate([plain, tde, adjusted])]
    found = replace(two_tasks, rows=[plain, tde, adjusted, counts, *others], published=[])
    lines = csv.DictReader(comparison_formats.as_csv(found).splitlines())
    gains = {x["model"]: (x["gain_over"], float(x["gain"])) for x in lines if x["metric"] == "R@20"}
    assert [name for name, _ in gains.values()] == [
        "Ours", "Ours", "Ours, TDE", "Ours", "Ours", "Ours, TDE", "Ours, TDE, adjusted"
    ]  # fmt: skip
    assert [gains[row.name][1] for row in others] == [0, 0, 0]


def test_the_report_says_what_was_compared(two_tasks, run, dataset):
    models, settings = method_tables(two_tasks.of_task("predcls"))
    parameters = sum(map(np.size, jax.tree.leaves(run.params)))
    assert dict(zip(*models.rows[:2], strict=True)) == {
        "model": "Ours",
        "trained on": run.config.data,
        "scenes": str(len(read_lines(dataset / "train.jsonl"))),
        "steps": str(run.config.steps),
        "batch": str(run.config.batch_size),
        "steps scored": str(run.step),
        "parameters": f"{parameters:,}",
    }
    assert ["model.head", "causal", "frequency"] in settings.rows
    assert not {"task", "seed"} & {row[0] for row in settings.rows}
    assert len(set(looks(range(40)).values())) == 40


def test_runs_and_files_of_one_model_have_one_name_in_every_task(tmp_path):
    for task in ("predcls", "sgdet"):
        (tmp_path / f"rival_{task}.jsonl").touch()
    files = [f"{tmp_path}/rival_{task}.jsonl+task={task}" for task in ("predcls", "sgdet")]
    training = Training(tmp_path, [0], {"sgdet.matches": 2}, ["predcls", "sgdet"])
    found = plan_entries([*files, "dist:small"], training, ["Rival", "Ours"])
    assert [(one.name, one.task) for one in found] == list(
        itertools.product(["Rival", "Ours"], ["predcls", "sgdet"])
    )
    assert found[-1].settings.sgdet.matches == 2
    with pytest.raises(SggError, match=r"give it as .*\+task=TASK"):
        plan_entries([tmp_path / "rival_sgdet.jsonl", "dist:small"], training)


def test_a_grid_has_each_distinct_model_once(tmp_path):
    sweep = {"loss.name": ["cross_entropy", "focal"], "loss.gamma": ["1", "2", "3"]}
    models = ["motifs:small", "freq:small", "imp:small+loss.name=focal"]
    found = plan_entries(models, Training(tmp_path, [0], sweep=sweep))
    assert [tuple(entry.point.values()) for entry in found] == [
        ("cross_entropy",), ("focal", 1), ("focal", 2), ("focal", 3), (), (1,), (2,), (3,)
    ]  # fmt: skip
    assert [path.name for path in found[0].runs] == ["motifs-small-predcls-0"]


def test_a_sweep_is_ranked_on_validation_and_only_its_winner_sees_test(
    store, tmp_path, monkeypatch
):
    evaluate, tested = Run.evaluate, set()

    def noted(run, split, **options):
        if split == "test":
            tested.add(run.path)
        return evaluate(run, split, **options)

    monkeypatch.setattr(Run, "evaluate", noted)
    changes = {"data": store, "adjustment.enabled": True}
    options = {"sweep": {"adjustment.strength": [1.0, 0.0, 0.9]}, "rank_by": "r@20", "samples": 1}
    found = sgg_jax.compare(["freq:small"], tmp_path, changes=changes, **options)
    runs = {run.adjustment: run for run in map(sgg_jax.load_run, (tmp_path / "runs").iterdir())}
    scores = {key: run.evaluate("val").metrics["R@20"] for key, run in runs.items()}
    ranked = [(trial.point["adjustment.strength"], *trial.scores) for trial in found.trials]
    assert dict(ranked) == pytest.approx(scores) and len(set(scores.values())) > 1
    assert ranked[0][1] == pytest.approx(max(scores.values()))
    assert tested == {runs[ranked[0][0]].path} == set(found.rows[-1].runs)


def test_each_job_gets_its_own_devices(monkeypatch):
    def gpus(jobs, devices):
        return [one.environment["CUDA_VISIBLE_DEVICES"] for one in shares(jobs, devices, "gpu", [])]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpus(3, 8) == ["0,1,2", "3,4,5", "6,7"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-f3")
    assert gpus(3, 2) == ["4", "GPU-f3", "4"]
    assert [one.cores for one in shares(2, 1, "cpu", [2, 3, 6, 7])] == [[2, 3], [6, 7]]
    assert [one.cores for one in shares(2, 1, "cpu", [])] == [[], []]


@pytest.mark.slow
def test_runs_side_by_side_equal_runs_in_turn(store, tmp_path, command, monkeypatch):
    small = "motifs:small+steps=12+batch_size=8+model.hidden_dim=8+model.pair_dim=8"
    line = "compare", small, "--seeds=0,1", "--samples=1", f"--config.data={store}"
    _, in_turn, _ = command(*line, "--out", tmp_path / "turn")
    monkeypatch.setattr("sgg_jax.training.loop.build_step", None)  # so this process cannot train
    status, text, log = command(*line, "--out", tmp_path / "side", "--jobs=2")
    assert status == 0 and "training 2 runs, 2 at a time" in log
    assert text.split("wrote")[0] == in_turn.split("wrote")[0]
    broken = "--config.optimizer.rate_per_image=1e30"
    status, _, log = command(*line, broken, "--out", tmp_path / "broken", "--jobs=2")
    assert status == 1 and re.search(r"error: .*-predcls-\d: .*step.*--jobs 1\n$", log)
