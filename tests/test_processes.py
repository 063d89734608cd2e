"""Two processes on loopback against one, and a second run's compiled code."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from helpers import ROOT, TINY, assert_trees_close, random_records, write_dataset

import sgg_jax

# The command, which also lists the training scenes whose features it read.
TRAIN = """
import sys
from sgg_jax import cli
from sgg_jax.data.store.reading import Split
read, features = set(), Split.features
Split.features = lambda s, i: read.add(f"{s.name}{i}") or features(s, i)
status = cli.run("train")
print(*read)
sys.exit(status)
"""


def start(store, workdir, devices, steps, *flags, **variables):
    options = TINY | {"data": store, "steps": steps, "validation.every": 2}
    options |= {"optimizer.name": "sgd", "optimizer.epsilon": 1e-8, "batch_size": 8}
    arguments = [*(f"--config.{key}={value}" for key, value in options.items()), *flags]
    return subprocess.Popen(
        [sys.executable, "-c", TRAIN, "--config=dist:small", "--workdir", workdir, *arguments],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)} | variables,
        cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
    )  # fmt: skip


def finish(*processes, status=0):
    try:
        results = [process.communicate(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(process.returncode == status for process in processes), results
    return [(set("".join(out.splitlines()[-1:]).split()), errors) for out, errors in results]


def pair(store, workdir, steps):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--processes=2"
    return [start(store, workdir, 2, steps, *job, f"--process-id={i}") for i in range(2)]


@pytest.fixture(scope="module")
def sixteen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sixteen")
    write_dataset(folder, train=random_records(16, 0, 4, 4), val=random_records(5, 1, 4, 4))
    return sgg_jax.extract_store(folder, "layout", folder)


def validations(errors):
    return [line for line in errors.splitlines() if "validation R@" in line]


@pytest.mark.slow
def test_two_processes_train_and_resume_as_one_does(sixteen, tmp_path):
    (first, before), (second, _) = finish(*pair(sixteen, tmp_path / "two", steps=2))
    assert not first & second and len(first | second) == 16 + 5
    (_, after), _ = finish(*pair(sixteen, tmp_path / "two", steps=4))
    [(_, alone)] = finish(start(sixteen, tmp_path / "one", 1, 4))
    assert validations(before + after) == validations(alone) and len(validations(alone)) == 2
    assert "R@100 0.00" not in alone
    writers = {path.name for path in tmp_path.glob("two/checkpoints/4/variables/ocdbt.process_*")}
    assert writers == {"ocdbt.process_0", "ocdbt.process_1"}
    one, two = (sgg_jax.load_run(tmp_path / name) for name in ("one", "two"))
    assert_trees_close(two.variables, one.variables, rtol=1e-4, atol=1e-6)

    # Another seed needs no new compilation.
    flags = sixteen, tmp_path / "again", 1, 4, "--config.seed=1"
    [(_, log)] = finish(start(*flags, JAX_LOG_COMPILES="1"))
    assert log.count("compilation cache hit") == log.count("Finished XLA compilation") > 0


@pytest.mark.slow
def test_a_signal_to_one_process_makes_both_save_and_stop(sixteen, tmp_path):
    first, second = pair(sixteen, tmp_path, steps=99_999)
    next(line for line in second.stderr if "validation" in line)
    second.terminate()
    (_, errors), _ = finish(first, second, status=-signal.SIGTERM)
    newest = max(int(path.name) for path in (tmp_path / "checkpoints").iterdir())
    assert f"saved step {newest};" in errors
