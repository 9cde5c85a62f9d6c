"""Threads for passes over data: as many as BLAS may use, with the same bits at any count."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import lru_cache
from itertools import chain, islice

from threadpoolctl import ThreadpoolController

# Python's lock is held between NumPy's calls, so more threads than this would mostly wait.
_MAX_THREADS = 8
# With fewer items waiting, threads run out of work while the main thread wakes.
_QUEUED_ITEMS = 6
_active_thread_count: ContextVar[int] = ContextVar("threads", default=0)


@lru_cache(maxsize=1)
def _find_blas_libraries(module_count: int) -> ThreadpoolController:
    """Scan the loaded libraries, again after any import: SciPy's BLAS loads on first use."""
    return ThreadpoolController().select(user_api="blas")


def _get_thread_limit(controller: ThreadpoolController) -> int:
    # A library that loaded after the user set a limit has not got it, so the least count applies.
    # Some solvers ship a BLAS that is built without threads, whose count says nothing.
    counts = [
        library["num_threads"]
        for library in controller.info()
        if library.get("threading_layer") not in ("disabled", "sequential")
    ]
    limit = min(counts, default=_MAX_THREADS)
    stated = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    limit = min(limit, int(stated)) if stated.isdecimal() else limit
    return max(min(limit, _MAX_THREADS, os.cpu_count() or 1), 1)


@contextmanager
def limit_blas_threads() -> Iterator[int]:
    """Hold BLAS to one thread, and yield the number that it was allowed.

    Any thread but the main one is some pool's worker, such as Dask's, and gets no more. Nor can
    threads start once the interpreter is shutting down.
    """
    main = threading.main_thread()
    if threading.current_thread() is not main or not main.is_alive():
        yield 1
    elif count := _active_thread_count.get():
        yield count
    else:
        controller = _find_blas_libraries(len(sys.modules))
        count = _get_thread_limit(controller)
        token = _active_thread_count.set(count)
        try:
            with controller.limit(limits=1):
                yield count
        finally:
            _active_thread_count.reset(token)


@contextmanager
def map_in_threads[S, T](
    function: Callable[[S], T], items: Iterable[S], enabled: bool = True
) -> Iterator[Iterator[T]]:
    """Yield the function's results in order, taking only a few items ahead of their reader."""
    rest = iter(items)
    first = [*islice(rest, 2 * enabled)]
    if len(first) < 2:
        yield map(function, chain(first, rest))
        return
    with limit_blas_threads() as count:
        items = chain(iter(first), rest)
        del first
        if count == 1:
            yield map(function, items)
            return
        with ThreadPoolExecutor(count, "sdpmean") as pool:
            # The caller's context carries NumPy's error settings.
            started = (pool.submit(copy_context().run, function, item) for item in items)
            yield _yield_results(started, count + _QUEUED_ITEMS)


def _yield_results[T](started: Iterator[Future[T]], ahead: int) -> Iterator[T]:
    waiting = deque(islice(started, ahead))
    while waiting:
        waiting.extend(islice(started, 1))
        yield waiting.popleft().result()
