"""Work on images in parallel. Threads suit most: OpenCV, LMDB and file reads all release the interpreter's lock."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_FEWEST_VALUES_TO_SHARE = 3 * 72 * 72
_ITEMS_PER_MESSAGE = 256


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_thumbnail(values: int) -> bool:
    """On such images, threads spend longer handing each other the interpreter's lock than working."""
    return values < _FEWEST_VALUES_TO_SHARE


def ordered_map(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int | None = None, chunk: int = 16
) -> Iterator[Result]:
    """Like Executor.map, but only a few chunks ahead of the reader, so memory stays flat."""
    workers = workers or usable_cores()
    return _in_order(ThreadPoolExecutor(workers), work, items, chunk, 2 * workers)


def ordered_map_in_processes(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int | None = None
) -> Iterator[Result]:
    """For many small items. `work` must be picklable."""
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    workers = workers or usable_cores()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_the_parent)
    return _in_order(pool, work, items, _ITEMS_PER_MESSAGE, 2 * workers)


def _follow_the_parent() -> None:
    """It alone answers Ctrl-C, and if it is killed no worker is left behind."""
    import multiprocessing

    def exit_with_it() -> None:
        parent.join()
        os._exit(1)

    parent: Any = multiprocessing.parent_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_it, daemon=True).start()


def _in_order(
    pool: Executor, work: Callable[[Item], Result], items: Sequence[Item], chunk: int, ahead: int
) -> Iterator[Result]:
    pending: deque[Future[list[Result]]] = deque()
    try:
        for start in range(0, len(items), chunk):
            pending.append(pool.submit(list, map(work, items[start : start + chunk])))
            if len(pending) > ahead:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
