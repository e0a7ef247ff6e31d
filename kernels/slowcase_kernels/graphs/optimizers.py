"""Let an optimizer's step into a graph, while its learning rate goes on following a schedule."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from slowcase_kernels.common import torch_internals
from slowcase_kernels.graphs.host_state import HostState, Source

Group = dict[str, Any]
FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def _can_be_fused(group: Group) -> bool:
    return not group["differentiable"] and all(weight.is_floating_point() for weight in group["params"])


def _takes_a_tensor_rate(optimizer: torch.optim.Optimizer, group: Group) -> bool:
    """Say whether its step can read the learning rate from the GPU. SGD's does when it is fused."""
    return "capturable" in group or type(optimizer) is torch.optim.SGD


def make_capturable(optimizer: torch.optim.Optimizer) -> None:
    """Give it what `capturable=True` would have: that setting, and its counts of steps on the GPU."""
    for group in optimizer.param_groups:
        if group.get("capturable") is not False or not all(weight.is_cuda for weight in group["params"]):
            continue
        group["capturable"] = True
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            for key, value in state.items():
                if isinstance(value, torch.Tensor):
                    state[key] = value.to(weight.device)
    torch_internals.allow_uncaptured_steps(optimizer)


def watch_settings(optimizer: torch.optim.Optimizer, state: HostState) -> None:
    """Have `state` notice a change to any setting that a graph would hold still."""
    name = type(optimizer).__name__

    def settings() -> list[tuple[str, Any]]:
        return [
            (key, value)
            for group in optimizer.param_groups
            for key, value in group.items()
            if not (key == "lr" and isinstance(value, float) and _takes_a_tensor_rate(optimizer, group))
        ]

    state.add_source(
        Source(
            lambda: [value for _, value in settings()], lambda: [f"{name}'s {key}" for key, _ in settings()]
        )
    )

    def all_state() -> list[Any]:
        return [value for own in optimizer.state.values() for value in own.values()]

    state.add_source(Source(all_state, lambda: [f"{name}'s state"] * max(1, len(all_state()))))
    # One weight's state shows whether the optimizer counts its steps on the host.
    for own in list(optimizer.state.values())[:1]:
        state.add(f"{name}'s state", own)


class Rates:
    """The optimizers' learning rates as tensors, which a graph can read. The groups keep their floats."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], device: torch.device) -> None:
        self._groups = [
            group
            for optimizer in optimizers
            for group in optimizer.param_groups
            if isinstance(group.get("lr"), float) and _takes_a_tensor_rate(optimizer, group)
        ]
        fusable = [optimizer for optimizer in optimizers if type(optimizer) in FUSABLE]
        self._fusable = {id(group) for each in fusable for group in each.param_groups if _can_be_fused(group)}
        self._floats = [group["lr"] for group in self._groups]
        self._tensors = [torch.tensor(rate, dtype=torch.float32, device=device) for rate in self._floats]

    @contextmanager
    def in_the_groups(self) -> Iterator[None]:
        """Put the tensors in place of the floats, for a capture."""
        before = [dict(group) for group in self._groups]
        for group, tensor in zip(self._groups, self._tensors, strict=True):
            group["lr"] = tensor
            if (
                id(group) in self._fusable
            ):  # which SGD needs for such a rate, and which saves Adam a dozen kernels
                group.update(fused=True, foreach=False)
        try:
            yield
        finally:
            for group, settings in zip(self._groups, before, strict=True):
                group.update(settings)

    def follow_the_schedule(self) -> None:
        """Copy to the GPU each rate that has changed since the last call."""
        for number, group in enumerate(self._groups):
            if group["lr"] != self._floats[number]:
                self._floats[number] = group["lr"]
                self._tensors[number].fill_(group["lr"])
