"""The bytes that an operator must move and the arithmetic that it must do, from its arguments."""

import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from slowcase.model.trace import Arguments

MATMUL, CONVOLUTION, ATTENTION = "matmul", "convolution", "attention"
NORM, REDUCTION, ELEMENTWISE, MOVEMENT = "norm", "reduction", "elementwise", "data movement"
# The profiler's name for a type: torch's, and its size.
TYPES = {
    "float": ("float32", 4),
    "double": ("float64", 8),
    "c10::Half": ("float16", 2),
    "c10::BFloat16": ("bfloat16", 2),
    "c10::Float8_e4m3fn": ("float8_e4m3fn", 1),
    "c10::Float8_e4m3fnuz": ("float8_e4m3fnuz", 1),
    "c10::Float8_e5m2": ("float8_e5m2", 1),
    "c10::complex<float>": ("complex64", 8),
    "c10::complex<double>": ("complex128", 16),
    "long int": ("int64", 8),
    "long": ("int64", 8),
    "int": ("int32", 4),
    "short int": ("int16", 2),
    "signed char": ("int8", 1),
    "unsigned char": ("uint8", 1),
    "bool": ("bool", 1),
}
COMPARISONS = "eq|ne|lt|le|gt|ge|isnan|isinf|isneginf|logical_(and|or|not|xor)"
POINTWISE = (
    "add|r?sub|mul|div|neg|abs|pow|r?sqrt|reciprocal|exp|exp2|expm1|log|log1p|log2|sin|cos|tanh|erf|sigmoid|sg?ign|sgn"
    "|floor|ceil|round|trunc|remainder|fmod|clamp|clamp_min|clamp_max|maximum|minimum|addcmul|addcdiv|lerp|where"
    "|masked_fill|nan_to_num|tri[lu]|bitwise_(and|or|not|xor)|relu|gelu|silu|mish|elu|leaky_relu|softplus|threshold"
    "|hard(tanh|swish|sigmoid)|native_dropout|mse_loss"
)


class Tensor(NamedTuple):
    dims: list[int]
    strides: list[int]
    dtype: str
    itemsize: int

    @property
    def numel(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        """An axis that is broadcast is read once."""
        repeats = math.prod(size for size, stride in zip(self.dims, self.strides, strict=False) if not stride)
        return self.numel // (repeats or 1) * self.itemsize

    @property
    def order(self) -> list[int]:
        """Its axes, from the slowest in memory."""
        axes = [axis for axis, stride in enumerate(self.strides) if stride and self.dims[axis] > 1]
        return sorted(axes, key=lambda axis: -self.strides[axis])


class Work(NamedTuple):
    family: str
    bytes: float
    flops: float = 0  # only of products, which are all that arithmetic bounds
    precision: str = ""
    elements: int = 0  # of its largest operand or result


def tensors(arguments: Arguments | None) -> list[Tensor]:
    if not arguments:
        return []
    forms = zip(
        arguments.dims, arguments.strides or [[] for _ in arguments.dims], arguments.types, strict=False
    )
    return [Tensor(dims, strides, *TYPES[kind]) for dims, strides, kind in forms if kind in TYPES]


class Call:
    """`itemsize` is for lists of tensors, whose type the profiler leaves out."""

    def __init__(self, name: str, arguments: Arguments, itemsize: int = 0) -> None:
        self.name, self.arguments, self.itemsize = name.removeprefix("aten::"), arguments, itemsize
        self.tensors = tensors(arguments)

    @property
    def read(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors)

    def numbers(self, position: int) -> list[int]:
        return [int(number) for number in re.findall(r"-?\d+", self.arguments.values[position])]

    def flags(self) -> list[bool]:
        return [value == "True" for value in self.arguments.values if value in ("True", "False")]


def _product(call: Call) -> Work:
    a, b = call.tensors[1:3] if "add" in call.name else call.tensors[:2]
    results = a.numel // a.dims[-1] * (b.dims[-1] if len(b.dims) > 1 else 1)
    read = a.bytes + b.bytes + (call.tensors[0].bytes if "add" in call.name else 0)
    return Work(MATMUL, read + results * a.itemsize, 2 * results * a.dims[-1], a.dtype, results)


def _convolution(call: Call) -> Work:
    x, weight = call.tensors[:2]
    stride, padding, dilation = (call.numbers(position) * len(x.dims) for position in (3, 4, 5))
    axes = list(zip(x.dims[2:], weight.dims[2:], stride, padding, dilation, strict=False))
    if call.flags()[0]:  # transposed
        points = math.prod((size - 1) * s - 2 * p + d * (k - 1) + 1 for size, k, s, p, d in axes)
        results, taps = x.dims[0] * weight.dims[1] * call.numbers(8)[0] * points, x.numel
    else:
        points = math.prod((size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes)
        results = taps = x.dims[0] * weight.dims[0] * points
    flops = 2 * taps * math.prod(weight.dims[1:])
    return Work(CONVOLUTION, x.bytes + weight.bytes + results * x.itemsize, flops, x.dtype, results)


def _convolution_backward(call: Call) -> Work:
    gradient, x, weight = call.tensors[:3]
    wanted = [word == "True" for word in re.findall(r"\w+", call.arguments.values[-1])][:2] or [True, True]
    taps = (x if call.flags()[0] else gradient).numel
    moved = gradient.bytes + sum(wanted) * (x.bytes + weight.bytes)
    return Work(CONVOLUTION, moved, 2 * sum(wanted) * taps * math.prod(weight.dims[1:]), x.dtype, x.numel)


def _attention(call: Call) -> Work:
    is_backward = "backward" in call.name
    q, k, v = call.tensors[is_backward : is_backward + 3]
    queries, keys = q.dims[-2], k.dims[-2]
    is_causal = call.flags()[1 if re.search("efficient|cudnn", call.name) and not is_backward else 0]
    shorter = min(queries, keys)
    pairs = queries * keys if not is_causal else shorter * (shorter + 1) / 2 + (queries - shorter) * keys
    flops = 2 * math.prod(q.dims[:-2]) * pairs * (q.dims[-1] + v.dims[-1])
    written = q.bytes + k.bytes + v.bytes if is_backward else q.bytes
    return Work(ATTENTION, call.read + written, 2.5 * flops if is_backward else flops, q.dtype, q.numel)


def _norm(call: Call) -> Work:
    x = call.tensors[0]
    # A batch's statistics span all of its memory, so that must be read twice.
    passes = 2 if "batch_norm" in call.name and ("backward" in call.name or call.flags()[:1] == [True]) else 1
    return Work(NORM, passes * call.read + x.numel * x.itemsize, elements=x.numel)


def _pooling(call: Call) -> Work:
    x = call.tensors[0]
    if "backward" in call.name:  # the input is given for its shape, and is as large as the result
        return Work(REDUCTION, call.read, elements=call.tensors[1].numel)
    stride = call.numbers(2) or call.numbers(1)
    return Work(REDUCTION, x.bytes * (1 + 1 / math.prod((stride * 2)[:2])), elements=x.numel)


def _reduction(call: Call) -> Work:
    return Work(REDUCTION, call.read, elements=call.tensors[0].numel)


def _scan(call: Call) -> Work:
    return Work(REDUCTION, 2 * call.tensors[0].bytes, elements=call.tensors[0].numel)


def _broadcast(operands: Iterable[Tensor]) -> int:
    sizes: dict[int, int] = {}
    for tensor in operands:
        for axis, size in enumerate(reversed(tensor.dims)):
            sizes[axis] = max(size, sizes.get(axis, 0))
    return math.prod(sizes.values())


def _elementwise(call: Call) -> Work:
    results = _broadcast(call.tensors)
    itemsize = max((tensor.itemsize for tensor in call.tensors if tensor.dims), default=4)
    written = results * (1 if re.fullmatch(COMPARISONS, call.name) else itemsize)
    return Work(ELEMENTWISE, call.read + written, elements=results)


def _fill(call: Call) -> Work:
    return Work(ELEMENTWISE, call.tensors[0].bytes, elements=call.tensors[0].numel)


def _copy(call: Call) -> Work:
    return Work(MOVEMENT, call.read, elements=call.tensors[0].numel)


def _rearrangement(call: Call) -> Work:
    return Work(MOVEMENT, 2 * call.tensors[0].bytes, elements=call.tensors[0].numel)


def _join(call: Call) -> Work | None:
    elements = sum(map(math.prod, call.arguments.dims[0]))
    return (
        Work(MOVEMENT, 2 * elements * call.itemsize, elements=elements) if elements * call.itemsize else None
    )


def _lookup(call: Call) -> Work:
    table, indices = call.tensors[:2]
    each = 1 if call.name == "gather" else table.numel // table.dims[call.numbers(1)[0]]
    return Work(
        MOVEMENT, indices.bytes + 2 * indices.numel * each * table.itemsize, elements=indices.numel * each
    )


MODELS: dict[str, Callable[[Call], Work | None]] = {
    "(add)?m[mv]|bmm|baddbmm|_addmm_activation|_scaled_mm|_int_mm": _product,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    r"_scaled_dot_product_(flash|efficient|cudnn)_attention\w*": _attention,
    r"(native|cudnn|miopen)_(layer|batch|group)_norm(_backward)?|_fused_rms_norm(_backward)?": _norm,
    r"_(log_)?softmax(_backward_data)?": _norm,
    r"(max|avg)_pool2d(_with_indices)?(_backward)?": _pooling,
    "sum|mean|prod|a?max|a?min|aminmax|argmax|argmin|any|all": _reduction,
    "var|std|var_mean|norm|linalg_vector_norm|dot": _reduction,
    "cumsum|cumprod": _scan,
    rf"({POINTWISE}|{COMPARISONS})(_|_backward)?": _elementwise,
    "(fill|zero|normal|uniform|bernoulli)_": _fill,
    "copy_": _copy,
    "roll|flip": _rearrangement,
    "cat": _join,
    "index_select|gather": _lookup,
}


def of(name: str, arguments: Arguments | None, itemsize: int = 0) -> Work | None:
    """None if there is no model of the operator, or the trace lacks what the model needs."""
    short = name.removeprefix("aten::")
    model = next((model for names, model in MODELS.items() if re.fullmatch(names, short)), None)
    try:
        return model(Call(name, arguments, itemsize)) if model and arguments else None
    except (LookupError, ValueError, TypeError, ArithmeticError):
        return None


def shapes(arguments: Arguments | None) -> str:
    """The tensors among them, as in `bfloat16[8, 1024]`."""
    found = []
    for dims, kind in zip(arguments.dims, arguments.types, strict=False) if arguments else ():
        if kind in TYPES and dims:
            found.append(f"{TYPES[kind][0]}{dims}")
        elif kind == "TensorList" and dims:
            found += [*map(str, dims[:3]), *([f"{len(dims) - 3} more"] if len(dims) > 3 else [])]
    return ", ".join(found)
