"""The commands, as users type them."""

import json
import re
import subprocess
import sys

import pytest
from helpers import ROOT, TINY, random_records, write_lines


def python(*arguments, cwd):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_extract_train_and_evaluate(dataset, tmp_path):
    python(
        ROOT / "data_prep/extract.py",
        "--dataset",
        dataset,
        "--extractor",
        "layout",
        "--out",
        "store",
        cwd=tmp_path,
    )
    flags = [f"--config.{key}={value}" for key, value in TINY.items()]
    flags += ["--config.data=store", "--config.task=sgcls", "--config.seed", "3"]
    python(ROOT / "train.py", "--config", ROOT / "configs/gate.py:small", *flags, cwd=tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    workdir = tmp_path / "runs/gate-small-sgcls-3"
    table = python(
        ROOT / "evaluate.py",
        "--workdir",
        workdir,
        "--json",
        "out.json",
        "--per-predicate",
        cwd=elsewhere,
    )

    result = json.loads((elsewhere / "out.json").read_text())
    names = "R", "ngR", "mR", "ngmR", "mR_pooled", "zR", "ngzR", "A", "F"
    assert list(result["metrics"]) == [f"{name}@{k}" for name in names for k in (20, 50, 100)]
    assert (result["task"], result["effect"], result["images"]) == ("sgcls", "tde", 12)
    assert re.search(rf"^ngR .* {result['metrics']['ngR@100']:.2f}$", table, re.MULTILINE)
    assert re.search(
        rf"^left of +{result['per_predicate']['left of']['relations']} ", table, re.MULTILINE
    )


def test_scoring_a_file_and_importing_the_package_load_no_heavy_library(dataset, tmp_path):
    [scene, *_] = random_records(1, 2)
    write_lines(
        tmp_path / "p.jsonl", [{**scene, "triples": [[*row, 1] for row in scene["relations"]]}]
    )
    flags = [
        "--predictions",
        "p.jsonl",
        "--annotations",
        str(dataset / "test.jsonl"),
        "--task",
        "sgdet",
    ]
    program = (
        f"import sys; from sgg_jax import cli; cli.run('evaluate', {flags})\n"
        "print({'jax', 'torch', 'matplotlib', 'tensorflow_datasets'} & set(sys.modules))"
    )
    output = python("-c", program, cwd=tmp_path)
    assert re.search(r"^ngR +8.33", output, re.MULTILINE)
    assert output.endswith("set()\n")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train --config configs/none.py", "configs/none.py: no such file"),
        ("train --config dist", r"data/vg150: no feature store.*sgg extract.*dist:demo"),
        ("train --config dist --config.data={dataset}", "no feature store there"),
        ("train --config dist --config.data={dataset}/val.jsonl", "not a readable feature store"),
        ("train --config dist:demo --config.stesp=3", "did you mean 'steps'"),
        ("train --config dist:demo --config.steps", "expected one argument"),
        ("train --config dist:demo --steps=3", "unrecognized arguments: --steps=3"),
        ("train --config dist:demo --config.model.word_vectors=no.txt", "no.txt: no such file"),
        ("train --config dist:demo --workdir bad.jsonl", "bad.jsonl: File exists"),
        ("train --config typo.py", r"typo.py:4: .*sed"),
        ("extract --dataset nowhere --extractor layout --out s", "nowhere: no such dataset folder"),
        ("extract --dataset {photos} --extractor resnet --out s", "unknown extractor 'resnet'"),
        ("extract --dataset {dataset} --extractor layout --out {store}", "already exists"),
        ("evaluate --workdir nowhere", "nowhere: is not a folder"),
        ("evaluate --workdir {run} --split dev", "has no 'dev' split"),
        ("evaluate --workdir {run} --task sgcls", "--task would be ignored"),
        ("evaluate --workdir {run} --effect none --effect-baseline zeros", "would be ignored"),
        ("evaluate --workdir {run} --json {store}", "not an earlier result"),
        ("evaluate --workdir {run} --json {run}/config.json", "not an earlier result"),
        ("evaluate --workdir {run} --json {dataset}/vocabulary.json", "not an earlier result"),
        (
            "evaluate --workdir {run} --save-predictions {dataset}/val.jsonl",
            "not an earlier result",
        ),
        ("evaluate --workdir {run} --json {dataset}", "is also a folder"),
        ("convert --format vrd --source . --out {run} --overwrite", "is a run"),
        ("evaluate --workdir {run} --seeds 0-3", "invalid seeds value"),
        ("evaluate --workdir {run} --seeds 0,1 --save-predictions p", "give one seed"),
        ("evaluate --workdir {run} --json p --save-uncertainty p", "also another output"),
        ("evaluate --predictions bad.jsonl", "needs --annotations and --task"),
        (
            "evaluate --predictions bad.jsonl --annotations {dataset}/test.jsonl --task sgdet",
            "bad.jsonl:2: JSON is malformed",
        ),
        (
            "evaluate --predictions {dataset} --annotations {dataset}/test.jsonl --task sgdet",
            "Is a directory",
        ),
        (
            "evaluate --predictions bad.jsonl --annotations {dataset}/test.jsonl --task sgdet "
            "--json bad.jsonl",
            "is also an input",
        ),
    ],
)
def test_a_mistake_gives_one_line_and_a_failing_status(
    line, cause, command, dataset, photos, store, run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.jsonl").write_text("\n{image_id: 1}\n")
    (tmp_path / "typo.py").write_text(
        "from sgg_jax.config.loading import fusion_config\n"
        "def get_config():\n    config = fusion_config('sum')\n"
        "    config.sed = 1\n    return config\n"
    )
    status, output, errors = command(
        *line.format(dataset=dataset, photos=photos, store=store, run=run.path).split()
    )
    assert status in (1, 2) and not output
    assert re.fullmatch(rf"error: .*{cause}.*\n", errors)
    assert not (tmp_path / "runs").exists()
