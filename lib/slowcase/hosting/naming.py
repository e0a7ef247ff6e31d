"""Find the words by which the user's source can name a running model, and describe the model."""

from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from slowcase.hosting import frames
from slowcase.hosting.inventory import Model

LEAST_IN_BLOCKS = 0.25  # of a model's weights, for its repeated blocks to stand for it


def _as_source(path: str) -> str:
    """Turn a path of named_modules, such as "layers.0", into source: ".layers[0]"."""

    def access(key: str) -> str:
        if key.isdecimal():
            return f"[{key}]"
        return f".{key}" if key.isidentifier() else f"[{key!r}]"

    return "".join(access(key) for key in path.split(".") if key)


def _named_modules(variables: Mapping[str, Any]) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules in variables, and then those that are attributes or items of one."""
    for name, value in variables.items():
        if isinstance(value, nn.Module):
            yield name, value
    for name, value in variables.items():
        if type(value) is dict:
            parts = {f"{name}[{key!r}]": item for key, item in value.items() if isinstance(key, str)}
        else:
            is_an_object = hasattr(type(value), "__weakref__") and not isinstance(value, type | type(torch))
            attributes = getattr(value, "__dict__", {}) if is_an_object else {}
            parts = {f"{name}.{key}": item for key, item in attributes.items() if not key.startswith("_")}
        yield from ((words, part) for words, part in parts.items() if isinstance(part, nn.Module))


def expression_for(model: nn.Module, frame: FrameType) -> str | None:
    """Return the shortest expression that names the model in that frame, if there is one."""
    expressions = [
        words + _as_source(path)
        for words, holder in _named_modules(dict(frame.f_locals))
        for path, module in holder.named_modules()
        if module is model
    ]
    return min(expressions, key=len, default=None)


def _weight_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _repeated_blocks(model: nn.Module) -> str:
    """Return the attributes that lead to its largest list of blocks of one class, if that is much of it."""
    lists = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
        and len(module) > 1
        and len({type(block) for block in module}) == 1
        and next(module[0].children(), None) is not None
        and not type(module[0]).__module__.startswith("torch.")  # for which compile() does nothing
    }
    largest = max(lists, key=lambda path: _weight_count(lists[path]), default="")
    if not largest or _weight_count(lists[largest]) < LEAST_IN_BLOCKS * _weight_count(model):
        return ""
    return _as_source(largest)


def described(
    model: nn.Module, expression: str, frame_place: Sequence[Any], is_assigned_there: bool
) -> Model:
    """Return the inventory's entry for a model that has this name at `frame_place`, a path and a line."""
    kernels = [weight for weight in model.parameters() if weight.ndim == 4]
    path, line = frame_place
    return Model(
        expression,
        path,
        line,
        is_assigned_there,
        frames.classes_of(model),
        has_convolutions=not all(
            weight.is_contiguous(memory_format=torch.channels_last) for weight in kernels
        ),
        blocks=_repeated_blocks(model),
    )
