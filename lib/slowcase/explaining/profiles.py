"""What one call of a contender does, as plain data: the evidence that the rules read."""

import json
import math
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch

from slowcase import accuracy, arrays, placement, timing
from slowcase.explaining.sightings import Sightings
from slowcase.inputs import Inputs
from slowcase.measurements import Machine

WAITS = ("Synchronize", "cudaFree", "cuMemFree", "hipFree")  # calls that make the host wait for the GPU


class Launches(TypedDict):
    """All of a call's launches of one kernel in one shape."""

    name: str
    count: int
    us: float
    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    code: dict[str, Any] | None


class Profile(TypedDict):
    kernels: list[Launches]  # longest first
    copies: dict[str, dict[str, float]]  # by direction: count, bytes and us
    waits: list[str]
    placement: str | None
    bytes: int  # of its inputs and outputs
    error: float | None  # the root mean square of its difference from the reference, relative
    epsilon: float | None  # of its coarsest output
    rounding: float | None  # what rounding allows, where there is no reference and `error` is from a rival


NOTHING = Profile(
    kernels=[], copies={}, waits=[], placement=None, bytes=0, error=None, epsilon=None, rounding=None
)


def _events(call: timing.Call) -> list[dict[str, Any]]:
    """The trace as a file holds it, which has the launch shapes that torch's objects leave out."""

    def fenced() -> None:
        torch.cuda._sleep(0)  # two markers keep the profiler's own calls out
        call()
        torch.cuda._sleep(0)

    profile = timing.profiled(fenced)
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := f"{folder}/trace.json")
        return list(json.loads(Path(path).read_bytes())["traceEvents"])


def from_trace(events: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A profile's kernels, copies and waits."""
    ordered = sorted((e for e in events if "correlation" in e.get("args", ())), key=_launch_number)
    markers = [_launch_number(event) for event in ordered if event["cat"] == "kernel"]
    kernels: dict[tuple[Any, ...], Launches] = {}
    copies: dict[str, dict[str, float]] = {}
    waits = []
    for event in (e for e in ordered if markers and markers[0] < _launch_number(e) < markers[-1]):
        facts, name = event["args"], event["name"]
        name = "kernel" if name == "Kernel" else name  # the profiler renames one that is called just that
        if event["cat"] == "kernel":
            blocks, threads = (math.prod(facts.get(key, [0])) for key in ("grid", "block"))
            first = Launches(
                name=timing.short_name(name),
                count=0,
                us=0.0,
                blocks=blocks,
                threads=threads,
                registers=facts.get("registers per thread", 0),
                shared_bytes=facts.get("shared memory", 0),
                code=None,
            )
            launches = kernels.setdefault(tuple(first.values()), first)
            launches["count"] += 1
            launches["us"] += event["dur"]
        elif event["cat"] == "gpu_memcpy":
            totals = copies.setdefault(
                name.removeprefix("Memcpy ").split()[0], {"count": 0, "bytes": 0, "us": 0}
            )
            for key, amount in (("count", 1), ("bytes", facts.get("bytes", 0)), ("us", event["dur"])):
                totals[key] += amount
        elif any(word in name for word in WAITS):
            waits.append(name)
    return {"kernels": sorted(kernels.values(), key=lambda k: -k["us"]), "copies": copies, "waits": waits}


def _launch_number(event: Mapping[str, Any]) -> int:
    return int(event["args"]["correlation"])


def _answer(returned: object, inputs: Inputs) -> list[torch.Tensor]:
    return [output.clone() for output in inputs.answer(returned, inputs.args)]


def _error(outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float | None:
    pairs = [
        (got.to(want.device), want)
        for got, want in zip(outputs, expected, strict=True)
        if accuracy.is_inexact(got)
    ]
    sizes = [(accuracy.typical_size(got - want), accuracy.typical_size(want)) for got, want in pairs]
    return max((difference / size for difference, size in sizes if size), default=None)


def gather(
    contenders: Sequence[Callable[..., Any]],
    inputs: Inputs,
    reference: Callable[..., Any] | None,
    card: Machine,
    cache: str,
) -> list[Profile]:
    """On the current device, if `card` is a GPU."""
    clock = timing.GpuClock(cache) if card.arch else timing.Clock()
    expected, profiles = _answer((reference or contenders[0])(*inputs.args), inputs), []
    inputs.reset()
    tolerances = (accuracy.Expected(t, inputs.tensors).relative_tolerance(t) for t in expected)
    rounding = None if reference else max(tolerances)
    for contender in contenders:

        def call(contender: Callable[..., Any] = contender) -> object:
            return contender(*inputs.args)

        inputs.reset()
        seen = Sightings(call)
        clock.synchronize()
        outputs = _answer(seen.returned, inputs)
        inputs.reset()
        clock.flush()
        traced = from_trace(_events(call) if card.arch else [])
        for launches in traced["kernels"][:3]:
            launches["code"] = seen.code(launches["name"], launches["registers"], str(card.arch))
        touched = [
            t for t in map(arrays.memory_of, seen.arrays.values()) if t.is_cuda and t.layout is torch.strided
        ]
        profiles.append(
            Profile(
                kernels=traced["kernels"],
                copies=traced["copies"],
                waits=traced["waits"],
                placement=placement.warning([t for t in inputs.tensors if t.is_cuda] + touched),
                bytes=sum(tensor.nbytes for tensor in (*inputs.tensors, *outputs)),
                error=_error(outputs, expected),
                epsilon=max(
                    (torch.finfo(t.dtype).eps for t in outputs if accuracy.is_inexact(t)), default=None
                ),
                rounding=rounding,
            )
        )
    return profiles


def limits() -> dict[str, int]:
    """What bounds the blocks on one SM of the current device."""
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return {
        "sms": card.multi_processor_count,
        "threads": card.max_threads_per_multi_processor,
        "registers": getattr(card, "regs_per_multiprocessor", 65536),
        "shared_bytes": getattr(card, "shared_memory_per_multiprocessor", 65536),
    }
