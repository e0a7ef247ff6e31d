"""What calls may change beyond their plain inputs: weights, buffers, gradients, optimizers and caches."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from slowcase.racing.staging import arrays, trees
from slowcase.racing.staging.snapshot import Snapshot
from slowcase.racing.staging.uses import Uses

STARTS_AT_ZERO = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop)


def _distinct(values: Iterable[Any]) -> list[Any]:
    """Return each object once, in order. They are told apart by identity."""
    return list({id(value): value for value in values}.values())


def _slots(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the module's own parameters and buffers by name, but for those that are not yet made."""
    both = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return ((name, tensor) for name, tensor in both if not is_lazy(tensor))


def named_tensors(uses: Uses) -> dict[str, torch.Tensor]:
    """Return the weights, buffers and trainable tensors, by names that a copy of the model shares.

    The names are the same whether it is compiled or not. Buffers that it does not save are caches, and are
    left out.
    """
    named: dict[int, tuple[str, torch.Tensor]] = {}
    taken: set[str] = set()
    everything = [pair for module in uses.modules for pair in module.state_dict(keep_vars=True).items()]
    groups = (group for optimizer in uses.optimizers for group in getattr(optimizer, "param_groups", ()))
    trained = [("a parameter", tensor) for group in groups for tensor in group["params"]]
    for name, tensor in (*everything, *uses.tensors.items(), *trained):
        if isinstance(tensor, torch.Tensor) and id(tensor) not in named and not is_lazy(tensor):
            name = name.replace("_orig_mod.", "")
            name = f"{name} ({len(named)})" if name in taken else name
            named[id(tensor)] = name, tensor
            taken.add(name)
    return dict(named.values())


def _trainer_nodes(trainer: Any) -> list[trees.Node]:
    """Return the numbers and tensors of an optimizer, scheduler or scaler, and what holds them.

    Its hooks are left out.
    """
    if isinstance(trainer, torch.optim.Optimizer):
        holders = [trees.Node((), holder, False, True) for holder in (trainer, trainer.state)]
        return [*holders, *trees.walk(trainer.param_groups), *trees.walk(list(trainer.state.values()))]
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
    """The modules, optimizers, gradients and objects that some functions use, as they are now.

    `nodes` are the inputs'. Everything is put back in the memory that it had, which a CUDA graph needs.
    """

    def __init__(
        self, uses: Sequence[Uses], nodes: Iterable[trees.Node], saved_elsewhere: Container[int] = ()
    ) -> None:
        nodes = list(nodes)
        roots = [root for used in uses for root in used.modules]
        modules = _distinct(module for root in roots for module in root.modules())
        trainers = _distinct(trainer for used in uses for trainer in used.optimizers)
        self._modes = [(module, module.training) for module in modules]
        self._slots = [(module, name, tensor) for module in modules for name, tensor in _slots(module)]
        optimizers = [trainer for trainer in trainers if isinstance(trainer, torch.optim.Optimizer)]
        self._fresh = [optimizer for optimizer in optimizers if not optimizer.state]  # yet to make a step
        held = [node for node in nodes if node.in_object]
        held += [node for trainer in trainers for node in _trainer_nodes(trainer)]
        values = [tensor for *_, tensor in self._slots]
        values += [tensor for used in uses for tensor in used.tensors.values() if not is_lazy(tensor)]
        self._trainable = [(tensor, tensor.requires_grad) for tensor in values if tensor.is_leaf]
        may_be_unfrozen = {id(tensor) for tensor in values if isinstance(tensor, torch.nn.Parameter)}
        values += [node.value for node in held if arrays.is_array(node.value)]
        everything = _distinct([*values, *(node.value for node in nodes)])
        leaves = [value for value in everything if isinstance(value, torch.Tensor) and value.is_leaf]
        self._gradients = [
            (tensor, tensor.grad)
            for tensor in leaves
            if tensor.requires_grad or id(tensor) in may_be_unfrozen
        ]
        self._gradient_of = {id(tensor): gradient for tensor, gradient in self._gradients}
        values += [gradient for _, gradient in self._gradients if gradient is not None]
        self._begun: dict[torch.optim.Optimizer, Snapshot] = {}  # the fresh ones that have since made a step
        lazy = {id(optimizer.state) for optimizer in self._fresh}
        containers = (node.value for node in held if not node.is_leaf and id(node.value) not in lazy)
        self.snapshot = Snapshot(_distinct(values), containers, saved_elsewhere)
        self.written: set[int] = set()
        self.is_changing = False  # whether any call has been seen to change it

    @property
    def has_new_optimizers(self) -> bool:
        """Whether any optimizer has yet to make its first step."""
        return len(self._fresh) > len(self._begun)

    def look(self) -> set[int]:
        """Return the addresses of the memory that the last call changed. From now on `reset` restores it."""
        changed = self.snapshot.changed()
        self.written |= changed
        for optimizer in self._fresh:
            if optimizer.state and optimizer not in self._begun:
                self._begun[optimizer] = _first_state(optimizer)
                self.is_changing = True
        if changed or any(tensor.grad is not gradient for tensor, gradient in self._gradients):
            self.is_changing = True
        return changed

    def is_new(self, tensor: torch.Tensor, changed: set[int]) -> bool:
        """Say whether the last call, which `changed` that memory, left the tensor a gradient."""
        gradient = tensor.grad
        if gradient is None:
            return False
        if gradient is not self._gradient_of.get(id(tensor)):
            return True
        return any(arrays.address(part) in changed for part in arrays.parts(gradient))

    def reset(self) -> None:
        """Put back what calls are known to change. A fresh optimizer keeps the tensors of its first step."""
        self.is_changing |= self.snapshot.rebind()
        self.snapshot.restore(self.written)
        for module, name, tensor in self._slots:
            now = getattr(module, name, None)
            # One of another shape is a cache that has grown, and the module counts on that.
            if now is not tensor and getattr(now, "shape", None) == tensor.shape:
                setattr(module, name, tensor)
        for module, training in self._modes:
            if module.training != training:
                module.training = training
        for tensor, was_trainable in self._trainable:
            if tensor.requires_grad != was_trainable:
                tensor.requires_grad_(was_trainable)
                self.is_changing = True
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
