"""Measure the fixes in real programs: `python benchmarks/fixes.py RESULT.json [PART...] [MODEL...]`.

Needs a GPU. The parts are host, shapes, strided, linear, patch and compile. Each adds its rows to the file.
The last takes minutes.
"""

import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import models
import parts
import torch
from parts import Row
from torch.nn import functional

import slowcase as sc
from slowcase.gpu import tracer
from slowcase.gpu.torch_internals import OperatorWatcher
from slowcase.model import stats
from slowcase_kernels import cat, linear, matmul, patch, transform
from slowcase_kernels.common import native
from slowcase_kernels.common.plans import Form

Call = Callable[[], Any]
PROGRAMS = models.MODELS | models.HOST_BOUND
DEVICE = "cuda"
ROUNDS = 9
HOST_ROUNDS = 5 * ROUNDS  # the host is noisier
LEAST_STRIDED_BYTES = 32_000_000
EXPRESSIONS = {"add": "a + b", "sub": "a - b", "mul": "a * b", "div": "a / b", "neg": "-a"}


def random(*shape: int, tracked: bool = False) -> torch.Tensor:
    """Return a random fp16 tensor. If it is `tracked`, it requires a gradient."""
    return torch.randn(shape, dtype=torch.float16, device=DEVICE, requires_grad=tracked)


def in_turns(calls: Mapping[str, Call], repeats: int, waits: bool, rounds: int = ROUNDS) -> Row:
    """Time the calls in turns by a plain clock, which `waits` for the GPU or does not.

    Return each one's microseconds a call, and its time over the first's with a 95% interval.
    """
    samples: dict[str, list[int]] = {name: [] for name in calls}
    for turn in range(-1, rounds):  # the first warms up
        order = list(calls) if turn % 2 else list(calls)[::-1]
        for name in order:
            tracer.synchronize()
            start = time.perf_counter_ns()
            for _ in range(repeats):
                calls[name]()
            if waits:
                tracer.synchronize()
            samples[name].append(time.perf_counter_ns() - start)
    first = samples[next(iter(calls))][1:]
    return {
        name: {
            "us": statistics.median(ns[1:]) / repeats / 1e3,
            "time_ratio": stats.paired_ratio(ns[1:], first),
        }
        for name, ns in samples.items()
    }


def host(function: str, tracked: bool) -> Row:
    """Time small calls of torch's function and of ours, in a loop too short to fill the GPU's queue."""
    a, b = random(64, 64, tracked=tracked), random(64, 64, tracked=tracked)
    theirs, ours = {
        "cat": (lambda: torch.cat([a, b], 1), lambda: cat([a, b], 1)),
        "matmul": (lambda: torch.mm(a, b), lambda: matmul(a, b)),
        "transform": (lambda: torch.add(a, b), lambda: transform("a + b", a=a, b=b)),
    }[function]
    return in_turns({"torch": theirs, "ours": ours}, repeats=400, waits=False, rounds=HOST_ROUNDS)


def host_in_fp32(size: int) -> Row:
    """Time how long the host takes to queue an fp32 matmul, torch's and ours."""
    a = random(size, size).float()
    return in_turns(
        {"torch": partial(torch.mm, a, a), "ours": partial(matmul, a, a)}, repeats=50, waits=False
    )


def passed_on() -> Row:
    """Measure what a small call pays for `patch`, against an operator that it leaves alone.

    This must run before anything else is patched.
    """
    a, b = random(64, 64), random(64, 64)
    calls = {
        "maximum": partial(torch.maximum, a, b),
        "add": partial(torch.add, a, b),
        "mm": partial(torch.mm, a, b),
    }
    measure = partial(in_turns, calls, repeats=400, waits=False, rounds=HOST_ROUNDS)
    before = measure()
    with patch():
        return {"before": before, "patched": measure()}


def growing_cache() -> Row:
    """Time joins that add a token to a cache. No length comes twice, or it would not be new."""

    def grower(join: Callable[..., torch.Tensor]) -> Call:
        cache = [random(1, 8, 128, 64)]
        token = random(1, 8, 1, 64)

        def grow() -> None:
            cache[0] = join([cache[0], token], 2)

        return grow

    return in_turns({"torch": grower(torch.cat), "ours": grower(cat)}, repeats=100, waits=True)


def _seconds_for_new_rows(multiply: Callable[..., Any], device: str, cache: str) -> float:
    os.environ["XDG_CACHE_HOME"] = cache
    weight = torch.randn(4096, 4096, dtype=torch.float16, device=device)
    tracer.synchronize()
    start = time.perf_counter()
    for rows in range(100, 2100, 20):
        multiply(weight[:rows], weight)
    tracer.synchronize()
    return time.perf_counter() - start


def new_rows() -> Row:
    """Time matmuls with a hundred row counts, in a fresh process with nothing compiled."""
    seconds = {}
    for name, multiply in {"torch": torch.mm, "ours": matmul}.items():
        with tempfile.TemporaryDirectory() as cache, multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds[name] = pool.apply(_seconds_for_new_rows, (multiply, DEVICE, cache))
    return {"seconds": seconds}


class StridedCalls(OperatorWatcher):
    """A collector of large arithmetic, casts and copies that are not one flat pass in one type."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: dict[tuple[str, tuple[Form, ...], Form], None] = {}

    def saw(self, operator: Any, arguments: Any, result: Any) -> None:
        """Keep the call's expression and the forms of its tensors, if it is such a call."""
        name = operator.overloadpacket.__name__.strip("_")
        given = arguments[0]
        if name in ("copy", "to_copy", "clone"):
            expression = "a"
            operands = given[1:2] if name == "copy" else given[:1]
        elif name in EXPRESSIONS and all(isinstance(value, torch.Tensor) for value in given):
            expression = EXPRESSIONS[name]
            operands = given
        else:
            return
        forms = tuple(map(Form.of, operands))
        out = Form.of(result)
        is_flat = set(forms) == {out} and result.untyped_storage().nbytes() == result.nbytes
        if result.is_floating_point() and result.nbytes >= LEAST_STRIDED_BYTES and not is_flat:
            self.calls[expression, forms, out] = None


def like(form: Form) -> torch.Tensor:
    """Return a tensor of this form, with random values between 1 and 2."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(form.shape, form.strides, strict=True))
    return (1 + torch.rand(reach, device=DEVICE)).to(form.dtype).as_strided(form.shape, form.strides)


def _distinct_bytes(form: Form) -> int:
    sizes = (size for size, stride in zip(form.shape, form.strides, strict=True) if stride)
    return torch.Size(sizes).numel() * form.dtype.itemsize


def _strided_race(expression: str, forms: tuple[Form, ...], result: Form) -> Row:
    """Race torch against `transform` on one call, and return each one's share of a copy's speed."""
    name = next((name for name, text in EXPRESSIONS.items() if text == expression), None)
    moved = sum(map(_distinct_bytes, (*forms, result)))
    contenders = {
        "torch": lambda out, *operands: (
            getattr(torch, name)(*operands, out=out) if name else out.copy_(*operands)
        ),
        "ours": lambda out, *operands: transform(expression, out, **dict(zip("ab", operands, strict=False))),
    }
    raced = sc.race(contenders, lambda: tuple(map(like, (result, *forms))), inplace=[0], budget=0.02)
    copies = {"clone": torch.clone, "transform": lambda flat: transform("x", x=flat)}
    copy_us = sc.race(copies, lambda: random(moved // 4), budget=0.02).table.time_us.min()
    shares = (copy_us / raced.table.set_index("contender").time_us).to_dict()
    return {"call": f"{expression} of {[(*form.shape,) for form in forms]}", "share_of_copy": shares}


def strided(model: str) -> Row:
    """Race each of the large strided calls in a step of the model."""
    step = PROGRAMS[model]()
    watcher = StridedCalls()
    with watcher.watching():
        step()
    del step
    return {"calls": list(itertools.starmap(_strided_race, watcher.calls))}


def _layers(step: Call) -> list[tuple[int, int, int, bool]]:
    """Return the m, n and k of each linear layer that the step runs, and whether it has a bias."""
    layers = set()

    def note(module: torch.nn.Module, arguments: Any) -> None:
        if isinstance(module, torch.nn.Linear):
            rows = arguments[0].numel() // module.in_features
            layers.add((rows, module.out_features, module.in_features, module.bias is not None))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        step()
    return sorted(layers)


def linear_layers(model: str) -> Row:
    """Race `linear` against torch's, at the sizes of each of the model's linear layers."""
    cases = [dict(zip(("m", "n", "k", "bias"), layer, strict=True)) for layer in _layers(PROGRAMS[model]())]
    if not cases:
        return {}
    raced = sc.race(
        {"torch": functional.linear, "ours": linear},
        lambda m, n, k, bias: (random(m, k), random(n, k), random(n) if bias else None),
        cases,
        budget=0.02,
    )
    layers = raced.speedups("ours", "torch").ratio
    return {"layers": layers.set_axis(map(str, layers.index)).to_dict()}


def patched(step: Call, taken: dict[str, int]) -> Call:
    """Return a function that runs the step under `patch()`, and writes what that took over into `taken`."""

    def call() -> Any:
        with patch() as active:
            result = step()
        taken.update(active.taken)
        return result

    return call


def whole_model(model: str, compiles: bool) -> Row:
    """Time a step of the model eagerly and patched, and also under torch.compile if it `compiles`."""
    step = PROGRAMS[model]()
    taken = dict[str, int]()
    calls = {"eager": step, "patch": patched(step, taken)}
    once_s = {}
    if compiles:
        torch.compiler.reset()
        calls["torch.compile"] = torch.compile(step)
        calls["both"] = patched(calls["torch.compile"], {})
    for name, call in calls.items():
        start = time.perf_counter()
        for _ in range(4):  # patch leaves the first calls of each kind to torch
            call()
        tracer.synchronize()
        once_s[name] = time.perf_counter() - start
    rounds = HOST_ROUNDS if model in models.HOST_BOUND else ROUNDS
    return in_turns(calls, repeats=2, waits=True, rounds=rounds) | {
        "first_four_calls_s": once_s,
        "taken_in_a_step": taken,
    }


def main(path: Path, *words: str) -> int:
    """Run the parts and the models that `words` names, or all, and return the exit status."""
    native.wait()
    named = [word for word in words if word in PROGRAMS]
    all_models = named or list(PROGRAMS)
    large = named or list(models.MODELS)
    small_calls = {}
    for name in ("cat", "matmul", "transform"):
        small_calls[name] = partial(host, name, tracked=False)
        small_calls[f"{name} with gradients"] = partial(host, name, tracked=True)
    every: dict[str, parts.Part] = {
        "host": small_calls
        | {f"matmul in fp32 at {size}": partial(host_in_fp32, size) for size in (64, 2048)}
        | {"passed on by patch": passed_on},
        "shapes": {"growing cache": growing_cache, "new row counts": new_rows},
        "strided": {model: partial(strided, model) for model in large},
        "linear": {model: partial(linear_layers, model) for model in large},
        "patch": {model: partial(whole_model, model, compiles=False) for model in all_models},
        "compile": {model: partial(whole_model, model, compiles=True) for model in large},
    }
    return parts.run(path, every, words)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]) if len(sys.argv) > 1 else __doc__)
