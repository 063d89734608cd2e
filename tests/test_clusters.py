"""File systems without locks, and the GPUs of a scheduler's task."""

import errno
import os
import subprocess
import sys

import pytest

from sgg_jax import SggError
from sgg_jax._internal.devices import join_processes
from sgg_jax._internal.locks import exclusive
from sgg_jax._internal.schedulers import own_gpus

# Holds the lock as a process on another machine, and is then killed.
HOLDER = """
import fcntl, pathlib, socket, sys
from sgg_jax._internal import locks
def flock(*_):
    raise OSError(37, "No locks available")
fcntl.flock, socket.gethostname, locks._LEASE_SECONDS = flock, lambda: "another-node", 1.0
with locks.exclusive(pathlib.Path(sys.argv[1]), ""):
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_without_flock_a_live_lock_holds_and_a_killed_ones_does_not(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr("sgg_jax._internal.locks._LEASE_SECONDS", 1.0)
    lock, pipe = tmp_path / ".lock", subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", HOLDER, lock], stdin=pipe, stdout=pipe) as holder:
        assert holder.stdout.readline()
        with pytest.raises(SggError, match="busy"), exclusive(lock, "busy"):
            pass
        holder.kill()
    with exclusive(lock, "busy"):
        assert "another-node" not in (tmp_path / ".lock.lease").read_text()
    assert not (tmp_path / ".lock.lease").exists()


def slurm(tasks, node, task, gpus, **others):
    names = "SLURM_STEP_TASKS_PER_NODE", "SLURM_NODEID", "SLURM_LOCALID", "CUDA_VISIBLE_DEVICES"
    return dict(zip(names, map(str, (tasks, node, task, gpus)), strict=True)) | others


EIGHT = "0,1,2,3,4,5,6,7"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (slurm("8(x2)", 1, 5, EIGHT), [5]),
        (slurm("1(x2)", 1, 0, EIGHT), list(range(8))),
        (slurm("8(x2),2", 2, 1, EIGHT), [4, 5, 6, 7]),
        (slurm("8(x2)", 0, 5, "5"), [0]),
        (slurm("2", 0, 1, "2,3", SLURM_GPUS_PER_TASK="2"), [0, 1]),
        (slurm("8", 0, 5, EIGHT, JAX_LOCAL_DEVICE_IDS="2"), None),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "3", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, [3]),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "0", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, []),
        ({"CUDA_VISIBLE_DEVICES": EIGHT}, None),
    ],
)
def test_a_task_gets_its_share_of_its_machines_gpus(environment, expected):
    assert own_gpus(environment) == expected


def test_joining_passes_on_the_gpus_and_stops_xla_from_sharing_out_its_tuning(monkeypatch):
    for name, value in slurm("1(x2)", 0, 0, "0,1", XLA_FLAGS="--xla_dump_hlo_as_text").items():
        monkeypatch.setenv(name, value)
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda *given: calls.append(given))
    join_processes()
    assert calls == [(None, None, None, [0, 1])]
    assert os.environ["XLA_FLAGS"].split() == [
        "--xla_gpu_shard_autotuning=false",
        "--xla_dump_hlo_as_text",
    ]
