"""Chunks of rows, and the threads that work through them.

Jobs depend only on the size of the problem and their results are reduced in job order, so the
answer does not depend on which thread ran what.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that threadpoolctl finds it)
import torch
from threadpoolctl import ThreadpoolController

from occamgp.runtime import ranks

Job = TypeVar("Job")
Result = TypeVar("Result")


def chunks(count: int, size: int) -> list[slice]:
    """Cover range(count) with slices of `size` rows; the last may be shorter."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _LibraryThreads:
    """Holds BLAS and torch to one thread while any team works, then restores the user's limits.

    Their pools spin after each call, and would take the cores from the team and from each other.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._teams = 0

    def hold(self) -> int:
        """Return the number of threads that the user allows."""
        with self._lock:
            if self._teams == 0:
                self._torch = torch.get_num_threads()
                limits = [self._torch, *(library["num_threads"] for library in _blas().info())]
                if os.environ.get("NUMBA_NUM_THREADS", "").isdigit():
                    limits.append(int(os.environ["NUMBA_NUM_THREADS"]))
                self._allowed: int = max(1, min(limits))
                self._limiter = _blas().limit(limits=1)
            self._teams += 1
            torch.set_num_threads(1)
            return self._allowed

    def release(self) -> None:
        with self._lock:
            self._teams -= 1
            torch.set_num_threads(self._torch)
            if self._teams == 0:
                self._limiter.restore_original_limits()


@dataclass
class _Team:
    size: int
    pool: ThreadPoolExecutor | None = None


_library_threads = _LibraryThreads()
_current = threading.local()


def _start_worker() -> None:
    torch.set_num_threads(1)
    _current.team = _Team(size=1)  # a job's own jobs run in place


@contextmanager
def team() -> Iterator[_Team]:
    """Keep one pool of threads for all the work inside. Nested uses share the outermost."""
    if getattr(_current, "team", None) is not None:
        yield _current.team
        return
    workers = _Team(size=_library_threads.hold())
    try:
        if workers.size > 1:
            workers.pool = ThreadPoolExecutor(workers.size, "occamgp", _start_worker)
        _current.team = workers
        # Tensors made in a caller's inference mode could not be changed by the other threads.
        with torch.inference_mode(False):
            yield workers
    finally:
        _current.team = None
        try:
            if workers.pool is not None:
                workers.pool.shutdown(cancel_futures=True)
        finally:
            _library_threads.release()


def run(
    work: Callable[[Job], Result], jobs: Sequence[Job], *, parallel: bool = True
) -> Iterable[Result]:
    """Yield work(job) in job order, on the enclosing `team` if there is one.

    No job talks to other ranks, whose teams may take the jobs in another order.
    """
    workers: _Team | None = getattr(_current, "team", None)
    if not parallel or workers is None or workers.pool is None or len(jobs) < 2:
        yield from map(ranks.alone()(work) if ranks.current() else work, jobs)
        return
    # A short queue bounds the memory of finished results and lets Ctrl-C through promptly.
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(workers.pool.submit(work, job))
            if len(pending) > 3 * workers.size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
