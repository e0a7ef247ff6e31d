import warnings

import pytest
import torch

import slowcase as sc
from slowcase import timeline
from slowcase_kernels import matmul
from slowcase_kernels.gemm.case import placement

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)), reason="needs Hopper"
)
M, N, K = 2051, 2101, 1003  # large enough to be split, and ragged on every side


def normal(*shape):
    return torch.randn(shape, device="cuda")


def powers(decades, *shape):
    return 10 ** (decades * (2 * torch.rand(shape, device="cuda") - 1))


def error(c, a, b):
    return float(
        ((c - a.double() @ b.double()).abs() / (a.double().abs() @ b.double().abs())).nan_to_num().max()
    )


def busiest(a, b):
    matmul(a, b)
    busy = timeline.trace(lambda: matmul(a, b))["busy"]
    return max(("matmul_single", "by_pointers"), key=busy.get)


DATA = {
    "normal": (lambda: (normal(M, K), normal(K, N)), "matmul_single"),
    "transposed": (lambda: (normal(K, M).T, normal(N, K).T), "matmul_single"),
    "sliced": (lambda: (normal(M, 2 * K)[:, 1::2], normal(K + 1, N + 3)[1:, 3:]), "matmul_single"),
    "positive": (lambda: (normal(M, K).abs(), normal(K, N).abs()), "matmul_single"),
    "half zeros": (lambda: (normal(M, K).relu(), normal(K, N)), "matmul_single"),
    "zero rows": (lambda: (normal(M, K) * (normal(M, 1) > 0), normal(K, N)), "matmul_single"),
    "scaled": (lambda: (normal(M, K) * powers(15, M, 1), normal(K, N) * powers(15, 1, N)), "matmul_single"),
    "scaled along K": (
        lambda: (normal(M, K) * (s := powers(15, K)), normal(K, N) / s[:, None]),
        "by_pointers",
    ),
    "wide": (lambda: (normal(M, K) * powers(15, M, K), normal(K, N)), "by_pointers"),
    "sparse": (lambda: (normal(M, K) * (normal(M, K) > 2), normal(K, N)), "by_pointers"),
    "denormal": (lambda: (normal(M, K) * 1e-39, normal(K, N) * 1e30), "by_pointers"),
}


@pytest.mark.parametrize("kind", DATA)
def test_the_error_is_no_worse_than_cublas(kind):
    a, b = DATA[kind][0]()
    frame = torch.full((M + 2, N + 2), 7.0, device="cuda")
    got = matmul(a, b, out=frame[1:-1, 1:-1])
    assert got.isfinite().all()
    assert error(got, a, b) <= error(a @ b, a, b)
    assert got.fill_(7).numel() and frame.eq(7).all()


@pytest.mark.parametrize("kind", DATA)
def test_the_traced_kernel_suits_the_data(kind):
    draw, kernel = DATA[kind]
    assert busiest(*draw()) == kernel


def test_infinities_nans_and_overflow_come_out_where_cublas_puts_them():
    a, b = normal(M, K), normal(K, N)
    a[3, 5], a[9, 9], b[7, 100], b[5, 50] = torch.inf, torch.nan, -torch.inf, 0
    huge = normal(M, K).abs() * powers(1, M, 1).where(normal(M, 1) > 0, 1e25), normal(K, N).abs() * 1e20
    for pair in ((a, b), huge):
        got, want = (c.where(~c.isfinite(), 0).nan_to_num(1) for c in (matmul(*pair), torch.mm(*pair)))
        assert want.any()
        assert torch.equal(got, want)


def test_a_small_matmul_never_goes_through_tf32(monkeypatch):
    a, b = normal(300, 500), normal(500, 200)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert error(matmul(a, b), a, b) < 1e-6 < error(a @ b, a, b)


def test_gradients_of_a_small_matmul():
    a, b = normal(30, 50).requires_grad_(), normal(50, 20).requires_grad_()
    got, want = (
        torch.autograd.grad(multiply(a, b).square().sum(), (a, b)) for multiply in (matmul, torch.mm)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("m", "n", "k"), [(3000, 2500, 4099), (5, 9000, 2000), (1, 1, 1)])
def test_pinned_operands_are_staged(dtype, m, n, k):
    a, b = (torch.randint(-2, 3, shape, device="cuda").to(dtype) for shape in ((m, k), (n, k)))
    want = (a.double() @ b.T.double()).to(dtype).cpu()
    left, right = placement.pinned(a), placement.pinned(b).T
    assert torch.equal(got := matmul(left, right), want)
    assert got.is_pinned()
    for out in (torch.empty_like(want), placement.pinned(want.T * 0).T):
        assert torch.equal(matmul(left, placement.pinned(right), out=out), want)


@pytest.mark.parametrize("wide_from", [None, 0, 3000])
def test_staged_blocks_keep_their_own_scales_and_fall_back_midway(wide_from):
    a, b = normal(4100, 4000) * powers(15, 4100, 1), normal(4000, 3333) * powers(15, 1, 3333)
    if wide_from is not None:
        a[wide_from:] = normal(4100 - wide_from, 4000) * powers(15, 4100 - wide_from, 4000)
    got = matmul(placement.pinned(a), placement.pinned(b)).cuda()
    assert got.isfinite().all()
    assert error(got, a, b) <= error(a @ b, a, b)


def test_a_race_warns_of_operands_on_the_host():
    with pytest.warns(UserWarning, match="host memory"):
        result = sc.race({"neg": torch.neg}, lambda: placement.mapped(normal(64, 64)), budget=0.01)
    assert "host memory" in result.table.notes[0]
    with warnings.catch_warnings(action="error", category=UserWarning):
        sc.race({"mul": torch.mul}, lambda: (normal(64, 64), torch.tensor(2.0)), budget=0.01)
