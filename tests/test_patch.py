"""`patch` against unpatched torch, on an emulated GPU."""

import os
import random
import subprocess
import sys
import threading

import cat_cases
import pytest
import torch
import transform_cases
from torch import nn

from slowcase_kernels import patch, patching
from slowcase_kernels.common import native

pytestmark = pytest.mark.slow
emulated = pytest.mark.parametrize("gpu", ["native"], indirect=True)
FLOATS = list(patching.FLOATS)


def outcome(call):
    try:
        return call()
    except (RuntimeError, IndexError) as error:
        return type(error), str(error).partition("\n")[0]


def same(got, want):
    if not torch.is_tensor(want):
        return got == want
    return cat_cases.same_bits(got, want) and got.stride() == want.stride()


def agree(call):
    """Twice, since the first call of a kind is torch's own."""
    want = outcome(call)
    with patch() as patched:
        assert same(outcome(call), want) and same(outcome(call), want)
    return patched.taken


@emulated
def test_arithmetic_and_copies_give_torchs_bits_strides_and_errors(gpu):
    taken = set()
    for seed in range(90):
        (a, b), rng = transform_cases.case(seed, dtypes=FLOATS), random.Random(seed)
        b = b.to(a.dtype) if not (a.ndim and b.ndim) else b  # a CPU rounds those elsewhere than a GPU
        name, kind = rng.choice(["add", "sub", "mul", "div"]), rng.choice(transform_cases.KINDS)

        def like(tensor, seed=seed, kind=kind):
            return transform_cases.tensor(random.Random(seed), tensor.shape, tensor.dtype, "cpu", kind).copy_(
                tensor
            )

        forms = [
            lambda a=a, b=b, name=name: getattr(torch, name)(a, b),
            lambda a=a, b=b, name=name: getattr(like(a), name + "_")(b),
            lambda a=a, b=b, name=name: getattr(torch, name)(a, b, out=like(a + b)),
            lambda a=a, b=b: like(a).copy_(b),
            lambda a=a, b=b: (-a).to(b.dtype).contiguous(),
            lambda a=a: a * 0.25 - 3,
        ]
        taken |= agree(forms[seed % len(forms)]).keys()
    assert taken == {"add", "sub", "mul", "div", "neg", "copy"}


@emulated
def test_cat_and_stack(gpu):
    for seed in range(60):
        tensors, dim = cat_cases.case(seed)
        agree(lambda tensors=tensors, dim=dim: torch.cat(tensors, dim))
    x, out = torch.randn(30, 5), torch.empty(30, 10)
    assert agree(lambda: torch.stack([x, x], -1)) == {"cat": 1}
    assert agree(lambda: torch.cat([x, x], 1, out=out).clone()) == {"cat": 1}


@emulated
def test_what_is_not_ours_to_take(gpu):
    x, row = torch.randn(32, 32), torch.randn(32)
    for call in [
        lambda: x + x,  # torch is as fast
        lambda: x[:2, :2] + row[:2],
        lambda: torch.add(x, row, alpha=2),
        lambda: torch.div(x, row, rounding_mode="floor"),
        lambda: x.T * 2**40 + x.double(),
        lambda: torch.add(x, row, out=torch.empty(0)),
        lambda: torch.cat([x, x.half()]),
        lambda: torch.cat([x, row]),
        lambda: x + row[:5],
        lambda: (y := x.clone()).add_(y[0]),
        lambda: (y := x.clone()).copy_(y.T),
        lambda: row.clone().expand(32, 32).add_(x),
        lambda: (x.cfloat().conj() * row).resolve_conj().real.sum(),
        lambda: x.half() @ x.half(),
        lambda: torch.full((32, 32), 7, dtype=torch.uint8).view(torch.bool).T.contiguous(),
    ]:
        assert agree(call).keys() <= {"copy"}
    assert not any(name.startswith(("cat", "matmul")) for name in gpu.launched)


@emulated
def test_odd_matmuls_are_taken_backwards_too_unless_they_are_to_be_left_alone(gpu):
    layer, x = nn.Linear(32, 67, dtype=torch.float16), torch.randint(3, (2, 16, 32)).half().requires_grad_()
    for parameter in layer.parameters():
        parameter.data.random_(-2, 3)

    def step():
        y = layer(x)
        return torch.cat(
            [t.flatten() for t in (y, *torch.autograd.grad(y, [x, *layer.parameters()], y.sign()))]
        )

    assert agree(step).items() >= {"addmm": 2, "mm": 4}.items()
    with patch(products=False) as patched:
        step()
    torch.use_deterministic_algorithms(True)
    try:
        assert not {"mm", "addmm"} & {*agree(step), *patched.taken}
    finally:
        torch.use_deterministic_algorithms(False)


@emulated
def test_a_matmul_is_ours_in_every_call_from_the_first(gpu):
    weight, bias = torch.ones(200, 61).half(), torch.ones(61).half()
    inputs = [torch.ones(rows, 200).half() for rows in range(16, 24)]
    with patch() as patched:
        for x in inputs * 2:
            assert (x @ weight).min() == 200 and torch.addmm(bias, x, weight).max() == 201
    assert (patched.taken["mm"], patched.taken["addmm"]) == (16, 16)


@emulated
def test_matmuls_that_do_not_fit_together_raise_torchs_errors(gpu):
    x, weight = torch.ones(32, 200).half(), torch.ones(200, 61).half()
    for call in [
        lambda: torch.mm(x, weight[1:]),
        lambda: torch.mm(x, weight[None]),
        lambda: torch.mm(x, weight[:, 0]),
        lambda: torch.mm(x, weight.bfloat16()),
        lambda: torch.mm(x, weight, out=torch.empty(32, 61)),
        lambda: torch.addmm(weight[0, 1:], x, weight),
        lambda: torch.addmm(weight[:32], x, weight),
        lambda: torch.mm(x, weight, out=torch.empty(0).half()),
    ]:
        assert agree(call).keys() <= {"copy"}


@emulated
def test_it_nests_is_undone_and_reaches_other_threads_and_compiled_code(gpu):
    x, row = torch.randn(20, 9), torch.randn(9)
    outer = patch()
    x + row
    with patch() as inner:
        (thread := threading.Thread(target=lambda: x + row)).start()
        thread.join()
    assert torch.equal(torch.compile(torch.add, backend="aot_eager", dynamic=True)(x, row), x.T.T + row)
    outer.undo(), outer.undo()
    x + row
    assert (inner.taken, outer.taken) == ({"add": 1}, {"add": 3})


@emulated
def test_planning_is_not_compiled_and_leaves_autocasts_cache_alone(gpu, monkeypatch):
    seen, plan = [], patching._elementwise
    monkeypatch.setattr(
        patching, "_elementwise", lambda *call: seen.append(torch.compiler.is_compiling()) or plan(*call)
    )
    monkeypatch.setattr(torch, "clear_autocast_cache", lambda: seen.append("its lock may be held"))
    eager_add = torch.compiler.disable(torch.add, recursive=False)
    with patch():
        torch.compile(lambda x: eager_add(x, x[0]), backend="eager")(torch.ones(23, 9))
    assert seen == [False]


@emulated
def test_a_failure_to_plan_is_a_warning(gpu, monkeypatch):
    monkeypatch.setattr(patching, "_elementwise", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="leaves a call to torch: division by zero"):
        assert agree(lambda: torch.ones(21, 9) + torch.ones(9)) == {}


def test_with_no_gpu_or_no_compiler_it_changes_nothing(monkeypatch):
    monkeypatch.setattr(native, "is_wanted", lambda: False)
    assert agree(lambda: torch.ones(3) + 1) == {}
    script = (
        "from slowcase_kernels import patching\n"
        "patching.native.is_wanted = lambda: True; print(patching.patch().taken)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"CXX": "none"}, capture_output=True, text=True
    )
    assert (done.stdout, "patch() changes nothing" in done.stderr) == ("{}\n", True)
