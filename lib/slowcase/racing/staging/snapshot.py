"""Keep what tensors and containers hold, to notice changes and undo them in the same memory."""

from collections.abc import Collection, Container, Iterable, MutableMapping, Sequence
from typing import Any

import torch

from slowcase.racing.staging import arrays

MANY = 16


def _form(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, MutableMapping) else list(container)


def _keeper(size: int, device: torch.device) -> torch.device:
    """The host keeps the copies where they would crowd a GPU."""
    if device.type != "cuda" or size < 1 << 30:
        return device
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return device if 2 * size < torch.cuda.mem_get_info(device)[0] + unused else torch.device("cpu")


class Snapshot:
    """Memory is known by its address. `containers` are lists, dicts, and objects with attributes.

    It copies the contents of all the `values`, but for the addresses that are `saved_elsewhere`.
    """

    def __init__(
        self, values: Iterable[Any], containers: Iterable[Any] = (), saved_elsewhere: Container[int] = ()
    ) -> None:
        values = list(values)
        self.tensors = [part for value in values if arrays.is_writable(value) for part in arrays.parts(value)]
        copied = (t for t in self.tensors if t.numel() and arrays.address(t) not in saved_elsewhere)
        self.live = {arrays.address(tensor): arrays.storage_bytes(tensor) for tensor in copied}
        size = sum(map(len, self.live.values()))
        self.saved = {at: live.to(_keeper(size, live.device), copy=True) for at, live in self.live.items()}
        self._forms = [(value, value.detach()) for value in values if arrays.is_dense_tensor(value)]
        mutable = (
            c if isinstance(c, list | MutableMapping) else getattr(c, "__dict__", None) for c in containers
        )
        self._bindings = [(c, _contents(c)) for c in mutable if isinstance(c, list | dict)]

    def _is_intact(self, addresses: Sequence[int]) -> bool:
        sides = ([side[at] for at in addresses] for side in (self.live, self.saved))
        live, saved = (torch.cat(side) if len(side) > 1 else side[0] for side in sides)
        return arrays.same_bits(live, saved.to(live.device))

    def changed(self, addresses: Collection[int] | None = None) -> set[int]:
        doubtful = set(self.live if addresses is None else addresses)
        small = [at for at in doubtful if len(self.live[at]) < 1 << 20]
        # Small ones are compared together, since each would wait for the GPU.
        if len(small) > MANY and len({self.live[at].device for at in small}) == 1 and self._is_intact(small):
            doubtful -= set(small)
        return {at for at in doubtful if not self._is_intact([at])}

    def restore(self, addresses: Iterable[int]) -> None:
        for at in addresses:
            self.live[at].copy_(self.saved[at])

    def rebind(self) -> bool:
        """Give each tensor its own memory and shape, and each container its items. Says if any had others."""
        moved = False
        for tensor, original in self._forms:
            if _form(tensor) != _form(original):
                tensor.data, moved = original, True
        for container, items in self._bindings:
            if list(map(id, _contents(container))) == list(map(id, items)):
                continue
            moved, half = True, len(items) // 2
            container.clear()
            if isinstance(container, list):
                container.extend(items)
            else:
                for key, item in zip(items[:half], items[half:], strict=True):
                    container[key] = item
        return moved
