"""Trials that the referee's rule was developed on."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from referee_trials import Maker, Trial

BF16 = torch.bfloat16
FP16 = torch.float16


def randn(device: str, *shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Any:
    """Return a function that makes a random tensor of each shape."""
    return lambda: tuple(torch.randn(shape, device=device).to(dtype) for shape in shapes)


def masked_scores(device: str) -> Trial:
    """Return the trial of scaled scores beside a mask of huge negative values."""
    mask = torch.ones(64, 64, device=device).triu(1) > 0
    return Trial(
        randn(device, (64, 64)),
        lambda x: (x / 11).masked_fill(mask, -1e9),
        {"by the reciprocal": lambda x: torch.where(mask, -1e9, x * (1 / 11))},
        {
            "zeros beside the mask": lambda x: (x * 0).masked_fill(mask, -1e9),
            "another scale": lambda x: (x / 11.1).masked_fill(mask, -1e9),
        },
    )


def outliers(device: str) -> Trial:
    """Return the trial of a result in which a few values are far larger than the rest."""
    return Trial(
        randn(device, (1 << 16,)),
        lambda x: 1 / (x * x),
        {"a power": lambda x: x.pow(-2)},
        {"small values clamped": lambda x: (1 / (x * x)).clamp(min=100)},
    )


def momentum(device: str) -> Trial:
    """Return the trial of an optimizer's step that changes two arguments in place."""

    def step(weight: Tensor, velocity: Tensor, gradient: Tensor) -> Tensor:
        return weight.sub_(velocity.mul_(0.9).add_(gradient))

    return Trial(
        randn(device, (999,), (999,), (999,)),
        step,
        {"fused": lambda w, v, g: w.sub_(torch.add(g, v, alpha=0.9, out=v))},
        {"the buffer is never updated": lambda w, v, g: w.sub_(v * 0.9 + g)},
        {"inplace": [0, 1]},
    )


def small_update(device: str) -> Trial:
    """Return the trial of an update in place that is small beside bf16's rounding."""
    return Trial(
        randn(device, (1 << 14,), (1 << 14,), dtype=BF16),
        lambda p, g: p.add_(g, alpha=-1e-3),
        {"through fp32": lambda p, g: p.copy_(p.float() - 1e-3 * g.float())},
        {"the wrong sign": lambda p, g: p.add_(g, alpha=1e-3), "nothing": lambda p, g: p},
        {"inplace": [0]},
    )


def maximum(device: str) -> Trial:
    """Return the trial of the maximum of many uniform numbers."""
    return Trial(
        lambda: torch.rand(1 << 18, device=device),
        torch.max,
        {"in two stages": lambda x: x.view(512, -1).amax(1).max()},
        {"a sixteenth of the data": lambda x: x[: len(x) // 16].max()},
    )


def mean(device: str) -> Trial:
    """Return the trial of the mean of many uniform numbers."""
    return Trial(
        lambda: torch.rand(1 << 18, device=device),
        torch.mean,
        {"by rows": lambda x: x.view(512, -1).sum(0).sum() / len(x), "as a float": lambda x: x.mean().item()},
        {"a constant": lambda x: x.new_tensor(0.5), "half of the data": lambda x: x[::2].mean()},
    )


def long_row(device: str) -> Trial:
    """Return the trial of an exponential over one very long row."""
    return Trial(
        randn(device, (1, 1 << 18)),
        torch.exp,
        {"as exp2": lambda x: torch.exp2(x * 1.4426950408889634)},
        {"rounded through fp16": lambda x: x.exp().half().float()},
    )


def attention(device: str) -> Trial:
    """Return the trial of causal attention in bf16."""

    def plain(q: Tensor, k: Tensor, v: Tensor, scale: float = 0.125, diagonal: int = 1) -> Tensor:
        later = torch.ones(128, 128, device=device).triu(diagonal) > 0
        return (q @ k.mT * scale).masked_fill(later, -torch.inf).softmax(-1) @ v

    return Trial(
        randn(device, *[(1, 4, 128, 64)] * 3, dtype=BF16),
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        {"unfused": plain, "in fp32": lambda *qkv: plain(*(t.float() for t in qkv)).to(BF16)},
        {
            "sees one token ahead": partial(plain, diagonal=2),
            "a scale 10% off": partial(plain, scale=0.1375),
        },
    )


def product(device: str) -> Trial:
    """Return the trial of an fp32 matmul with a long inner axis."""

    def split(a: Tensor, b: Tensor) -> Tensor:
        return sum((x @ y for x, y in zip(a.chunk(8, 1), b.chunk(8), strict=True)), a.new_zeros(()))

    return Trial(
        randn(device, (96, 2048), (2048, 80)),
        torch.mm,
        {"split along K": split, "in fp64": lambda a, b: (a.double() @ b.double()).float()},
        {
            "the last term dropped": lambda a, b: a[:, :-1] @ b[:-1],
            "operands rounded to fp16": lambda a, b: a.half().float() @ b.half().float(),
        },
    )


def half_product(device: str) -> Trial:
    """Return the trial of an fp16 matmul that must be summed in fp32."""

    def summed_in_half(a: Tensor, b: Tensor) -> Tensor:
        total = a.new_zeros(64, 64)
        for x, y in zip(a.chunk(256, 1), b.chunk(256), strict=True):
            total += (x.float() @ y.float()).half()
        return total

    return Trial(
        lambda: (torch.rand(64, 4096, device=device).half(), torch.rand(4096, 64, device=device).half()),
        lambda a, b: (a.float() @ b.float()).half(),
        {"in fp64": lambda a, b: (a.double() @ b.double()).half()},
        {"a running sum in fp16": summed_in_half},
    )


def layer_norm(device: str) -> Trial:
    """Return the trial of a layer norm."""

    def by_hand(x: Tensor, correction: int = 0) -> Tensor:
        return (x - x.mean(-1, True)) / (x.var(-1, keepdim=True, correction=correction) + 1e-5).sqrt()

    return Trial(
        randn(device, (64, 1024)),
        lambda x: functional.layer_norm(x, (1024,)),
        {"by hand": by_hand},
        {
            "divides by n - 1": lambda x: by_hand(x, 1),
            "no centring": lambda x: functional.rms_norm(x, (1024,)),
        },
    )


def cross_entropy(device: str) -> Trial:
    """Return the trial of a cross-entropy loss in bf16."""
    return Trial(
        lambda: (torch.randn(256, 512, device=device).to(BF16), torch.randint(512, (256,), device=device)),
        functional.cross_entropy,
        {"in fp32": lambda x, y: functional.cross_entropy(x.float(), y).to(BF16)},
        {"ignores the labels": lambda x, y: functional.cross_entropy(x, torch.zeros_like(y))},
    )


def scan(device: str) -> Trial:
    """Return the trial of a long cumulative sum."""

    def in_blocks(x: Tensor) -> Tensor:
        rows = x.view(256, -1).cumsum(1)
        return (rows + functional.pad(rows[:-1, -1].cumsum(0), (1, 0))[:, None]).view(-1)

    return Trial(
        randn(device, (1 << 16,)),
        lambda x: x.cumsum(0),
        {"in blocks": in_blocks, "NumPy's": lambda x: x.new_tensor(x.cpu().numpy().cumsum())},
        {"exclusive": lambda x: x.cumsum(0) - x},
    )


def top_k(device: str) -> Trial:
    """Return the trial of the largest values of each row and their indices, in bf16."""
    return Trial(
        randn(device, (32, 2048), dtype=BF16),
        lambda x: x.topk(8),
        {"by sorting": lambda x: tuple(t[:, :8] for t in x.sort(descending=True, stable=True))},
        {"misses the last columns": lambda x: x[:, :-32].topk(8)},
    )


def quantizing(device: str) -> Trial:
    """Return the trial of rounding floats to int8."""
    return Trial(
        randn(device, (1 << 18,)),
        lambda x: (x / 0.043).round().clamp(-127, 127).to(torch.int8),
        {"by the reciprocal": lambda x: (x * (1 / 0.043)).round().clamp(-127, 127).to(torch.int8)},
        {"truncates": lambda x: (x / 0.043).clamp(-127, 127).to(torch.int8)},
    )


def scatter(device: str) -> Trial:
    """Return the trial of adding many values into a few bins."""

    def by_bin(x: Tensor, bins: Tensor) -> Tensor:
        return functional.pad(functional.one_hot(bins, 16).T.float() @ x, (0, 4080))

    return Trial(
        lambda: (torch.randn(1 << 15, device=device), torch.randint(16, (1 << 15,), device=device)),
        lambda x, bins: x.new_zeros(4096).index_add_(0, bins, x),
        {
            "as a product": by_bin,
            "backwards": lambda x, b: x.new_zeros(4096).index_add_(0, b.flip(0), x.flip(0)),
        },
        {"loses one update": lambda x, bins: x.new_zeros(4096).index_add_(0, bins[1:], x[1:])},
    )


def convolution(device: str) -> Trial:
    """Return the trial of a padded convolution."""

    def channels_last(x: Tensor, w: Tensor) -> Tensor:
        x, w = (t.contiguous(memory_format=torch.channels_last) for t in (x, w))
        return functional.conv2d(x, w, padding=1)

    return Trial(
        randn(device, (2, 32, 16, 16), (32, 32, 3, 3)),
        lambda x, w: functional.conv2d(x, w, padding=1),
        {"channels last": channels_last},
        {"pads with the edge": lambda x, w: functional.conv2d(functional.pad(x, (1,) * 4, "replicate"), w)},
    )


def solving(device: str) -> Trial:
    """Return the trial of solving a linear system."""
    return Trial(
        randn(device, (96, 96), (96, 8)),
        torch.linalg.solve,
        {"in fp64": lambda a, b: torch.linalg.solve(a.double(), b.double()).float()},
        {"a matrix rounded to bf16": lambda a, b: torch.linalg.solve(a.to(BF16).float(), b)},
    )


def dropout(device: str) -> Trial:
    """Return the trial of dropout, whose result is random."""
    return Trial(
        randn(device, (1 << 12,)),
        lambda x: functional.dropout(x, 0.1),
        {"a module": nn.Dropout(0.1), "its own mask": lambda x: x * (torch.rand_like(x) >= 0.1) / 0.9},
        {"the identity": torch.clone, "not rescaled": lambda x: x * (torch.rand_like(x) >= 0.1)},
    )


def keys(device: str) -> Trial:
    """Return the trial of a result that is a dict."""
    return Trial(
        randn(device, (9, 99)),
        lambda x: {"low": x.amin(0), "high": x.amax(0), "weights": None},
        {"in another order": lambda x: {"weights": None, "high": x.amax(0), "low": x.amin(0)}},
        {"swapped": lambda x: {"high": x.amin(0), "low": x.amax(0), "weights": None}},
    )


def gradients(device: str) -> Trial:
    """Return the trial of an activation whose gradient is checked too."""
    return Trial(
        randn(device, (32, 256)),
        functional.silu,
        {"by hand": lambda x: x * x.sigmoid()},
        {"a gate with no gradient": lambda x: x * x.sigmoid().detach()},
        {"backward": True},
    )


def batch_norm(device: str) -> Trial:
    """Return the trial of a model that updates its running statistics."""
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).to(device)
    frozen = copy.deepcopy(model)
    frozen[1].momentum = 0.0  # type: ignore[assignment]
    return Trial(
        randn(device, (32, 64)), model, {"a copy": copy.deepcopy(model)}, {"keeps no statistics": frozen}
    )


def training_step(device: str) -> Trial:
    """Return the trial of a whole training step with AdamW."""
    first = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 8)).to(device)

    def step_with(**options: Any) -> Any:
        model = copy.deepcopy(first)
        optimizer = torch.optim.AdamW(model.parameters(), **options)

        def step(x: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss: Tensor = model(x).square().mean()
            torch.autograd.backward(loss)
            optimizer.step()
            return loss.detach()

        return step

    return Trial(
        randn(device, (32, 64)),
        step_with(foreach=False),
        {"foreach": step_with(foreach=True), "fused": step_with(fused=True)},
        {"half the rate": step_with(lr=5e-4)},
    )


def encoder(device: str) -> Trial:
    """Return the trial of a transformer's encoder layer in bf16."""
    model = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True).to(device, BF16)
    precise = copy.deepcopy(model).float()
    other = copy.deepcopy(model)
    other.activation = functional.gelu
    return Trial(
        randn(device, (2, 32, 64), dtype=BF16),
        model,
        {"in fp32": lambda x: precise(x.float()).to(BF16)},
        {"GELU for ReLU": other},
    )


TRIALS: list[Maker] = [
    masked_scores,
    outliers,
    momentum,
    small_update,
    maximum,
    mean,
    long_row,
    attention,
    product,
    half_product,
    layer_norm,
    cross_entropy,
    scan,
    top_k,
    quantizing,
    scatter,
    convolution,
    solving,
    dropout,
    keys,
    gradients,
    batch_norm,
    training_step,
    encoder,
]
