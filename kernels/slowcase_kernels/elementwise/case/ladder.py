"""The rungs from the reported kernel to `transform`, one idea a rung.

Every rung is map.cu with another shape, and is called as `rung(op, *arrays)`.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from slowcase_kernels.common.compiler import read_source
from slowcase_kernels.common.maps.mapping import LINE, WORD, Array, Element, Map, Shape, best_shape, room_for
from slowcase_kernels.common.plans import Launch, Scalar
from slowcase_kernels.common.runtime import Kernel, sticky_stretch
from slowcase_kernels.elementwise.case import streams
from slowcase_kernels.elementwise.function import transform
from slowcase_kernels.elementwise.planning import compiled

SWEPT_BLOCK_BYTES = 64 << 10
SWEPT_THREADS = 128
DOT_THREADS = 512
DOT_STEPS = 32


@cache
def _map(name: str, op: str, type_name: str, shape: Shape) -> Map:
    """Return the map of one benchmark on one type, in this shape."""
    operation = streams.OPERATIONS[op]
    element = streams.element(type_name)
    inputs = [element] * len(operation.names)
    scaled = "s" in operation.expression
    if type_name == "int128":
        slots = {name: f"x{index}" for index, name in enumerate(operation.names)} | {"s": "s0"}
        code = operation.expression.translate(str.maketrans(slots))
        header = read_source("elementwise/case/int128.cuh")
        return Map(name, code, element, inputs, shape, scalars=["u32"] if scaled else [], header=header)
    signature: list[Any] = [(name, streams.TYPES[type_name], True) for name in operation.names]
    if scaled:
        signature.append(("s", int, False))
    public = compiled(operation.expression, tuple(signature), None, torch.float32).map
    return Map(name, public.code, element, inputs, shape, scalars=public.scalars)


@cache
def _launch(mapped: Map, count: int, device: int, *offsets: int) -> Launch:
    arrays = [Array(slot, [1], offset) for slot, offset in enumerate(offsets)]
    scalars = [Scalar(0, c_type).pack([streams.SCALAR]) for c_type in mapped.scalars]
    return mapped.planned(count, arrays, scalars, sticky_stretch(device))


@dataclass(frozen=True)
class Rung:
    """One way to deal the work to threads, which can run any of the benchmarks but dot."""

    name: str
    shape: Callable[[Element, int], Shape]  # from the element and the number of inputs

    def _map(self, op: str, type_name: str) -> Map:
        shape = self.shape(streams.element(type_name), len(streams.OPERATIONS[op].names))
        return _map(self.name, op, type_name, shape)

    def kernel(self, op: str, type_name: str, arch: str = "sm_90") -> Kernel:
        """Return the kernel as it runs on large, aligned arrays."""
        mapped = self._map(op, type_name)
        return mapped.kernel(sticky=mapped.shape.sticky and arch == "sm_90")

    def bytes_in_flight(self, op: str, type_name: str) -> int:
        """Return the most bytes that one SM can have asked for and not yet received."""
        shape = self._map(op, type_name).shape
        size = streams.element(type_name).size
        threads = shape.threads * self.kernel(op, type_name).blocks_per_sm(torch.cuda.current_device())
        return threads * shape.unroll * shape.items * size * len(streams.OPERATIONS[op].names)

    def __call__(self, op: str, *arrays: torch.Tensor) -> torch.Tensor:
        if op == "dot":
            raise NotImplementedError("this rung has no reduction")
        out = streams.output_for(op, arrays)
        mapped = self._map(op, streams.type_of(arrays[0]))
        addresses = [array.data_ptr() for array in (out, *arrays)]
        device = out.get_device()
        _launch(mapped, len(out), device, *[address % LINE for address in addresses]).run(device, addresses)
        return out


# begin: rungs
RUNGS = {
    # As reported: load an element, store it, then do the same for a second one.
    "two items": Rung("two_items", lambda element, inputs: Shape(items=1, steps=2)),
    # The same narrow loads, but 16 bytes' worth are issued before the first store.
    "loads first": Rung("loads_first", lambda element, inputs: Shape(items=1, unroll=WORD // element.size)),
    # The same 16 bytes in one instruction.
    "wide loads": Rung("wide_loads", lambda element, inputs: Shape(items=WORD // element.size)),
}
# end: rungs
one_item = Rung("one_item", lambda element, inputs: Shape(items=1, threads=1024))  # as BabelStream's CUDA
tuned = Rung("transform", lambda element, inputs: best_shape(element, [element] * inputs))


@cache
def with_in_flight(target: int) -> Rung:
    """Return a rung whose SMs each have `target` bytes of loads in flight from every input.

    Above one element a thread the loads widen, then multiply. Below it, idle shared memory keeps
    blocks off the SM.
    """

    def shape(element: Element, inputs: int) -> Shape:
        card = torch.cuda.get_device_properties()
        threads = SWEPT_THREADS
        per_thread = target // card.max_threads_per_multi_processor
        # Every block moves the same bytes, so that the cost of starting blocks is the same everywhere.
        steps = SWEPT_BLOCK_BYTES // (threads * max(per_thread, element.size))
        if per_thread >= element.size:
            width = min(WORD, 1 << per_thread.bit_length() - 1)
            return Shape(width // element.size, per_thread // width, steps, threads)
        blocks = max(1, target // (threads * element.size))
        return Shape(1, 1, steps, threads, room_for(blocks, card.shared_memory_per_multiprocessor))

    return Rung("swept", shape)


def fixed(op: str, *arrays: torch.Tensor) -> torch.Tensor:
    """Run the top rung: the public function, except for int128 and dot, which it does not offer."""
    if op == "dot":
        return dot(*arrays)
    if streams.type_of(arrays[0]) == "int128":
        return tuned(op, *arrays)
    operation = streams.OPERATIONS[op]
    operands: dict[str, torch.Tensor | int] = dict(zip(operation.names, arrays, strict=True))
    if "s" in operation.expression:
        operands["s"] = streams.SCALAR
    return transform(operation.expression, arrays[0] if operation.in_place else None, **operands)


@cache
def dot_kernels(type_name: str) -> tuple[Kernel, Kernel]:
    """Return the kernel that sums each block's share, and the one that adds those sums up."""
    prelude = f"using T = {type_name};\n#define STEPS {DOT_STEPS}"
    partials, total = (
        Kernel("elementwise/case/dot.cu", name, DOT_THREADS, prelude)
        for name in ("dot_partials", "dot_total")
    )
    return partials, total


def dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return the dot product of freshly allocated float or double vectors of one length."""
    blocks = -(-a.nbytes // (WORD * DOT_THREADS * DOT_STEPS)) or 1
    partials = a.new_empty(blocks)
    out = a.new_empty(())
    arguments = struct.pack("4Q2q", *(t.data_ptr() for t in (a, b, partials, out)), len(a), blocks)
    for kernel, grid in zip(dot_kernels(streams.type_of(a)), (blocks, 1), strict=True):
        kernel.launch(a.get_device(), grid, arguments)
    return out


CHASE = Kernel("elementwise/case/latency.cu", "chase", threads=1)


def latency_ns(size: int, hops: int = 4096) -> float:
    """Measure the time of one load from an idle memory system, over random lines of `size` bytes."""
    stride = LINE // 8
    order = torch.randperm(size // LINE - 1, device="cuda")[:hops].add(1) * stride
    chain = torch.zeros(size // 8, dtype=torch.int64, device="cuda")
    chain[torch.cat([order.new_zeros(1), order[:-1]])] = order
    torch.zeros(torch.cuda.get_device_properties().L2_cache_size, device="cuda").sum()  # evicts the chain
    out = chain.new_empty(2)
    CHASE.launch(out.get_device(), 1, struct.pack("2Qq", chain.data_ptr(), out.data_ptr(), len(order)))
    nanoseconds, last = out.tolist()
    if last != order[-1]:
        raise RuntimeError("The pointer chase did not reach the end of its chain.")
    return float(nanoseconds / len(order))
