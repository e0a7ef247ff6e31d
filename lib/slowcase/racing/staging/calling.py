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
    """Say whether the function takes these names as its arguments, or None if its signature does not tell."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:
        return None
    first = next(iter(signature.parameters.values()), None)
    if first is not None and first.kind is inspect.Parameter.VAR_POSITIONAL:
        return None
    try:
        signature.bind(**names)
    except TypeError:
        return False
    return True


def by_keyword(functions: Sequence[Function], args: tuple[Any, ...]) -> list[bool]:
    """Say for each function whether a lone dict of inputs names its arguments, rather than being one."""
    if len(args) != 1 or not isinstance(args[0], Mapping) or not all(isinstance(key, str) for key in args[0]):
        return [False for _ in functions]
    told = [_takes_keywords(function, args[0]) for function in functions]
    # A function whose signature does not tell, such as a wrapper, goes by the others.
    plain_wrapper = False in told or all(inspect.isfunction(function) for function in functions)
    guess = True in told or not plain_wrapper
    return [guess if answer is None else answer for answer in told]


@dataclass
class WithKeywords:
    """A function that is called with the items of one dict as its keyword arguments."""

    function: Function

    def __call__(self, inputs: Mapping[str, Any]) -> Any:
        return self.function(**inputs)


def as_hook(function: Function, args: tuple[Any, ...]) -> Function:
    """Return the function as one that takes the inputs. It is given them only if it needs arguments."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    if all(parameter.default is not parameter.empty for parameter in parameters):
        return lambda *_: function()
    return WithKeywords(function) if by_keyword([function], args)[0] else function


def holds_measurements(tensor: torch.Tensor) -> bool:
    """Say whether the tensor holds real-valued data, and not a mask or indices kept as floats."""
    return tensor.is_floating_point() and tensor.itemsize > 1 and bool((tensor != tensor.round()).any())


class Differentiated(NamedTuple):
    """What a call with a backward pass gives: its result, and the gradients by their variables' names."""

    returned: Any
    gradients: dict[str, torch.Tensor | None]


class WithBackward:
    """A function followed by its backward pass.

    It differentiates the output called "loss", or else all of them along fixed random directions.
    """

    def __init__(self, function: Function, variables: Callable[[], dict[str, torch.Tensor]]) -> None:
        """`variables` is asked once, after the first forward pass has shown which weights it uses."""
        self.function = function
        self._variables = cache(variables)
        self._directions: dict[Any, torch.Tensor] = {}

    def _direction(self, number: int, output: torch.Tensor) -> torch.Tensor:
        """Return the direction for the output with this number, which is the same for every contender."""
        key = (number, output.shape, output.dtype, output.device)
        if key not in self._directions:
            generator = torch.Generator(output.device).manual_seed(number)
            drawn = torch.randn(output.shape, generator=generator, device=output.device, dtype=torch.float32)
            values = drawn.bfloat16() if output.ndim else torch.ones_like(drawn)  # the same in every type
            self._directions[key] = torch.empty_like(output).copy_(values)
        return self._directions[key]

    def __call__(self, *args: Any) -> Differentiated:
        with torch.enable_grad():
            returned = self.function(*args)
        nodes = [
            node
            for node in trees.walk(returned)
            if isinstance(node.value, torch.Tensor) and not node.in_object
        ]
        outputs = [node.value for node in nodes if node.path == ("loss",)] or [node.value for node in nodes]
        tracked = [(number, output) for number, output in enumerate(outputs) if output.requires_grad]
        if not tracked:
            raise ValueError("backward=True, but none of its outputs has a gradient")
        directions = [self._direction(number, output) for number, output in tracked]
        variables = self._variables()
        gradients = torch.autograd.grad(
            [output for _, output in tracked], list(variables.values()), directions, allow_unused=True
        )
        return Differentiated(returned, dict(zip(variables, gradients, strict=True)))
