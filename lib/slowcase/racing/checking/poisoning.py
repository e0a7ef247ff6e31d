"""Spoil outputs before they are freed: the allocator hands that memory to a call that may write nothing."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from slowcase.racing.checking import accuracy
from slowcase.racing.staging import arrays
from slowcase.racing.staging.answers import Answer

Copy = tuple[weakref.ref[torch.UntypedStorage], torch.Tensor]  # a storage, and what it held


def spans(outputs: Iterable[torch.Tensor]) -> list[range]:
    """Return the memory of each output that still has any."""
    memory = []
    for output in outputs:
        with suppress(RuntimeError):  # torch.compile's graphs take their outputs back at the next call
            memory.append(arrays.span(output))
    return memory


def _copy(output: torch.Tensor) -> Copy:
    whole = arrays.storage_bytes(output).clone()
    is_typed = len(whole) % output.itemsize == 0
    return weakref.ref(output.untyped_storage()), whole.view(output.dtype) if is_typed else whole


def _poison(answers: Sequence[Answer], spared: Sequence[range], lasting: Sequence[range]) -> list[Copy]:
    """Poison the outputs that are not `spared`, and return a copy of each storage that is not `lasting`."""
    copies: dict[int, Copy] = {}
    for output in (output for answer in answers for output in answer.returned.values()):
        with suppress(RuntimeError):
            if not output.numel() or arrays.overlaps(output, spared):
                continue
            if arrays.address(output) not in copies and not arrays.overlaps(output, lasting):
                copies[arrays.address(output)] = _copy(output)
            accuracy.poison(output)
    return list(copies.values())


def _restore_kept(copies: Iterable[Copy]) -> None:
    """Give each storage that is still alive its values back, and poison the copies before they are freed."""
    for reference, values in copies:
        storage = reference()
        if storage is not None and storage.nbytes() == values.nbytes:
            storage.copy_(values.untyped_storage())
        accuracy.poison(values)


def discard(answers: list[Answer], spared: Sequence[range], lasting: Sequence[range] = ()) -> None:
    """Poison the answers' outputs, and empty the list so that they are freed.

    An output that the program has kept, as in a KV cache, gets its values back. Memory in `spared` is not
    touched, and memory in `lasting` stays poisoned.
    """
    copies = _poison(answers, spared, lasting)
    answers.clear()
    _restore_kept(copies)
    forms = [(values.numel(), values.dtype, values.device) for _, values in copies]
    copies.clear()
    # Freed blocks merge with their neighbours, so ask for those that the next call will be given.
    for block in [torch.empty(size, dtype=dtype, device=device) for size, dtype, device in forms]:
        accuracy.poison(block)


@contextmanager
def undone(lasting: Iterable[torch.Tensor]) -> Iterator[None]:
    """Give outputs that every call shares their values back afterwards.

    They stay poisoned between the calls inside the block.
    """
    saved = [(output, arrays.storage_bytes(output).clone()) for output in lasting if spans([output])]
    try:
        yield
    finally:
        for output, values in saved:
            if spans([output]):
                arrays.storage_bytes(output).copy_(values)
