"""The coarsest arithmetic that went into each output of a call, as autocast and TF32 hide it."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from slowcase.gpu.torch_internals import OperatorWatcher, pytree
from slowcase.racing.staging import arrays

# The epsilon of each format.
FP32 = 2.0**-23
TF32 = 2.0**-10
BF16 = 2.0**-7
MATMUL = re.compile(r"aten\.(_?add(b)?mm(_activation)?|b?mm|baddbmm|matmul|linear)\.")
CUDNN = re.compile(r"aten\.\w*(conv(olution|\dd)|cudnn_rnn)")


def epsilon(tensor: torch.Tensor) -> float:
    """Return the epsilon of the tensor's type, which for integers is zero."""
    return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() or tensor.is_complex() else 0.0


def coarsest(tensors: Iterable[torch.Tensor]) -> float:
    """Return the largest epsilon among the tensors' types."""
    return max(map(epsilon, tensors), default=0.0)


def of_number(number: torch.Tensor) -> float:
    """Return the epsilon of one of Python's floats, which is that of the coarsest type that holds it."""
    kinds = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
    parts = torch.view_as_real(number) if number.is_complex() else number
    return next((torch.finfo(kind).eps for kind in kinds if torch.equal(parts.to(kind).double(), parts)), 0.0)


def uses_tf32(operator: str) -> bool:
    """Say whether torch's settings let this operator round fp32 operands to TF32 on a GPU."""
    if MATMUL.match(operator):
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return bool(CUDNN.match(operator)) and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _dense(values: Any) -> list[torch.Tensor]:
    return [value for value in pytree.tree_leaves(values) if arrays.is_dense_tensor(value)]


class PrecisionWatcher(OperatorWatcher):
    """A watcher that follows precision through the operators that run inside it.

    Inputs count as exact, and one-byte floats as data.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._by_address: dict[int, float] = {}

    def of(self, tensor: torch.Tensor) -> float:
        """Return the epsilon of the coarsest arithmetic that went into the tensor."""
        return self._by_address.get(arrays.address(tensor), 0.0)

    def saw(self, operator: Any, arguments: Any, result: Any) -> None:
        """Give the operator's outputs the coarser of its own precision and that of its arguments."""
        if operator.is_view:
            return
        given = _dense(arguments)
        inherited = max(map(self.of, given), default=0.0)
        # The operators of fused optimizers write to their first arguments, and return nothing.
        for tensor in _dense(arguments[0][:1] if result is None else result):
            computed_in = epsilon(tensor) if tensor.itemsize > 1 else 0.0
            if tensor.is_cuda and tensor.dtype == torch.float32 and uses_tf32(str(operator)):
                computed_in = TF32
            self._by_address[arrays.address(tensor)] = max(computed_in, inherited)
