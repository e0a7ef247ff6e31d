"""Inside a script's process: record its checked steps, and stop it until its next turn in a race."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from slowcase.gpu import devices, torch_internals
from slowcase.hosting import memory
from slowcase.hosting.loops import Place
from slowcase.hosting.step_counter import StepCounter
from slowcase.remedies.nudging import Nudger
from slowcase.remedies.scripts import moments, stopwatch
from slowcase.remedies.scripts.messages import Orders, Stop
from slowcase.remedies.scripts.seeds import Seeds
from slowcase.remedies.scripts.workers import Workers

HELD_STEPS = 2  # in which a script may compile


class Side(StepCounter):
    """One script in a race. `exchange` sends a Stop, and returns the step of the next when its turn comes."""

    def __init__(self, orders: Orders, exchange: Callable[[Stop], int]) -> None:
        super().__init__(orders.stepping)
        self.latest = Stop(os.getpid())  # which is filled in until it is sent
        self._orders = orders
        self._exchange = exchange
        self._next_stop = orders.first_stop
        self._seeds = Seeds(orders.other_seed if orders.reseeds_its_models else 0)
        self._recorder = moments.Recorder()
        self._workers = Workers()
        self._stopwatch = stopwatch.Stopwatch(self._workers)
        self._nudger = None if orders.nudge_seed is None else Nudger(orders.nudge_seed, orders.nudge_scale)
        self._is_set_up = False
        self._hooks = ExitStack()
        self._hooks.enter_context(self.running(with_losses=True))
        self._hooks.enter_context(torch_internals.around_workers(self._workers.thaw, self._after_a_batch))
        self._hooks.enter_context(torch_internals.making_batches_through(self._workers.paced))
        os.register_at_fork(after_in_child=self._leave_workers_alone)
        if not orders.stepping.loop:
            moments.after_calls(Optimizer, "__init__", lambda *_: self._end_the_set_up())

    def _leave_workers_alone(self) -> None:
        if self._nudger:
            self._nudger.is_paused = True

    def _after_a_batch(self) -> None:
        """In the warm-up, let workers run only while they are waited for, or compiling gives them a lead."""
        self._recorder.batches += 1
        if self.steps < min(HELD_STEPS, self._orders.warm - 1) and self.is_the_main_thread():
            self._workers.freeze()

    def _end_the_set_up(self) -> None:
        """Begin to differ from the plain run, as the orders say. The models have been made by now."""
        if self._is_set_up:
            return
        self._is_set_up = True
        if self._orders.other_seed and not self._orders.reseeds_its_models:
            self._seeds.change(self._orders.other_seed)
        if self._nudger:
            self._hooks.enter_context(self._nudger)

    def _note_peak(self) -> None:
        device = devices.fullest()
        peak = memory.peak_bytes() if device is None else torch.cuda.max_memory_allocated(device)
        self.latest.peak_bytes = max(self.latest.peak_bytes, peak)

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        """Stop the clock, and keep what the block does out of the script's time, memory and arithmetic."""
        self._stopwatch.stop()
        self._note_peak()
        began, is_warming_up = time.monotonic(), self.steps < self._orders.warm
        if self.steps == self._orders.warm and not self.latest.warm_at:
            self.latest.warm_at = began
        if self._nudger:
            self._nudger.is_paused = True
        with torch.no_grad():
            yield
        if self._nudger:
            self._nudger.is_paused = False
        if (device := devices.fullest()) is not None:
            torch.cuda.reset_peak_memory_stats(device)
        self.latest.recording_s += time.monotonic() - began if is_warming_up else 0
        self._stopwatch.start()

    def before_first_turn(self) -> None:
        self._end_the_set_up()
        with self._stopped():
            self._recorder.begin()

    def before_optimizer(self, optimizer: Optimizer) -> None:
        super().before_optimizer(optimizer)
        if self._recorder.is_on and not self._recorder.knows(optimizer):
            with self._stopped():
                if not self._recorder.has_begun:
                    self._recorder.begin()
                self._recorder.add_optimizer(optimizer)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        # After an overflow, a GradScaler calls a fused optimizer, which does nothing, and skips any other.
        overflow: Any = getattr(optimizer, "found_inf", None)
        if self._recorder.is_on and overflow is not None and overflow.item():
            return
        self._recorder.note_step(optimizer, is_checked=self.steps + 1 in self._orders.checked)
        super().after_optimizer(optimizer)

    def after_backward(self, loss: torch.Tensor) -> None:
        if self._recorder.is_on:
            self._recorder.note_loss(self.steps + 1, loss)

    def after_step(self, place: Place | None) -> None:
        is_checked = self.steps in self._orders.checked
        if not (is_checked or self.steps in (self._orders.warm, self._next_stop)):
            return
        with self._stopped():
            if is_checked:
                moment = self.latest.moments[self.steps] = self._recorder.moment(place, self.steps == 1)
                moment.random_states = self._seeds.digests()
                self._recorder.is_on = self.steps < self._orders.checked[-1]
            if self.steps == self._orders.first_stop:
                gc.collect()  # so that a full collection of what the start-up left falls in no timed block
            if self.steps == self._next_stop:
                self._next_stop = self._exchange(self.report())

    def report(self) -> Stop:
        """Return what has happened since the last stop, and begin anew."""
        stop = self.latest
        stop.steps, stop.ns, stop.settings = self.steps, self._stopwatch.ns, self._recorder.settings()
        stop.frozen = self._workers.frozen
        stop.largest_nudge = self._nudger.largest if self._nudger else 0
        self._stopwatch.ns = 0
        self.latest = Stop(os.getpid(), peak_bytes=stop.peak_bytes)
        return stop
