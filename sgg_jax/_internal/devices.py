"""Everything that knows about several devices.

State is replicated and has no device axis, so it is a plain pytree on any number of devices.
Only batches and per-pair outputs carry a leading device axis.
"""

import itertools
import os
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float

from sgg_jax._internal.schedulers import own_gpus
from sgg_jax.errors import SggError

AXIS = "devices"


class Lane:
    """One device, with its own copy of some parameters. Several threads may use it."""

    def __init__(self, device: Any, params: Any) -> None:
        self._device, self._params, self._lock = device, params, threading.Lock()

    @cached_property
    def _on_device(self) -> Any:
        return self.put(self._params)

    def put[Tree](self, tree: Tree) -> Tree:
        return jax.device_put(tree, self._device)

    def call(self, compiled: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        """Starts `compiled(params, ...)`. The lock keeps two threads from compiling the same."""
        with self._lock:
            return compiled(self._on_device, *inputs, **options)


class Lanes:
    """Devices that take turns, for work whose shapes differ from one item to the next."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._count, self._turns = len(lanes), itertools.cycle(lanes)

    def __len__(self) -> int:
        return self._count

    def next(self) -> Lane:
        return next(self._turns)


class Devices:
    """The devices that share a batch: all local ones, unless some are given.

    Arrays live on this process's devices. Only `map_update` reaches those of other processes.
    """

    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        self._all = tuple(devices or jax.local_devices())
        owners = sorted({device.process_index for device in self._all})
        self.processes = len(owners)
        self.process = owners.index(jax.process_index())
        self._own = [d.process_index == jax.process_index() for d in self._all]
        self._devices = tuple(itertools.compress(self._all, self._own))
        self._mesh = Mesh(np.array(self._devices), (AXIS,))

    def __len__(self) -> int:
        return len(self._all)

    def __str__(self) -> str:
        return f"{len(self)} × {self._devices[0].device_kind}"

    @property
    def are_cpus(self) -> bool:
        return self._devices[0].platform == "cpu"

    def local(self) -> Devices:
        return Devices(self._devices)

    def own(self, by_device: np.ndarray) -> np.ndarray:
        """The rows of this process's devices."""
        return by_device[self._own]

    def summed(self, values: np.ndarray) -> np.ndarray:
        """Waits for every process, and adds up their values in double precision."""
        if self.processes == 1:
            return values
        halves = np.array(values, np.float64).ravel().view(np.uint32)
        each = np.asarray(multihost_utils.process_allgather(halves)).view(np.float64)
        return each.sum(axis=0).reshape(np.shape(values))

    def wait_for_all(self) -> None:
        """Returns once every process has come this far."""
        self.summed(np.zeros(1))

    def for_saving[Tree](self, tree: Tree) -> Tree:
        """NumPy's arrays, or else arrays of all processes, of which Orbax has each write a part."""
        tree = jax.device_get(tree)
        if self.processes == 1:
            return tree
        everywhere = NamedSharding(Mesh(np.array(self._all), (AXIS,)), PartitionSpec())
        return jax.tree.map(partial(jax.make_array_from_process_local_data, everywhere), tree)

    def first(self) -> Devices:
        return Devices(self._devices[:1])

    def lanes(self, params: Any) -> Lanes:
        return Lanes([Lane(device, params) for device in self._devices])

    def replicate[Tree](self, tree: Tree) -> Tree:
        return jax.device_put(tree, NamedSharding(self._mesh, PartitionSpec()))

    def shard[Tree](self, tree: Tree) -> Tree:
        """Sends each slice of the leading axis to its device."""
        return jax.device_put(tree, NamedSharding(self._mesh, PartitionSpec(AXIS)))

    def map_update(self, update: Callable[[Any, Any], Any]) -> Any:
        """Compiles `update(state, shard)`, whose results are replicated. The state is donated."""
        mapped = partial(
            jax.pmap, update, AXIS, in_axes=(None, 0), out_axes=None, devices=self._all
        )
        if self.processes > 1:  # only pmap itself joins the arrays of several processes
            return mapped(donate_argnums=0)
        return _freed_after_use(mapped(), donate_argnums=0)

    def map_shards(self, function: Callable[[Any, Any], Any]) -> Any:
        """Compiles `function(state, shard)`, whose results stay with their shard."""
        return _freed_after_use(jax.pmap(function, AXIS, in_axes=(None, 0), devices=self._devices))


def _freed_after_use(mapped: Callable[..., Any], **options: Any) -> Any:
    """Compiles a mapped function with `jax.jit`, which frees its programs along with the result.

    `jax.pmap` alone keeps every program for ever. On a CPU each has a thousand or more memory maps,
    so a process that went through a few dozen models would pass Linux's limit, and crash.
    """
    return jax.jit(mapped, **options)


def join_processes(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> Devices:
    """The devices of every process of a job. Under SLURM or MPI, JAX finds the arguments itself."""
    # XLA would share out the tuning of GPU kernels, and wait a day for every process's part. Only
    # process 0 writes compiled code, so on resuming it alone may skip compiling, and never answer.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    try:
        jax.distributed.initialize(coordinator, processes, process_id, own_gpus(os.environ))
    except ValueError as error:
        raise SggError(
            f"cannot join the other processes ({error}); outside SLURM and MPI, give "
            "--coordinator, --processes and --process-id"
        ) from None
    return Devices(jax.devices())


def fastest_precision() -> Literal["bfloat16", "float32"]:
    """Returns bfloat16 on an accelerator, or on a CPU that has instructions for it."""
    described = Path("/proc/cpuinfo")
    on_cpu = described.exists() and "bf16" in described.read_text()
    return "bfloat16" if on_cpu or jax.default_backend() != "cpu" else "float32"


def count() -> int:
    """Returns the number of devices in a mapped function. Outside one, there is one device."""
    try:
        return jax.lax.axis_size(AXIS)
    except NameError:
        return 1


def index() -> Array | int:
    return 0 if count() == 1 else jax.lax.axis_index(AXIS)


def total[Tree](tree: Tree) -> Tree:
    """Returns the sum over devices."""
    # On one device, XLA would still copy everything through an all-reduce.
    return tree if count() == 1 else jax.lax.psum(tree, AXIS)


def total_rows(mask: Bool[Array, " rows"]) -> Float[Array, ""]:
    return total(mask.sum(dtype=jnp.float32))


def share_of_mean(
    values: Float[Array, "rows *width"], mask: Bool[Array, " rows"]
) -> Float[Array, "*width"]:
    """This device's part of the mean over all devices' unmasked rows; zero if there are none."""
    kept = jnp.where(mask.reshape(-1, *[1] * (values.ndim - 1)), values, 0)
    return kept.sum(axis=0, dtype=jnp.float32) / jnp.maximum(total_rows(mask), 1)


def mean(values: Float[Array, "rows *width"], mask: Bool[Array, " rows"]) -> Float[Array, "*width"]:
    return total(share_of_mean(values, mask))
