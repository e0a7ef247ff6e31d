"""What cat is raced against, all called as `contender(tensors, dim, joined)`."""

from collections.abc import Callable, Mapping

import torch

from slowcase_kernels.common.calls import Operation
from slowcase_kernels.common.compiler import triton_lacks
from slowcase_kernels.concat import function, plans
from slowcase_kernels.concat.case.ladder import Rung
from slowcase_kernels.elementwise.function import transform

LEAST_COPIED = 32 << 20  # bytes, below which a copy shows latency and is no ceiling
Tensors = list[torch.Tensor]
Contender = Callable[[Tensors, int, torch.Tensor], torch.Tensor]


def taking_inputs(cat: Callable[[Tensors, int], torch.Tensor]) -> Contender:
    """Make a contender of a function that is called as `torch.cat` is."""
    return lambda tensors, dim, joined: cat(tensors, dim)


def each_change(rungs: Mapping[str, Rung]) -> dict[str, Contender]:
    """Make contenders of the rungs. Each skips the types for which it does what the one before it does."""

    def contender(rung: Rung, before: Rung | None) -> Contender:
        def run(tensors: Tensors, dim: int, joined: torch.Tensor) -> torch.Tensor:
            if before and before.form(joined.itemsize) == rung.form(joined.itemsize):
                raise NotImplementedError("for this type it is the rung before it")
            return rung(tensors, dim)

        return run

    befores = [None, *rungs.values()]
    return {
        name: contender(rung, before) for (name, rung), before in zip(rungs.items(), befores, strict=False)
    }


eager = taking_inputs(torch.cat)
ours = taking_inputs(function.cat)


def ours_unplanned(tensors: Tensors, dim: int, joined: torch.Tensor) -> torch.Tensor:
    """Run `cat` as if it had never seen these shapes. The plans that `ours` keeps are left alone."""
    kept = function._joining
    function._joining = Operation(plans.plan)
    try:
        return function.cat(tensors, dim)
    finally:
        function._joining = kept


class Compiled:
    """torch.compile, started afresh for each list of inputs: after eight it would silently run eagerly."""

    def __init__(self) -> None:
        self._tensors: Tensors = []

    def __call__(self, tensors: Tensors, dim: int, joined: torch.Tensor) -> torch.Tensor:
        if tensors is not self._tensors:
            if lack := triton_lacks():
                raise NotImplementedError(lack)
            torch.compiler.reset()
            self._tensors = tensors
            self._cat = torch.compile(lambda parts, dim: torch.cat(parts, dim), fullgraph=True, dynamic=False)
        return self._cat(tensors, dim)


def _flat_copy(copy: Callable[[torch.Tensor, torch.Tensor], object]) -> Contender:
    """Make a contender that copies the finished result as one flat array, with `copy(out, source)`."""

    def run(tensors: Tensors, dim: int, joined: torch.Tensor) -> torch.Tensor:
        if joined.nbytes < LEAST_COPIED:
            raise NotImplementedError("a copy this small shows latency, and is no ceiling")
        out = torch.empty_like(joined)
        word = torch.uint8 if joined.nbytes % 4 else torch.int32
        copy(*(tensor.as_strided([tensor.numel()], [1]).view(word) for tensor in (out, joined)))
        return out

    return run


COPIES = {
    "copy_": _flat_copy(torch.Tensor.copy_),
    "elementwise copy": _flat_copy(lambda out, flat: torch.add(flat, 0, out=out)),
    "16-byte copy": _flat_copy(lambda out, flat: transform("x", out, x=flat)),
}
