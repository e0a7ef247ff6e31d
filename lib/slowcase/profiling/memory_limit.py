"""Bound the memory of a trace. torch's profiler keeps every event, and cannot be asked how many it has."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slowcase.hosting.memory import peak_bytes

CHECK_SECONDS = 0.02
UNUSED_SIGNAL = signal.SIGVTALRM


@contextmanager
def watching_memory(most_bytes: int, on_excess: Callable[[], None]) -> Iterator[None]:
    """Call `on_excess` if the process's peak passes the limit. Only the main thread may enter this.

    The call is made in the main thread, since a profiler can be stopped only by the thread that started it.
    """
    has_left = threading.Event()

    def check() -> None:
        while not has_left.wait(CHECK_SECONDS):
            if peak_bytes() > most_bytes:
                _thread.interrupt_main(UNUSED_SIGNAL)
                return

    def handle(*_: object) -> None:
        if not has_left.is_set():
            on_excess()

    before = signal.signal(UNUSED_SIGNAL, handle)
    checker = threading.Thread(target=check, daemon=True)
    checker.start()
    try:
        yield
    finally:
        has_left.set()
        checker.join()
        signal.signal(UNUSED_SIGNAL, before)
