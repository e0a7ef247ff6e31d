"""Run the old script again in the ways that show how far rounding and chance move its answers."""

from collections.abc import Sequence
from dataclasses import replace

from slowcase.hosting.script import Script
from slowcase.remedies.scripts.arena import Arena, Run
from slowcase.remedies.scripts.messages import Orders
from slowcase.remedies.step_checks import NUDGED_RUNS

RESEEDED_RUNS = 4
HARDER = 4  # times the usual nudge, for the runs that are to show what rounding does only now and then


class Evidence:
    """The further runs of one script. Each is made once, when it is first asked for."""

    def __init__(self, arena: Arena, old: Script, orders: Orders, deadline: float) -> None:
        self._arena = arena
        self._script = old
        self._orders = replace(orders, first_stop=orders.checked[-1])
        self._deadline = deadline
        self._runs: dict[Orders, Run] = {}
        self._repeated: set[Orders] = set()  # alone, after they had failed for want of room

    def _started(self, all_orders: Sequence[Orders]) -> list[Run]:
        for orders in all_orders:
            if orders not in self._runs:
                self._runs[orders] = self._arena.add(self._script, orders)
        return [self._runs[orders] for orders in all_orders]

    def start_nudged(self, is_harder: bool = False) -> list[Run]:
        """Start the runs whose arithmetic is moved by rounding errors, unless they have been."""
        orders = replace(self._orders, nudge_scale=HARDER if is_harder else 1)
        first = NUDGED_RUNS if is_harder else 0
        return self._started([replace(orders, nudge_seed=first + seed) for seed in range(NUDGED_RUNS)])

    def start_reseeded(self, with_the_models: bool = False) -> list[Run]:
        """Start the runs that draw other random numbers, unless they have been."""
        orders = replace(self._orders, reseeds_its_models=with_the_models)
        return self._started([replace(orders, other_seed=seed + 1) for seed in range(RESEEDED_RUNS)])

    def finished(self, runs: Sequence[Run]) -> list[Run]:
        """Wait for the runs, and return those that have recorded their steps."""
        self._arena.wait_for(runs, lambda: self._deadline)
        for run in runs:
            if run.lacked_room and run.orders not in self._repeated:
                self._repeated.add(run.orders)
                self._runs[run.orders] = self._arena.add(self._script, run.orders)
                self._arena.wait_for([self._runs[run.orders]], lambda: self._deadline)
        return [self._runs[run.orders] for run in runs if self._runs[run.orders].moments]
