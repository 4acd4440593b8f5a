"""SIGTERM and Ctrl-C wait for the step to end, so that it can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

STOPS = (signal.SIGINT, signal.SIGTERM)
requested: list[int] = []  # the stops that are waiting


class Stopped(BaseException):
    """Raised by all processes together, once the step is saved. Its argument is the signal."""


@contextmanager
def handling_stops(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = STOPS if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, lambda number, _: handler(number)) for n in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def deferring_stops(pass_on: Callable[[int], object] = lambda _: None) -> Iterator[None]:
    def defer(number: int) -> None:
        if number == signal.SIGINT and number in requested:
            stop(number)
        requested.append(number)
        pass_on(number)

    try:
        with handling_stops(defer):
            yield
    finally:
        requested.clear()


def stop(number: int) -> NoReturn:
    """As the signal would have."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)
