"""Keep what tensors and containers hold, to notice changes and undo them in the same memory."""

from collections.abc import Collection, Container, Iterable, MutableMapping, Sequence
from typing import Any

import torch

from slowcase.racing.staging import arrays

# More than MANY small allocations are compared together, since each would wait for the GPU.
MANY = 16
SMALL_BYTES = 1 << 20
LARGE_BYTES = 1 << 30  # less than this in all is always kept on its own device


def _form(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _contents(container: Any) -> list[Any]:
    """Return a list's items, or a mapping's keys followed by its values."""
    return [*container, *container.values()] if isinstance(container, MutableMapping) else list(container)


def _device_for_copies(size: int, device: torch.device) -> torch.device:
    """Return where to keep `size` bytes of copies. The host keeps them where they would crowd a GPU."""
    if device.type != "cuda" or size < LARGE_BYTES:
        return device
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return device if 2 * size < torch.cuda.mem_get_info(device)[0] + unused else torch.device("cpu")


class Snapshot:
    """Copies of what some arrays and containers hold. Memory is known by its address.

    It copies the contents of all the `values`, but for the addresses that are `saved_elsewhere`. `containers`
    are lists, dicts, and objects with attributes. `live` has the bytes of each allocation, and `saved` their
    copies.
    """

    def __init__(
        self, values: Iterable[Any], containers: Iterable[Any] = (), saved_elsewhere: Container[int] = ()
    ) -> None:
        values = list(values)
        self.tensors = [part for value in values if arrays.is_writable(value) for part in arrays.parts(value)]
        copied = (t for t in self.tensors if t.numel() and arrays.address(t) not in saved_elsewhere)
        self.live = {arrays.address(tensor): arrays.storage_bytes(tensor) for tensor in copied}
        size = sum(map(len, self.live.values()))
        self.saved = {
            address: live.to(_device_for_copies(size, live.device), copy=True)
            for address, live in self.live.items()
        }
        self._forms = [(value, value.detach()) for value in values if arrays.is_dense_tensor(value)]
        self._bindings = []
        for container in containers:
            if not isinstance(container, list | MutableMapping):
                container = getattr(container, "__dict__", None)
            if isinstance(container, list | dict):
                self._bindings.append((container, _contents(container)))

    def _is_intact(self, addresses: Sequence[int]) -> bool:
        sides = ([side[address] for address in addresses] for side in (self.live, self.saved))
        live, saved = (torch.cat(side) if len(side) > 1 else side[0] for side in sides)
        return arrays.same_bits(live, saved.to(live.device))

    def changed(self, addresses: Collection[int] | None = None) -> set[int]:
        """Return those of the addresses, or of all, whose memory differs from its copy."""
        doubtful = set(self.live if addresses is None else addresses)
        small = [address for address in doubtful if len(self.live[address]) < SMALL_BYTES]
        go_together = len(small) > MANY and len({self.live[address].device for address in small}) == 1
        if go_together and self._is_intact(small):
            doubtful -= set(small)
        return {address for address in doubtful if not self._is_intact([address])}

    def keep_only(self, addresses: Container[int]) -> None:
        """Drop the copies of all other memory."""
        self.live = {address: live for address, live in self.live.items() if address in addresses}
        self.saved = {address: self.saved[address] for address in self.live}

    def restore(self, addresses: Iterable[int]) -> None:
        """Copy the saved values back into the memory at these addresses."""
        for address in addresses:
            self.live[address].copy_(self.saved[address])

    def rebind(self) -> bool:
        """Give each tensor its own memory and shape, and each container its items. Say if any had others."""
        moved = False
        for tensor, original in self._forms:
            if _form(tensor) != _form(original):
                tensor.data = original
                moved = True
        for container, items in self._bindings:
            if list(map(id, _contents(container))) == list(map(id, items)):
                continue
            moved = True
            container.clear()
            if isinstance(container, list):
                container.extend(items)
            else:
                half = len(items) // 2
                for key, item in zip(items[:half], items[half:], strict=True):
                    container[key] = item
        return moved
