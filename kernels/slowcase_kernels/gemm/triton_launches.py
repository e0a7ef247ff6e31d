"""Put a Triton kernel into a plan: the binary that Triton's own launch would run on Hopper."""

import re
import struct
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from slowcase_kernels.common.plans import Addresses, Launch, Part
from slowcase_kernels.common.runtime import Kernel


class Pointer(NamedTuple):
    """A kernel's argument that points into a slot."""

    slot: int
    element: str  # Triton's name for its type
    shift: int = 0  # in bytes
    offset: int = 0  # of the slot's own address, from a multiple of 16


class Variable(NamedTuple):
    """What Triton knows of an argument that is not a constant."""

    type: str
    is_multiple_of_16: bool


@dataclass(eq=False)
class Compiled(Kernel):
    """A kernel whose binary Triton has built."""

    cubin: bytes = field(default=b"", repr=False)

    def binary(self, arch: str) -> bytes:
        """Return Triton's cubin, which is for Hopper whatever `arch` is."""
        return self.cubin


@cache
def _compiled(name: str, known: tuple[tuple[str, Any], ...]) -> Kernel:
    """Compile a kernel of triton_kernels.py. `known` has its Variables, its constants and its options."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from slowcase_kernels.gemm import triton_kernels

    function = getattr(triton_kernels, name)
    options = dict(known)
    arguments = {key: options.pop(key) for key in function.arg_names}
    constants = {key: value for key, value in arguments.items() if not isinstance(value, Variable)}
    signature = {key: "constexpr" if key in constants else value.type for key, value in arguments.items()}
    hints = {
        (index,): [["tt.divisibility", 16]]
        for index, value in enumerate(arguments.values())
        if isinstance(value, Variable) and value.is_multiple_of_16
    }
    built = triton.compile(
        ASTSource(function, signature, constants, hints), GPUTarget("cuda", 90, 32), options
    )
    parameters = len(set(re.findall(rf"\b{name}_param_\d+", built.asm["ptx"])))
    threads = 32 * built.metadata.num_warps
    shared_bytes = built.metadata.shared
    return Compiled(
        "gemm/triton_kernels.py", name, threads, "", shared_bytes, parameters=parameters, cubin=built.kernel
    )


def launch(name: str, blocks: int, arguments: dict[str, Pointer | int], **constants: Any) -> Launch:
    """Plan a launch of the Triton kernel with this name.

    `arguments` are in the kernel's order. `constants` may hold options, such as num_warps.
    """
    parts: list[Part] = []
    for key, value in arguments.items():
        if isinstance(value, Pointer):
            constants[key] = Variable(f"*{value.element}", (value.offset + value.shift) % 16 == 0)
            parts.append(Addresses([value.slot], value.shift))
        elif value == 1:  # which Triton's own launch makes a constant
            constants[key] = 1
        else:
            constants[key] = Variable("i32" if value < 2**31 else "i64", value % 16 == 0)
            parts.append(struct.pack("Q", value))
    kernel = _compiled(name, tuple(constants.items()))
    unused_scratch = bytes(8 * (kernel.parameters - len(parts)))  # pointers that Triton adds to every kernel
    return Launch(kernel, blocks, [*parts, unused_scratch])
