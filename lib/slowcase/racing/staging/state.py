"""What calls may change beyond their plain inputs: weights, buffers, gradients, optimizers and caches."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from slowcase.racing.staging import arrays, trees
from slowcase.racing.staging.snapshot import Snapshot
from slowcase.racing.staging.uses import Uses

STARTS_AT_ZERO = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop)


def _slots(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    both = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return ((name, tensor) for name, tensor in both if not is_lazy(tensor))


def named_tensors(found: Uses) -> dict[str, torch.Tensor]:
    """By names that a copy of the model shares, compiled or not. Buffers that it does not save are caches."""
    named: dict[int, tuple[str, torch.Tensor]] = {}
    taken: set[str] = set()
    everything = [pair for module in found.modules for pair in module.state_dict(keep_vars=True).items()]
    groups = (group for optimizer in found.optimizers for group in getattr(optimizer, "param_groups", ()))
    trained = [("a parameter", tensor) for group in groups for tensor in group["params"]]
    for name, tensor in (*everything, *found.tensors.items(), *trained):
        if isinstance(tensor, torch.Tensor) and id(tensor) not in named and not is_lazy(tensor):
            name = name.replace("_orig_mod.", "")
            name = f"{name} ({len(named)})" if name in taken else name
            named[id(tensor)] = name, tensor
            taken.add(name)
    return dict(named.values())


def _trainer_nodes(trainer: Any) -> list[trees.Node]:
    """Its numbers and tensors, and what holds them. Not its hooks."""
    if isinstance(trainer, torch.optim.Optimizer):
        own = [trees.Node((), holder, False, True) for holder in (trainer, trainer.state)]
        return [*own, *trees.walk(trainer.param_groups), *trees.walk(list(trainer.state.values()))]
    plain = [value for value in vars(trainer).values() if isinstance(value, list | dict | torch.Tensor)]
    return [trees.Node((), trainer, False, True), *trees.walk(plain)]


def _first_state(optimizer: torch.optim.Optimizer) -> Snapshot:
    """Keep the tensors of an optimizer's first step, or each step would allocate and compile anew."""
    nodes = list(trees.walk(list(optimizer.state.values())))
    tensors = [node.value for node in nodes if isinstance(node.value, torch.Tensor)]
    if isinstance(optimizer, STARTS_AT_ZERO):
        for tensor in tensors:
            tensor.zero_()
    return Snapshot(tensors, (node.value for node in nodes if not node.is_leaf))


class State:
    """`nodes` are the inputs'. Everything is put back in the memory that it had, which a CUDA graph needs."""

    def __init__(
        self, uses: Sequence[Uses], nodes: Iterable[trees.Node], saved_elsewhere: Container[int] = ()
    ) -> None:
        nodes = list(nodes)
        modules = {id(m): m for found in uses for root in found.modules for m in root.modules()}.values()
        trainers = {id(t): t for found in uses for t in found.optimizers}.values()
        self._modes = [(module, module.training) for module in modules]
        self._slots = [(module, name, tensor) for module in modules for name, tensor in _slots(module)]
        self._fresh = [t for t in trainers if isinstance(t, torch.optim.Optimizer) and not t.state]
        held = [node for node in nodes if node.in_object]
        held += [node for trainer in trainers for node in _trainer_nodes(trainer)]
        values = [tensor for *_, tensor in self._slots] + [
            t for found in uses for t in found.tensors.values()
        ]
        values += [node.value for node in held if arrays.is_array(node.value)]
        everything = {
            id(t): t for t in (*values, *(node.value for node in nodes)) if isinstance(t, torch.Tensor)
        }
        self._gradients = [(t, t.grad) for t in everything.values() if t.requires_grad and t.is_leaf]
        self._gradient_of = {id(tensor): gradient for tensor, gradient in self._gradients}
        values += [gradient for _, gradient in self._gradients if gradient is not None]
        self._begun: dict[torch.optim.Optimizer, Snapshot] = {}
        lazy = {id(optimizer.state) for optimizer in self._fresh}
        containers = (node.value for node in held if not node.is_leaf and id(node.value) not in lazy)
        self.snapshot = Snapshot({id(value): value for value in values}.values(), containers, saved_elsewhere)
        self.written: set[int] = set()
        self.is_changing = False  # whether any call has been seen to change it

    @property
    def has_new_optimizers(self) -> bool:
        return len(self._fresh) > len(self._begun)

    def look(self) -> set[int]:
        """The memory that the last call changed. From now on `reset` restores it."""
        self.written |= (changed := self.snapshot.changed())
        for optimizer in self._fresh:
            if optimizer.state and optimizer not in self._begun:
                self._begun[optimizer], self.is_changing = _first_state(optimizer), True
        self.is_changing |= bool(changed) or any(t.grad is not gradient for t, gradient in self._gradients)
        return changed

    def is_new(self, tensor: torch.Tensor, changed: set[int]) -> bool:
        """Whether the last call, which `changed` that memory, left it a gradient."""
        if (gradient := tensor.grad) is not self._gradient_of.get(id(tensor)) or gradient is None:
            return gradient is not None
        return any(arrays.address(part) in changed for part in arrays.parts(gradient))

    def reset(self) -> None:
        self.is_changing |= self.snapshot.rebind()
        self.snapshot.restore(self.written)
        for module, name, tensor in self._slots:
            # One of another shape is a cache that has grown, and the module counts on that.
            if (now := getattr(module, name, None)) is not tensor and getattr(
                now, "shape", None
            ) == tensor.shape:
                setattr(module, name, tensor)
        for module, training in self._modes:
            if module.training != training:
                module.training = training
        for tensor, gradient in self._gradients:
            tensor.grad = gradient
        for snapshot in self._begun.values():
            snapshot.rebind()
            snapshot.restore(snapshot.live)

    def close(self) -> None:
        """Put everything back, and leave an optimizer that had made no step without any state."""
        self.written |= self.snapshot.changed()
        self.reset()
        for optimizer in self._fresh:
            optimizer.state.clear()
