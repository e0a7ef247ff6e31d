"""Small programs for a GPU: some with one planted fault, and some with none."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Step = Callable[[], Any]


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Return a random tensor on the GPU."""
    return torch.randn(shape, dtype=dtype, device="cuda")


def large_products() -> Step:
    """Return a step of four large matmuls, which has no fault."""
    x = randn(8192, 4096)
    weight = randn(4096, 4096) / 64
    return lambda: x @ weight @ weight @ weight @ weight


def wide_network() -> Step:
    """Return the forward and backward passes of three wide layers, which have no fault."""
    layers = [layer for _ in range(3) for layer in (nn.Linear(4096, 4096), nn.GELU())]
    model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
    x = randn(16384, 4096)

    def step() -> None:
        model.zero_grad()
        torch.autograd.backward(model(x), x)

    return step


def fused_attention() -> Step:
    """Return a step of fused causal attention, which has no fault."""
    q, k, v = (randn(8, 32, 4096, 128) for _ in range(3))
    return lambda: functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def one_pass() -> Step:
    """Return a step of one large addition, which has no fault."""
    a, b = randn(1 << 29), randn(1 << 29)
    return lambda: a + b


def replayed_graph() -> Step:
    """Return a step that replays large matmuls from a CUDA graph, which has no fault."""
    step = large_products()
    graph = torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        output = step()

    def replay(keeps_the_inputs: Step = step) -> Any:
        graph.replay()
        return output

    return replay


def tiny_layers() -> Step:
    """Return a step of layers so small that the GPU waits for their launches."""
    model = nn.Sequential(*[nn.Linear(64, 64) for _ in range(150)]).cuda()
    x = randn(8, 64).float()
    return lambda: model(x)


def item_in_a_loop() -> Step:
    """Return a step that reads a number back from the GPU after each matmul."""
    x, weight = randn(4096, 2048), randn(2048, 4096)
    return lambda: [(x @ weight)[0, 0].item() for _ in range(40)]


def slow_loading() -> Step:
    """Return a step that sorts and sleeps on the host before it gives the GPU work."""
    work = large_products()

    def step() -> Any:
        np.sort(np.random.default_rng(0).random(200_000))
        time.sleep(0.002)
        return work()

    return step


def pageable_batch() -> Step:
    """Return a step that uploads a batch from pageable memory."""
    work = large_products()
    batch = torch.randn(1 << 24)
    return lambda: (batch.cuda(), work())


def compiling_each_call() -> Step:
    """Return a step that makes torch.compile start afresh at every call."""
    work = large_products()
    x = randn(1024)

    def step() -> Any:
        torch.compiler.reset()
        return torch.compile(lambda x: x.sin() + 1, backend="aot_eager")(x), work()

    return step


def emptying_the_cache() -> Step:
    """Return a step that gives its memory back to the driver after each allocation."""
    work = large_products()

    def step() -> None:
        for size in range(1, 4):
            torch.empty(size << 28, dtype=torch.uint8, device="cuda")
            torch.cuda.empty_cache()
        work()

    return step


def channels_first() -> Step:
    """Return a step of fp16 convolutions on tensors that are not channels-last."""
    model = nn.Sequential(*[nn.Conv2d(64, 64, 3, padding=1, bias=False) for _ in range(6)])
    model = model.to("cuda", torch.float16).requires_grad_(False)
    x = randn(128, 64, 112, 112).half()
    return lambda: model(x)


def odd_vocabulary() -> Step:
    """Return a step of one linear layer with an odd width, whose rows are not aligned."""
    x, weight = randn(8192, 1024), randn(50257, 1024)
    return lambda: functional.linear(x, weight)


def attention_by_hand() -> Step:
    """Return a step of attention that writes all its scores to memory."""
    q, k, v = (randn(8, 16, 2048, 64) for _ in range(3))
    return lambda: (q @ k.mT / 8).softmax(-1) @ v


def fp32_matmuls() -> Step:
    """Return a step of one fp32 matmul, which leaves the tensor cores unused."""
    x = randn(4096, 4096, dtype=torch.float32)
    return lambda: x @ x


def gelu_by_hand() -> Step:
    """Return a step whose GELU is spelled out, with a pass over memory for each operator."""
    x, weight = randn(16384, 1024), randn(1024, 4096)

    def step() -> Tensor:
        y = x @ weight
        return 0.5 * y * (1 + torch.tanh(0.7978845608 * (y + 0.044715 * y**3)))

    return step


def narrow_join() -> Step:
    """Return a step that joins columns that are one element wide."""
    columns = [randn(1 << 25, 1) for _ in range(3)]
    return lambda: torch.cat(columns, 1)


CLEAN = [large_products, wide_network, fused_attention, one_pass, replayed_graph]
# Each program, by the kind of finding that must come first.
FAULTS = {
    "launch-bound": tiny_layers,
    "synchronization": item_in_a_loop,
    "host code": slow_loading,
    "pageable copies": pageable_batch,
    "compiling": compiling_each_call,
    "allocator churn": emptying_the_cache,
    "layout conversions": channels_first,
    "lost alignment": odd_vocabulary,
    "unfused attention": attention_by_hand,
    "tensor cores unused": fp32_matmuls,
    "memory-bound chains": gelu_by_hand,
    "far from its ceiling": narrow_join,
}
