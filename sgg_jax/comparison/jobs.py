"""Trains several runs side by side, each in a process with its own share of the devices."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from sgg_jax.config.loading import load_config, overridden, settings_from
from sgg_jax.config.options import is_plain
from sgg_jax.errors import SggError
from sgg_jax.models.assembly import Parts
from sgg_jax.runs.folder import RunFolder

_log = logging.getLogger(__name__)
_SGG = """
import os, sys
if cores := sys.argv.pop(1).split():
    os.sched_setaffinity(0, map(int, cores))
from sgg_jax.cli import main
sys.exit(main())
"""


class Job(NamedTuple):
    """A run to train: a config's name, and the changes to it."""

    name: str
    changes: Mapping[str, Any]

    def config(self) -> ConfigDict:
        return overridden(load_config(self.name), self.changes)

    def needs_a_process(self, path: Path) -> bool:
        """Whether it has steps left, and can be spelled as a command. A notebook's class cannot."""
        settings, folder = settings_from(self.config()), RunFolder(path)
        done = folder.has_checkpoint() and folder.progress().finished(settings)
        spelled = all(isinstance(value, Path) or is_plain(value) for value in self.changes.values())
        return spelled and not done and Parts(settings).learns


class Share(NamedTuple):
    """The part of the machine that one process gets."""

    environment: dict[str, str]
    cores: list[int]  # any core, if there are none


def shares(jobs: int, devices: int, platform: str, cores: list[int]) -> list[Share]:
    """Divides the devices among the jobs. If they are too few, several jobs use each."""

    def divided(items: list[int]) -> list[list[int]]:
        turns = np.resize(items, max(len(items), jobs)) if items else items
        return [part.tolist() for part in np.array_split(turns, jobs)]

    if platform == "cpu":
        return [Share({"JAX_NUM_CPU_DEVICES": "1"}, own) for own in divided(cores)]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else list(map(str, range(devices)))
    # By default, the first process would take three quarters of a GPU's memory.
    grows = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return [
        Share(grows | {"CUDA_VISIBLE_DEVICES": ",".join(names[index] for index in own)}, [])
        for own in divided(list(range(devices)))
    ]


def train_side_by_side(jobs: Mapping[Path, Job], most: int | None) -> None:
    """Trains `most` runs at a time, or one for each device. A lone run is left to the caller."""
    devices = jax.local_devices()
    platform = devices[0].platform
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    most = most or min(len(devices), os.process_cpu_count() or 1)
    if platform == "tpu" or most < 2:  # one process holds all of a TPU's chips
        return
    waiting = [(path, job) for path, job in jobs.items() if job.needs_a_process(path)]
    if len(waiting) < 2:
        return
    parts = shares(min(most, len(waiting)), len(devices), platform, cores)
    _log.info("training %d runs, %d at a time", len(waiting), len(parts))
    queue = _Queue(waiting)
    with ThreadPoolExecutor(len(parts)) as pool:
        try:
            list(pool.map(queue.work, parts))
        finally:
            queue.stop()
    if queue.error:
        raise SggError(queue.error)


class _Queue:
    """Runs that wait for a share. After a failure, no other starts, and those under way stop."""

    def __init__(self, waiting: list[tuple[Path, Job]]) -> None:
        self._waiting, self._lock = waiting, threading.Lock()
        self._started: list[subprocess.Popen[str]] = []
        self.error = ""

    def work(self, share: Share) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    return
                path, job = self._waiting.pop(0)
                self._started.append(process := _start(path, job, share))
            with process:
                cause = ""
                for line in process.stdout or ():
                    if line.startswith("error: "):
                        cause = line.removeprefix("error: ").strip()
                    else:
                        _log.info("%s: %s", path.name, line.rstrip())
            if process.returncode:
                cause = cause or f"training ended with the status {process.returncode}"
                self.error = self.error or f"{path}: {cause}. For one run at a time, pass --jobs 1"
                self.stop()

    def stop(self) -> None:
        """Tells each process to save its step and end."""
        with self._lock:
            self._waiting.clear()
            for process in self._started:
                process.terminate()


def _start(path: Path, job: Job, share: Share) -> subprocess.Popen[str]:
    flags = [f"--config.{key}={value}" for key, value in job.changes.items()]
    command = ["train", f"--config={job.name}", f"--workdir={path}", *flags]
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _SGG, " ".join(map(str, share.cores)), *command],
        env=os.environ | share.environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
