"""Which of a machine's GPUs belong to this task of a SLURM or Open MPI job."""

import re
from collections.abc import Mapping


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns JAX's `local_device_ids`. An empty list means all, and None leaves it to JAX.

    By default, JAX gives task i of a machine only GPU i. With one task per machine, that leaves
    the other GPUs idle. With `--gpus-per-task`, it names a GPU that the task cannot see.
    """
    place = _place_on_machine(environment)
    if place is None or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    task, tasks = place
    visible = len(re.findall("[^,]+", environment.get("CUDA_VISIBLE_DEVICES", "")))
    bound = "SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get(
        "SLURM_TRES_PER_TASK", ""
    )
    if tasks == 1 or visible == 1 or bound:
        return list(range(visible))
    share = max(visible // tasks, 1)
    return list(range(task * share, (task + 1) * share))


def _place_on_machine(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """Returns this task's number on its machine, and the number of tasks there."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        task, tasks = (environment[f"OMPI_COMM_WORLD_LOCAL_{key}"] for key in ("RANK", "SIZE"))
        return int(task), int(tasks)
    if "SLURM_STEP_TASKS_PER_NODE" not in environment:
        return None
    # "8(x2),4" means eight tasks on each of two machines, and four on the third.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    return int(environment["SLURM_LOCALID"]), counts[int(environment["SLURM_NODEID"])]
