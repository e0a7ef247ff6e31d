"""Lower precision: TF32, and bf16 under autocast. These change the answers, and so are never the default."""

import ast
from collections.abc import Iterator, Sequence

from slowcase.explaining import kinds
from slowcase.remedies.editing import liveness
from slowcase.remedies.editing.draft import Draft
from slowcase.remedies.editing.statements import Statements
from slowcase.remedies.families import common
from slowcase.remedies.remedy import Remedy, Situation

ALLOWING_TF32 = 'torch.set_float32_matmul_precision("high")'


def _autocast(on_gpu: bool) -> str:
    return f'torch.autocast("{"cuda" if on_gpu else "cpu"}", torch.bfloat16)'


def _forward_passes(file: Statements, block: Sequence[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """Yield each run of statements from a model's call to the loss. The backward pass stays outside."""
    run: list[ast.stmt] = []
    for statement in block:
        lines = file.lines_of(statement)
        is_forward = not file.holds_the_steps(statement) and not any(
            line.runs_backward or line.steps for line in lines
        )
        is_simple = not liveness.blocks_of(statement) and file.source.has_own_lines(statement)
        if (
            is_forward
            and is_simple
            and any(line.calls_a_model or (run and line.builds_gradients) for line in lines)
        ):
            run.append(statement)
            continue
        if run:
            yield run
        run = []
        for inner in liveness.blocks_of(statement):
            yield from _forward_passes(file, inner)
    if run:
        yield run


def _add_autocast(draft: Draft) -> None:
    inventory = draft.inventory
    frameworks = inventory.making(common.TRAINING_ARGUMENTS, *common.LIGHTNING_TRAINERS)
    for call in frameworks:
        if common.TRAINING_ARGUMENTS not in call.made:
            draft.set_keyword(call.site, "precision", '"bf16-mixed"')
        elif not (call.settings["bf16"] or call.settings["fp16"]):
            draft.set_keyword(call.site, "bf16", "True")
    wrapped: set[tuple[str, int]] = set()
    paths = [] if frameworks else dict.fromkeys(line.path for line in inventory.lines)
    files = [Statements(path, draft.sources[path], inventory) for path in paths]
    runs = [(file, run) for file in files for run in _forward_passes(file, file.source.tree.body)]
    for file, run in runs:
        wrapped |= {(line.path, line.number) for line in file.lines_of(*run)}
    for file, run in runs:
        if not any(line.caller in wrapped for line in file.lines_of(*run)):  # or its caller covers it
            draft.wrap(file.path, run[0], run[-1], f"with {_autocast(inventory.on_gpu)}:")


def _has_fp32_matmuls(situation: Situation) -> bool:
    return bool(situation.precisions & {"float32", "tf32"})


TF32 = Remedy(
    "TF32",
    ALLOWING_TF32,
    lambda situation: situation.on_gpu and "float32" in situation.precisions,
    common.about(kinds.TENSOR_CORES_UNUSED),
    lowers_precision=True,
    setup=ALLOWING_TF32,
)
AUTOCAST = Remedy(
    "bf16 autocast",
    lambda situation: f"step = {_autocast(situation.on_gpu)}(step)",
    _has_fp32_matmuls,
    common.about(kinds.TENSOR_CORES_UNUSED),
    lowers_precision=True,
    edit=_add_autocast,
)
