"""Kills, signals, full disks, damage and second processes: nothing is lost, or taken for whole."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import zlib
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import (
    TINY,
    after_step,
    assert_trees_close,
    random_records,
    saved_steps,
    tiny_config,
    write_dataset,
)
from jax._src.lru_cache import LRUCache

import sgg_jax
from sgg_jax import SggError
from sgg_jax._internal.locks import exclusive
from sgg_jax.data.dataset import read_dataset
from sgg_jax.data.store.opening import open_store
from sgg_jax.evaluation.metrics import Evaluation
from sgg_jax.features import layout
from sgg_jax.process import tune_process
from sgg_jax.runs.curves import logged_curves

pytestmark = pytest.mark.usefixtures("only_one_device")

# Trains once unbroken, and once with kills. Each process is forked, to spare it the imports.
KILLER = """
import json, os, pathlib, random, signal, sys, threading, time
import sgg_jax.training.starting
from sgg_jax import cli
from sgg_jax.training.monitor import Monitor

def train(workdir, steps=None, delay=0, saving=False):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    def kill():
        while saving and not any(pathlib.Path(workdir).glob("checkpoints/*tmp*")):
            time.sleep(0.001)
        time.sleep(delay)
        os.kill(os.getpid(), signal.SIGKILL)
    add, taken = Monitor.add, []
    def counted(*arguments):
        add(*arguments)
        taken.append(None)
        if len(taken) == steps:
            threading.Thread(target=kill, daemon=True).start()
    Monitor.add = counted
    os._exit(cli.run("train", [*sys.argv[2:], "--workdir", workdir]))

random.seed(0)
assert train("unbroken") == 0
left = []
for kill in range(int(sys.argv[1])):
    assert train("killed", random.randint(4, 11), random.random() / 20, kill % 2) == -signal.SIGKILL
    left.append(os.listdir("killed/checkpoints"))
assert train("killed") == 0
print(json.dumps(left))
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def last_state(workdir):
    step = workdir / "checkpoints" / str(saved_steps(workdir)[-1])
    trees = [ocp.PyTreeCheckpointer().restore(step / name) for name in ("variables", "optimizer")]
    return trees, json.loads((step / "progress/validated.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("kills", [20])
def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(kills, tmp_path):
    write_dataset(tmp_path, train=random_records(30, 0, 4, 4), val=random_records(5, 1, 4, 4))
    options = TINY | {
        "data": sgg_jax.extract_store(tmp_path, "layout", tmp_path), "steps": 15 * kills,
        "validation.every": 5, "optimizer.decay": 0.9, "optimizer.max_decays": 99,
        "sampling.max_pairs": 8,
    }  # fmt: skip
    flags = ["--config=dist_pum:small", *(f"--config.{k}={v}" for k, v in options.items())]
    done = subprocess.run(
        [sys.executable, "-c", KILLER, str(kills), *flags],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"},
        cwd=tmp_path, capture_output=True, text=True, timeout=900,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    left = json.loads(done.stdout.splitlines()[-1])
    assert any("tmp" in name for found in left for name in found) and "resuming" in done.stderr
    (trees, progress), (expected, unbroken) = (
        last_state(tmp_path / n) for n in ("killed", "unbroken")
    )
    assert progress == unbroken and progress["plateau"]["decays"] > 0
    assert_trees_close(trees, expected)
    assert_trees_close(*(sgg_jax.load_run(tmp_path / n).variables for n in ("killed", "unbroken")))
    curves = [logged_curves(tmp_path / name)["val/R@100"] for name in ("killed", "unbroken")]
    assert curves[0] == curves[1]


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@pytest.mark.parametrize(
    ("number", "handler", "raised"),
    [
        (signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
        (signal.SIGTERM, lambda *_: None, SggError),
    ],
)
def test_a_signal_saves_first(number, handler, raised, run, store, tmp_path, one_cpu, monkeypatch):
    with monkeypatch.context() as patch, handling(number, handler), pytest.raises(raised):
        after_step(patch, 7, lambda _: os.kill(os.getpid(), number))
        sgg_jax.train(tiny_config(store), tmp_path, one_cpu)
    assert saved_steps(tmp_path) == [7]
    # One that the process was started to ignore, as in a script's background, stops nothing.
    with handling(number, signal.SIG_IGN):
        after_step(monkeypatch, 9, lambda _: os.kill(os.getpid(), number))
        resumed = sgg_jax.train(tiny_config(store), tmp_path, one_cpu)
    assert saved_steps(tmp_path)[-1] == 20
    assert_trees_close(resumed.variables, run.variables)


def largest(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 8
    path.write_bytes(data)


DAMAGE = {
    "a changed bit": lambda step: flip_a_bit(largest(step / "variables")),
    "a power cut": lambda step: [p.write_bytes(b"") for p in step.rglob("*") if p.is_file()],
    "a cut-off copy": lambda step: [
        shutil.rmtree(step / "variables"),
        (step / "checksums.json").unlink(),
    ],
    "a lost file": lambda step: largest(step / "variables").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_is_never_read_and_training_goes_back(
    damage, store, tmp_path, one_cpu, monkeypatch
):
    rising = (Evaluation({"R@100": score, "mR@100": 0}, {}, 1, 0) for score in itertools.count())
    monkeypatch.setattr("sgg_jax.evaluation.splits.Evaluator.evaluate", lambda *_: next(rising))
    run = sgg_jax.train(tiny_config(store), workdir := tmp_path / "run", one_cpu)
    assert run.step == 20
    DAMAGE[damage](workdir / "checkpoints/20")
    with pytest.raises(SggError, match=r"checkpoints/20/.*goes back to a whole checkpoint"):
        sgg_jax.load_run(workdir)
    assert_trees_close(sgg_jax.train(tiny_config(store), workdir, one_cpu).variables, run.variables)
    assert len(list(workdir.glob("damaged-*/20/optimizer"))) == 1


def test_with_no_whole_checkpoint_a_run_is_left_as_it_is(run, store, tmp_path):
    workdir = shutil.copytree(run.path, tmp_path / "run")
    for step in (workdir / "checkpoints").iterdir():
        shutil.rmtree(step / "optimizer")
    with pytest.raises(SggError, match="no earlier checkpoint can take its place"):
        sgg_jax.train(tiny_config(store), workdir)
    assert_trees_close(sgg_jax.load_run(workdir).variables, run.variables)


@contextmanager
def files_limited_to(size):
    """Writing past it fails as on a full disk, in every library and thread."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


@pytest.mark.filterwarnings("ignore")  # Orbax's and JAX's own threads fail too
@pytest.mark.slow
def test_a_full_disk_stops_training_and_keeps_its_checkpoints(
    run, store, tmp_path, one_cpu, monkeypatch, capsys
):
    sgg_jax.train(tiny_config(store, {"steps": 10}), tmp_path, one_cpu)
    with monkeypatch.context() as patch, pytest.raises(SggError, match=r"step 20 .* 0\.0 MB free"):
        patch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "total free")(10**9, 99))
        sgg_jax.train(tiny_config(store), tmp_path, one_cpu)
    # A quota does not show in the free space.
    for size, message in ((200, "tensorboard"), (9000, "cannot save step 20")):
        shutil.rmtree(tmp_path / "tensorboard")
        with monkeypatch.context() as patch, pytest.raises((SggError, OSError), match=message):
            for writer in ("write_json", "write_arrays"):
                patch.setattr(f"sgg_jax.runs.folder.{writer}", lambda *_, **__: None)
            with files_limited_to(size):
                sgg_jax.train(tiny_config(store), tmp_path, one_cpu)
        assert sgg_jax.load_run(tmp_path).step == 10
    assert_trees_close(
        sgg_jax.train(tiny_config(store), tmp_path, one_cpu).variables, run.variables
    )


def test_a_run_may_lie_under_a_name_that_looks_like_a_pattern(store, tmp_path):
    config = sgg_jax.load_config("freq")
    config.data = str(store)
    assert sgg_jax.train(config, tmp_path / "rate[2] é%41").evaluate().metrics["R@100"] > 0


def assert_same_features(actual, expected):
    with open_store(actual) as one, open_store(expected) as other:
        for split in other.splits:
            np.testing.assert_equal(*([e.features for e in s[split]] for s in (one, other)))


@pytest.mark.parametrize("fault", ["signal", "full disk"])
def test_extraction_keeps_the_scenes_done(fault, dataset, store, tmp_path, monkeypatch):
    extracted, extract_each = [], layout.extract_each

    def counted(scenes):
        for features in extract_each(scenes):
            extracted.append(features)
            if len(extracted) == 50 and fault == "signal":
                os.kill(os.getpid(), signal.SIGINT)
            elif len(extracted) == 50:
                raise OSError(errno.ENOSPC, "as h5py words it")
            yield features

    monkeypatch.setattr(layout, "extract_each", counted)
    with pytest.raises(KeyboardInterrupt if fault == "signal" else OSError):
        sgg_jax.extract_store(dataset, "layout", tmp_path / "s.h5")
    assert names(tmp_path) == ["s.h5.partial"]
    with pytest.raises(SggError, match="is unfinished"):
        open_store(tmp_path / "s.h5.partial")
    assert_same_features(sgg_jax.extract_store(dataset, "layout", tmp_path / "s.h5"), store)
    assert len(extracted) - 68 == (0 if fault == "signal" else 2)


@pytest.fixture
def coco(tmp_path):
    (tmp_path / "coco").mkdir()
    for split in ("train", "val", "test"):
        (tmp_path / f"coco/{split}.json").write_text(json.dumps({
            "images": [{"id": split, "width": 99, "height": 99}],
            "annotations": [{"id": 1, "image_id": split, "category_id": 1, "bbox": [5, 5, 9, 9]}],
            "categories": [{"id": 1, "name": "cat"}], "rel_annotations": [],
            "rel_categories": [{"id": 1, "name": "on"}],
        }))  # fmt: skip
    return tmp_path / "coco"


# The command, stopped by a signal at its Nth change to a file's name.
STOPPED = """
import itertools, os, sys
from sgg_jax import cli
calls = itertools.count(1)
def stop(event, _):
    if event in ("os.rename", "os.remove") and next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), int(sys.argv[1]))
import sgg_jax.formats.conversion, filelock
sys.addaudithook(stop)
sys.exit(cli.run("convert", sys.argv[3:]))
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_a_stopped_conversion_leaves_the_old_dataset_the_new_one_or_an_error(
    number, coco, dataset, tmp_path
):
    outcomes = set()
    for change in range(1, 99, 2):
        out = shutil.copytree(dataset, tmp_path / str(change))
        flags = [
            int(number),
            change,
            "--format=coco",
            "--source",
            coco,
            "--out",
            out,
            "--overwrite",
        ]
        status = subprocess.run([sys.executable, "-c", STOPPED, *map(str, flags)]).returncode
        if not status:
            break
        assert status == -number
        try:
            outcomes.add(tuple(map(len, read_dataset(out).splits.values())))
        except SggError as error:
            outcomes.add(str(error).partition(": ")[2].partition(";")[0])
        sgg_jax.convert("coco", coco, out, overwrite=True)
        assert names(out) == names(dataset)
    assert outcomes - {(1, 1, 1)} == {(48, 8, 12), *["is unfinished"] * (number == signal.SIGKILL)}


def test_a_full_disk_is_named_and_leaves_the_old_dataset_and_results(coco, dataset, run, tmp_path):
    out = shutil.copytree(dataset, tmp_path / "out")
    run.evaluate(save_predictions=out / "graphs.jsonl")
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(OSError, match=str(out)), files_limited_to(50):
        sgg_jax.convert("coco", coco, out, overwrite=True)
    with pytest.raises(OSError, match=r"out/graphs\.jsonl"), files_limited_to(50):
        run.evaluate(save_predictions=out / "graphs.jsonl")
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_a_second_process_is_refused(coco, dataset, tmp_path):
    with exclusive(tmp_path / "s.h5.lock", ""), pytest.raises(SggError, match="another process"):
        sgg_jax.extract_store(dataset, "layout", tmp_path / "s.h5", overwrite=True)
    with exclusive(tmp_path / "out/.lock", ""), pytest.raises(SggError, match="another process"):
        sgg_jax.convert("coco", coco, tmp_path / "out", overwrite=True)


def test_a_store_that_another_process_finished_meanwhile_is_kept(dataset, tmp_path, monkeypatch):
    def slowly(name):
        (tmp_path / "s.h5").write_text("theirs")
        return read_dataset(Path(name))

    monkeypatch.setattr("sgg_jax.features.extraction.dataset_of", slowly)
    with pytest.raises(SggError, match="already exists"):
        sgg_jax.extract_store(dataset, "layout", tmp_path / "s.h5")
    assert (tmp_path / "s.h5").read_text() == "theirs"


def test_results_go_through_a_link_and_into_a_pipe(run, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(["cat", tmp_path / "pipe"], stdout=subprocess.PIPE) as reader:
        for name in ("link", "pipe"):
            run.evaluate("val", save_predictions=tmp_path / name)
        assert reader.communicate(timeout=30)[0] == (tmp_path / "file").read_bytes()


@pytest.mark.parametrize("limit", ["-1", "1000000"])
def test_only_compiled_code_that_was_cut_off_is_dropped(tmp_path, monkeypatch, limit):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_MAX_SIZE", limit)
    # With no limit, JAX writes no time of last use.
    LRUCache(str(folder := tmp_path / "compiled"), max_size=-1).put("old", zlib.compress(b"code"))
    (folder / "cut-cache").write_bytes(zlib.compress(b"code")[:-3])
    tune_process()
    cache = LRUCache(str(folder), max_size=int(limit))
    cache.put("new", b"more")
    assert (zlib.decompress(cache.get("old")), cache.get("new")) == (b"code", b"more")
    assert (cache.get("cut") is None) == (limit != "-1")
