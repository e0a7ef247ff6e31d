"""The random state that calls draw from."""

import pickle
import random
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch


def _access(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any], Callable[[int], Any]]:
    """Return the functions that get a generator's state, set it, and seed it."""
    if isinstance(generator, torch.Generator):
        return generator.get_state, generator.set_state, generator.manual_seed
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate, generator.seed
    if isinstance(generator, np.random.RandomState):
        return partial(generator.get_state, legacy=False), generator.set_state, generator.seed
    bits = generator.bit_generator
    put = partial(setattr, bits, "state")
    return lambda: bits.state, put, lambda seed: put(type(bits)(seed).state)


def _bytes(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


class RandomState:
    """The present state of torch's, NumPy's and Python's own generators, and of `more`."""

    def __init__(self, more: Iterable[Any], with_gpus: bool = True) -> None:
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        generators = [torch.default_generator, *gpus, *more]
        if not with_gpus:
            generators = [
                generator for generator in generators if str(getattr(generator, "device", "cpu")) == "cpu"
            ]
        self._sources = list(map(_access, generators))
        self._sources.append((np.random.get_state, np.random.set_state, np.random.seed))
        self._sources.append((random.getstate, random.setstate, random.seed))
        self._saved = [get() for get, _, _ in self._sources]

    def has_moved(self) -> bool:
        """Say whether any generator's state differs from the saved one."""
        return any(
            _bytes(get()) != _bytes(then)
            for (get, _, _), then in zip(self._sources, self._saved, strict=True)
        )

    def digests(self) -> list[int]:
        """Return a number for each generator's saved state."""
        return [zlib.crc32(_bytes(state)) for state in self._saved]

    def restore(self) -> None:
        """Put every generator back to its saved state."""
        for (_, put, _), then in zip(self._sources, self._saved, strict=True):
            put(then)

    def seed(self, number: int) -> None:
        """Seed every generator. The saved states stay as they are."""
        for _, _, seed in self._sources:
            seed(number)
