"""One case's inputs, guarded: changes are noticed and undone, and the values can be renewed in place."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from slowcase.errors import UsageError
from slowcase.racing.staging import arrays, trees
from slowcase.racing.staging.snapshot import Snapshot

MAX_NOTES = 3  # about inputs that cannot be inspected


def _layout(node: trees.Node) -> object:
    """Return what a fresh input must share with this one for its values to be copied over."""
    value = node.value
    if not arrays.is_array(value):
        return node.path, value if trees.is_constant(value) else id(value)
    forms = [(t.dtype, t.shape, t.stride(), t.storage_offset(), t.device) for t in arrays.parts(value)]
    return node.path, forms if arrays.is_dense(value) and arrays.is_writable(value) else id(value)


def _is_opaque(value: Any) -> bool:
    """Say whether a change to this leaf would go unnoticed."""
    if arrays.is_array(value):
        return not arrays.parts(value)
    return not (trees.is_constant(value) or callable(value) or isinstance(value, torch.Generator))


class Inputs:
    """The plain data among the arguments. Modules and other objects among them belong to the State.

    `arrays` has every array by its label, and `inplace` those that a call may write to. `written` has the
    addresses of the memory that `reset` restores.
    """

    def __init__(self, args: tuple[Any, ...], inplace: Sequence[int | str]) -> None:
        names = args[0] if len(args) == 1 and isinstance(args[0], Mapping) else ()
        if not all(
            place in names or (isinstance(place, int) and 0 <= place < len(args)) for place in inplace
        ):
            raise UsageError(
                f"inplace={list(inplace)} must list positions among the {len(args)} inputs, or their names."
            )
        self.args = args
        self.nodes = list(trees.walk(args))
        starts = [(place,) if isinstance(place, int) else (0, place) for place in inplace]
        plain = [node for node in self.nodes if not node.in_object]
        array_nodes = [node for node in plain if arrays.is_array(node.value)]
        self.arrays = {self.label(node.path): node.value for node in array_nodes}
        self.tensors = [part for node in array_nodes for part in arrays.parts(node.value)]
        self.inplace = {
            self.label(node.path): node.value
            for start in starts
            for node in array_nodes
            if node.path[: len(start)] == start
        }
        self.snapshot = Snapshot(self.arrays.values(), (node.value for node in plain if not node.is_leaf))
        self.written = {
            arrays.address(part) for array in self.inplace.values() for part in arrays.parts(array)
        }
        self.written &= self.snapshot.live.keys()
        self.notes = [
            f"{self.label(node.path)}, a {type(node.value).__name__}, cannot be inspected, "
            "so a change to it would go unnoticed"
            for node in self.nodes
            if node.is_leaf and _is_opaque(node.value)
        ][:MAX_NOTES]

    @property
    def form(self) -> list[object]:
        """The arrays' shapes, and the other objects' identities."""
        leaves = [node.value for node in self.nodes if node.is_leaf and not trees.is_constant(node.value)]
        return [
            [t.shape for t in arrays.parts(leaf)] if arrays.is_array(leaf) else id(leaf) for leaf in leaves
        ]

    def label(self, path: trees.Path) -> str:
        """Return the name that messages give the input at this path, such as input[0]."""
        by_name = len(self.args) == 1 and isinstance(self.args[0], Mapping)
        return trees.label("input", path[1:] if by_name else path)

    def reset(self) -> None:
        """Undo the declared in-place writes, so that every call sees the same values."""
        self.snapshot.restore(self.written)

    def repair(self) -> bool:
        """Undo undeclared changes, and say whether there were any."""
        moved = self.snapshot.rebind()
        changed = self.snapshot.changed(self.snapshot.live.keys() - self.written)
        self.snapshot.restore(changed)
        return moved or bool(changed)

    def take_values(self, args: tuple[Any, ...], only: str | None = None) -> bool | None:
        """Copy fresh values into the same memory, and say whether they differ, or None if they do not fit.

        An answer that is cached by address would survive a change of tensors. `only` is the label of the one
        array to renew, if not all.
        """
        nodes = list(trees.walk(args))
        fresh_layout = [_layout(node) for node in nodes if node.is_leaf]
        if fresh_layout != [_layout(node) for node in self.nodes if node.is_leaf]:
            return None
        values = (node.value for node in nodes if arrays.is_array(node.value) and not node.in_object)
        tensors = [
            part
            for value in values
            if arrays.is_writable(value)
            for part in arrays.parts(value)
            if part.numel()
        ]
        fresh = list({arrays.address(part): arrays.storage_bytes(part) for part in tensors}.values())
        saved = list(self.snapshot.saved.values())
        if list(map(len, fresh)) != list(map(len, saved)) or any(node.in_object for node in nodes):
            return None
        chosen = set(self.snapshot.saved)
        if only:
            chosen = {arrays.address(part) for part in arrays.parts(self.arrays[only])}
        pairs = [
            (new, old)
            for new, (address, old) in zip(fresh, self.snapshot.saved.items(), strict=True)
            if address in chosen
        ]
        differs = not all(arrays.same_bits(new, old.to(new.device)) for new, old in pairs)
        for new, old in pairs:
            old.copy_(new)
        self.snapshot.restore(self.snapshot.live)
        return differs
