"""What one call gave and did, by name, and how that lines up with another call's."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from slowcase.racing.staging import arrays, trees

OUTPUT = "the output"
GRADIENT = "the gradient of "
MAX_KEYS_SHOWN = 4


class Mismatch(Exception):
    """Two answers do not have the same parts."""


def _keys(paths: Iterable[trees.Path]) -> list[list[str]]:
    """Return the names along each path, without the positions."""
    return [[key for key in path if isinstance(key, str)] for path in paths]


@dataclass
class Answer:
    """Everything that one call returned or changed."""

    returned: dict[trees.Path, torch.Tensor]
    numbers: set[trees.Path]  # those that were Python's floats, which do not show their precision
    effects: dict[str, torch.Tensor] = field(default_factory=dict)  # gradients, and what the call changed
    untouched: dict[str, torch.Tensor] = field(default_factory=dict)  # what it could have changed
    inplace: list[str] = field(default_factory=list)  # the inputs among those two
    is_random: bool = False
    hides_effects: bool = False  # as a CUDA graph does

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        """The outputs and the effects, by the labels that messages use."""
        return {trees.label(OUTPUT, path): output for path, output in self.returned.items()} | self.effects

    def copy(self) -> "Answer":
        """Return the answer with copies of its outputs."""
        return replace(self, returned={path: tensor.clone() for path, tensor in self.returned.items()})

    def needless_effect(self, other: "Answer") -> str | None:
        """Name something that this call changed, and that the other could have changed but did not."""
        if other.hides_effects:
            return None
        for label in self.effects.keys() & (other.untouched.keys() - set(self.inplace)):
            ours, theirs = self.effects[label], other.untouched[label]
            if ours.shape == theirs.shape and not torch.equal(ours, theirs.to(ours)):
                return label
        return None

    def _written(self, labels: list[str]) -> list[torch.Tensor]:
        return [(self.untouched | self.effects)[label] for label in labels]

    def _in_order_of(self, other: "Answer") -> list[torch.Tensor]:
        """Return the outputs that stand for the other's. If it returned none, its in-place inputs do."""
        if not other.returned:
            return []
        if not self.returned and self.inplace:
            outputs = self._written(self.inplace)
        else:
            outputs = list(self.returned.values())
            ours, theirs = _keys(self.returned), _keys(other.returned)
            if any(ours) and any(theirs) and ours != theirs:
                extra = [trees.label("", path) for path in self.returned.keys() ^ other.returned.keys()]
                shown = ", ".join(sorted(extra)[:MAX_KEYS_SHOWN])
                raise Mismatch(f"its outputs have other keys than the reference's: {shown}")
        if len(outputs) != len(other.returned):
            counts = f"it gave {len(outputs)} outputs, the reference {len(other.returned)}"
            raise Mismatch(f"{counts} (each item of a list counts as one)")
        return outputs

    def lined_up(self, other: "Answer") -> dict[str, torch.Tensor]:
        """Return this answer's parts under the labels of the other's, or raise Mismatch.

        An effect on something that this call lacks is left out.
        """
        parts = dict(zip(other.parts, self._in_order_of(other), strict=False))
        for label, theirs in other.effects.items():
            ours = self.effects.get(label, self.untouched.get(label))
            if ours is not None:
                if ours.shape == theirs.shape or label in self.inplace:
                    parts[label] = ours
            elif label.removeprefix(GRADIENT) in self.untouched and not self.hides_effects:
                parts[label] = torch.zeros_like(theirs)
        return parts


def of_result(result: Any) -> Answer:
    """Return the answer that a call's result makes, without its effects.

    None is no output. Of an object, such as a KV cache, only the arrays are outputs.
    """
    answer = Answer({}, set())
    for path, value, is_leaf, in_object in trees.walk(result):
        if not is_leaf or value is None or (in_object and not arrays.is_array(value)):
            continue
        if (
            path
            and trees.is_constant(value)
            and not isinstance(value, int | float | complex | np.number | np.bool_)
        ):
            # A constant inside a result, such as a string, is compared by its text.
            value = np.frombuffer(str(value).encode(), np.uint8)
        answer.returned[path] = arrays.values_of(value)
        if type(value) in (float, complex):
            answer.numbers.add(path)
    return answer
