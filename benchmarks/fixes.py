"""The fixes in real programs: `python benchmarks/fixes.py RESULT.json [PART...] [MODEL...]`. Needs a GPU.

The parts are host, shapes, strided, linear, patch and compile. Each adds its rows to the file.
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
DEVICE, ROUNDS, LEAST_STRIDED_BYTES = "cuda", 9, 32_000_000
EXPRESSIONS = {"add": "a + b", "sub": "a - b", "mul": "a * b", "div": "a / b", "neg": "-a"}


def random(*shape: int, tracked: bool = False) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float16, device=DEVICE, requires_grad=tracked)


def in_turns(calls: Mapping[str, Call], repeats: int, waits: bool, rounds: int = ROUNDS) -> Row:
    """By a plain clock: each one's microseconds a call, and its time over the first's with a 95% interval."""
    samples: dict[str, list[int]] = {name: [] for name in calls}
    for turn in range(-1, rounds):  # the first warms up
        for name in list(calls)[:: 1 if turn % 2 else -1]:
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
    """Small calls in a loop, too few to fill the GPU's queue."""
    a, b = random(64, 64, tracked=tracked), random(64, 64, tracked=tracked)
    theirs, ours = {
        "cat": (lambda: torch.cat([a, b], 1), lambda: cat([a, b], 1)),
        "matmul": (lambda: torch.mm(a, b), lambda: matmul(a, b)),
        "transform": (lambda: torch.add(a, b), lambda: transform("a + b", a=a, b=b)),
    }[function]
    return in_turns({"torch": theirs, "ours": ours}, repeats=400, waits=False, rounds=5 * ROUNDS)


def host_in_fp32(size: int) -> Row:
    a = random(size, size).float()
    return in_turns(
        {"torch": partial(torch.mm, a, a), "ours": partial(matmul, a, a)}, repeats=50, waits=False
    )


def passed_on() -> Row:
    """What a small call pays for `patch`, against an operator that it leaves alone. It must run first."""
    a, b = random(64, 64), random(64, 64)
    calls = {
        "maximum": partial(torch.maximum, a, b),
        "add": partial(torch.add, a, b),
        "mm": partial(torch.mm, a, b),
    }
    measure = partial(in_turns, calls, repeats=400, waits=False, rounds=5 * ROUNDS)
    before = measure()
    with patch():
        return {"before": before, "patched": measure()}


def growing_cache() -> Row:
    """No length comes twice, or it would not be new."""

    def grower(join: Callable[..., torch.Tensor]) -> Call:
        cache, token = [random(1, 8, 128, 64)], random(1, 8, 1, 64)

        def grow() -> None:
            cache[0] = join([cache[0], token], 2)

        return grow

    return in_turns({"torch": grower(torch.cat), "ours": grower(cat)}, repeats=100, waits=True)


def _seconds_for_new_rows(product: Callable[..., Any], device: str, cache: str) -> float:
    os.environ["XDG_CACHE_HOME"] = cache
    weight = torch.randn(4096, 4096, dtype=torch.float16, device=device)
    tracer.synchronize()
    start = time.perf_counter()
    for rows in range(100, 2100, 20):
        product(weight[:rows], weight)
    tracer.synchronize()
    return time.perf_counter() - start


def new_rows() -> Row:
    """A hundred row counts, in a fresh process with nothing compiled."""
    seconds = {}
    for name, product in {"torch": torch.mm, "ours": matmul}.items():
        with tempfile.TemporaryDirectory() as cache, multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds[name] = pool.apply(_seconds_for_new_rows, (product, DEVICE, cache))
    return {"seconds": seconds}


class StridedCalls(OperatorWatcher):
    """Collects a step's large arithmetic, casts and copies that are not one flat pass in one type."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: dict[tuple[str, tuple[Form, ...], Form], None] = {}

    def saw(self, operator: Any, arguments: Any, result: Any) -> None:
        name, given = operator.overloadpacket.__name__.strip("_"), arguments[0]
        if name in ("copy", "to_copy", "clone"):
            expression, operands = "a", given[1:2] if name == "copy" else given[:1]
        elif name in EXPRESSIONS and all(isinstance(value, torch.Tensor) for value in given):
            expression, operands = EXPRESSIONS[name], given
        else:
            return
        forms, out = tuple(map(Form.of, operands)), Form.of(result)
        is_flat = set(forms) == {out} and result.untyped_storage().nbytes() == result.nbytes
        if result.is_floating_point() and result.nbytes >= LEAST_STRIDED_BYTES and not is_flat:
            self.found[expression, forms, out] = None


def like(form: Form) -> torch.Tensor:
    reach = 1 + sum((size - 1) * stride for size, stride in zip(form.shape, form.strides, strict=True))
    return (1 + torch.rand(reach, device=DEVICE)).to(form.dtype).as_strided(form.shape, form.strides)


def _distinct_bytes(form: Form) -> int:
    sizes = (size for size, stride in zip(form.shape, form.strides, strict=True) if stride)
    return torch.Size(sizes).numel() * form.dtype.itemsize


def _strided_race(expression: str, forms: tuple[Form, ...], result: Form) -> Row:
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
    step, watcher = PROGRAMS[model](), StridedCalls()
    with watcher.watching():
        step()
    del step
    return {"calls": list(itertools.starmap(_strided_race, watcher.found))}


def _layers(step: Call) -> list[tuple[int, int, int, bool]]:
    found = set()

    def note(module: torch.nn.Module, arguments: Any) -> None:
        if isinstance(module, torch.nn.Linear):
            rows = arguments[0].numel() // module.in_features
            found.add((rows, module.out_features, module.in_features, module.bias is not None))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        step()
    return sorted(found)


def linear_layers(model: str) -> Row:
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
    def call() -> Any:
        with patch() as active:
            result = step()
        taken.update(active.taken)
        return result

    return call


def whole_model(model: str, compiles: bool) -> Row:
    step, taken = PROGRAMS[model](), dict[str, int]()
    calls, once_s = {"eager": step, "patch": patched(step, taken)}, {}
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
    rounds = 5 * ROUNDS if model in models.HOST_BOUND else ROUNDS  # the host is noisier
    return in_turns(calls, repeats=2, waits=True, rounds=rounds) | {
        "first_four_calls_s": once_s,
        "taken_in_a_step": taken,
    }


def main(path: Path, *words: str) -> int:
    native.wait()
    named = [word for word in words if word in PROGRAMS]
    all_models, large = named or list(PROGRAMS), named or list(models.MODELS)
    small_calls = itertools.product(("cat", "matmul", "transform"), (False, True))
    every: dict[str, parts.Part] = {
        "host": {
            name + " with gradients" * tracked: partial(host, name, tracked) for name, tracked in small_calls
        }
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
