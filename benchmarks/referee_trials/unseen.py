"""Trials written after the referee's rule was fixed, without reading or running it."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from referee_trials import Function, Maker, Trial

BF16 = torch.bfloat16
FP16 = torch.float16
FP32 = torch.float32
FP64 = torch.float64


def normal(device: str, dtype: torch.dtype, *shapes: tuple[int, ...], scale: float = 1.0) -> Function:
    """Return a function that makes a random tensor of each shape."""
    drawn = torch.promote_types(dtype, FP32)
    return lambda: tuple((torch.randn(s, device=device, dtype=drawn) * scale).to(dtype) for s in shapes)


def softmax(device: str) -> Trial:
    """Return the trial of an fp16 softmax over rows of 1000."""

    def online(x: Tensor) -> Tensor:
        peak = x[:, :1].float()
        total = torch.zeros(len(x), 1, device=device)
        for block in x.float().split(128, 1):
            higher = torch.maximum(peak, block.amax(1, True))
            total = total * (peak - higher).exp() + (block - higher).exp().sum(1, True)
            peak = higher
        return ((x.float() - peak).exp() / total).half()

    def short_sum(x: Tensor) -> Tensor:
        powers = (x.float() - x.amax(1, True)).exp()
        return (powers / powers[:, :992].sum(1, True)).half()

    return Trial(
        normal(device, FP16, (48, 1000)),
        lambda x: x.softmax(1),
        {"online": online, "from the log": lambda x: x.float().log_softmax(1).exp().half()},
        {
            "the sum misses the tail": short_sum,
            "pads with zeros": lambda x: functional.pad(x, (0, 24)).softmax(1)[:, :1000],
        },
    )


def log_sum_exp(device: str) -> Trial:
    """Return the trial of a log-sum-exp over widely spread values."""

    def shifted(x: Tensor, stored: torch.dtype = FP32) -> Tensor:
        peak = x.amax(1)
        return peak + (x - peak[:, None]).exp().to(stored).float().sum(1).log()

    return Trial(
        normal(device, FP32, (128, 768), scale=4),
        lambda x: x.logsumexp(1),
        {"by hand": shifted, "in two stages": lambda x: x.view(128, 12, 64).logsumexp(2).logsumexp(1)},
        {
            "powers stored in bf16": partial(shifted, stored=BF16),
            "the 64 largest only": lambda x: x.topk(64).values.logsumexp(1),
        },
    )


def rms_norm(device: str) -> Trial:
    """Return the trial of an RMS norm in bf16, on values so small that its epsilon matters."""

    def fused(x: Tensor, w: Tensor, inside: float = 1e-6, outside: float = 0.0) -> Tensor:
        root = (x.float().square().mean(1, True) + inside).sqrt()
        return (x.float() / (root + outside) * w.float()).to(BF16)

    def cast_first(x: Tensor, w: Tensor) -> Tensor:
        return w * (x.float() * (x.float().square().mean(1, True) + 1e-6).rsqrt()).to(BF16)

    return Trial(
        lambda: (
            (torch.randn(64, 512, device=device) * 0.004).to(BF16),
            (torch.rand(512, device=device) + 0.5).to(BF16),
        ),
        lambda x, w: functional.rms_norm(x, (512,), w, 1e-6),
        {"fused": fused, "cast before the weight": cast_first},
        {
            "an epsilon of 1e-5": partial(fused, inside=1e-5),
            "epsilon outside the root": partial(fused, inside=0.0, outside=1e-6),
        },
    )


def group_norm(device: str) -> Trial:
    """Return the trial of a group norm, with its gradients."""

    def folded(x: Tensor, w: Tensor, b: Tensor, detach: bool = False) -> Tensor:
        variance, mean = torch.var_mean(x.view(4, 8, -1), 2, correction=0)
        if detach:
            mean = mean.detach()
        scale = (variance + 1e-5).rsqrt().repeat_interleave(4, 1) * w
        shift = b - mean.repeat_interleave(4, 1) * scale
        return x * scale[..., None] + shift[..., None]

    def as_layers(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return functional.layer_norm(x.view(32, 800), (800,)).view_as(x) * w[:, None] + b[:, None]

    return Trial(
        normal(device, FP32, (4, 32, 200), (32,), (32,)),
        lambda x, w, b: functional.group_norm(x, 8, w, b),
        {"one scale and shift": folded, "as a layer norm": as_layers},
        {
            "no gradient through the mean": partial(folded, detach=True),
            "twice the groups": lambda x, w, b: functional.group_norm(x, 16, w, b),
        },
        {"backward": True},
    )


def rotary(device: str) -> Trial:
    """Return the trial of a rotary position embedding in bf16."""
    rates = 10000 ** (-torch.arange(32, device=device) / 32)
    angles = torch.arange(256, device=device)[:, None] * rates

    def halves(x: Tensor, angles: Tensor = angles, dtype: torch.dtype = FP32) -> Tensor:
        a, b = x.to(dtype).chunk(2, -1)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(BF16)

    def as_complex(x: Tensor) -> Tensor:
        turned = torch.complex(*x.float().chunk(2, -1)) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag], -1).to(BF16)

    def neighbours(x: Tensor) -> Tensor:
        turned = torch.view_as_complex(x.float().unflatten(-1, (32, 2))) * (1j * angles).exp()
        return torch.view_as_real(turned).flatten(-2).to(BF16)

    return Trial(
        normal(device, BF16, (4, 256, 64)),
        halves,
        {"as complex numbers": as_complex, "tables in bf16": partial(halves, dtype=BF16)},
        {"pairs neighbours": neighbours, "angles in bf16": partial(halves, angles=angles.to(BF16).float())},
    )


def grouped_decoding(device: str) -> Trial:
    """Return the trial of attention for one new token, with grouped heads."""

    def split(q: Tensor, k: Tensor, v: Tensor, weighted: bool = True) -> Tensor:
        scores = (q.float().view(2, 2, 4, 32) @ k.float().mT * 32**-0.5).unflatten(-1, (4, 96))
        parts = torch.einsum("bhgsn,bhsnd->bhgsd", scores.softmax(-1), v.float().unflatten(2, (4, 96)))
        shares = scores.logsumexp(-1).softmax(-1)[..., None]
        return ((parts * shares).sum(3) if weighted else parts.mean(3)).reshape_as(q).half()

    def unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = k.repeat_interleave(4, 1), v.repeat_interleave(4, 1)
        return torch.softmax(q @ k.mT * 32**-0.5, -1) @ v

    attend = partial(functional.scaled_dot_product_attention, enable_gqa=True)
    return Trial(
        normal(device, FP16, (2, 8, 1, 32), (2, 2, 384, 32), (2, 2, 384, 32)),
        attend,
        {"split along the keys": split, "unfused": unfused},
        {
            "splits weighted equally": partial(split, weighted=False),
            "misses the newest key": lambda q, k, v: attend(q, k[:, :, :-1], v[:, :, :-1]),
        },
    )


def sliding_window(device: str) -> Trial:
    """Return the trial of attention within a sliding window."""
    behind = torch.arange(160, device=device)[:, None] - torch.arange(160, device=device)

    def masked(q: Tensor, k: Tensor, v: Tensor, width: int = 48) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, (behind >= 0) & (behind < width))

    def banded(q: Tensor, k: Tensor, v: Tensor, mask_padding: bool = True) -> Tensor:
        k, v = (functional.pad(t, (0, 0, 47, 0)).unfold(2, 48, 1) for t in (k, v))
        scores = (q[..., None] * k).sum(-2) * 0.25
        if mask_padding:
            scores = scores.masked_fill(behind[:, :48].flip(1) < 0, -torch.inf)
        return (scores.softmax(-1)[..., None, :] * v).sum(-1)

    return Trial(
        normal(device, FP32, *[(1, 2, 160, 16)] * 3),
        masked,
        {"banded": banded},
        {"one key wider": partial(masked, width=49), "sees the padding": partial(banded, mask_padding=False)},
    )


class GatedBlock(nn.Module):
    """A gated feed-forward block, whose `combine` a contender replaces."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 176), nn.Linear(64, 176), nn.Linear(176, 64)
        self.combine: Function = lambda gate, up: functional.silu(gate) * up

    def forward(self, x: Tensor) -> Any:
        """Project up twice, combine the two, and project down."""
        return self.down(self.combine(self.gate(x), self.up(x)))


def swiglu(device: str) -> Trial:
    """Return the trial of a SwiGLU block in bf16, with its gradients."""
    model = GatedBlock().to(device, BF16)

    def combining(combine: Function) -> nn.Module:
        other = copy.deepcopy(model)
        other.combine = combine
        return other

    return Trial(
        normal(device, BF16, (48, 64)),
        model,
        {
            "a fused gate": combining(lambda g, u: (functional.silu(g.float()) * u.float()).to(BF16)),
            "an unfused gate": combining(lambda g, u: g * g.sigmoid() * u),
        },
        {
            "a hard sigmoid": combining(lambda g, u: functional.hardswish(g) * u),
            "no gradient through the sigmoid": combining(lambda g, u: g * g.sigmoid().detach() * u),
        },
        {"backward": True},
    )


def double_products(device: str) -> Trial:
    """Return the trial of a batched fp64 matmul."""

    def three_singles(a: Tensor, b: Tensor) -> Tensor:
        x, y = a.float(), b.float()
        return (x @ y).double() + ((a - x).float() @ y).double() + (x @ (b - y).float()).double()

    return Trial(
        normal(device, FP64, (6, 40, 130), (6, 130, 24)),
        torch.bmm,
        {
            "transposed": lambda a, b: (b.mT @ a.mT).mT,
            "NumPy's": lambda a, b: a.new_tensor(np.einsum("bik,bkj->bij", a.cpu().numpy(), b.cpu().numpy())),
        },
        {"three fp32 products": three_singles},
    )


def int8_product(device: str) -> Trial:
    """Return the trial of an int8 matmul, whose result is exact."""

    def exact(a: Tensor, b: Tensor) -> Tensor:
        return (a.double() @ b.double()).int()

    def in_pairs(a: Tensor, b: Tensor, limit: int = 2**31 - 1) -> Tensor:
        pairs = ((a.int() + 128)[:, :, None] * b.int()).view(24, 128, 2, 32).sum(2)
        return (pairs.clamp(-limit - 1, limit).sum(1) - 128 * b.sum(0)).int()

    return Trial(
        lambda: tuple(
            torch.randint(-128, 128, s, device=device).to(torch.int8) for s in [(24, 256), (256, 32)]
        ),
        exact,
        {"shifted to unsigned": in_pairs},
        {
            "pairs saturate at 16 bits": partial(in_pairs, limit=2**15 - 1),
            "-128 read as -127": lambda a, b: exact(a.clamp(min=-127), b),
        },
    )


def int4_weights(device: str) -> Trial:
    """Return the trial of a matmul with 4-bit weights that are scaled in groups."""

    def inputs() -> tuple[Tensor, ...]:
        codes = torch.randint(16, (256, 64), device=device, dtype=torch.uint8)
        scales = torch.rand(8, 64, device=device) * 0.01 + 0.01
        return torch.randn(8, 256, device=device).half(), codes, scales.half()

    def unpacked(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        return x @ ((codes.half() - 8) * scales.repeat_interleave(32, 0))

    def scaled_last(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        groups = x.float().view(8, 8, 32).transpose(0, 1) @ (codes.float() - 8).view(8, 32, 64)
        return (groups * scales[:, None]).sum(0).half()

    def int8_activations(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        step = x.float().abs().amax(1, True) / 127
        return unpacked(((x / step).round() * step).half(), codes, scales)

    return Trial(
        inputs, unpacked, {"scales applied last": scaled_last}, {"activations in int8": int8_activations}
    )


def embedding_gradient(device: str) -> Trial:
    """Return the trial of an embedding's gradient, with repeated ids and a padding row."""

    def last_write_wins(table: Tensor, ids: Tensor) -> Tensor:
        repeated_later = (ids[:, None] == ids).triu(1).any(1)
        return torch.where((repeated_later | (ids == 0))[:, None], table[ids].detach(), table[ids])

    return Trial(
        lambda: (torch.randn(50, 48, device=device), torch.randint(50, (400,), device=device)),
        lambda table, ids: functional.embedding(ids, table, padding_idx=0),
        {"by indexing": lambda table, ids: torch.cat([table[:1].detach(), table[1:]])[ids]},
        {"the padding row learns": lambda table, ids: table[ids], "gradients overwrite": last_write_wins},
        {"backward": True},
    )


def embedding_bag(device: str) -> Trial:
    """Return the trial of a mean of embeddings that leaves the padding out."""

    def gathered(table: Tensor, ids: Tensor, count_padding: bool = False) -> Tensor:
        real = (ids != 0)[..., None]
        count = 40 if count_padding else real.sum(1)
        return ((table[ids].float() * real).sum(1) / count).half()

    return Trial(
        lambda: (torch.randn(200, 32, device=device).half(), torch.randint(200, (96, 40), device=device)),
        lambda table, ids: functional.embedding_bag(ids, table, mode="mean", padding_idx=0),
        {"gathered": gathered},
        {"counts the padding": partial(gathered, count_padding=True)},
    )


def pooling(device: str) -> Trial:
    """Return the trial of an average pooling that leaves the padding out."""
    pool = partial(functional.avg_pool2d, count_include_pad=False)
    return Trial(
        normal(device, FP16, (2, 8, 47, 47)),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        {"rows then columns": lambda x: pool(pool(x, (3, 1), (2, 1), (1, 0)), (1, 3), (1, 2), (0, 1))},
        {"counts the padding": nn.AvgPool2d(3, 2, 1)},
    )


def causal_depthwise(device: str) -> Trial:
    """Return the trial of a causal depthwise convolution in bf16."""

    def whole(x: Tensor, w: Tensor) -> Tensor:
        return functional.conv1d(functional.pad(x, (3, 0)), w[:, None], groups=24)

    def taps(x: Tensor, w: Tensor) -> Tensor:
        return (functional.pad(x, (3, 0)).unfold(2, 4, 1) * w[:, None]).sum(-1)

    return Trial(
        normal(device, BF16, (2, 24, 1024), (24, 4)),
        whole,
        {"tap by tap": taps},
        {"no halo between tiles": lambda x, w: torch.cat([whole(t, w) for t in x.chunk(2, 2)], 2)},
    )


def transposed_convolution(device: str) -> Trial:
    """Return the trial of a transposed convolution in fp64."""

    def stuffed(x: Tensor, w: Tensor) -> Tensor:
        spread = x.new_zeros(2, 8, 23, 23)
        spread[..., ::2, ::2] = x
        return functional.conv2d(spread, w.transpose(0, 1).flip(2, 3), padding=2)

    def folded(x: Tensor, w: Tensor) -> Tensor:
        return functional.fold(w.flatten(1).T @ x.flatten(2), (24, 24), 4, padding=1, stride=2)

    direct = partial(functional.conv_transpose2d, stride=2, padding=1)
    return Trial(
        normal(device, FP64, (2, 8, 12, 12), (8, 6, 4, 4)),
        direct,
        {"zeros in between": stuffed, "a product and a fold": folded},
        {"weights in fp32": lambda x, w: direct(x, w.float().double())},
    )


def resizing(device: str) -> Trial:
    """Return the trial of resizing an image bilinearly."""
    resize = partial(functional.interpolate, size=(50, 70), mode="bilinear")

    def sampled(x: Tensor) -> Tensor:
        grid = functional.affine_grid(torch.eye(2, 3, device=device)[None], [1, 3, 50, 70], False)
        return functional.grid_sample(x, grid, padding_mode="border", align_corners=False)

    return Trial(
        lambda: torch.rand(1, 3, 36, 44, device=device),
        resize,
        {"one axis at a time": lambda x: resize(resize(x, size=(50, 44))), "by sampling a grid": sampled},
        {
            "aligns the corners": partial(resize, align_corners=True),
            "pixels in 8 bits": lambda x: resize((x * 255).round() / 255),
        },
    )


def fourier(device: str) -> Trial:
    """Return the trial of a complex Fourier transform."""
    twiddles = (
        (torch.arange(256, device=device, dtype=FP64) * (-2j * torch.pi / 512)).exp().to(torch.complex64)
    )
    coarse = torch.view_as_complex(torch.view_as_real(twiddles).half().float())

    def butterfly(x: Tensor, twiddles: Tensor = twiddles) -> Tensor:
        even = torch.fft.fft(x[:, ::2])
        odd = torch.fft.fft(x[:, 1::2]) * twiddles
        return torch.cat([even + odd, even - odd], 1)

    return Trial(
        normal(device, torch.complex64, (16, 512)),
        torch.fft.fft,
        {"one butterfly stage": butterfly, "NumPy's": lambda x: x.new_tensor(np.fft.fft(x.cpu().numpy()))},
        {"twiddles in fp16": partial(butterfly, twiddles=coarse)},
    )


def long_convolution(device: str) -> Trial:
    """Return the trial of a causal convolution whose filter is as long as its input."""
    decay = (-torch.arange(256, device=device) / 24).exp()

    def by_fft(x: Tensor, w: Tensor, size: int = 512) -> Any:
        return torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(w * decay, size), size)[:, :256]

    def direct(x: Tensor, w: Tensor) -> Tensor:
        return (functional.pad(x, (255, 0)).unfold(1, 256, 1) * (w * decay).flip(1)[:, None]).sum(2)

    return Trial(
        normal(device, FP32, (4, 256), (4, 256)),
        direct,
        {"by FFT": by_fft, "by a longer FFT": partial(by_fft, size=720)},
        {"wraps around": partial(by_fft, size=384)},
    )


def stable_order(device: str) -> Trial:
    """Return the trial of a stable sort of integers."""
    places = torch.arange(4096, device=device)

    def radix(keys: Tensor) -> Tensor:
        order = (keys & 255).argsort(stable=True)
        return order[(keys[order] >> 8).argsort(stable=True)]

    return Trial(
        lambda: torch.randint(1 << 16, (4096,), device=device),
        lambda keys: keys.argsort(stable=True),
        {
            "two radix passes": radix,
            "packed with the index": lambda k: (k * 4096 + places).sort().values % 4096,
        },
        {"ignores the lowest bit": lambda keys: (keys >> 1).argsort(stable=True)},
    )


def histogram(device: str) -> Trial:
    """Return the trial of counting integers."""
    edges = torch.arange(257, device=device)
    return Trial(
        lambda: torch.randint(256, (50_000,), device=device),
        lambda x: x.bincount(minlength=256),
        {"by sorting": lambda x: torch.searchsorted(x.sort().values, edges).diff()},
        {"drops the tail block": lambda x: x[: len(x) // 128 * 128].bincount(minlength=256)},
    )


def variance(device: str) -> Trial:
    """Return the trial of the variance of values that lie far from zero."""

    def merged(x: Tensor, between: bool = True) -> Tensor:
        spread, mean = torch.var_mean((x - x[:, :1]).view(32, 8, 512), 2, correction=0)
        total = spread.mean(1)
        if between:
            total = total + mean.var(1, correction=0)
        return total * (4096 / 4095)

    return Trial(
        lambda: torch.randn(32, 4096, device=device) + 100,
        lambda x: x.var(1),
        {"two passes": lambda x: (x - x.mean(1, True)).square().sum(1) / 4095, "merged blocks": merged},
        {
            "a difference of moments": lambda x: (x.square().mean(1) - x.mean(1).square()) * (4096 / 4095),
            "ignores the blocks' means": partial(merged, between=False),
        },
        {"reference": lambda x: x.double().var(1)},
    )


def smoothed_loss(device: str) -> Trial:
    """Return the trial of a cross-entropy with smoothed and ignored labels, with its gradient."""

    def inputs() -> tuple[Tensor, Tensor]:
        labels = torch.randint(100, (256,), device=device)
        labels[torch.randperm(256, device=device)[:3]] = -100
        return torch.randn(256, 100, device=device) * 2, labels

    def by_hand(x: Tensor, labels: Tensor, count_ignored: bool = False) -> Tensor:
        kept = labels >= 0
        chosen = x.gather(1, labels.clamp(min=0)[:, None])[:, 0]
        total = ((x.logsumexp(1) - 0.9 * chosen - 0.1 * x.mean(1)) * kept).sum()
        return total / (len(x) if count_ignored else kept.sum())

    return Trial(
        inputs,
        nn.CrossEntropyLoss(label_smoothing=0.1),
        {"by hand": by_hand},
        {
            "counts ignored labels": partial(by_hand, count_ignored=True),
            "smooths over the other classes": nn.CrossEntropyLoss(label_smoothing=0.1 * 100 / 99),
        },
        {"backward": True},
    )


def nucleus_sampling(device: str) -> Trial:
    """Return the trial of top-p sampling, from uniform numbers that are given."""

    def sample(logits: Tensor, uniform: Tensor, drop_crossing: bool = False) -> Tensor:
        chances, tokens = logits.softmax(1).sort(descending=True)
        total = chances.cumsum(1)
        total = (chances * ((total if drop_crossing else total - chances) < 0.9)).cumsum(1)
        return tokens.gather(1, torch.searchsorted(total, uniform * total[:, -1:]))

    def by_counting(logits: Tensor, uniform: Tensor) -> Tensor:
        ordered, tokens = logits.sort(descending=True)
        total = (ordered - ordered[:, :1]).exp().cumsum(1)
        mass = total.gather(1, (total < 0.9 * total[:, -1:]).sum(1, True))
        return tokens.gather(1, (total < uniform * mass).sum(1, True))

    return Trial(
        lambda: (torch.randn(128, 200, device=device) * 2, torch.rand(128, 1, device=device)),
        sample,
        {"unnormalized": by_counting},
        {"drops the token that crosses p": partial(sample, drop_crossing=True)},
    )


def experts(device: str) -> Trial:
    """Return the trial of a mixture of experts that sends each token to two."""

    def dense(x: Tensor, logits: Tensor, w: Tensor) -> Tensor:
        chances, chosen = logits.softmax(1).topk(2)
        gates = torch.zeros_like(logits).scatter(1, chosen, chances / chances.sum(1, True))
        return ((x @ w) * gates.T[..., None]).sum(0)

    def dispatched(x: Tensor, logits: Tensor, w: Tensor, capacity: int = 256) -> Tensor:
        best, chosen = logits.topk(2)
        gates = best.softmax(1)
        out = torch.zeros_like(x)
        for expert in range(8):
            rows, slots = (chosen == expert).nonzero()[:capacity].unbind(1)
            out.index_add_(0, rows, x[rows] @ w[expert] * gates[rows, slots, None])
        return out

    return Trial(
        normal(device, FP32, (256, 32), (256, 8), (8, 32, 32)),
        dense,
        {"dispatched": dispatched},
        {"drops tokens over capacity": partial(dispatched, capacity=64)},
    )


def adam(device: str) -> Trial:
    """Return the trial of AdamW's fiftieth step, in place."""
    first = 1 - 0.9**50
    second = 1 - 0.999**50

    def inputs() -> tuple[Tensor, ...]:
        p, m, v, g = (torch.randn(8192, device=device) for _ in range(4))
        return p * 0.05, m * 2e-4, (v.abs() + 0.5) * 5e-8, g * 1e-3

    def step(p: Tensor, m: Tensor, v: Tensor, g: Tensor, first: float = first, decay: float = 0.01) -> Tensor:
        m.lerp_(g, 0.1)
        v.mul_(0.999).addcmul_(g, g, value=0.001)
        return p.mul_(1 - 1e-3 * decay).addcdiv_(m, (v / second).sqrt() + 1e-8, value=-1e-3 / first)

    def folded(p: Tensor, m: Tensor, v: Tensor, g: Tensor) -> Tensor:
        m.copy_(0.9 * m + 0.1 * g)
        v.copy_(0.999 * v + 0.001 * g * g)
        root = second**0.5
        return p.sub_(1e-3 * (root / first * m / (v.sqrt() + 1e-8 * root) + 0.01 * p))

    def in_double(p: Tensor, m: Tensor, v: Tensor, g: Tensor) -> Tensor:
        wide = [t.to(FP64, copy=True) for t in (p, m, v)]
        step(wide[0], wide[1], wide[2], g.double())
        for narrow, updated in zip((p, m, v), wide, strict=True):
            narrow.copy_(updated)
        return p

    return Trial(
        inputs,
        step,
        {"corrections folded in": folded, "in fp64": in_double},
        {
            "no correction of the mean": partial(step, first=1.0),
            "no weight decay": partial(step, decay=0.0),
            "the variance is not stored": lambda p, m, v, g: step(p, m, v.clone(), g),
        },
        {"inplace": [0, 1, 2]},
    )


def recurrence(device: str) -> Trial:
    """Return the trial of a linear recurrence."""

    def stepwise(a: Tensor, x: Tensor) -> Tensor:
        states = [x[0]]
        for gate, value in zip(a[1:], x[1:], strict=True):
            states.append(gate * states[-1] + value)
        return torch.stack(states)

    def doubling(a: Tensor, x: Tensor, rounds: int = 7) -> Tensor:
        for gap in (1 << i for i in range(rounds)):
            x = torch.cat([x[:gap], x[gap:] + a[gap:] * x[:-gap]])
            a = torch.cat([a[:gap], a[gap:] * a[:-gap]])
        return x

    return Trial(
        lambda: (torch.rand(128, 64, device=device) * 0.2 + 0.8, torch.randn(128, 64, device=device)),
        stepwise,
        {"a parallel scan": doubling, "in fp64": lambda a, x: stepwise(a.double(), x.double()).float()},
        {"one round short": partial(doubling, rounds=6)},
    )


def diffusion(device: str) -> Trial:
    """Return the trial of forty steps of a diffusion stencil in fp64."""

    def stepped(u: Tensor, steps: int = 40) -> Tensor:
        for _ in range(steps):
            u = u + 0.2 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)
        return u

    waves = 2 * (torch.arange(48, device=device, dtype=FP64) * (torch.pi / 24)).cos() - 2
    gain = (1 + 0.2 * (waves[:, None] + waves)) ** 40
    return Trial(
        normal(device, FP64, (48, 48)),
        stepped,
        {"spectral": lambda u: torch.fft.ifft2(torch.fft.fft2(u) * gain).real},
        {"one step short": partial(stepped, steps=39), "in fp32": lambda u: stepped(u.float()).double()},
    )


def mixed_precision(device: str) -> Trial:
    """Return the trial of two layers under fp16 autocast."""

    def layers(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return functional.gelu(x @ up) @ down

    def autocast(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        with torch.autocast(device, FP16):
            return layers(x, up, down)

    def fp8_weights(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return autocast(x, up.to(torch.float8_e4m3fn).float(), down)

    return Trial(
        normal(device, FP32, (32, 64), (64, 128), (128, 32), scale=0.4),
        autocast,
        {
            "cast by hand": lambda *tensors: layers(*(t.half() for t in tensors)),
            "in fp32": lambda *tensors: layers(*tensors).half(),
        },
        {
            "in bf16": lambda *tensors: layers(*(t.to(BF16) for t in tensors)).half(),
            "weights in fp8": fp8_weights,
        },
    )


def gated_recurrence(device: str) -> Trial:
    """Return the trial of a GRU cell."""
    cell = nn.GRUCell(32, 32).to(device)

    def by_hand(x: Tensor, h: Tensor, bias_outside: bool = False) -> Tensor:
        xr, xz, xn = functional.linear(x, cell.weight_ih, cell.bias_ih).chunk(3, 1)
        hr, hz, hn = functional.linear(h, cell.weight_hh, cell.bias_hh).chunk(3, 1)
        reset = (xr + hr).sigmoid()
        bias = cell.bias_hh[64:]
        hidden = reset * (hn - bias) + bias if bias_outside else reset * hn
        return torch.lerp((xn + hidden).tanh(), h, (xz + hz).sigmoid())

    return Trial(
        normal(device, FP32, (64, 32), (64, 32)),
        cell,
        {"by hand": by_hand},
        {"the bias skips the reset gate": partial(by_hand, bias_outside=True)},
    )


TRIALS: list[Maker] = [
    softmax,
    log_sum_exp,
    rms_norm,
    group_norm,
    rotary,
    grouped_decoding,
    sliding_window,
    swiglu,
    double_products,
    int8_product,
    int4_weights,
    embedding_gradient,
    embedding_bag,
    pooling,
    causal_depthwise,
    transposed_convolution,
    resizing,
    fourier,
    long_convolution,
    stable_order,
    histogram,
    variance,
    smoothed_loss,
    nucleus_sampling,
    experts,
    adam,
    recurrence,
    diffusion,
    mixed_precision,
    gated_recurrence,
]
