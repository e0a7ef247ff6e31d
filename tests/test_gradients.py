"""transform's backward pass: its formulas anywhere, and the native launcher's node on an emulated GPU."""

import gc
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from slowcase_kernels import transform
from slowcase_kernels.elementwise import derivatives, expression, function

only_native = pytest.mark.parametrize("gpu", [pytest.param("native", marks=pytest.mark.slow)], indirect=True)
FUNCTIONS = [name for name in derivatives.RULES if name in expression.UNARY]


def drawn(rng, depth):
    if not depth:
        return rng.choice(["a", "a", "b", "s", "1.5", "-2"])
    left, right = drawn(rng, depth - 1), drawn(rng, rng.randrange(depth))
    power = rng.choice(["2", "3", "1", "-1", "0.5", "(1 + 1.5)"])
    forms = [
        f"({left} {rng.choice('+-*/')} {right})",
        f"{rng.choice(FUNCTIONS)}({left})",
        f"(-{left}) ** {power}",
    ]
    return rng.choices(forms, [5, 3, 1])[0]


def by_torch(text, **operands):
    return expression.evaluate(expression.parse(text), operands)


def test_the_formulas_give_torchs_gradients():
    for seed in range(300):
        torch.manual_seed(seed)
        text = f"a * {drawn(random.Random(seed), 3)} + b"
        a, b, gradient = (torch.randn(9, dtype=torch.float64) for _ in range(3))
        operands = {"a": a.requires_grad_(), "b": b.requires_grad_(), "s": 0.7}
        try:
            wanted = torch.autograd.grad(by_torch(text, **operands), [a, b], gradient)
        except ZeroDivisionError:
            continue
        for name, want in zip("ab", wanted, strict=True):
            got = by_torch(derivatives.of(text)[name][0], **operands, _gradient=gradient)
            torch.testing.assert_close(got, want, equal_nan=True, msg=text)


@pytest.mark.parametrize(
    "text", ["abs(a)", "max(a, 0)", "a ** b", "a ** 0", "a * _gradient", "exp(" * 90 + "a" + ")" * 90]
)
def test_what_has_no_formula_is_left_to_torch(text):
    assert derivatives.of(text) == {}


@only_native
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "text", ["silu(a) * b + s", "gelu(a + b) * s", "tanh(a) / b - s * sigmoid(b)", "sqrt(relu(a)) * b**2 * s"]
)
def test_each_gradient_is_one_launch_and_as_accurate_as_torchs(gpu, text, dtype):
    torch.manual_seed(0)
    a, b, gradient = (
        torch.randn(40, 24).to(dtype).T,
        (1 + torch.rand(40)).to(dtype),
        torch.randn(24, 40).to(dtype),
    )

    def gradients(evaluate, kind):
        operands = {
            "s": 3,
            "a": a.to(kind).detach().requires_grad_(),
            "b": b.to(kind).detach().requires_grad_(),
        }
        return torch.autograd.grad(
            evaluate(text, **operands), [operands["a"], operands["b"]], gradient.to(kind)
        )

    found = gradients(transform, dtype)
    assert len(gpu.launched) == 3
    for ours, theirs, exact in zip(
        found, gradients(by_torch, dtype), gradients(by_torch, torch.float64), strict=True
    ):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@only_native
def test_only_what_a_gradient_reads_is_saved(gpu):
    a, b, c = (torch.full([4], value, requires_grad=value < 3) for value in (1.0, 2.0, 3.0))
    y = transform("a * c + b", a=a, b=b, c=c)
    a.detach().zero_(), b.detach().zero_()
    function._as_named.cache_clear(), gc.collect()
    gpu.launched.clear()
    assert [each.tolist() for each in torch.autograd.grad(y.sum(), [a, b], retain_graph=True)] == [
        [3] * 4,
        [1] * 4,
    ]
    assert len(gpu.launched) == 1
    c.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@only_native
def test_it_can_be_differentiated_again_checkpointed_and_compiled(gpu):
    a, b = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3), ()))
    mask = torch.tensor([True, False, True])

    def layer(a, b):
        return transform("silu(a) * b * mask + a * a / s", mask=mask, a=a, s=2, b=b)

    assert "Transform" in layer(a, b).grad_fn.name()
    assert torch.autograd.gradcheck(layer, (a, b)) and torch.autograd.gradgradcheck(layer, (a, b))
    want = torch.autograd.grad(layer(a, b).sum(), a)[0]
    assert torch.equal(torch.autograd.grad(checkpoint(layer, a, b, use_reentrant=False).sum(), a)[0], want)
    loss = layer(a, b).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close(a.grad, want)
