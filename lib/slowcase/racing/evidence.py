"""Gather the evidence for explain(), from calls of its own."""

import ctypes
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from slowcase import timing
from slowcase.assembly.from_files import CLOSED_FILES
from slowcase.errors import TraceLost, UsageError
from slowcase.explaining import facts
from slowcase.gpu import ceilings, contention, injection, pointers, tracer
from slowcase.gpu.device import Device
from slowcase.model.kernels import Launches
from slowcase.model.measurements import Machine
from slowcase.model.step import TRANSFER
from slowcase.model.trace import Activity, Trace
from slowcase.racing import inspection
from slowcase.racing.checking import accuracy, precision, standard
from slowcase.racing.duplicates import DuplicateCounter
from slowcase.racing.kernel_finder import KernelFinder
from slowcase.racing.staging import arrays
from slowcase.racing.staging.answers import Answer
from slowcase.racing.staging.stage import Player, Stage

CPU_TRACES, MOST_CPU_TRACES = 3, 10


def _answer(stage: Stage, player: Player) -> Answer:
    stage.reset()
    return stage.answer(player, player.call(*stage.args)).copy()


def _error(answer: Answer, expected: Answer) -> float | None:
    wanted, sizes = expected.parts, []
    for label, got in answer.lined_up(expected).items():
        if accuracy.is_inexact(got) and (size := accuracy.root_mean_square(want := wanted[label])):
            sizes.append(accuracy.root_mean_square(got.to(want.device) - want) / size)
    return max(sizes, default=None)


def _rounding(expected: Answer, stage: Stage) -> float:
    """Between two right answers, if each element is a sum along the inputs' longest axis."""
    terms = max((max(tensor.shape, default=1) for tensor in stage.inputs.tensors), default=1)
    return float(standard.rounding(precision.coarsest(expected.parts.values()), terms))


def _traced(call: timing.Call, on_gpu: bool) -> Trace:
    with suppress(TraceLost):
        if on_gpu:
            return tracer.record_only(call)
        with tracer.recording(gpu=False, operators=True, shapes=True) as trace:
            call()
        return trace
    return Trace()


def _operators_ns(trace: Trace) -> float:
    return sum(operator.end - operator.start for operator in trace.operators) or math.inf  # if it was lost


def _until_undisturbed(traced: Callable[[], Trace]) -> Iterator[Trace]:
    """Yield a few traces, and on a busy machine more, until one was made without waiting for a core."""
    was_undisturbed = False
    for count in range(1, MOST_CPU_TRACES + 1):
        with contention.counting_pauses() as pauses:
            trace = traced()
        yield trace
        was_undisturbed |= not pauses.is_busy
        if count >= CPU_TRACES and was_undisturbed:
            return


def _inspected(call: timing.Call, reset: timing.Call, folder: Path) -> None:
    if torch.version.hip:
        raise UsageError("only NVIDIA's kernels can be inspected")
    library = ctypes.CDLL(str(injection.library()))
    reset()
    torch.cuda.synchronize()
    try:
        if status := library.slowcase_inspect(bytes(folder), CLOSED_FILES.encode()):
            raise UsageError(f"CUPTI gave error {status}, as when a profiler holds it")
        call()
        torch.cuda.synchronize()
    finally:
        library.slowcase_stop_inspecting()


def _duplicates(call: timing.Call, found: facts.Facts) -> dict[str, Any] | None:
    if not any(
        re.search("index|scatter|embedding|bincount|put", o["name"]) for o in found.get("operations", ())
    ):
        return None
    with (counter := DuplicateCounter()).watching():
        call()
    return counter.worst


def _facts(
    stage: Stage, player: Player, clock: timing.Clock, arch: str | None, expected: Answer | None
) -> facts.Facts:
    def call() -> object:
        return player.call(*stage.args)

    def traced() -> Trace:
        stage.reset()
        clock.flush()
        return _traced(call, bool(arch))

    def inspect(kernels: Sequence[tuple[Activity, Launches]]) -> None:
        rebuilds = partial(seen.rebuilds, arch=str(arch))
        inspection.look_inside(kernels, str(arch), partial(_inspected, call, stage.reset), rebuilds)
        for _, kernel in kernels[: inspection.MOST_INSPECTED]:
            kernel["code"] = kernel["code"] or seen.code(kernel["name"], kernel["registers"], str(arch))

    stage.reset()
    call()  # the race's last call may be long ago, and its compiled code gone
    stage.notice_changes()
    stage.reset()
    seen = KernelFinder(call)
    clock.synchronize()
    answer = stage.answer(player, seen.returned).copy() if expected else None
    # On a CPU, a pause of the process counts towards the operator that is running, so keep the shortest.
    trace = traced() if arch else min(_until_undisturbed(traced), key=_operators_ns)
    found = facts.from_trace(trace, inspect)
    stage.reset()
    found["duplicates"], found["compiler"] = _duplicates(call, found) if arch else None, seen.compiler
    touched = [t for array in seen.arrays.values() for t in arrays.parts(array) if t.is_cuda]
    found["placement"] = pointers.warning([t for t in stage.inputs.tensors if t.is_cuda] + touched)
    outputs, operands = (
        list(answer.parts.values()) if answer else [],
        [*stage.inputs.tensors, *stage.weights(player)],
    )
    found["bytes"] = sum(tensor.nbytes for tensor in operands + outputs)
    found["has_fp64_inputs"] = any(t.dtype in (torch.float64, torch.complex128) for t in operands)
    if answer and expected:
        found["error"], found["epsilon"] = _error(answer, expected), precision.coarsest(outputs) or None
    return found


def _ceilings(profiles: Sequence[facts.Facts]) -> dict[str, Any] | None:
    operations = [operation for profile in profiles for operation in profile.get("operations", ())]
    precisions, families = ({operation[key] for operation in operations} for key in ("precision", "family"))
    with suppress(torch.OutOfMemoryError):
        return asdict(ceilings.measure(True, precisions, TRANSFER in families)) if operations else None
    return None


def gather(
    players: Sequence[Player],
    stage: Stage,
    reference: Player | None,
    card: Machine,
    cache: str,
    checked: bool,
) -> dict[str, Any]:
    """On the current device, if `card` is a GPU."""
    clock = timing.GpuClock(Device(cache)) if card.arch else timing.Clock()
    expected = _answer(stage, reference or players[0]) if checked else None
    profiles = [_facts(stage, player, clock, card.arch, expected) for player in players]
    for profile in profiles:
        profile["rounding"] = _rounding(expected, stage) if expected and not reference else None
    if not card.arch:
        return {"profiles": profiles, "limits": {}}
    return {"profiles": profiles, "limits": _limits(), "ceilings": _ceilings(profiles)}


def _limits() -> dict[str, int]:
    """What bounds the blocks on one SM of the current device."""
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return {
        "sms": card.multi_processor_count,
        "threads": card.max_threads_per_multi_processor,
        "registers": getattr(card, "regs_per_multiprocessor", 65536),
        "shared_bytes": getattr(card, "shared_memory_per_multiprocessor", 65536),
        "mhz": getattr(card, "clock_rate", 0) // 1000,
        "capability": 10 * card.major + card.minor,
    }
