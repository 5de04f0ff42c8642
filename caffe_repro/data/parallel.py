"""Work on images in threads: OpenCV, LMDB and file reads all release the interpreter's lock."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_FEWEST_VALUES_TO_SHARE = 3 * 48 * 48


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def useful_workers(values_per_image: int) -> int:
    """On thumbnails, threads would spend longer handing each other the interpreter's lock than working."""
    return 1 if values_per_image < _FEWEST_VALUES_TO_SHARE else usable_cores()


def ordered_map(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int | None = None, chunk: int = 16
) -> Iterator[Result]:
    """Like Executor.map, but only a few chunks ahead of the reader, so memory stays flat."""
    workers = workers or usable_cores()
    pending: deque[Future[list[Result]]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for start in range(0, len(items), chunk):
            pending.append(pool.submit(list, map(work, items[start : start + chunk])))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
