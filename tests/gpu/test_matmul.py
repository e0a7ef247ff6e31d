import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from emulated_gpu import forget_plans

from slowcase.gpu import tracer
from slowcase_kernels import linear, matmul
from slowcase_kernels.gemm import costs, plans
from slowcase_kernels.gemm.case import peers
from slowcase_kernels.gemm.tiling import Tiling

pytestmark = pytest.mark.usefixtures("launcher_on_a_gpu")
HALVES = [torch.float16, torch.bfloat16]
on_hopper = pytest.mark.skipif(
    not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)), reason="needs Hopper"
)


def whole_numbers(rows, columns, dtype, layout="plain"):
    """Small enough that every sum is exact in fp32, so the right answer has exactly one set of bits."""

    def new(*shape):
        return torch.randint(-3, 4, shape, device="cuda").to(dtype)

    return {
        "plain": lambda: new(rows, columns),
        "transposed": lambda: new(columns, rows).T,
        "sliced": lambda: new(rows, columns // 8 * 8 + 24)[:, 8 : 8 + columns],
        "offset": lambda: new(rows * columns + 1)[1:].view(rows, columns),
        "stepped": lambda: new(rows, 2 * columns)[:, ::2],
        "expanded": lambda: new(1, columns).expand(rows, columns),
    }[layout]()


def exact(a, b):
    return (a.double() @ b.double()).to(a.dtype)


def hide_hopper(monkeypatch):
    monkeypatch.setattr(plans, "hopper_sms", cache(lambda device: None))


def kernels_of(call):
    call()
    return [activity.name for activity in tracer.record(call).activities]


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes_and_layouts_with_guards_round_out(seed):
    draw = random.Random(seed)
    for _ in range(15):
        m, n, k = (draw.choice([0, 1, 7, 64, 200, 1000, draw.randrange(1500)]) for _ in range(3))
        layouts = draw.choices(
            ["plain", "transposed", "sliced", "offset", "stepped", "expanded"], [4, 4, 2, 1, 1, 1], k=2
        )
        dtype = draw.choice(HALVES)
        a, b = whole_numbers(m, k, dtype, layouts[0]), whole_numbers(k, n, dtype, layouts[1])
        assert torch.equal(matmul(a, b), exact(a, b)), (m, n, k, layouts)
        frame = torch.full((m + 16, n + 16), 0.5, dtype=dtype, device="cuda")
        frame = frame.T.contiguous().T if draw.random() < 0.2 else frame
        want = frame.clone()
        want[8:-8, 8:-8] = exact(a, b)
        matmul(a, b, out=frame[8:-8, 8:-8])
        assert torch.equal(frame, want), (m, n, k, layouts)


@on_hopper
@pytest.mark.parametrize("seed", range(4))
def test_tilings_that_the_model_might_pick(seed, monkeypatch):
    draw = random.Random(seed)
    for _ in range(6):
        layouts = draw.choices(["plain", "transposed"], k=2)
        cut = draw.choice(costs.candidates(layouts[0] == "plain"))._replace(splits=draw.choice([1, 1, 3]))
        monkeypatch.setattr(costs, "choose", lambda *_, cut=cut: cut)
        forget_plans()
        a, b = (
            whole_numbers(2904, 712, torch.float16, layouts[0]),
            whole_numbers(712, draw.choice([3000, 3001]), torch.float16, layouts[1]),
        )
        assert torch.equal(matmul(a, b), exact(a, b)), (cut, layouts)


@on_hopper
@pytest.mark.parametrize(("rows", "consumers", "splits"), [(16, 1, 8), (48, 2, 3), (128, 2, 2)])
def test_splits_that_a_cluster_sums(rows, consumers, splits, monkeypatch):
    monkeypatch.setattr(costs, "choose", lambda *_: Tiling(rows, consumers, splits=splits, joined=True))
    forget_plans()
    x, weight, bias = (
        whole_numbers(*shape, torch.float16) for shape in ((101, 1000), (1001, 1000), (1, 1001))
    )
    assert torch.equal(linear(x, weight, bias[0]), (x.double() @ weight.double().T + bias).half())
    assert kernels_of(lambda: linear(x, weight, bias[0])) == ["matmul_half"]


@pytest.mark.parametrize("peer", [peers.tuned_cublas, peers.deep_gemm])
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_the_peers_multiply(peer, layout):
    a, b = whole_numbers(40, 128, torch.bfloat16), whole_numbers(128, 256, torch.bfloat16, layout)
    try:
        assert torch.equal(peer(a, b), exact(a, b))
    except NotImplementedError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("sizes", [(1024, 1024, 1024), (512, 512, 16384), (64, 64, 200_000)])
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_the_error_is_no_worse_than_cublas(dtype, sizes, draw):
    m, n, k = sizes
    a, b = (draw(shape, device="cuda").to(dtype) for shape in ((m, k), (k, n)))
    want = a.double() @ b.double()
    assert (matmul(a, b) - want).norm() <= 1.1 * (a @ b - want).norm()


@pytest.mark.parametrize("hopper", [True, False])
def test_past_two_to_the_31_elements(hopper, monkeypatch):
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    if not hopper:
        hide_hopper(monkeypatch)
    a, b = (
        torch.empty(2**25 + 9, 64, dtype=torch.float16, device="cuda").random_(4),
        whole_numbers(64, 64, torch.float16),
    )
    got = matmul(a, b)
    assert all(torch.equal(got[rows], exact(a[rows], b)) for rows in (slice(300), slice(-300, None)))


def test_other_cards_get_the_triton_kernel(monkeypatch):
    hide_hopper(monkeypatch)
    a, b = (
        whole_numbers(301, 77, torch.bfloat16, "transposed"),
        whole_numbers(77, 500, torch.bfloat16, "offset"),
    )
    assert torch.equal(matmul(a, b), exact(a, b))
    assert kernels_of(lambda: matmul(a, b)) == ["by_pointers"]


def test_autograd_batches_and_autocast():
    a = whole_numbers(600, 72, torch.float16).view(2, 300, 72).requires_grad_()
    b, grad = (
        whole_numbers(72, 40, torch.float16).requires_grad_(),
        whole_numbers(600, 40, torch.float16).view(2, 300, 40),
    )
    got, want = (torch.autograd.grad(multiply(a, b), (a, b), grad) for multiply in (matmul, exact))
    assert all(map(torch.equal, got, want))
    assert torch.equal(torch.autograd.grad(matmul(a.detach(), b), b, grad)[0], want[1])
    with torch.autocast("cuda", torch.bfloat16):
        assert matmul(a.float(), b.float()).dtype == torch.bfloat16


def test_a_kept_plan_serves_only_calls_of_its_kind():
    a, b = (whole_numbers(136, 136, torch.float16) for _ in range(2))
    assert torch.equal(matmul(a, b), exact(a, b))
    others = [whole_numbers(136, 136, torch.float16, layout) for layout in ("plain", "offset", "transposed")]
    for other in (*others, torch._neg_view(a)):
        assert torch.equal(matmul(other, b), exact(other, b))
    with torch.autocast("cuda", torch.bfloat16):
        assert matmul(a, b).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="dtype"):
        matmul(a, b.bfloat16())
    with torch.autograd.forward_ad.dual_level():
        dual = matmul(torch.autograd.forward_ad.make_dual(a, b), b)
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(dual).tangent, exact(b, b))
    a.requires_grad_()
    with torch.no_grad():
        assert not matmul(a, b).requires_grad
    assert matmul(a, b).requires_grad


@on_hopper
def test_torch_compile_keeps_our_kernel():
    a, b = (whole_numbers(256, 256, torch.float16).requires_grad_() for _ in range(2))
    compiled = torch.compile(lambda a, b: matmul(a, b), fullgraph=True)
    compiled(a, b).sum().backward()
    assert torch.equal(a.grad, exact(torch.ones_like(a), b.T))
    assert torch.equal(compiled(a, b), exact(a, b))
    assert kernels_of(lambda: compiled(a, b)) == ["matmul_half"]


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(torch.float16, (512, 512, 512)), (torch.float16, (8, 64, 9001)), (torch.float32, (2048,) * 3)],
)
def test_cuda_graphs(dtype, sizes):
    m, n, k = sizes
    a, b = whole_numbers(m, k, dtype), whole_numbers(k, n, dtype)
    matmul(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = matmul(a, b)
    a.copy_(whole_numbers(m, k, dtype))
    graph.replay()
    assert torch.equal(out, exact(a, b))


def test_a_new_thread():
    a, b, out = (whole_numbers(136, 136, torch.float16) for _ in range(3))
    with ThreadPoolExecutor() as pool:
        pool.submit(matmul, a, b, out=out).result()
    assert torch.equal(out, exact(a, b))


@on_hopper
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(3000, 2304, 768), (4096, 4096, 512), (300, 50257, 64), (8, 72, 8192), (2, 72, 2112)]
)
def test_linear_adds_its_bias_before_it_rounds(m, n, k, dtype, monkeypatch):
    for name in ("fp16", "bf16"):  # without the native launcher, the gradients are torch's
        monkeypatch.setattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction", False)
    x, weight, bias = (whole_numbers(*shape, dtype).requires_grad_() for shape in ((m, k), (n, k), (1, n)))
    got = linear(x.view(2, -1, k), weight, bias[0]).view(m, n)
    assert torch.equal(got, (x.double() @ weight.double().T + bias).to(dtype))
    grad = whole_numbers(m, n, dtype)
    slopes = torch.autograd.grad(got, (x, weight), grad)
    for slope, want in zip(slopes, (exact(grad, weight), exact(grad.T, x)), strict=True):
        assert torch.equal(slope, want)
