"""The simulation in NumPy and double precision: what every GPU rung is checked against."""

import numpy as np

from slowcase_kernels.plasma import model
from slowcase_kernels.plasma.model import REPORT_EVERY, Array, Plasma

BATCH = 1 << 15  # particles at a time, which keeps NumPy's temporaries in the cache


def _splitmix(key: int, counters: np.ndarray) -> np.ndarray:
    """Return bits from Steele, Lea and Flood's generator, which a GPU thread can enter at any point."""
    bits = counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ bits >> 31)


def load(plasma: Plasma) -> Array:
    """Return the particles at the start, with the same bits as load.cu.

    They are indexed by species, position or velocity, and particle.
    """
    count = plasma.particles
    key = plasma.random_key
    particles = np.empty((2, 2, count))
    for start in range(0, count, BATCH):
        stop = min(start + BATCH, count)
        uniforms = _splitmix(key, np.arange(6 * start, 6 * stop, dtype=np.uint64)).view(np.uint16)
        sums = uniforms.reshape(-1, 2, 12).sum(axis=2).T  # twelve make a near-normal speed
        particles[:, 0, start:stop] = np.arange(start, stop) * (plasma.cells / count)
        particles[:, 1, start:stop] = ((sums + 6) / 65536 - 6) * plasma.thermal_speeds[:, None]
    return particles


class Reference:
    """The simulation on a CPU.

    A particle that leaves is dropped. Both species start in the same places, so with no field.
    """

    name = "numpy"
    stride = REPORT_EVERY

    def __init__(self, plasma: Plasma, particles: Array | None = None) -> None:
        self.plasma = plasma
        loaded = load(plasma) if particles is None else particles.copy()
        self._species = [np.split(both, range(BATCH, both.shape[1], BATCH), axis=1) for both in loaded]

    def weights(self) -> Array:
        """Return the particles of each species on each node, shared out by distance."""
        nodes = self.plasma.cells + 1
        weights = np.zeros((2, nodes))
        for total, batches in zip(weights, self._species, strict=True):
            for x, _ in batches:
                cell = x.astype(np.intp)
                to_the_right = np.bincount(cell, x - cell, nodes)
                total += np.bincount(cell, minlength=nodes) - to_the_right
                total[1:] += to_the_right[:-1]
        return weights

    def _step(self) -> Array:
        """Advance by one step, and return the charge on each node as it began."""
        ions, electrons = self.weights()
        field = model.field(model.potential(ions - electrons))
        for kick, batches in zip(self.plasma.kicks, self._species, strict=True):
            left = kick * field
            slope = np.diff(left)
            for index, (x, v) in enumerate(batches):
                cell = x.astype(np.intp)
                v += left[cell] + slope[cell] * (x - cell)
                x += v
                inside = (x >= 0) & (x < self.plasma.cells)
                if not inside.all():
                    batches[index] = batches[index].compress(inside, axis=1)
        return np.asarray(ions - electrons)

    def run(self, steps: int) -> Array:
        """Advance, and return the charge on each node as every 25th of these steps saw it."""
        charges = [self._step() for _ in range(steps)]
        return np.reshape(charges[REPORT_EVERY - 1 :: REPORT_EVERY], (-1, self.plasma.cells + 1))
