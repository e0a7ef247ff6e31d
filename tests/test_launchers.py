"""The public functions on an emulated GPU, launched from Python and by the native launcher."""

import gc
import itertools
import math
import threading
import weakref
from types import SimpleNamespace

import cat_cases
import emulator
import pytest
import torch
import transform_cases
from cuda.bindings import driver
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from slowcase_kernels import cat, linear, matmul, transform
from slowcase_kernels.common import calls, native, runtime
from slowcase_kernels.concat import function as joining
from slowcase_kernels.elementwise import expression, function, planning

only_native = pytest.mark.parametrize("gpu", [pytest.param("native", marks=pytest.mark.slow)], indirect=True)


def whole(*shape, dtype=torch.float16):
    """Small whole numbers, whose sums no order of adding changes."""
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize("gpu", ["python", "native"], indirect=True)  # so that every run builds the launcher
def test_cat_gives_torchs_bits_and_strides(gpu):
    for seed in range(60):
        tensors, dim = cat_cases.case(seed)
        got, want = cat(tensors, dim), torch.cat(tensors, dim)
        assert cat_cases.same_bits(got, want) and got.stride() == want.stride(), seed
        out, guards_intact = cat_cases.guarded_like(want, seed % 3)
        assert cat(tensors, out=out, axis=dim) is out
        assert cat_cases.same_bits(out, want) and guards_intact(), seed
    assert {"cat_words", "cat_tiles"} <= set(gpu.launched)


def test_cat_uploads_a_long_table_and_turns_transposed_inputs(gpu):
    many = list(torch.randn(4500, 2, 3))
    assert torch.equal(cat(many, 1), torch.cat(many, 1))
    assert gpu.launched.count("cat_upload") > 1
    pair = [torch.randn(520, 512).T, torch.randn(512, 7)]
    assert torch.equal(cat(pair, 1), torch.cat(pair, 1))
    assert gpu.launched[-2:] == ["cat_turned", "cat_strided"]


def test_a_plan_serves_other_addresses_and_numbers_but_no_other_alignment(gpu):
    memory = torch.randn(2, 3000)
    for start, s in itertools.product((0, 4, 1, 5, 0), (2, 0.5, -3, True)):
        a, b = memory[:, start : start + 2001]
        assert torch.equal(transform("a + s * b", a=a, b=b, s=s), a + s * b)
    assert gpu.launched == ["transform"] * 20


def test_transform_broadcasts_in_one_launch(gpu):
    for seed in range(12):
        a, b = transform_cases.case(seed, dtypes=[torch.float32])
        assert torch.equal(transform("a * b - a", a=a, b=b), a * b - a), seed
    assert len(gpu.launched) == 12
    assert transform("a + b", a=torch.ones(0, 3), b=torch.ones(3)).shape == (0, 3)
    assert transform("a + b", a=torch.ones(4), b=torch.ones(4, 4).T).stride() == (1, 4)


def test_in_place_is_counted_and_interleaved_views_are_still_ours(gpu):
    x = torch.arange(12.0).view(3, 4)
    left, right, version = x[:, :2], x[:, 2:], x._version
    assert transform("a * a", x, a=x) is x and x._version > version
    transform("a + b * (s - t)", left, a=left, b=right, s=3, t=1)
    assert (x[0].tolist(), len(gpu.launched)) == ([8, 19, 4, 9], 2)
    with pytest.raises(ValueError, match="overlaps a"):
        transform("a * a", x.view(-1)[1:], a=x.view(-1)[:-1])
    with pytest.raises(RuntimeError, match="overlaps"):
        cat([x[:1], x[2:]], out=x[:2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_division_rounds_as_on_a_gpu(gpu, dtype):
    """There torch multiplies by a number's inverse, which it takes in double."""
    x = torch.randn(1000).to(dtype)
    for s in (3, 0.7, -0.0):
        inverse = 1 / s if s else -math.inf
        assert torch.equal(transform("x / s", x=x, s=s), (x.float() * inverse).to(dtype))
        assert torch.equal(transform("s / x", x=x, s=s), (x.reciprocal().float() * s).to(dtype))
    assert not torch.equal(transform("x / 3", x=x.float()), x.float() / torch.full((1000,), 3))


def test_functions_and_powers(gpu):
    x, y = torch.cat([torch.randn(2, 500), torch.tensor([[0, math.nan, math.inf], [math.nan, 0, 1]])], 1)
    texts = [f"{name}(x) + y" for name in expression.UNARY]
    texts += ["max(x, y)", "min(0.5, x) + y", "x**2 + y**3", "x**-0.5 * y", "x**y", "2**x * sqrt(2) + y**1.5"]
    for text in texts:
        want = expression.evaluate(expression.parse(text), {"x": x, "y": y})
        finite = x.isfinite() if text.startswith("gelu") else ...  # torch's CPU kernel gives NaN at infinity
        torch.testing.assert_close(transform(text, x=x, y=y)[finite], want[finite], equal_nan=True, msg=text)
    assert len(gpu.launched) == len(texts)
    coarse = (20 * torch.rand(500)).bfloat16()
    torch.testing.assert_close(
        transform("1.1**x + x**2.3", x=coarse), 1.1**coarse + coarse**2.3, rtol=0.008, atol=0
    )
    assert transform("n * max(0, s) + min(2, 0.5)", n=torch.arange(3), s=2.5).tolist() == [0.5, 3, 5.5]
    n, gpu.launched = torch.tensor([-2, 3]), []
    assert (transform("abs(n) + n**4", n=n).tolist(), len(gpu.launched)) == ([18, 84], 0)


def test_tracers_and_transforms_see_torchs_operators(gpu):
    def f(x):
        return transform("a * a", a=x)

    x = torch.tensor([1.0, 2, 3])
    f(x)  # so that a plan is waiting
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones(3))
        assert forward_ad.unpack_dual(f(dual) + dual).tangent.tolist() == [3, 5, 7]
    with pytest.warns(DeprecationWarning, match="jit"):
        traced = torch.jit.trace(f, x, check_trace=False)
    compiled = torch.compile(f, fullgraph=True, backend="eager")
    for other in (make_fx(f)(x), traced, torch.func.functionalize(f), torch.vmap(f), compiled):
        assert other(x + 10).tolist() == [121, 144, 169]
    with FakeTensorMode() as mode:
        assert f(mode.from_tensor(x)).shape == (3,)
    assert gpu.launched == ["transform"]
    assert torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0].tolist() == [2, 4, 6]
    tracked = ["transform", "transform_strided"] if native.if_built() else []  # else autograd is torch's
    assert gpu.launched == ["transform", *tracked]


def test_torch_compile_takes_a_whole_expression():
    def f(g, u):
        return transform("silu(g) * max(u, 0) ** 2 + s", g=g, u=u, s=2)

    g, u = torch.randn(2, 5)
    assert torch.equal(torch.compile(f, fullgraph=True, backend="eager")(g, u), f(g, u))


def test_new_literals_share_one_kernel_and_their_plans_are_let_go(gpu):
    x, kernels = torch.ones(8), runtime.shared_kernel.cache_info
    transform("a * 0.5 + 1", a=x)
    first, before = weakref.ref(function._as_named("a * 0.5 + 1", "a")), kernels().currsize
    for number in range(1, 1100):
        assert transform(f"a * {number}.5 + 1", a=x)[0] == number + 1.5
    gc.collect()
    assert (first(), kernels().currsize) == (None, before)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(40, 64, 48), (40, 67, 48), (17, 24, 51), (8, 64, 4096), (8, 64, 65536)]
)
def test_matmuls_and_their_gradients(gpu, m, n, k):
    x, weight, bias = (whole(*shape).requires_grad_() for shape in ((2, m, k), (n, k), (n,)))
    grad = whole(2, m, n)
    pairs = [(lambda *t: linear(*t), functional.linear, (x, weight, bias))]
    pairs += [(linear, functional.linear, (x.transpose(0, 1).contiguous().transpose(0, 1), weight))]
    pairs += [
        (matmul, torch.matmul, (x, weight.T.contiguous())),
        (matmul, torch.matmul, (x.detach(), weight.T)),
    ]
    for ours, theirs, operands in pairs:
        gpu.launched.clear()
        with torch.no_grad():
            assert torch.equal(ours(*operands), theirs(*operands))
        assert "matmul_half" in gpu.launched and ("matmul_reduce" in gpu.launched) == (k == 65536)
        tracked = [tensor for tensor in operands if tensor.requires_grad]
        gradients = [torch.autograd.grad(f(*operands), tracked, grad) for f in (ours, theirs)]
        assert all(map(torch.equal, *gradients))
    out = torch.zeros(n, m + 1, dtype=torch.float16).T[1:]
    assert torch.equal(matmul(x[0].detach(), weight.detach().T, out=out), x[0] @ weight.T)


def test_a_stream_of_new_shapes_to_join_goes_to_torch_until_one_comes_back(gpu, monkeypatch):
    monkeypatch.setattr(calls, "CALM_SECONDS", 1e6)
    for rows in range(1, 30):
        cat([whole(rows, 8)] * 2)
    assert len(gpu.launched) == 1
    for _ in range(3):
        cat([whole(50, 8)] * 2)
    assert len(gpu.launched) == 2


def test_a_matmul_is_ours_from_its_first_call_however_fast_new_shapes_come(gpu, monkeypatch):
    monkeypatch.setattr(calls, "CALM_SECONDS", 1e6)
    weight = whole(8, 8)
    for rows in range(1, 10):
        matmul(whole(rows, 8), weight), linear(whole(rows, 8), weight)
    assert len(gpu.launched) == 18


def test_the_time_spent_compiling_is_no_pause_in_a_stream_of_new_shapes(gpu, monkeypatch):
    compiled, load = set(), runtime.Kernel.loaded
    monkeypatch.setattr(runtime.Kernel, "loaded", lambda *given: compiled.add(given[0]) or load(*given))
    monkeypatch.setattr(calls, "time", SimpleNamespace(monotonic=lambda: 10 * len(compiled)))
    monkeypatch.setattr(calls, "CALM_SECONDS", 1)
    for columns in (8, 3, 5):
        cat([whole(16, columns)] * 2, 1)
    assert (len(compiled), len(gpu.launched)) == (1, 1)


def test_ours_can_stand_in_torchs_place(monkeypatch):
    for module, name, ours in [(torch, "cat", cat), (torch, "matmul", matmul), (torch, "mm", matmul)]:
        monkeypatch.setattr(module, name, ours)
    monkeypatch.setattr(functional, "linear", linear)
    x = torch.ones(2, 2)
    assert torch.nn.Linear(2, 3)(torch.cat([torch.mm(x, x), torch.matmul(x[None], x[None])[0]])).shape == (
        4,
        3,
    )


@only_native
def test_the_native_backward_passes_are_ours_and_can_be_differentiated_again(gpu):
    tensors = [torch.randn(2, width, dtype=torch.float64, requires_grad=True) for width in (3, 0, 1)]
    assert "Cat" in cat(tensors, -1).grad_fn.name() and gpu.launched
    assert torch.autograd.gradgradcheck(lambda *tensors: cat(tensors, -1) ** 2, tensors)
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        linear(torch.inference_mode()(whole)(16, 8), whole(8, 8).requires_grad_())
    assert torch.autograd.gradcheck(lambda x: cat([x, x.new_empty(0)], 1), tensors[:1])

    x, weight, found = whole(16, 8).requires_grad_(), whole(24, 8).requires_grad_(), []
    gpu.launched.clear()
    for layer in (linear, functional.linear):
        (slope,) = torch.autograd.grad(layer(x, weight).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.sum(), weight)[0])
    assert torch.equal(*found) and gpu.launched.count("matmul_half") == 3
    y = linear(x, weight)
    weight.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@only_native
def test_the_native_backward_passes_take_batched_and_undefined_gradients(gpu):
    x, weight = whole(4, 8), whole(8, 8)
    slopes = [
        torch.autograd.functional.jacobian(layer, (x, weight), vectorize=True)
        for layer in (linear, functional.linear)
    ]
    assert all(map(torch.equal, *slopes)) and "matmul_half" in gpu.launched

    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda context, y: y.sum())
        backward = staticmethod(lambda context, gradient: None)

    Stop.apply(transform("y * y", y=linear(x, weight.requires_grad_()))).backward()
    assert weight.grad is None


@only_native
def test_a_native_matmul_can_be_checkpointed_and_is_freed_by_its_backward_pass(gpu):
    x, weight = whole(16, 8).requires_grad_(), whole(8, 8).requires_grad_()
    y = checkpoint(lambda x: linear(x * 2, weight), x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(y.sum(), weight)[0], (2 * x).sum(0).expand(8, 8))
    (y := linear(x, weight).sum()).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()


def test_a_checkpoints_two_passes_agree_though_new_shapes_are_coming_fast(gpu, monkeypatch):
    matmul(whole(3, 8), whole(8, 8))
    x, frozen, grad = whole(2, 12, 8).requires_grad_(), whole(8, 8), whole(2, 12, 8)
    for multiply, weight in ((linear, frozen), (matmul, frozen.T)):
        monkeypatch.setattr(calls, "CALM_SECONDS", 1e6)
        y = checkpoint(multiply, x, weight, use_reentrant=False)
        monkeypatch.setattr(calls, "CALM_SECONDS", 0)
        assert torch.equal(torch.autograd.grad(y, x, grad)[0], grad @ frozen)


def test_a_list_may_change_while_it_is_joined(gpu, monkeypatch):
    tensors, plan = [torch.ones(9, 4), torch.ones(9, 4)], joining._joining._planner._plan
    monkeypatch.setattr(joining._joining._planner, "_plan", lambda call: tensors.clear() or plan(call))
    assert torch.equal(cat(tensors), torch.ones(18, 4))


@only_native
def test_compiled_autograd_takes_the_native_backward_passes(gpu):
    x, weight = whole(16, 8).requires_grad_(), whole(8, 16).requires_grad_()
    loss = linear(cat([x, x], 1), weight).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert torch.equal(x.grad, weight.sum(0).view(2, 8).sum(0).expand(16, 8))


@only_native
def test_the_native_launcher_asks_python_once_and_serves_many_threads(gpu, monkeypatch):
    x, asked, plan, results = torch.randn(64), [], planning.plan, {}
    monkeypatch.setattr(planning, "plan", lambda *arguments: asked.append(1) or plan(*arguments))
    transform("x * s", x=x, s=0)
    one_at_a_time, launch = threading.Lock(), emulator.launch  # the emulator has one block's state

    def locked(*arguments):
        with one_at_a_time:
            return launch(*arguments)

    def work(s):
        results[s] = all(torch.equal(transform("x * s", x=x, s=s), x * s) for _ in range(50))

    monkeypatch.setattr(emulator, "launch", locked)
    threads = [threading.Thread(target=work, args=[s]) for s in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (list(results.values()), len(asked)) == ([True] * 4, 1)


@only_native
def test_the_native_launcher_speaks_the_drivers_language_and_reports_its_errors(gpu):
    gpu.context = 7  # another GPU's
    matmul(whole(16, 8), whole(8, 8))
    options = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    assert gpu.maps == {(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, 64, 1, 1, *options)}
    assert gpu.context == 7
    gpu.status = 700
    with pytest.raises(RuntimeError, match="CUDA error 700"):
        matmul(whole(16, 8), whole(8, 8))


@pytest.mark.parametrize("gpu", ["python"], indirect=True)
def test_without_a_compiler_python_goes_on_launching(gpu, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(native, "_build", None)
    assert transform("x + 1", x=torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(NotImplementedError, match=r"no C\+\+ compiler"):
        native.launcher()
    assert (transform("x + 1", x=torch.ones(2)).tolist(), len(gpu.launched)) == ([2, 2], 2)
