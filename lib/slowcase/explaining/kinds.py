"""Every kind of finding. docs/causes.md is generated from this table."""

from dataclasses import dataclass
from enum import Enum, auto


class Slows(Enum):
    """What a kind of finding makes slow, which decides the time that it is held against."""

    FEEDING = auto()  # the GPU idles, since the host is slow to give it work
    WAITING = auto()  # the GPU idles, since the host waits or compiles
    BOTH = auto()  # the GPU's work takes longer, and the host waits for it
    WORK = auto()  # the GPU's work takes longer, or on a CPU the operators'


class Scope(Enum):
    """Where the evidence for a kind of finding lies. Each value is the heading of a table in the docs."""

    HOST = "On the host"
    OPERATORS = "In the operators"
    KERNEL = "Inside a kernel"
    RIVAL = "Beside a rival"


@dataclass(frozen=True)
class Kind:
    """A cause of lost time."""

    scope: Scope
    slows: Slows
    evidence: str
    cost: str  # the time that it is credited with
    gives_way_to: tuple[str, ...]  # the kinds that explain it, where they are about the same work


KINDS: dict[str, Kind] = {}


def _declare(
    name: str,
    scope: Scope,
    evidence: str,
    cost: str,
    slows: Slows = Slows.WORK,
    gives_way_to: tuple[str, ...] = (),
) -> str:
    KINDS[name] = Kind(scope, slows, evidence, cost, gives_way_to)
    return name


IDLE_TIME = "the idle time that it causes"
KERNELS_LOSS = "all that the kernel loses"
TO_THREE_QUARTERS = "what reaching 75% of its ceiling would save"

COMPILING = _declare(
    "compiling",
    Scope.HOST,
    "`torch.compile`, Triton or CuPy compiles, or a module is loaded, after the warm-up.",
    IDLE_TIME,
    Slows.WAITING,
)
ALLOCATOR_CHURN = _declare(
    "allocator churn",
    Scope.HOST,
    "Memory is allocated or freed through the driver.",
    IDLE_TIME,
    Slows.WAITING,
)
HOST_CODE = _declare(
    "host code",
    Scope.HOST,
    "Nothing is launched for 0.25 to 1 ms or more, depending on the host's speed, or the step waits for a "
    "DataLoader's workers.",
    IDLE_TIME,
    Slows.FEEDING,
)
PAGEABLE_COPIES = _declare(
    "pageable copies",
    Scope.HOST,
    "Data is copied to or from pageable memory.",
    f"{IDLE_TIME}, and the time beyond a pinned copy's",
    Slows.BOTH,
)
SYNCHRONIZATION = _declare(
    "synchronization", Scope.HOST, "The host waits for the GPU, as in `.item()`.", IDLE_TIME, Slows.WAITING
)
LAUNCH_BOUND = _declare(
    "launch-bound",
    Scope.HOST,
    "Idle time remains. On a CPU, tiny operators count too.",
    "that time",
    Slows.FEEDING,
)

OPERANDS_ON_THE_HOST = _declare(
    "operands on the host",
    Scope.OPERATORS,
    "A tensor that its kernels use is in host or managed memory.",
    "all that its kernels lose",
)
UNFUSED_ATTENTION = _declare(
    "unfused attention",
    Scope.OPERATORS,
    "A softmax runs between two batched matmuls.",
    "everything but the matmuls",
)
LOST_ALIGNMENT = _declare(
    "lost alignment",
    Scope.OPERATORS,
    "A matmul or convolution has rows that are not 16-byte aligned. Or a kernel rearranges operands, with "
    "16 or more single-element loads, and four times as many as its rival.",
    f"{TO_THREE_QUARTERS}, or {KERNELS_LOSS}",
)
TENSOR_CORES_UNUSED = _declare(
    "tensor cores unused",
    Scope.OPERATORS,
    "A large fp32 matmul uses no TF32 kernel. Or only the rival's kernel uses tensor cores, by its code or "
    "name.",
    f"what reaching 75% of TF32's ceiling would save, or {KERNELS_LOSS}",
)
LAYOUT_CONVERSIONS = _declare(
    "layout conversions",
    Scope.OPERATORS,
    "Kernels convert between NCHW and NHWC, or copies reorder axes.",
    "their time",
)
MEMORY_BOUND_CHAINS = _declare(
    "memory-bound chains",
    Scope.OPERATORS,
    "Elementwise operators, casts, norms or reductions of one size run in a row.",
    "all but one pass over memory",
)
COPY = _declare(
    "copy",
    Scope.OPERATORS,
    "It makes copies, or runs kernels named as copies, that its rival does not.",
    "their time, unless other kernels run meanwhile",
)

REARRANGED_OPERANDS = _declare(
    "rearranged operands",
    Scope.KERNEL,
    "Permutes, shuffles and shared stores make up over 15% of the loop around its tensor core instructions.",
    KERNELS_LOSS,
)
UNCOALESCED_ACCESS = _declare(
    "uncoalesced access",
    Scope.KERNEL,
    "Over 30% of the 32-byte sectors that its warps touch are not needed. Or an elementwise operator is "
    "under 40% of its ceiling, and its operands are not contiguous along the same axis.",
    f"a cycle for each such sector, and five for a store; or {TO_THREE_QUARTERS}",
    gives_way_to=(REARRANGED_OPERANDS, LOST_ALIGNMENT),  # which bring narrow accesses of their own
)
BANK_CONFLICTS = _declare(
    "bank conflicts",
    Scope.KERNEL,
    "A shared memory access takes over 1.25 passes on average. Or nothing could be counted, and the rival "
    "has nearly the same code with up to 25% more shared memory, which suggests padding.",
    f"a cycle for each extra pass, or {KERNELS_LOSS}",
    gives_way_to=(REARRANGED_OPERANDS, LOST_ALIGNMENT),
)
CONTENDED_ATOMICS = _declare(
    "contended atomics",
    Scope.KERNEL,
    "Many atomics go to one address, or four or more of a warp's go to one address or bank. Or nothing "
    "could be counted, and it has duplicate indices, or unlike its rival writes only by atomics.",
    "four cycles each; in global memory, the worst case that all SMs wait",
)
SERIALIZED_DUPLICATES = _declare(
    "serialized duplicates",
    Scope.KERNEL,
    "An operator such as `index_put_` gets 32 or more equal indices, and its kernel uses no atomics.",
    "1 µs for each",
)
COMPARE_AND_SWAP = _declare("compare-and-swap", Scope.KERNEL, "It has a compare-and-swap loop.", KERNELS_LOSS)
FP64 = _declare(
    "fp64",
    Scope.KERNEL,
    "It runs fp64 instructions, or where nothing could be counted, its code or its name shows them.",
    f"from the GPU's fp64 rate, or {KERNELS_LOSS}",
)
INTEGER_DIVISION = _declare(
    "integer division",
    Scope.KERNEL,
    "It divides by a variable.",
    f"6 cycles each, and 20 in 64 bits; or if they could not be counted, {KERNELS_LOSS}",
)
DIVERGENCE = _declare(
    "divergence",
    Scope.KERNEL,
    "Over 25% of its warps' lanes are idle.",
    "their share of the instructions, at four a cycle",
)
TOO_FEW_BLOCKS = _declare("too few blocks", Scope.KERNEL, "Its grid leaves SMs idle.", "the idle SMs' share")
LAST_WAVE = _declare(
    "last wave",
    Scope.KERNEL,
    "Its last wave of blocks leaves SMs idle (the tail effect).",
    "the idle SMs' share",
)
SPILLS = _declare("spills", Scope.KERNEL, "It uses local memory.", KERNELS_LOSS)
LOW_OCCUPANCY = _declare(
    "low occupancy",
    Scope.KERNEL,
    "Its occupancy is at most 25%, or at most 50% where its rival's is twice as high.",
    "the missing warps' share",
)
NARROW_LOADS = _declare(
    "narrow loads",
    Scope.KERNEL,
    "Its widest load is under 16 bytes and narrower than its rival's, or is 4 bytes or less while it "
    "streams.",
    KERNELS_LOSS,
)

FAR_FROM_ITS_CEILING = _declare(
    "far from its ceiling",
    Scope.OPERATORS,
    "Any other operator is under 40% of its ceiling, and there is no rival to compare with.",
    TO_THREE_QUARTERS,
    # It is only a symptom.
    gives_way_to=tuple(
        name
        for name, kind in KINDS.items()
        if kind.scope == Scope.KERNEL and name not in (LOW_OCCUPANCY, NARROW_LOADS)
    ),
)

UNEQUAL_PRECISION = _declare(
    "unequal precision",
    Scope.RIVAL,
    "The faster one's error is over 30 times as large. With no reference, the two differ by more than "
    "rounding explains.",
    "the whole gap",
)
MORE_PASSES = _declare(
    "more passes", Scope.RIVAL, "It launches more kernels than its rival.", "the time of the extra ones"
)
CACHE = _declare(
    "cache",
    Scope.RIVAL,
    "The faster one exceeds the peak memory bandwidth, which only a cache allows.",
    "the whole gap",
)
