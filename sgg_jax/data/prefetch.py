"""Prepares batches in the background, a bounded number ahead."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


def prefetched(
    work: Callable[[Job], Result], jobs: Iterable[Job], threads: int = 1
) -> Generator[Result, None, None]:
    """Yields `work(job)` for each job, in order, from at least that many threads."""
    workers = max(threads, min(4, (os.cpu_count() or 1) // 4))
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers, thread_name_prefix="prefetch") as pool:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
