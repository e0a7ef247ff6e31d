import random

import cat_cases
import pytest
import torch
from cat_cases import same_bits

from slowcase.gpu import tracer
from slowcase_kernels import cat
from slowcase_kernels.concat.case import ladder

pytestmark = pytest.mark.usefixtures("launcher_on_a_gpu")


def assert_matches(tensors, dim):
    got, want = cat(tensors, dim), torch.cat(tensors, dim)
    assert got.stride() == want.stride()
    assert same_bits(got, want)


def pair(dtype=torch.float32, **options):
    return [
        torch.randn(1000, width, device="cuda").to(dtype).requires_grad_(options.get("grad", False))
        for width in (3, 2)
    ]


def test_random_shapes_strides_and_offsets_with_guards_round_out():
    for seed in range(400):
        tensors, dim = cat_cases.case(seed, "cuda", elements=2_000_000 if seed % 4 == 0 else 30_000)
        want = torch.cat(tensors, dim)
        got = cat(tensors, dim)
        assert (got.stride(), same_bits(got, want)) == (want.stride(), True), seed
        out, guards_intact = cat_cases.guarded_like(want, random.Random(seed).choice([0, 16, 1, 7]))
        assert cat(tensors, dim, out=out) is out
        assert (same_bits(out, want), guards_intact()) == (True, True), seed


def test_a_kept_plan_is_not_used_for_other_tensors():
    a, b = (torch.randn(64, 64, device="cuda") for _ in range(2))
    offset = torch.randn(64 * 64 + 1, device="cuda")[1:].view(64, 64)
    for middle in (b, b.T, offset, b[:, :32], b.double(), b._neg_view(), b[:1].expand(64, 64), b):
        assert_matches([a, middle, a], 1)
    with pytest.raises(RuntimeError, match="device"):
        cat([a, b.cpu(), a], 1)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.uint16, torch.complex64])
def test_rarer_types(dtype):
    assert_matches([t.abs().to(dtype) for t in pair()], 1)


def test_large_transposed_inputs():
    tensors = [torch.randn(1000, 2048, device="cuda").T, torch.randn(2048, 77, device="cuda")]
    assert_matches(tensors, 1)
    assert "cat_turned" in [activity.name for activity in tracer.record(lambda: cat(tensors, 1)).activities]


def test_promotion_and_conjugates():
    assert_matches([*pair(torch.int8), *pair(torch.bfloat16), *pair(torch.float16)], 1)
    assert_matches([t.mul(1j).conj() for t in pair()], 1)


@pytest.mark.parametrize(
    ("count", "shape", "dim"), [(1000, (64, 16), 1), (5000, (33, 3), 1), (5000, (33, 3), 0)]
)
def test_thousands_of_inputs(count, shape, dim):
    assert_matches(list(torch.randn(count, *shape, device="cuda").half()), dim)


@pytest.mark.parametrize(
    ("rows", "widths"), [(1, (2**32 + 5, 1003)), (2**30 + 3, (3, 1)), (2**17, (32769, 2047))]
)
def test_past_four_gigabytes(rows, widths):
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    tensors = [torch.empty(rows, width, dtype=torch.int8, device="cuda").random_() for width in widths]
    assert all(map(torch.equal, cat(tensors, 1).split(widths, 1), tensors))


def test_out_is_resized_cast_or_refused_as_it_should_be():
    tensors = pair()
    want = torch.cat(tensors, 1)
    transposed, gapped = torch.empty(5, 1000, device="cuda").T, torch.empty(1000, 9, device="cuda")[:, :5]
    for out in (want.new_empty(0), want.double().zero_(), transposed, gapped, torch.empty_like(want)):
        version = out._version
        assert torch.equal(cat(tensors, 1, out=out), want)
        assert out._version > version
    for inside in (want[:, :3], want.view(-1)[5:3005].view(1000, 3)):
        with pytest.raises(RuntimeError, match="overlaps"):
            cat([inside, tensors[1]], 1, out=want)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        cat(pair(grad=True), 1, out=want)


def test_no_memory_beyond_the_output():
    tensors = [torch.randn(1 << 16, 8, device="cuda")[:, 1:5] for _ in range(2)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert cat(tensors, 1).nbytes == torch.cuda.max_memory_allocated() - before


def test_autograd_and_other_transforms():
    tensors, weights = pair(grad=True), torch.randn(1000, 5, device="cuda")
    grads = torch.autograd.grad((cat(tensors, -1) * weights).sum(), tensors)
    assert all(map(torch.equal, grads, weights.split([3, 2], 1)))
    with torch.no_grad():
        assert not cat(tensors, 1).requires_grad
    a, b = pair()
    with torch.inference_mode():
        assert_matches([a, b], 1)
    assert torch.equal(torch.vmap(lambda a, b: cat([a, b]))(a, b), torch.cat([a, b], 1))
    with torch.autograd.forward_ad.dual_level():
        dual = cat([torch.autograd.forward_ad.make_dual(a, 2 * a), b], 1)
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(dual).tangent, torch.cat([2 * a, 0 * b], 1))


def test_torch_compile_keeps_our_kernel():
    compiled, tensors = torch.compile(lambda a, b: cat([a, b], 1), fullgraph=True), pair(grad=True)
    assert torch.equal(compiled(*tensors), torch.cat(tensors, 1))
    compiled(*tensors).sum().backward()
    assert torch.equal(tensors[0].grad, torch.ones_like(tensors[0]))
    assert [activity.name for activity in tracer.record(lambda: compiled(*tensors)).activities] == [
        "cat_tiles"
    ]


@pytest.mark.parametrize("count", [3, 3000])
def test_cuda_graphs(count):
    source = torch.randn(count, 100, 3, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = cat(list(source), 1)
    source.normal_()
    graph.replay()
    assert torch.equal(out, torch.cat(list(source), 1))


@pytest.mark.parametrize("rung", ladder.RUNGS.values())
def test_rungs(rung):
    for dtype in (torch.int8, torch.float16, torch.float32, torch.float64):
        tensors = [(99 * torch.randn(37, 1 + index % 7, 3, device="cuda")).to(dtype) for index in range(130)]
        assert torch.equal(rung(tensors, 1), torch.cat(tensors, 1))
