"""`matmul` and `linear`: the calls themselves, and their place in autograd and torch.compile."""

from typing import Any

import torch
from torch.nn import functional

from slowcase_kernels.common.dispatch import is_ampere_or_newer, is_plain, operator
from slowcase_kernels.common.overlap import may_overlap, overlaps_itself
from slowcase_kernels.common.torch_internals import in_forward_ad
from slowcase_kernels.gemm import paths, split_fp32, staging
from slowcase_kernels.gemm.paths import torch_mm
from slowcase_kernels.gemm.plans import LINEAR, MATMUL, PLAIN

TYPES = (torch.float16, torch.bfloat16, torch.float32)
# These are kept now, since a program may put ours in their place.
_torch_matmul = torch.matmul
_torch_linear = functional.linear


def matmul(a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Multiply as `torch.matmul` does, in fp16, bf16 or fp32, summing in fp32 and never through TF32.

    Matrices in pinned host memory are multiplied on the current GPU, and the call waits for the result.
    docs/kernels.md lists the cases that go to torch.
    """
    is_direct = not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cuda"))
    if is_direct:
        result = MATMUL.run((a, b), PLAIN, out, False)
        if result is not None:
            return result
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return _torch_matmul(a, b, out=out)
    if is_direct and out is None and _is_small_fp32(a, b):
        return _torch_matmul(a, b)
    if a.ndim > 2 and b.ndim == 2 and out is None:  # a batch through a linear layer
        return _unplanned(a.flatten(0, -2), b, None).view(*a.shape[:-1], b.shape[1])
    return _unplanned(a, b, out)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `torch.nn.functional.linear` through `matmul`'s kernels. In fp16 and bf16 the bias is fused."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cuda"):
        return _torch_linear(x, weight, bias)
    operands = (x, weight) if bias is None else (x, weight, bias)
    result = MATMUL.run(operands, LINEAR, None, False)
    if result is not None:
        return result
    if not (is_plain(operands) and _is_large_fp32(x, weight, bias)):
        return _torch_linear(x, weight, bias)
    return matmul(x, weight.T) if bias is None else matmul(x, weight.T) + bias


def _is_small_fp32(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Say whether an fp32 matmul can go straight to torch.

    This is a short cut: the other checks would reach torch in twice its time.
    """
    if not (a.dtype is torch.float32 and a.is_cuda and b.ndim == 2):
        return False
    is_small = a.numel() * b.shape[1] < split_fp32.LEAST_MULTIPLICATIONS
    return is_small and torch.backends.cuda.matmul.fp32_precision != "tf32"


def _is_large_fp32(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Say whether a linear layer suits the split kernel, unless torch may use TF32, which is faster still."""
    kinds = {(tensor.dtype, tensor.is_cuda) for tensor in (x, weight, x if bias is None else bias)}
    if kinds != {(torch.float32, True)}:
        return False
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or not x.numel():
        return False
    is_large = split_fp32.suits(x.numel() // x.shape[-1], *weight.shape)
    return is_large and torch.backends.cuda.matmul.fp32_precision != "tf32"


def _unplanned(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """Run a matmul that no kept plan has taken: through our operator, our other kernels, or torch."""
    if torch.compiler.is_compiling():
        return _OPERATOR(a, b) if out is None and a.is_cuda and _agree(a, b) else _torch_matmul(a, b, out=out)
    tensors = (a, b) if out is None else (a, b, out)
    if not (is_plain(tensors) and _agree(a, b) and not in_forward_ad()):
        return _torch_matmul(a, b, out=out)
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or tensors[-1].requires_grad):
        return _OPERATOR(a, b) if out is None else _torch_matmul(a, b, out=out)
    if out is None and a.is_cuda and a.itemsize == 2 and paths.sms_for(a, b):
        return torch_mm(a, b)  # it has no plan, or no room for the plan's scratch
    return _compute(a, b, out)


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Say whether these are matrices that we multiply. If not, torch raises its error or follows autocast."""
    fit = a.ndim == 2 == b.ndim and a.shape[1] == b.shape[0] and a.device == b.device
    autocast = torch.is_autocast_enabled("cuda" if a.is_cuda else "cpu")
    return fit and a.dtype == b.dtype and a.dtype in TYPES and not autocast


def _compute(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """Multiply matrices that agree, below autograd, on whichever device they are."""
    shape = (a.shape[0], b.shape[1])
    if out is not None:
        _check_out(a, b, out, shape)
    if a.is_neg() or b.is_neg() or (out is not None and out.is_neg()):
        return torch_mm(a, b, out=out)
    if a.is_cuda and is_ampere_or_newer(a.get_device()):
        out = a.new_empty(shape) if out is None else out
        paths.multiply(a, b, out)
        return out
    if a.is_cpu and staging.suits(a, b) and is_ampere_or_newer(torch.cuda.current_device()):
        if out is not None and staging.can_copy(out):
            staging.multiply(a, b, out, paths.in_blocks)
            return out
        result = torch.empty(shape, dtype=a.dtype, pin_memory=True)
        staging.multiply(a, b, result, paths.in_blocks)
        return result if out is None else out.copy_(result)
    return torch_mm(a, b, out=out)


def _check_out(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, shape: tuple[int, int]) -> None:
    """Refuse an `out` that does not suit, resize an empty one, and tell autograd that it is written."""
    if (out.dtype, out.device) != (a.dtype, a.device):
        raise RuntimeError(
            f"matmul: out is {out.dtype} on {out.device}, and must be {a.dtype} on {a.device}."
        )
    if out.shape != shape and out.numel():
        raise RuntimeError(f"matmul: out has shape {tuple(out.shape)}, and the result {shape}.")
    if out.shape != shape:
        out.resize_(shape)
    if overlaps_itself(out) or may_overlap(out, a) or may_overlap(out, b):
        raise RuntimeError("matmul: out overlaps itself or an operand, so the result would be undefined.")
    torch.autograd.graph.increment_version(out)


def _keep_operands(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor], output: torch.Tensor) -> None:
    # Each operand is needed only for the other's gradient.
    a, b = inputs
    ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    a, b = ctx.saved_tensors
    a_grad = None if b is None else _OPERATOR(grad, b.T)
    b_grad = None if a is None else _OPERATOR(a.T, grad)
    return a_grad, b_grad


_OPERATOR = operator(
    "matmul(Tensor a, Tensor b) -> Tensor",
    _compute,
    fake=lambda a, b: a.new_empty(a.shape[0], b.shape[1]),
    keep=_keep_operands,
    backward=_backward,
)
