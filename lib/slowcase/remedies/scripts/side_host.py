"""The host under which a script is raced: `python -P -m` this, SOCKET SCRIPT [ARGUMENTS]."""

import os
import pickle
import random
import sys
import time
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from slowcase.hosting import loops
from slowcase.hosting.host import Host, exit_at_once
from slowcase.remedies.scripts.messages import Orders, Stop

if TYPE_CHECKING:
    from slowcase.remedies.scripts.side import Side


class SideHost(Host):
    """Takes its Orders from the socket, and sends each Stop back."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)
        self._orders: Orders = self._connection.recv()
        self._side: Side | None = None
        self._imported_at = 0.0
        loops.keeps_values_at = self._orders.stepping.loop
        random.seed(0)

    def after_torch(self) -> None:
        from slowcase.remedies.scripts.side import Side

        self._side = loops.listener = Side(self._orders, self._exchange)

    def after_imports(self) -> None:
        self._imported_at = time.monotonic()

    def _send(self, stop: Stop) -> None:
        stop.imported_at = self._imported_at
        # Not the connection's own pickler, with which torch would put each tensor in shared memory.
        self._connection.send_bytes(pickle.dumps(stop))

    def _exchange(self, stop: Stop) -> int:
        try:
            self._send(stop)
            return int(self._connection.recv())
        except (EOFError, OSError):  # the race is over
            exit_at_once()

    def on_failure(self, reason: str) -> None:
        self._send(Stop(os.getpid(), self._side.steps if self._side else 0, failure=reason))

    def on_success(self) -> None:
        if self._side:
            self._side.end_training_step()
        stop = self._side.report() if self._side else Stop(os.getpid())
        stop.has_ended = True
        self._send(stop)


if __name__ == "__main__":
    SideHost(int(sys.argv[1])).run(sys.argv[2:])
