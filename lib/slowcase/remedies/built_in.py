"""The remedies that come with slowcase. None needs an edit of the step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from slowcase.explaining import kinds
from slowcase.explaining.finding import Finding
from slowcase.remedies.remedy import Function, Remedy, Situation
from slowcase.tracing import work

# The orders in a combination. Other packages' remedies come at 0, unless they say otherwise.
ANOTHER_STEP, WRAPPERS, SETTINGS, COMPILERS, BACK_END_CHOICES, GRAPHS = -30, -20, -10, 10, 20, 30
BACK_ENDS = {"cudnn": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION"}
COMBINED_WARM_UP = 3  # steps before a graph is captured, since torch.compile may compile in the second too
GRAPH_LINES = """\
side = torch.cuda.Stream({device})
side.wait_stream(torch.cuda.current_stream({device}))
with torch.cuda.stream(side):
    for _ in range({warm_up}):  # real steps, so that the capture holds no set-up
        step()
side.synchronize()
graph, captured_step = torch.cuda.CUDAGraph(), step
with torch.cuda.graph(graph, stream=side):
    output = captured_step()

def step():  # Python's values stay as they were captured: copy new inputs into the old tensors
    graph.replay()
    return output"""


@dataclass(frozen=True)
class Wrapper(Remedy):
    """A user's own remedy, given as a function that makes a step of the step. It has no lines."""

    wrap: Callable[[Function], Function] = lambda step: step

    def applied(self, step: Function, models: Mapping[str, Any]) -> Function:
        return self.wrap(step)


class Graph(Remedy):
    """Replays the step as a CUDA graph. It is refused where that is unsafe, and joins every combination."""

    def written_for(self, situation: Situation) -> Remedy:
        warm_up = COMBINED_WARM_UP if situation.is_combined else 1
        device = "" if situation.device is None else situation.device
        return replace(self, lines=GRAPH_LINES.format(device=device, warm_up=warm_up), steps_taken=warm_up)


def apply(parts: Sequence[Remedy], step: Function, models: Mapping[str, Any]) -> Function:
    """Apply the remedies in order, and return the new step."""
    for part in parts:
        step = part.applied(step, models)
    return step


def _about(*addressed: str, family: str | None = None) -> Callable[[Finding], bool]:
    def addresses(finding: Finding) -> bool:
        return finding.kind in addressed and (family is None or finding.operations[0].family == family)

    return addresses


def _compiling_addresses(finding: Finding) -> bool:
    if finding.kind == kinds.FAR_FROM_ITS_CEILING:
        return not finding.operations[0].flops
    fused = (kinds.MEMORY_BOUND_CHAINS, kinds.UNFUSED_ATTENTION)
    rewritten = (kinds.LAYOUT_CONVERSIONS, kinds.UNCOALESCED_ACCESS, kinds.LOST_ALIGNMENT)
    return finding.kind in (*fused, *rewritten) and not finding.kernel


def _to_channels_last(situation: Situation) -> str:
    """Return a line for each model that has a convolution weight in another layout."""
    lines = []
    for name, model in situation.models.items():
        weights = [weight for weight in model.parameters() if weight.ndim == 4]
        if not all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights):
            lines.append(f"{name}.to(memory_format=torch.channels_last)")
    return "\n".join(lines)


def _can_be_tuned(situation: Situation) -> bool:
    return situation.on_gpu and work.CONVOLUTION in situation.families and not torch.backends.cudnn.benchmark


def _attention(back_end: str) -> Remedy:
    def applies(situation: Situation) -> bool:
        is_in_use = any(f"_{back_end}_attention" in name for name in situation.operators)
        return situation.on_gpu and work.ATTENTION in situation.families and not is_in_use

    return Remedy(
        f"{back_end} attention",
        f"step = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{BACK_ENDS[back_end]})(step)",
        applies,
        _about(kinds.FAR_FROM_ITS_CEILING, family=work.ATTENTION),
        group="attention",
        order=BACK_END_CHOICES,
    )


CHANNELS_LAST = Remedy(
    "channels-last",
    _to_channels_last,
    lambda situation: work.CONVOLUTION in situation.families and bool(_to_channels_last(situation)),
    _about(kinds.LAYOUT_CONVERSIONS, family=work.CONVOLUTION),
    order=SETTINGS,
)
AUTOTUNE = Remedy(
    "cuDNN autotuning",
    "torch.backends.cudnn.benchmark = True  # before the first step",
    _can_be_tuned,
    _about(kinds.FAR_FROM_ITS_CEILING, family=work.CONVOLUTION),
    order=SETTINGS,
)
COMPILE = Remedy(
    "torch.compile", "step = torch.compile(step)", addresses=_compiling_addresses, order=COMPILERS
)
GRAPH = Graph(
    "CUDA graph",
    applies=lambda situation: situation.on_gpu,
    addresses=_about(kinds.LAUNCH_BOUND, kinds.HOST_CODE),
    order=GRAPHS,
)
TF32 = Remedy(
    "TF32",
    'torch.set_float32_matmul_precision("high")',
    lambda situation: situation.on_gpu and "float32" in situation.precisions,
    _about(kinds.TENSOR_CORES_UNUSED),
    lowers_precision=True,
)
AUTOCAST = Remedy(
    "bf16 autocast",
    lambda situation: (
        f'step = torch.autocast("{"cuda" if situation.on_gpu else "cpu"}", torch.bfloat16)(step)'
    ),
    lambda situation: bool(situation.precisions & {"float32", "tf32"}),
    _about(kinds.TENSOR_CORES_UNUSED),
    lowers_precision=True,
)
BUILT_IN = (CHANNELS_LAST, AUTOTUNE, COMPILE, *map(_attention, BACK_ENDS), GRAPH, TF32, AUTOCAST)
