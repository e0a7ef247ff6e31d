"""`cat`: the call itself, kept short on the host, and its place in autograd and torch.compile."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from slowcase_kernels.common import native
from slowcase_kernels.common.calls import Operation
from slowcase_kernels.common.dispatch import is_plain, operator
from slowcase_kernels.common.overlap import may_overlap
from slowcase_kernels.common.torch_internals import in_forward_ad
from slowcase_kernels.concat import plans

_torch_cat: Callable[..., torch.Tensor] = torch.cat  # a program may put ours in its place
_joining = Operation(plans.plan, gradient="cat")


def cat(
    tensors: Sequence[torch.Tensor], dim: int = 0, *, out: torch.Tensor | None = None, axis: int | None = None
) -> torch.Tensor:
    """Join tensors as `torch.cat` does, with its bits and strides, at a flat copy's speed on NVIDIA GPUs.

    An `out` that overlaps an input is refused. docs/kernels.md lists the cases that go to torch.
    """
    dim = dim if axis is None else axis
    if torch.compiler.is_compiling():
        if out is None and _are_alike(tensors):
            return _OPERATOR(tensors, dim)  # type: ignore[no-any-return]
        return _torch_cat(tensors, dim, out=out)
    result = _joining.run(tensors, dim, out, False)
    if result is not None:
        return result
    if out is not None:
        if isinstance(tensors, list | tuple) and is_plain((*tensors, out)):
            _refuse_overlap(tensors, out)  # torch notices only among dense tensors
        return _torch_cat(tensors, dim, out=out)
    return _OPERATOR(tensors, dim) if _needs_the_operator(tensors, dim) else _torch_cat(tensors, dim)


def _are_alike(tensors: Sequence[torch.Tensor]) -> bool:
    """Say whether there are tensors, all on a GPU and of one type."""
    return len(tensors) > 0 and all(t.is_cuda and t.dtype == tensors[0].dtype for t in tensors)


def _needs_the_operator(tensors: Sequence[torch.Tensor], dim: int) -> bool:
    """Say whether gradients need our operator. The native launcher has a backward pass of its own."""
    if native.if_built() or not (torch.is_grad_enabled() and isinstance(tensors, list | tuple)):
        return False
    is_tracked = any(getattr(tensor, "requires_grad", False) for tensor in tensors)
    return (
        is_tracked and type(dim) is int and is_plain(tensors) and not in_forward_ad() and _are_alike(tensors)
    )


def _refuse_overlap(tensors: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    if any(tensor.device == out.device and may_overlap(out, tensor) for tensor in tensors):
        raise RuntimeError(
            "cat: out overlaps an input, so the result would be undefined. Clone that input first."
        )


def _forward(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    result = _joining.run(tensors, dim, None, False)
    return _torch_cat(tensors, dim) if result is None else result


def _remember_shapes(ctx: Any, inputs: tuple[list[torch.Tensor], int], output: torch.Tensor) -> None:
    tensors, ctx.dim = inputs
    ctx.shapes = [tensor.shape for tensor in tensors]


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[list[torch.Tensor], None]:
    sizes = [shape[ctx.dim] if len(shape) == grad.ndim else 0 for shape in ctx.shapes]
    parts = grad.split(sizes, ctx.dim)
    return [part.reshape(shape) for part, shape in zip(parts, ctx.shapes, strict=True)], None


_OPERATOR = operator(
    "cat(Tensor[] tensors, int dim) -> Tensor",
    _forward,
    fake=lambda tensors, dim: _torch_cat(tensors, dim),
    keep=_remember_shapes,
    backward=_backward,
)
