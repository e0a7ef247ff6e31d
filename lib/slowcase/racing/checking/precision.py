"""The coarsest arithmetic that went into each output of a call, as autocast and TF32 hide it."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from slowcase.gpu.torch_internals import OperatorWatcher, pytree
from slowcase.racing.staging import arrays

FP32, TF32, BF16 = 2.0**-23, 2.0**-10, 2.0**-7
PRODUCT = re.compile(r"aten\.(_?add(b)?mm(_activation)?|b?mm|baddbmm|matmul|linear)\.")
CUDNN = re.compile(r"aten\.\w*(conv(olution|\dd)|cudnn_rnn)")


def epsilon(tensor: torch.Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() or tensor.is_complex() else 0.0


def coarsest(tensors: Iterable[torch.Tensor]) -> float:
    return max(map(epsilon, tensors), default=0.0)


def of_number(number: torch.Tensor) -> float:
    """One of Python's floats has the precision of the coarsest type that holds it."""
    kinds = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
    parts = torch.view_as_real(number) if number.is_complex() else number
    return next((torch.finfo(kind).eps for kind in kinds if torch.equal(parts.to(kind).double(), parts)), 0.0)


def uses_tf32(operator: str) -> bool:
    """Say whether torch's settings let this operator round fp32 operands to TF32 on a GPU."""
    if PRODUCT.match(operator):
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return bool(CUDNN.match(operator)) and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _dense(values: Any) -> list[torch.Tensor]:
    return [value for value in pytree.tree_leaves(values) if arrays.is_dense_tensor(value)]


class PrecisionWatcher(OperatorWatcher):
    """Follows the operators that run inside it. Inputs count as exact, and one-byte floats as data."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._by_address: dict[int, float] = {}

    def of(self, tensor: torch.Tensor) -> float:
        return self._by_address.get(arrays.address(tensor), 0.0)

    def saw(self, operator: Any, arguments: Any, result: Any) -> None:
        if operator.is_view:
            return
        given = _dense(arguments)
        inherited = max(map(self.of, given), default=0.0)
        # The operators of fused optimizers write to their first arguments, and return nothing.
        for tensor in _dense(arguments[0][:1] if result is None else result):
            own = epsilon(tensor) if tensor.itemsize > 1 else 0.0
            if tensor.is_cuda and tensor.dtype == torch.float32 and uses_tf32(str(operator)):
                own = TF32
            self._by_address[arrays.address(tensor)] = max(own, inherited)
