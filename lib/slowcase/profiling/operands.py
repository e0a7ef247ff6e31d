"""An operator's overload, and its arguments as source code: from a live call, or from a trace."""

import ast
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from slowcase.errors import UsageError
from slowcase.gpu import torch_internals
from slowcase.model.step import Operation, Step
from slowcase.racing.staging.keeper import Keeper
from slowcase.tracing import work

ALIGNMENT = 128  # bytes
# By the number that the profiler gives for one.
DTYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"])) | {
    11: "bool",
    15: "bfloat16",
}
Arguments = dict[str, str]  # source code by the name in the schema


def _tensor(shape: Any, strides: Any, dtype: str, **options: Any) -> str:
    strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    more = "".join(f", {name}={value!r}" for name, value in options.items() if value)
    return f"tensor({list(map(int, shape))}, {list(map(int, strides))}, torch.{dtype}{more})"


def _source(value: Any, on_gpu: bool) -> str:
    """Of a live argument."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(_source(item, on_gpu) for item in value)}]"
    if isinstance(value, torch.Tensor):
        offset, between = value.data_ptr() % (ALIGNMENT if value.is_cuda else 64) // value.itemsize, None
        if value.numel() and not value.is_complex() and value.itemsize + (not value.is_floating_point()) > 1:
            low, high = float(value.min()), float(value.max())
            between = ((1, 1) if low > 0 else None) if value.is_floating_point() else (int(low), int(high))
        device = "cpu" if on_gpu and not value.is_cuda else None
        dtype = str(value.dtype).removeprefix("torch.")
        return _tensor(value.shape, value.stride(), dtype, offset=offset, between=between, device=device)
    if isinstance(value, torch.device | torch.Generator):
        return "device" if isinstance(value, torch.device) else "None"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _shapes(values: Any) -> list[list[int]]:
    """As the profiler has them, where a number may stand for a tensor."""
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [list(item.shape) for item in flat if isinstance(item, torch.Tensor) and item.ndim]


class Catcher(torch_internals.OperatorWatcher):
    """Keeps the first call that has the operation's name, shapes and strides, or else its name and shapes."""

    def __init__(self, operation: Operation, on_gpu: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        assert operation.arguments
        lists = zip(operation.arguments.dims, operation.arguments.types, strict=True)
        self._dims = [
            one for dims, kind in lists for one in (dims if kind == "TensorList" else [dims]) if one
        ]
        self._strides = [tensor.strides for tensor in work.tensors(operation.arguments) if tensor.dims]
        self._name, self._on_gpu = operation.name, on_gpu
        self.found: dict[bool, tuple[Any, Arguments]] = {}

    def saw(self, operator: Any, arguments: Any, result: Any) -> None:
        schema, (args, kwargs) = torch_internals.schema(operator), arguments
        if (
            True in self.found
            or schema.name != self._name
            or _shapes([*args, *kwargs.values()]) != self._dims
        ):
            return
        strides = [list(arg.stride()) for arg in args if isinstance(arg, torch.Tensor) and arg.ndim]
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        sources = {name: _source(value, self._on_gpu) for name, value in given.items()}
        self.found.setdefault(strides == self._strides, (operator, sources))


def live(operation: Operation, step: Step, function: Callable[[], Any]) -> tuple[Any, Arguments] | None:
    """None for an operator that runs inside another, where the dispatcher does not show it."""
    catcher = Catcher(operation, step.on_gpu)
    with (keeper := Keeper(keeps_variables=True)).restoring():
        keeper.watch(function, lambda _: function())
        with suppress(RuntimeError), catcher.watching():
            function()
    return catcher.found.get(True) or catcher.found.get(False)


def _traced(argument: Any, dims: Any, strides: Any, kind: str, value: str, list_type: str) -> str | None:
    """None for its default. Raises ValueError if the trace's entry does not fit the schema's."""
    wanted = str(argument.real_type)
    if (kind in work.TYPES or kind == "TensorList") != ("Tensor" in wanted) and (
        kind or "Optional" not in wanted
    ):
        raise ValueError
    if kind == "TensorList" and dims and list_type:
        pairs = zip(dims, strides or [[]] * len(dims), strict=True)
        return f"[{', '.join(_tensor(shape, steps, list_type) for shape, steps in pairs)}]"
    if kind in work.TYPES:
        is_number = not dims and kind in ("double", "long int")
        return (
            "2"
            if is_number
            else _tensor(
                dims, strides, work.TYPES[kind][0], between=(1, 1) if "var" in argument.name else None
            )
        )
    if not value:
        if argument.has_default_value():
            return None
        if "Optional" not in wanted:
            raise ValueError
        return "None"
    if "ScalarType" in wanted:
        return f"torch.{DTYPES[int(value)]}"
    number = float(value) if value.lstrip("-") in ("inf", "nan") else ast.literal_eval(value)
    if isinstance(number, list) != ("List" in wanted) or not isinstance(number, list | int | float):
        raise ValueError
    return _source(
        [int(n) if "bool" not in wanted else bool(n) for n in number] if isinstance(number, list) else number,
        False,
    )


def from_trace(operation: Operation) -> tuple[Any, Arguments]:
    assert operation.arguments
    dims, strides, types, values = operation.arguments
    packet = getattr(torch.ops.aten, operation.name.removeprefix("aten::"), None)
    elements = sum(map(math.prod, dims[0])) if types[:1] == ["TensorList"] else 0
    itemsize = operation.bytes / operation.calls / 2 / elements if elements else 0
    list_type = {1: "int8", 2: "float16", 4: "float32", 8: "float64"}.get(round(itemsize), "")
    for overload in (getattr(packet, name) for name in packet.overloads()) if packet else ():
        with suppress(ValueError, KeyError, SyntaxError, TypeError):
            entries = (
                torch_internals.schema(overload).arguments,
                dims,
                strides or [[]] * len(dims),
                types,
                values or [""] * len(dims),
            )
            found = {entry[0].name: _traced(*entry, list_type) for entry in zip(*entries, strict=True)}
            return overload, {name: source for name, source in found.items() if source is not None}
    raise UsageError(f"The trace does not hold enough of the arguments of {operation.name} to call it.")
