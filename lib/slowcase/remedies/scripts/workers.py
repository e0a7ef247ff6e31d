"""Freeze a script's worker processes, so that they get no lead on it while it is stopped."""

import math
import multiprocessing
import signal
import time
from collections.abc import Callable
from typing import Any

from slowcase.process import warden

NAP_SECONDS = 0.0005


class Workers:
    """Freezes and thaws the processes that the script has started through `multiprocessing`.

    A frozen process's wait for a disk, a network or a timer ends all the same. So a DataLoader's worker that
    was frozen while it made a batch holds that back, until it has waited as long as for any other batch.
    """

    def __init__(self) -> None:
        self.frozen: list[int] = []
        self._frozen_at = 0.0
        self._frozen_seconds = multiprocessing.RawValue("d", 0.0)  # in all; forked workers share it
        self._least_wait = math.inf  # in a worker, of the batches that it has made undisturbed

    def freeze(self) -> None:
        """Stop them all, unless they are stopped."""
        if not self.frozen:
            self._frozen_at = time.monotonic()
            self.frozen = [worker.pid for worker in multiprocessing.active_children() if worker.pid]
            warden.send(signal.SIGSTOP, self.frozen)

    def thaw(self) -> None:
        """Let them go on."""
        if self.frozen:
            self._frozen_seconds.value += time.monotonic() - self._frozen_at
            warden.send(signal.SIGCONT, self.frozen)
            self.frozen = []

    def _own_time(self) -> float:
        return float(time.monotonic() - self._frozen_seconds.value)

    def paced(self, make_batch: Callable[[], Any]) -> Any:
        """Make a batch, and return it no sooner than a process that was never frozen would."""
        frozen_before, began, cpu_before = self._frozen_seconds.value, self._own_time(), time.process_time()
        batch = make_batch()
        working = time.process_time() - cpu_before
        if self._frozen_seconds.value == frozen_before:
            self._least_wait = min(self._least_wait, self._own_time() - began - working)
        elif self._least_wait < math.inf:
            while self._own_time() - began < working + self._least_wait:
                time.sleep(NAP_SECONDS)
        return batch
