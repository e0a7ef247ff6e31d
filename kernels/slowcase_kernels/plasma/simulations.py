"""The simulation on a GPU: streaming the particles through memory, or keeping them on the chip."""

import struct
from collections.abc import Callable
from functools import cached_property

import torch

from slowcase_kernels.common.runtime import ROCM, STICKY_FROM, sticky_stretch
from slowcase_kernels.plasma import kernels
from slowcase_kernels.plasma.model import REPORT_EVERY, Array, Plasma

PARTICLE_STEPS = 1 << 35  # in one `run`, which Ctrl-C cannot interrupt
MAX_STRIDE = 10_000  # steps in one `run`


class OnGpu:
    """A simulation on the current device. It has the methods of reference.Reference."""

    name: str

    def __init__(self, plasma: Plasma, particles: Array | None = None) -> None:
        self.plasma = plasma
        self.device = torch.cuda.current_device()
        self.sms = torch.cuda.get_device_properties(self.device).multi_processor_count
        self.stride = min(MAX_STRIDE, REPORT_EVERY * -(-PARTICLE_STEPS // (plasma.particles * REPORT_EVERY)))
        padded = -(-plasma.particles // kernels.PADDING) * kernels.PADDING
        self.particles = self._empty(2, 2, padded)
        scales = (plasma.cells / plasma.particles, *plasma.thermal_speeds)
        sizes = (self.particles.data_ptr(), plasma.particles, padded, plasma.random_key)
        kernels.LOAD.launch(self.device, padded // kernels.THREADS, struct.pack("4Q3d", *sizes, *scales))
        if particles is not None:
            self.particles[:, :, : plasma.particles] = torch.from_numpy(particles)
        self._field_and_charge = self._empty(2, plasma.cells + 1)
        self._field, self._charge = self._field_and_charge
        self._kicks = plasma.kicks.tolist()

    def _empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float64, device=self.device)

    def _no_weights(self, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.zeros(2, self.plasma.cells + 1, dtype=dtype, device=self.device)

    def _stream(self, name: str, weights: torch.Tensor, backwards: bool = False) -> None:
        """Pass once over the particles, with the kernel of this name from `kernels.stream`."""
        stretch = sticky_stretch(self.device) or 0
        cells = self.plasma.cells
        sticky = "push" in name and 0 < STICKY_FROM * stretch <= self.particles.nbytes
        short = sticky and cells <= kernels.SHORT_UP_TO_CELLS
        blocks, rounds = kernels.streaming_share(self.plasma.particles, self.sms, short)
        release_from = blocks - stretch * blocks // self.particles.nbytes if sticky else blocks
        pointers = (tensor.data_ptr() for tensor in (self.particles, weights, self._field))
        pairs = self.particles.shape[2] // 2
        arguments = struct.pack("4Q2d3I4x", *pointers, pairs, *self._kicks, rounds, backwards, release_from)
        kernels.stream(cells, name, sticky).launch(self.device, blocks, arguments)

    def _solve(self, weights: torch.Tensor) -> None:
        """Find the field and the charge from the weights, and clear those."""
        kernel = kernels.solve(self.plasma.cells, "float" if weights.is_floating_point() else "u64")
        pointers = (tensor.data_ptr() for tensor in (weights, self._field, self._charge))
        kernel.launch(self.device, 1, struct.pack("3Q", *pointers))

    def _advance(self, steps: int) -> None:
        """Advance by at most 25 steps, and leave the last one's charge in `_charge`."""
        raise NotImplementedError

    def run(self, steps: int) -> Array:
        """Advance, and return the charge on each node as every 25th of these steps saw it."""
        charges = self._empty(steps // REPORT_EVERY, self.plasma.cells + 1)
        for report in range(len(charges)):
            self._advance(REPORT_EVERY)
            charges[report] = self._charge
        self._advance(steps % REPORT_EVERY)
        return charges.cpu().numpy()

    def weights(self) -> Array:
        """Return the particles of each species on each node, shared out by distance."""
        weights = self._no_weights()
        self._stream("deposit", weights)
        return (weights.cpu().double() / kernels.ONE).numpy()


class Streaming(OnGpu):
    """A simulation that makes one pass over the particles in a step, and one launch in 25 steps."""

    name = "streaming"

    def __init__(self, plasma: Plasma, particles: Array | None = None) -> None:
        super().__init__(plasma, particles)
        self._weights = self._no_weights()
        self._stream("deposit", self._weights)

    def _steps(self, steps: int) -> None:
        for step in range(steps):
            self._solve(self._weights)
            self._stream("push_and_deposit", self._weights, backwards=step % 2 == 1)

    @cached_property
    def _replay(self) -> Callable[[], None]:
        """A function that runs 25 steps as one CUDA graph."""
        graph = torch.cuda.CUDAGraph()
        # Not torch.cuda.graph, which collects garbage and empties the allocator's cache first.
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="relaxed")  # kernels may be loaded meanwhile
            try:
                self._steps(REPORT_EVERY)
            finally:
                graph.capture_end()
        return graph.replay

    def _advance(self, steps: int) -> None:
        if steps == REPORT_EVERY:
            self._replay()
        else:
            self._steps(steps)


class Resident(OnGpu):
    """A simulation that keeps the particles in registers, and runs all its steps in one kernel."""

    name = "resident"

    def run(self, steps: int) -> Array:
        """Advance in one launch, and return the charge on each node as every 25th step saw it."""
        share = _resident_share(self.plasma)
        if not share:
            raise NotImplementedError("it needs an NVIDIA GPU on whose chip the particles fit")
        nodes = self.plasma.cells + 1
        totals = torch.zeros(2 * nodes * kernels.SPACING, dtype=torch.int64, device=self.device)
        charges = self._empty(steps // REPORT_EVERY, nodes)
        pointers = (tensor.data_ptr() for tensor in (self.particles, totals, charges))
        arguments = struct.pack("4Q2dI4x", *pointers, self.particles.shape[2], *self._kicks, steps)
        kernels.resident(self.plasma.cells, share.each).launch(self.device, share.blocks, arguments)
        return charges.cpu().numpy()


def _resident_share(plasma: Plasma) -> kernels.Share | None:
    """Return how the particles would lie on this GPU's chip, or None if they cannot."""
    card = torch.cuda.get_device_properties()
    share = None if ROCM else kernels.resident_share(plasma.particles, card.multi_processor_count)
    if not share:
        return None
    needed = kernels.resident(plasma.cells, share.each).shared_bytes
    return share if needed <= card.shared_memory_per_block_optin else None  # type: ignore[attr-defined]


def best_for(plasma: Plasma) -> type[OnGpu]:
    """Return the faster simulation that can run this plasma on the current GPU."""
    return Resident if _resident_share(plasma) else Streaming
