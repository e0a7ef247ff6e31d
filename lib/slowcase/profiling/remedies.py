"""Remedies that need no edit of the source. Each wraps a step, and changes nothing between calls."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from slowcase.errors import UsageError
from slowcase.explaining.finding import Finding
from slowcase.explaining.steps import work
from slowcase.gpu import torch_internals
from slowcase.model.step import COMPILING, HOST_CODE, Step
from slowcase.racing.staging import reach

Function = Callable[[], Any]
GRAPH, COMPILE, AUTOTUNE = "CUDA graph", "torch.compile", "cuDNN autotuning"
BACK_ENDS = {"cudnn": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION"}
MOST_SKIPPED = 0.25  # of the step, in host code that a graph would not run


@dataclass(frozen=True)
class Remedy:
    name: str
    apply: Callable[[Function], Function]
    lines: str  # to paste
    wins: Callable[[Finding], bool] = lambda finding: False  # for the prediction
    lowers_precision: bool = False
    group: str = ""  # of which a combination takes only one


class Wrapped:
    """Holds the step where a race can find its model."""

    def __init__(self, step: Function, call: Callable[[Function], Any]) -> None:
        self.step, self.call = step, call

    def __call__(self) -> Any:
        return self.call(self.step)


def _within(context: Callable[[], AbstractContextManager[Any]]) -> Callable[[Function], Function]:
    def call(step: Function) -> Any:
        with context():
            return step()

    return partial(Wrapped, call=call)


@contextmanager
def _flag(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _tf32() -> Iterator[None]:
    with _flag(torch.backends.cuda.matmul, "fp32_precision", "tf32"):
        yield


@contextmanager
def _waits_refused() -> Iterator[None]:
    """By torch, before CUDA sees one: that would spoil the capture, and the random numbers' state with it."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _capture(step: Function) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph, current, side = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(current)
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
    try:
        with torch.cuda.graph(graph, stream=side), _waits_refused():
            return graph, step()
    except Exception as error:
        torch.cuda.set_stream(current)
        with (
            suppress(RuntimeError),
            warnings.catch_warnings(action="ignore"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            pass  # a capture that ends well takes the generator out of its capturing state
        raise error.__context__ or error from None


def _graphed(step: Function, profile: Step) -> Function:
    if (skipped := profile.idle_us(HOST_CODE, COMPILING) / profile.wall_us) > MOST_SKIPPED:
        raise UsageError(f"a graph would skip the step's host code, which is {skipped:.0%} of it")
    graph, output = _capture(step)

    def replay(_: Function) -> Any:
        graph.replay()
        return output

    return Wrapped(step, replay)


def _convolution_weights(step: Function) -> list[torch.Tensor]:
    return list(
        {id(p): p for module in reach.of(step).modules for p in module.parameters() if p.ndim == 4}.values()
    )


def _channels_last(step: Function, is_training: bool) -> Function:
    """The step needs the model as it is, so each call swaps the weights, at the remedy's own cost."""
    weights = _convolution_weights(step)
    originals = [weight.data for weight in weights]
    converted = [original.to(memory_format=torch.channels_last, copy=True) for original in originals]

    def call(step: Function) -> Any:
        if is_training:
            torch_internals.copy_each(converted, originals)
        for weight, data in zip(weights, converted, strict=True):
            weight.data = data
        try:
            return step()
        finally:
            for weight, data in zip(weights, originals, strict=True):
                weight.data = data
            if is_training:
                torch_internals.copy_each(originals, converted)

    return Wrapped(step, call)


class Tuner:
    """torch keeps cuDNN's choices, tuned or not, for each thread. So the tuned step has its own."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)

    def __call__(self, step: Function) -> Any:
        has_gradients, stream = torch.is_grad_enabled(), torch.cuda.current_stream()

        def tuned() -> Any:
            torch.cuda.set_stream(stream)
            with torch.set_grad_enabled(has_gradients), torch.autograd.set_multithreading_enabled(False):
                return step()

        with _flag(torch.backends.cudnn, "benchmark", True):
            return self._thread.submit(tuned).result()


def _compiled(step: Function) -> Function:
    compiled = torch.compile(step)
    return Wrapped(step, lambda _: compiled())


def _about(*kinds: str, family: str | None = None) -> Callable[[Finding], bool]:
    def wins(finding: Finding) -> bool:
        return finding.kind in kinds and (family is None or finding.operations[0].family == family)

    return wins


def _compiling_wins(finding: Finding) -> bool:
    if finding.kind == "far from its ceiling":
        return not finding.operations[0].flops
    if finding.kind in ("layout conversions", "uncoalesced access"):
        return True
    return finding.kind in ("memory-bound chains", "unfused attention", "lost alignment")


def that_apply(step: Function, profile: Step) -> list[Remedy]:
    """In the order in which a combination wraps them, from the inside."""
    names, families = {o.name for o in profile.operations}, {o.family for o in profile.operations}
    found = [Remedy(COMPILE, _compiled, "step = torch.compile(step)", _compiling_wins)]
    weights = _convolution_weights(step) if work.CONVOLUTION in families else []
    if not all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights):
        is_training = bool(reach.of(step).optimizers)
        lines, wins = (
            "model.to(memory_format=torch.channels_last)",
            _about("layout conversions", family=work.CONVOLUTION),
        )
        found.append(Remedy("channels-last", partial(_channels_last, is_training=is_training), lines, wins))
    if not profile.on_gpu:
        return found
    for back_end, member in BACK_ENDS.items() if work.ATTENTION in families else ():
        if not any(f"_{back_end}_attention" in name for name in names):
            lines = (
                f"with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{member}):\n    step()"
            )
            apply, wins = (
                _within(partial(sdpa_kernel, getattr(SDPBackend, member))),
                _about("far from its ceiling", family=work.ATTENTION),
            )
            found.append(Remedy(f"{back_end} attention", apply, lines, wins, group="attention"))
    lines = "graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph):\n    output = step()\n"
    lines += "graph.replay()  # in place of step(), after copying new inputs into the old tensors"
    found.append(
        Remedy(GRAPH, partial(_graphed, profile=profile), lines, _about("launch-bound", "host code"))
    )
    if work.CONVOLUTION in families and not torch.backends.cudnn.benchmark:
        wins = _about("far from its ceiling", family=work.CONVOLUTION)
        found.append(
            Remedy(
                AUTOTUNE, lambda step: Wrapped(step, Tuner()), "torch.backends.cudnn.benchmark = True", wins
            )
        )
    return found


def less_precise(profile: Step) -> list[Remedy]:
    found, wins = [], _about("tensor cores unused")
    precisions = {operation.precision for operation in profile.operations}
    if profile.on_gpu and "float32" in precisions:
        found.append(Remedy("TF32", _within(_tf32), 'torch.set_float32_matmul_precision("high")', wins, True))
    if precisions & {"float32", "tf32"}:
        device = "cuda" if profile.on_gpu else "cpu"
        lines = f'with torch.autocast("{device}", torch.bfloat16):\n    step()'
        found.append(
            Remedy(
                "bf16 autocast", _within(partial(torch.autocast, device, torch.bfloat16)), lines, wins, True
            )
        )
    return found
