"""Runs work in background threads, a limited number of jobs ahead."""

import os
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

_REACH = 16  # a group spans at most this many times its size, which limits the waiting results


def prefetched[Job, Result](
    work: Callable[[Job], Result], jobs: Iterable[Job], threads: int = 1
) -> Generator[Result]:
    """Yields `work(job)` for each job, in order. Uses at least `threads` threads."""
    workers = max(threads, min(6, (os.cpu_count() or 1) // 2))
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers, thread_name_prefix="prefetch") as pool:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def prefetched_in_groups[Result](
    work: Callable[[list[int]], Iterable[Result]],
    kinds: Sequence[Hashable],
    size: int,
    threads: int,
) -> Iterator[Result]:
    """Yields a result for each index of `kinds`, in order. `work` gets up to `size` nearby indices
    of one kind at a time."""
    groups: list[list[int]] = []
    filling: dict[Hashable, list[int]] = {}
    for index, kind in enumerate(kinds):
        group = filling.get(kind)
        if group is None or len(group) == size or index - group[0] > _REACH * size:
            groups.append(group := [])
            filling[kind] = group
        group.append(index)
    ready: dict[int, Result] = {}
    turn = 0
    for results in prefetched(lambda g: list(zip(g, work(g), strict=True)), groups, threads):
        ready.update(results)
        while turn in ready:
            yield ready.pop(turn)
            turn += 1
