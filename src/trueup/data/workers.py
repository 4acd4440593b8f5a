"""Maps a function over a stream in forked processes, which inherit the tokenizer and the data."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

MOST_WORKERS = 16
PR_SET_PDEATHSIG = 1
Task = TypeVar("Task")
Result = TypeVar("Result")

_function: Callable[[Any], Any]  # set in each worker


def map_in_order(
    function: Callable[[Task], Result], tasks: Iterator[Task]
) -> Generator[Result, None, None]:
    """Reads only two tasks a worker ahead. Closing it stops the workers."""
    first = list(islice(tasks, _usable_cores()))
    workers, tasks = len(first), chain(first, tasks)
    if workers < 2:
        yield from map(function, tasks)
        return
    fork = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, fork, _start_worker, (function, os.getpid()))
    try:
        pending = deque(pool.submit(_work, task) for task in islice(tasks, 2 * workers))
        while pending:
            yield pending.popleft().result()
            pending.extend(pool.submit(_work, task) for task in islice(tasks, 1))
    finally:
        pool.shutdown(cancel_futures=True)


def _usable_cores() -> int:
    # Forking is unsafe on other systems, and a daemon may have no children.
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS)


def _start_worker(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:  # it died before the line above
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the pool ends its workers with this
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.freeze()  # a collection would write to, and so copy, every inherited page


def _work(task: Any) -> Any:
    return _function(task)
