"""Move the result of each arithmetic operator by a rounding error, to see how far that moves an answer."""

import re
from functools import partial
from typing import Any

import torch

from slowcase.gpu.torch_internals import OperatorWatcher, pytree
from slowcase.racing.checking import accuracy, precision, sensitivity
from slowcase.racing.staging import arrays

SUM_ERROR = 32  # epsilons, by which a long sum in fp32 or fp64 moves with its order
ARITHMETIC = re.compile(
    r"mm|mv|dot|conv|attention|linear|rnn|lstm|gru|norm|softmax|loss|sum|mean|var|std|add|sub|mul|div"
    r"|exp|log|pow|sqrt|sin|cos|tan|erf|sigmoid|elu|silu|softplus"
)


class Nudger(OperatorWatcher):
    """Moves the results of the arithmetic that runs inside it, as another order of operations would."""

    def __init__(self, seed: int, scale: float = 1) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.largest = 0.0  # of its nudges, relative
        self.is_paused = False
        self._seed = seed << 32
        self._scale = scale

    def saw(self, operator: Any, arguments: Any, result: Any) -> None:
        if self.is_paused or not ARITHMETIC.search(str(operator)):
            return
        given = {
            arrays.address(value) for value in pytree.tree_leaves(arguments) if arrays.is_dense_tensor(value)
        }
        for tensor in filter(arrays.is_dense_tensor, pytree.tree_leaves(result)):
            is_new = arrays.address(tensor) not in given  # so that no weight is nudged
            if is_new and tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel():
                self._nudge(tensor, str(operator))

    def _nudge(self, tensor: torch.Tensor, operator: str) -> None:
        size = precision.epsilon(tensor) * (SUM_ERROR if tensor.itemsize > 2 else 0.5)
        if tensor.is_cuda and tensor.dtype == torch.float32 and precision.uses_tf32(operator):
            size = precision.TF32 / 2
        self.largest = max(self.largest, size)
        # In pieces, since each nudge takes several times the memory of what it moves.
        is_large = tensor.numel() > accuracy.CHUNK and tensor.is_contiguous()
        for piece in tensor.view(-1).split(accuracy.CHUNK) if is_large else [tensor]:
            self._seed += 1
            nudged = piece.clone()
            sensitivity.change_within_range(
                nudged, partial(sensitivity.nudge, self._scale * size), self._seed
            )
            piece.copy_(piece.where(piece == piece.round(), nudged))  # a mask or an index is exact
