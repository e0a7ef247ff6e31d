"""The rungs from the reported program to `sheath`, one idea a rung."""

import ctypes
import shutil
import struct
from functools import cache

import numpy as np
import torch

from slowcase_kernels.common.compiler import defines, read_source, shared_library
from slowcase_kernels.common.runtime import Kernel
from slowcase_kernels.plasma import model
from slowcase_kernels.plasma.model import Array, Plasma
from slowcase_kernels.plasma.simulations import OnGpu, Resident, Streaming

RESIDUAL = 1e-4  # V/m^2, at which the reported solver stops
THREADS = 256


@cache
def _host_solver() -> ctypes.CDLL:
    compiler = shutil.which("cc")
    if not compiler:
        raise NotImplementedError("the reported solver needs a C compiler, and cc was not found")
    library = shared_library([compiler, "-O2", "-fPIC"], read_source("plasma/case/relax.c"), ".c")
    return ctypes.CDLL(str(library))


def relax(plasma: Plasma, potential: Array, charge: Array) -> int:
    """Improve `potential` in place, in units of `Plasma.volts`, and return the sweeps that it took."""
    tolerance = ctypes.c_double(RESIDUAL * plasma.spacing**2 / plasma.volts)
    return int(_host_solver().relax(potential.ctypes, charge.ctypes, len(charge), tolerance))


def as_records(x: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Return positions and velocities as reported.cu's 24-byte particles."""
    return torch.stack([x, v, torch.zeros_like(x)], dim=-1)


def deposit(records: torch.Tensor, cells: int, loop: bool) -> torch.Tensor:
    """Run the reported deposit on its own, and return each node's weight."""
    weights = torch.zeros(cells + 1, dtype=torch.float32, device=records.device)
    _launch("deposit", loop, records, weights, weights, 0)
    return weights


@cache
def reported_kernel(name: str, loop: bool = False) -> Kernel:
    """Return reported.cu's "deposit" or "push". With `loop`, it adds by compare-and-swap."""
    return Kernel("plasma/case/reported.cu", name, THREADS, defines(LOOP=loop))


def _launch(
    name: str, loop: bool, records: torch.Tensor, weights: torch.Tensor, field: torch.Tensor, kick: float
) -> None:
    kernel = reported_kernel(name, loop)
    pointers = (tensor.data_ptr() for tensor in (records, weights, field))
    arguments = struct.pack("3Qd2I", *pointers, kick, len(records), len(weights) - 1)
    kernel.launch(records.get_device(), -(-len(records) // kernel.threads), arguments)


class Reported(OnGpu):
    """The reported program: float atomics on global memory, and an iterative solver on the host."""

    name = "as reported"
    loop = False

    def __init__(self, plasma: Plasma, particles: Array | None = None) -> None:
        super().__init__(plasma, particles)
        self._records = as_records(*self.particles[:, :, : plasma.particles].unbind(1))
        self._weights = self._no_weights(torch.float32)
        self._species = list(zip(self._records, self._weights, self._kicks, strict=True))
        self._potential = np.zeros(plasma.cells + 1)

    def _find_field(self) -> None:
        ions, electrons = (weights.cpu().double().numpy() for weights in self._weights)
        self._weights.zero_()
        charge = ions - electrons
        relax(self.plasma, self._potential, charge)
        self._field_and_charge.copy_(torch.from_numpy(np.stack([model.field(self._potential), charge])))

    def _advance(self, steps: int) -> None:
        for _ in range(steps):
            for records, weights, kick in self._species:
                _launch("deposit", self.loop, records, weights, self._field, kick)
            self._find_field()
            for records, weights, kick in self._species:
                _launch("push", False, records, weights, self._field, kick)

    def weights(self) -> Array:
        """Return the particles of each species on each node, from the records' positions."""
        self.particles[:, 0, : self.plasma.particles] = self._records[:, :, 0]
        return super().weights()


class ForcedLoop(Reported):
    """The reported program, adding by compare-and-swap as the two AMD cards must."""

    name = "loop forced"
    loop = True


class DeviceSolve(Reported):
    """A direct solve in one block: no copies, and nothing for the host to wait for."""

    name = "direct solve"

    def _find_field(self) -> None:
        self._solve(self._weights)


class SharedDeposit(OnGpu):
    """A rung whose blocks deposit in shared memory, in fixed point.

    Positions and velocities get arrays of their own.
    """

    name = "shared deposit"

    def __init__(self, plasma: Plasma, particles: Array | None = None) -> None:
        super().__init__(plasma, particles)
        self._weights = self._no_weights()

    def _advance(self, steps: int) -> None:
        for _ in range(steps):
            self._stream("deposit", self._weights)
            self._solve(self._weights)
            self._stream("push", self._weights)


RUNGS = {rung.name: rung for rung in (Reported, ForcedLoop, DeviceSolve, SharedDeposit, Streaming, Resident)}
