"""Remedies that need no edit of the step. Each is a few lines to paste, and those lines are what runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from slowcase.explaining.finding import Finding
from slowcase.model.step import Step
from slowcase.racing.staging.uses import Uses
from slowcase.tracing import work

Function = Callable[[], Any]
GRAPH, COMPILE, AUTOTUNE, CHANNELS_LAST = "CUDA graph", "torch.compile", "cuDNN autotuning", "channels-last"
TF32, AUTOCAST = "TF32", "bf16 autocast"
BACK_ENDS = {"cudnn": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION"}
BUILT_IN = (
    GRAPH,
    COMPILE,
    CHANNELS_LAST,
    AUTOTUNE,
    *(f"{name} attention" for name in BACK_ENDS),
    TF32,
    AUTOCAST,
)
ANOTHER_STEP = "another step"  # the group of the user's remedies that take the step's place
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
class Remedy:
    """A change to try. Its `lines` rebind the name `step`, or change a model or a setting."""

    name: str
    lines: str = ""
    wins: Callable[[Finding], bool] = lambda finding: False  # the findings that it addresses
    lowers_precision: bool = False
    group: str = ""  # of which a combination takes only one
    steps_taken: int = 0  # by the lines themselves
    wrap: Callable[[Function], Function] | None = None  # a user's own remedy has this in place of lines


def apply(parts: Sequence[Remedy], step: Function, models: dict[str, torch.nn.Module]) -> Function:
    """Run the remedies in order, as the user would after defining the step, and return the new step."""
    for part in parts:
        if part.wrap:
            step = part.wrap(step)
        else:
            variables: dict[str, Any] = {**models, "torch": torch, "step": step}
            exec(compile(part.lines, f"<{part.name}>", "exec"), variables)
            step = variables["step"]
    return step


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


def models_to_convert(uses: Uses) -> dict[str, torch.nn.Module]:
    """Return the models with convolution weights that are not channels-last, by the names to call them."""
    models: dict[str, torch.nn.Module] = {}
    for module in uses.modules:
        weights = [weight for weight in module.parameters() if weight.ndim == 4]
        if not all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights):
            name = uses.names[id(module)]
            is_a_variable = name.isidentifier() and name not in ("self", "step", type(module).__name__)
            if not is_a_variable or name in models:
                name = f"model_{len(models) + 1}" if "model" in models else "model"
            models[name] = module
    return models


def cuda_graph(device: int | None, warm_up: int) -> Remedy:
    """Return the remedy that replays the step as a graph. `device` is None for the current GPU."""
    lines = GRAPH_LINES.format(device="" if device is None else device, warm_up=warm_up)
    return Remedy(GRAPH, lines, _about("launch-bound", "host code"), steps_taken=warm_up)


def at_equal_precision(profile: Step, models: dict[str, torch.nn.Module], device: int | None) -> list[Remedy]:
    """List the remedies that apply to this step, in the order in which a combination runs them."""
    names = {operation.name for operation in profile.operations}
    families = {operation.family for operation in profile.operations}
    remedies = []
    if work.CONVOLUTION in families and models:
        lines = "\n".join(f"{name}.to(memory_format=torch.channels_last)" for name in models)
        remedies.append(Remedy(CHANNELS_LAST, lines, _about("layout conversions", family=work.CONVOLUTION)))
    if work.CONVOLUTION in families and profile.on_gpu and not torch.backends.cudnn.benchmark:
        lines = "torch.backends.cudnn.benchmark = True  # before the first step"
        remedies.append(Remedy(AUTOTUNE, lines, _about("far from its ceiling", family=work.CONVOLUTION)))
    remedies.append(Remedy(COMPILE, "step = torch.compile(step)", _compiling_wins))
    if not profile.on_gpu:
        return remedies
    for back_end, member in BACK_ENDS.items() if work.ATTENTION in families else ():
        if not any(f"_{back_end}_attention" in name for name in names):
            lines = f"step = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{member})(step)"
            wins = _about("far from its ceiling", family=work.ATTENTION)
            remedies.append(Remedy(f"{back_end} attention", lines, wins, group="attention"))
    return [*remedies, cuda_graph(device, warm_up=1)]


def less_precise(profile: Step) -> list[Remedy]:
    """List the remedies that would lower this step's precision."""
    remedies, wins = [], _about("tensor cores unused")
    precisions = {operation.precision for operation in profile.operations}
    if profile.on_gpu and "float32" in precisions:
        remedies.append(
            Remedy(TF32, 'torch.set_float32_matmul_precision("high")', wins, lowers_precision=True)
        )
    if precisions & {"float32", "tf32"}:
        lines = f'step = torch.autocast("{"cuda" if profile.on_gpu else "cpu"}", torch.bfloat16)(step)'
        remedies.append(Remedy(AUTOCAST, lines, wins, lowers_precision=True))
    return remedies
