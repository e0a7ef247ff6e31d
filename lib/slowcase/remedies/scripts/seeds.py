"""Give every run of a script the same random numbers, or else other ones on purpose."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from slowcase.racing.staging.randomness import RandomState

MOST_GENERATORS = 16  # of the script's own that are followed
APART = 7919  # between the seeds of two runs, so that a script's `seed + 1` is not the next run's seed


class Seeds:
    """Seeds the generators as a script starts. Its own seeds then override ours, moved by `offset`."""

    def __init__(self, offset: int) -> None:
        self._offset = APART * offset
        self._generators: list[np.random.Generator] = []
        self._unseeded = 0
        self._new_generator = np.random.default_rng
        self._seed_all(self._offset)
        vars(np.random)["default_rng"] = self._default_rng
        if offset:
            self._move_the_scripts_seeds()

    def _move_the_scripts_seeds(self) -> None:
        for module, name in ((torch, "manual_seed"), (np.random, "seed"), (random, "seed")):
            setattr(module, name, self._with_moved_seed(getattr(module, name)))

    def _seed_all(self, seed: int) -> None:
        torch.manual_seed(seed)
        RandomState(self._generators).seed(seed)

    def _moved(self, seed: Any) -> Any:
        return (seed + self._offset) % (1 << 32) if self._offset and isinstance(seed, int) else seed

    def _with_moved_seed(self, seeder: Callable[[Any], Any]) -> Callable[..., Any]:
        return lambda seed=None: seeder(self._moved(seed))

    def _default_rng(self, seed: Any = None) -> np.random.Generator:
        if seed is None:  # which would ask the operating system
            self._unseeded += 1
            seed = self._unseeded
        generator = self._new_generator(self._moved(seed))
        if len(self._generators) < MOST_GENERATORS:
            self._generators.append(generator)
        return generator

    def change(self, number: int) -> None:
        """Make every generator give other numbers from here on, even if the script seeds it again."""
        self._seed_all(APART * number)
        self._offset = APART * number
        self._move_the_scripts_seeds()

    def digests(self) -> list[int]:
        """Return a number for each generator's present state."""
        return RandomState(self._generators).digests()
