"""Convolutions: the layout that tensor cores want, and letting cuDNN time its algorithms."""

import torch

from slowcase.explaining import kinds
from slowcase.remedies.editing.draft import Draft
from slowcase.remedies.families import common
from slowcase.remedies.remedy import Remedy, Situation
from slowcase.tracing import work

TO_CHANNELS_LAST = "{}.to(memory_format=torch.channels_last)"
BENCHMARK = "torch.backends.cudnn.benchmark"


def _to_channels_last(situation: Situation) -> str:
    """Return a line for each model that has a convolution weight in another layout."""
    lines = []
    for name, model in situation.models.items():
        weights = [weight for weight in model.parameters() if weight.ndim == 4]
        if not all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights):
            lines.append(TO_CHANNELS_LAST.format(name))
    return "\n".join(lines)


def _convert_the_models(draft: Draft) -> None:
    for model in draft.inventory.models:
        if model.has_convolutions:
            draft.set_up_model(model, TO_CHANNELS_LAST.format(model.expression))


def _can_be_tuned(situation: Situation) -> bool:
    is_on = not situation.is_a_script and torch.backends.cudnn.benchmark
    return situation.on_gpu and work.CONVOLUTION in situation.families and not is_on


def _turn_tuning_on(draft: Draft) -> None:
    if not (draft.inventory.modes.get("cudnn.benchmark") or draft.inventory.modes.get("cudnn.deterministic")):
        draft.add_setup(f"{BENCHMARK} = True")


CHANNELS_LAST = Remedy(
    "channels-last",
    _to_channels_last,
    lambda situation: (
        work.CONVOLUTION in situation.families
        and (situation.is_a_script or bool(_to_channels_last(situation)))
    ),
    common.about(kinds.LAYOUT_CONVERSIONS, family=work.CONVOLUTION),
    order=common.SETTINGS,
    edit=_convert_the_models,
)
AUTOTUNE = Remedy(
    "cuDNN autotuning",
    f"{BENCHMARK} = True  # before the first step",
    _can_be_tuned,
    common.about(kinds.FAR_FROM_ITS_CEILING, family=work.CONVOLUTION),
    order=common.SETTINGS,
    edit=_turn_tuning_on,
)
