"""The plasma's parameters, and the physics that every rung shares.

Positions are in cells, velocities in cells a step, and charges in particles. Ions are species 0.
"""

import math
import numbers
import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

EPSILON_0 = 8.85418782e-12
CHARGE = 1.602176565e-19
ELECTRON_MASS = 9.10938215e-31
ATOMIC_MASS = 1.660538921e-27
JOULES_PER_EV = 1.38065e-23 * 11604.52
REPORT_EVERY = 25  # steps
# grid.cuh sums particles x cells x 2^16 in 63 bits, and keeps the cells in shared memory.
MAX_PARTICLES = 2**32
MAX_CELLS = 2048
# Inside these bounds no derived constant overflows.
LEAST_QUANTITY = 1e-35
MOST_QUANTITY = 1e35
ADVISED_PHASE = 0.2  # radians of the plasma oscillation in one step


def whole_number(name: str, value: object, least: int, most: float) -> int:
    """Check that an argument is a whole number in range, and return it. Floats such as 1e6 count."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"sheath: {name} must be a whole number, not {value!r}.")
    number: float = value  # type: ignore[assignment]
    if not least <= number <= most or number % 1 != 0:
        raise ValueError(f"sheath: {name} must be a whole number from {least} to {most:,}, not {value}.")
    return int(number)


def _quantity(name: str, value: object, may_be_zero: bool) -> float:
    """Check that an argument is a physical quantity in range, and return it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"sheath: {name} must be a number, not {value!r}.")
    number: float = value  # type: ignore[assignment]
    if not (LEAST_QUANTITY <= number <= MOST_QUANTITY or (may_be_zero and number == 0)):
        allowed = "zero or positive" if may_be_zero else "positive"
        raise ValueError(f"sheath: {name} must be {allowed}, between 1e-35 and 1e35, not {value}.")
    return float(number)


@dataclass
class Plasma:
    """A simulation's parameters, which `sheath` documents. The defaults are the report's."""

    particles: int = 500_000
    cells: int = 100
    dt: float = 1e-11
    length: float = 0.01
    density: float = 1e16
    electron_temperature: float = 3.0
    ion_temperature: float = 1.0
    ion_mass: float = 16.0
    seed: int = 0

    def __post_init__(self) -> None:
        self.particles = whole_number("particles", self.particles, 1, MAX_PARTICLES)
        self.cells = whole_number("cells", self.cells, 2, MAX_CELLS)
        self.seed = whole_number("seed", self.seed, 0, 2**64 - 1)
        for name in ("dt", "length", "density", "electron_temperature", "ion_temperature", "ion_mass"):
            setattr(self, name, _quantity(name, getattr(self, name), name.endswith("temperature")))

    @property
    def spacing(self) -> float:
        """The size of a cell, in metres."""
        return self.length / self.cells

    @property
    def masses(self) -> Array:
        """The mass of each species' particles, in kilograms."""
        return np.array([self.ion_mass * ATOMIC_MASS, ELECTRON_MASS])

    @property
    def frequency(self) -> float:
        """The plasma frequency, in radians a second."""
        return CHARGE * math.sqrt(self.density / EPSILON_0 * sum(1 / self.masses))

    @property
    def debye_length(self) -> float:
        """The electrons' Debye length, in metres."""
        return math.sqrt(EPSILON_0 * JOULES_PER_EV * self.electron_temperature / self.density) / CHARGE

    @property
    def thermal_speeds(self) -> Array:
        """Each species' thermal speed, in cells a step."""
        energies = JOULES_PER_EV * np.array([self.ion_temperature, self.electron_temperature])
        return np.asarray(np.sqrt(energies / self.masses) * (self.dt / self.spacing))

    @property
    def node_density(self) -> float:
        """What one particle on an inner node adds to the density there."""
        return self.density * self.cells / self.particles

    @property
    def volts(self) -> float:
        """What one particle on a node takes from the potential's second difference there."""
        return CHARGE * self.node_density * self.spacing**2 / EPSILON_0

    @property
    def kicks(self) -> Array:
        """Each species' gain of velocity in one step, where the potential falls by `volts` a cell."""
        return np.asarray([CHARGE, -CHARGE] / self.masses * (self.dt / self.spacing) ** 2 * self.volts)

    @property
    def random_key(self) -> int:
        """The 64-bit key that the seed gives the generator."""
        return int(np.random.SeedSequence(self.seed).generate_state(1, np.uint64)[0])

    def warn_if_unstable(self, stacklevel: int) -> None:
        """Warn if the time step or the cells are too large for the plasma."""
        problems = []
        phase = self.frequency * self.dt
        speed = self.thermal_speeds.max()
        if phase > 1:
            problems.append(
                f"the time step is {phase:.3g} radians of the plasma oscillation, which is inaccurate "
                f"past 1 and unstable past 2: use a dt under {ADVISED_PHASE / self.frequency:.2g}"
            )
        elif speed > 1:
            problems.append(
                f"a thermal particle crosses {speed:.3g} cells in one time step, which heats the plasma: "
                f"use a dt under {self.dt / speed:.2g}, or fewer cells"
            )
        if self.spacing > math.pi * self.debye_length:
            problems.append(
                f"the cell size, {self.spacing:.3g} m, is over pi Debye lengths of "
                f"{self.debye_length:.3g} m, which is unstable and heats the plasma: use more cells"
            )
        for problem in problems:
            warnings.warn(f"sheath: {problem}.", RuntimeWarning, stacklevel=stacklevel + 1)


def potential(charge: Array) -> Array:
    """Solve Poisson's equation between grounded walls, along the last axis, in units of `Plasma.volts`."""
    slopes = -np.cumsum(charge[..., :-1], axis=-1)
    slopes -= slopes.mean(axis=-1, keepdims=True)  # so that the far wall comes out at zero too
    solved = np.zeros_like(charge)
    solved[..., 1:-1] = np.cumsum(slopes[..., :-1], axis=-1)
    return solved


def field(solved: Array) -> Array:
    """Return the electric field at each node, from the potential."""
    return -np.asarray(np.gradient(solved))  # central inside, one-sided at the walls
