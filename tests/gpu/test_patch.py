import random

import cat_cases
import pytest
import torch
import transform_cases
from torch import nn

from slowcase_kernels import linear, matmul, patch, patching
from slowcase_kernels.common import calls


@pytest.fixture(autouse=True)
def take_everything(monkeypatch):
    monkeypatch.setattr(patching, "LEAST_BYTES", 64)
    monkeypatch.setattr(calls, "CALM_SECONDS", 0)


def agree(call, **options):
    want = call()
    with patch(**options) as patched:
        for got in (call(), call()):
            assert cat_cases.same_bits(got, want) and got.stride() == want.stride()
    return patched.taken.keys()


def test_arithmetic_casts_and_copies_give_torchs_bits():
    taken = set()
    for seed in range(60):
        (a, b), rng = transform_cases.case(seed, "cuda", list(patching.FLOATS)), random.Random(seed)
        operation, number = (
            rng.choice([torch.add, torch.sub, torch.mul, torch.div]),
            rng.choice([3, 0.7, 1e-30]),
        )
        forms = [
            lambda a=a, b=b, operation=operation: operation(a, b),
            lambda a=a, operation=operation, number=number: operation(a, number),
            lambda a=a, b=b: (-a).to(b.dtype).contiguous(),
        ]
        taken |= agree(forms[seed % 3])
    assert taken == {"add", "sub", "mul", "div", "neg", "copy"}


def test_a_training_step_gives_the_same_bits_and_can_be_captured():
    layer, x = nn.Linear(64, 67).cuda(), torch.randn(8, 32, 64, device="cuda")

    def step():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            y = layer(x)
        loss = (torch.cat([y, -y], 2).mT * y.mT[:, :1]).square().sum()
        return torch.autograd.grad(loss, layer.weight)[0]

    assert agree(step, products=False) >= {"cat", "copy", "mul"}
    with patch() as patched:
        want, graph = [step() for _ in range(2)][-1], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got = step()
    graph.replay()
    assert torch.equal(got, want)
    assert ("addmm" in patched.taken) == (torch.cuda.get_device_capability() == (9, 0))


hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper"
)


@hopper
def test_a_matmul_gives_the_same_bits_in_its_first_call_and_in_a_stream_of_new_shapes(monkeypatch):
    monkeypatch.setattr(calls, "CALM_SECONDS", 1e6)
    weight = torch.randn(4096, 60, device="cuda", dtype=torch.bfloat16)
    inputs = [torch.randn(1000 + rows, 4096, device="cuda", dtype=torch.bfloat16) for rows in range(5)]
    with patch() as patched:
        rounds = [[x @ weight for x in inputs] for _ in range(4)]
    assert patched.taken == {"mm": 20}
    assert all(
        torch.equal(first, later) for one in rounds for first, later in zip(rounds[0], one, strict=True)
    )


@hopper
def test_a_matmul_with_no_room_for_its_scratch_goes_to_torch():
    a = torch.randn(8192, 50257, device="cuda", dtype=torch.bfloat16)
    b = torch.randn(50257, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    want = (a @ b).detach()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + a.nbytes // 2
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    try:
        with patch() as patched:
            assert all(torch.equal(a @ b, want) for _ in range(3))
        assert patched.taken == {}
        for result in (matmul(a, b.detach()), linear(a, b.T), matmul(a, b)):
            assert torch.equal(result, want)
        result.sum().backward()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
