"""`sheath`: pick a simulation that suits the machine, run it, and return what it found."""

import os
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from slowcase_kernels.plasma import model, simulations
from slowcase_kernels.plasma.model import Array, Plasma
from slowcase_kernels.plasma.reference import Reference

MAX_STEPS = 10**9
BYTES_PER_PAIR = 32  # an ion's and an electron's position and velocity


@dataclass(frozen=True, eq=False)
class Sheath:
    """The result of a simulation. Its arrays but `dphi` have a value for each node, after the last step."""

    dphi: Array  # the largest |potential| in volts, at steps 25, 50, ...
    ions: int  # that have not reached a wall
    electrons: int
    x: Array  # m
    potential: Array  # V
    ion_density: Array  # per cubic metre
    electron_density: Array
    method: str  # "resident", "streaming" or "numpy"


def sheath(
    *,
    particles: int = Plasma.particles,
    cells: int = Plasma.cells,
    steps: int = 10_000,
    dt: float = Plasma.dt,
    length: float = Plasma.length,
    density: float = Plasma.density,
    electron_temperature: float = Plasma.electron_temperature,
    ion_temperature: float = Plasma.ion_temperature,
    ion_mass: float = Plasma.ion_mass,
    seed: int = Plasma.seed,
    device: str | torch.device | None = None,
) -> Sheath:
    """Simulate a plasma between two grounded, absorbing walls, by particle-in-cell in one dimension.

    Args:
        particles: The number of particles of each species.
        cells: The number of cells between the walls, at most 2048.
        steps: The number of time steps.
        dt: The length of a step, in seconds.
        length: The distance between the walls, in metres.
        density: Each species' particles per cubic metre at the start.
        electron_temperature: The electrons' temperature, in electronvolts.
        ion_temperature: The ions' temperature, in electronvolts.
        ion_mass: An ion's mass, in atomic mass units.
        seed: The seed of the particles' speeds. The same seed gives the same bits.
        device: Where to run: by default the current GPU, or else the CPU.
    """
    plasma = Plasma(
        particles, cells, dt, length, density, electron_temperature, ion_temperature, ion_mass, seed
    )
    steps = model.whole_number("steps", steps, 0, MAX_STEPS)
    where = _checked_device(device, plasma.particles)
    plasma.warn_if_unstable(stacklevel=2)
    with torch.cuda.device(where) if where.type == "cuda" else nullcontext():
        simulation = simulations.best_for(plasma) if where.type == "cuda" else Reference
        return observe(simulation(plasma), steps)


def _checked_device(device: str | torch.device | None, particles: int) -> torch.device:
    """Return the device to run on. Raise ValueError if it is missing, or has too little memory."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    where = torch.device(device)
    if where.type == "cpu":
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    elif where.type == "cuda" and (where.index or 0) < torch.cuda.device_count():
        memory = torch.cuda.get_device_properties(where).total_memory
    else:
        raise ValueError(f"sheath: device must be 'cpu' or a GPU that torch sees, not '{where}'.")
    needed = BYTES_PER_PAIR * particles
    if needed > memory:
        raise ValueError(
            f"sheath: {particles:,} particles of each species need {needed / 2**30:.0f} GiB of memory, "
            f"and {where} has {memory / 2**30:.0f}."
        )
    return where


def observe(simulation: Reference | simulations.OnGpu, steps: int) -> Sheath:
    """Run a simulation for so many steps, with a progress bar, and return its result in physical units."""
    from tqdm import tqdm

    plasma = simulation.plasma
    dphi = [np.empty(0)]
    # Only on a terminal: JupyterLab would paint it red.
    with tqdm(desc="sheath", total=steps, unit="step", delay=2, leave=False, disable=None) as progress:
        for start in range(0, steps, simulation.stride):
            count = min(simulation.stride, steps - start)
            dphi.append(plasma.volts * np.abs(model.potential(simulation.run(count))).max(axis=1))
            progress.update(count)
    weights = simulation.weights()
    ions, electrons = (round(total) for total in weights.sum(axis=1))
    densities = plasma.node_density * weights
    densities[:, [0, -1]] *= 2  # a wall's node has half a cell
    x = np.linspace(0, plasma.length, plasma.cells + 1)
    potential = plasma.volts * model.potential(weights[0] - weights[1])
    return Sheath(
        np.concatenate(dphi), ions, electrons, x, potential, densities[0], densities[1], simulation.name
    )
