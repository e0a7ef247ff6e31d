import itertools
import random
import threading

import pytest
import torch
import transform_cases

from slowcase_kernels import transform
from slowcase_kernels.elementwise import expression, formula
from slowcase_kernels.elementwise.case import ladder, streams

pytestmark = pytest.mark.usefixtures("launcher_on_a_gpu")
DTYPES = list(formula.C_TYPES)


def sample(count, dtype, offset=0):
    """A view that ends where its allocation does, so that a sanitizer sees any read past it."""
    values = torch.randn(count + offset, device="cuda", dtype=torch.float64) * 50
    return (values if dtype.is_floating_point else values.long()).to(dtype)[offset:]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_every_type_alignment_and_length_matches_torch_and_spares_the_guards():
    rng = random.Random(0)
    for first, second in [*zip(DTYPES, DTYPES, strict=True), *(rng.sample(DTYPES, 2) for _ in range(12))]:
        scalar = rng.choice([3, -7, 0.3])
        for count in (0, 1, 17, 4096, rng.randrange(70_000)):
            b, c = (
                sample(count, first, rng.choice([0, rng.randrange(17)])),
                sample(count, second, rng.randrange(17)),
            )
            want = b + scalar * c
            start = rng.randrange(1, 200)
            guarded = torch.full((count + 400,), 99, dtype=want.dtype, device="cuda")
            out = guarded[start : start + count]
            assert transform("b + s * c", out, b=b, c=c, s=scalar) is out
            assert_same(out, want)
            assert (guarded[:start] == 99).all()
            assert (guarded[start + count :] == 99).all()


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
def test_division_negation_and_folded_scalars(dtype):
    a, b = sample(5000, dtype), sample(5000, dtype)
    assert_same(transform("-(a - b) / b * (s - 2 * t)", a=a, b=b, s=1, t=0.25), -(a - b) / b * 0.5)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_division_by_a_number_and_of_one(dtype):
    x = sample(100_000, dtype)
    assert_same(transform("x / 3 + x / s", x=x, s=0.7), x / 3 + x / 0.7)
    assert_same(transform("1e-3 / (x * 1e-5)", x=x), 1e-3 / (x * 1e-5))


def test_any_strides_and_broadcasting():
    for seed in range(40):
        a, b = transform_cases.case(seed, "cuda", most=2_000_000)
        assert_same(transform("a * b - a", a=a, b=b), a * b - a)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_functions_and_powers(dtype):
    x = sample(10_000, dtype) / 20
    for text in [*(f"{name}(x)" for name in expression.UNARY), "max(x, 0.5) ** 2", "2 ** x", "abs(x) ** 1.5"]:
        want = expression.evaluate(expression.parse(text), {"x": x})
        torch.testing.assert_close(transform(text, x=x), want, equal_nan=True, msg=text)


def test_booleans():
    a, b = sample(999, torch.int8) > 0, sample(999, torch.int8) > 0
    assert_same(transform("a + b * a * t", a=a, b=b, t=True), a + b * a * True)


def test_in_place_and_into_a_wider_type():
    a, b = sample(100_003, torch.float32, 1), sample(100_003, torch.float16, 3)
    want, version = a + b * 2, a._version
    assert_same(transform("a + b * 2", a, a=a, b=b), want)
    assert a._version > version
    assert_same(
        transform("b * b", torch.empty(len(b), dtype=torch.float64, device="cuda"), b=b), (b * b).double()
    )


def test_layouts_and_tensors_without_dimensions():
    x, y = torch.randn(2, 64, 64, device="cuda")
    s = torch.tensor(1.5, device="cuda", dtype=torch.float64)
    for a, b in [(x.T, y.T), (x.T, y), (x[::2], y[1::2]), (x[:1].expand(64, 64), y)]:
        assert_same(transform("a * s - b", a=a, b=b, s=s), a * s - b)
    out = torch.zeros(64, 128, device="cuda")
    transform("x + y", out[:, ::2], x=x, y=y)
    assert_same(out[:, ::2], x + y)
    assert not out[:, 1::2].any()
    assert_same(transform("s * s", s=s), s * s)
    assert transform("a + b", a=x.T, b=y.T).stride() == (1, 64)


def test_swiglus_gradients_are_as_accurate_as_torchs():
    g, u, gradient = torch.randn(3, 1000, 520, device="cuda").bfloat16()

    def gradients(layer, dtype):
        operands = [x.to(dtype).detach().requires_grad_() for x in (g, u)]
        return torch.autograd.grad(layer(*operands), operands, gradient.to(dtype))

    ours = gradients(lambda g, u: transform("silu(g) * u", g=g, u=u), torch.bfloat16)
    theirs, exact = (
        gradients(lambda g, u: torch.nn.functional.silu(g) * u, t) for t in (torch.bfloat16, torch.float64)
    )
    for got, want, right in zip(ours, theirs, exact, strict=True):
        assert (got - right).norm() <= 1.1 * (want - right).norm()


def test_streams_graphs_threads_and_gradients():
    x = torch.randn(10_000, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = transform("x * x - 1", x=x)
    x.normal_()
    graph.replay()
    assert_same(y, x * x - 1)

    y.zero_()
    thread = threading.Thread(target=lambda: transform("x * x - 1", y, x=x))
    thread.start()
    thread.join()
    assert_same(y, x * x - 1)

    transform("x * x", x=x.requires_grad_()).sum().backward()
    assert_same(x.grad, 2 * x.detach())


def test_past_four_billion_elements():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    b = streams.random_array("int8", 2**32 + 4096)[3:]
    assert torch.equal(transform("3 * b", b=b), 3 * b)


def test_a_stream_long_enough_for_the_cache_hint():
    a, b = (streams.random_array("int32", (160 << 20) + 8)[1:] for _ in range(2))
    want = a + b
    assert torch.equal(transform("a + b", a, a=a, b=b), want)


@pytest.mark.parametrize("rung", [*ladder.RUNGS.values(), ladder.fixed])
def test_rungs(rung):
    for op, type_name in itertools.product(["mul", "nstream"], ["int8", "int128", "float"]):
        _, *arrays = streams.arguments(op, type_name, 16 * 1237)
        want = streams.reference(op, *arrays)
        torch.testing.assert_close(rung(op, *arrays), want)


@pytest.mark.parametrize("count", [1, 1001, 3_000_003])
def test_dot(count):
    a, b = (torch.rand(count, device="cuda") for _ in range(2))
    torch.testing.assert_close(ladder.dot(a, b).double(), a.double() @ b.double(), rtol=1e-6, atol=0)
