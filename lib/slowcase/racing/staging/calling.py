"""How a contender is called: with its inputs by position or by keyword, and perhaps with a backward pass."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from slowcase.racing.staging import trees

Function = Callable[..., Any]


def _takes_keywords(function: Any, names: Mapping[str, Any]) -> bool | None:
    """None if its signature does not tell."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:
        return None
    if [p.kind for p in signature.parameters.values()][:1] == [inspect.Parameter.VAR_POSITIONAL]:
        return None
    try:
        signature.bind(**names)
    except TypeError:
        return False
    return True


def by_keyword(functions: Sequence[Function], args: tuple[Any, ...]) -> list[bool]:
    """For each function, whether a lone dict of inputs names its arguments, or is one."""
    if len(args) != 1 or not isinstance(args[0], Mapping) or not all(isinstance(key, str) for key in args[0]):
        return [False for _ in functions]
    told = [_takes_keywords(function, args[0]) for function in functions]
    plain_wrapper = False in told or all(inspect.isfunction(function) for function in functions)
    return [(True in told or not plain_wrapper) if answer is None else answer for answer in told]


@dataclass
class WithKeywords:
    function: Function

    def __call__(self, inputs: Mapping[str, Any]) -> Any:
        return self.function(**inputs)


def as_hook(function: Function, args: tuple[Any, ...]) -> Function:
    """It is given the inputs only if it needs arguments."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    if all(parameter.default is not parameter.empty for parameter in parameters):
        return lambda *_: function()
    return WithKeywords(function) if by_keyword([function], args)[0] else function


def holds_measurements(tensor: torch.Tensor) -> bool:
    """Not a mask, or indices kept as floats."""
    return tensor.is_floating_point() and tensor.itemsize > 1 and bool((tensor != tensor.round()).any())


class Differentiated(NamedTuple):
    returned: Any
    gradients: dict[str, torch.Tensor | None]


class WithBackward:
    """Differentiates the output called "loss", or else all of them along fixed random directions."""

    def __init__(self, function: Function, variables: Callable[[], dict[str, torch.Tensor]]) -> None:
        """`variables` is asked once, after the first forward pass has shown which weights it uses."""
        self.function, self._variables = function, cache(variables)
        self._directions: dict[Any, torch.Tensor] = {}

    def _direction(self, number: int, output: torch.Tensor) -> torch.Tensor:
        if (key := (number, output.shape, output.dtype, output.device)) not in self._directions:
            generator = torch.Generator(output.device).manual_seed(number)
            drawn = torch.randn(output.shape, generator=generator, device=output.device, dtype=torch.float32)
            values = drawn.bfloat16() if output.ndim else torch.ones_like(drawn)  # the same in every type
            self._directions[key] = torch.empty_like(output).copy_(values)
        return self._directions[key]

    def __call__(self, *args: Any) -> Differentiated:
        with torch.enable_grad():
            returned = self.function(*args)
        nodes = [n for n in trees.walk(returned) if isinstance(n.value, torch.Tensor) and not n.in_object]
        outputs = [node.value for node in nodes if node.path == ("loss",)] or [node.value for node in nodes]
        tracked = [(number, output) for number, output in enumerate(outputs) if output.requires_grad]
        if not tracked:
            raise ValueError("backward=True, but none of its outputs has a gradient")
        directions = [self._direction(number, output) for number, output in tracked]
        variables = self._variables()
        found = torch.autograd.grad(
            [output for _, output in tracked], list(variables.values()), directions, allow_unused=True
        )
        return Differentiated(returned, dict(zip(variables, found, strict=True)))
