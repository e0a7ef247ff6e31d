"""The objects with state that a function uses."""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Uses:
    """What one function was seen to use, in the order of first use."""

    modules: list[torch.nn.Module] = field(default_factory=list)  # without those inside an earlier one
    optimizers: list[Any] = field(default_factory=list)  # and their schedulers and scalers
    generators: list[Any] = field(default_factory=list)  # of random numbers
    tensors: dict[str, torch.Tensor] = field(
        default_factory=dict
    )  # trainable ones, by their variables' names
    names: dict[int, str] = field(default_factory=dict)  # of the variable that holds each module, by its id
    has_graph: bool = False  # a CUDA graph does not show what it writes to

    def extend(self, more: "Uses") -> None:
        """Add what was first used later."""
        self.modules += more.modules
        self.optimizers += more.optimizers
        self.generators += more.generators
        self.names |= more.names
        self.has_graph |= more.has_graph
        for name, tensor in more.tensors.items():
            self.tensors[f"{name} {len(self.tensors)}" if name in self.tensors else name] = tensor
