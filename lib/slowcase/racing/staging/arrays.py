"""See torch, CuPy and NumPy arrays as torch tensors."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

MAX_MADE_DENSE = 1 << 28  # elements of a sparse answer
ON_GPUS = ("Tensor", "Parameter", "ndarray")  # torch's and CuPy's classes


def is_array(value: Any) -> bool:
    """Say whether the value is a tensor, a NumPy array of numbers, or an array on a GPU such as CuPy's."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    if isinstance(value, torch.Tensor):
        return not is_lazy(value)  # which has no memory yet
    return hasattr(value, "__cuda_array_interface__")


def is_dense_tensor(value: Any) -> bool:
    """Say whether the value is an ordinary strided tensor, with memory of its own."""
    if not isinstance(value, torch.Tensor) or hasattr(value, "__tensor_flatten__"):
        return False
    return value.layout is torch.strided and not (value.is_nested or value.is_quantized or value.is_meta)


def is_dense(array: Any) -> bool:
    """Say whether an array is strided, as all but some of torch's are."""
    return not isinstance(array, torch.Tensor) or is_dense_tensor(array)


def parts(array: Any) -> list[torch.Tensor]:
    """Return the dense tensors that hold an array's memory. For some kinds, none are known."""
    if is_dense(array):
        return [memory_of(array)]
    if hasattr(array, "__tensor_flatten__"):
        return [part for name in array.__tensor_flatten__()[0] for part in parts(getattr(array, name))]
    array = array.detach()
    if array.is_nested:
        return [array.values()]
    if array.layout is torch.sparse_coo and array.is_coalesced():
        return [array.values(), array.indices()]
    if array.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [array.values(), array.crow_indices(), array.col_indices()]
    if array.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [array.values(), array.ccol_indices(), array.row_indices()]
    return []


def is_writable(array: Any) -> bool:
    """Say whether the array may be written to, as all but NumPy's read-only ones may."""
    return not isinstance(array, np.ndarray) or bool(array.flags.writeable)


def _reversed_axes(array: Any) -> list[int]:
    strides = () if isinstance(array, torch.Tensor) else array.strides
    return [axis for axis, stride in enumerate(strides) if stride < 0]


def memory_of(array: Any) -> torch.Tensor:
    """Return a tensor over the array's memory. Axes that run backwards, which torch lacks, are reversed."""
    if isinstance(array, torch.Tensor):
        return array.detach()
    if axes := _reversed_axes(array):
        array = array[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(array.ndim))]
    if not isinstance(array, np.ndarray):
        return torch.utils.dlpack.from_dlpack(array)
    with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which are only read
        return torch.from_numpy(array)


def _made_dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        return torch.cat([item.reshape(-1) for item in tensor.unbind()])
    if tensor.layout is not torch.strided and tensor.numel() > MAX_MADE_DENSE:
        raise TypeError(
            f"a sparse answer is checked as a dense one, which {tuple(tensor.shape)} is too large for"
        )
    dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if not is_dense(dense):
        raise TypeError(f"its answer is a {type(tensor).__name__}, whose values cannot be read")
    return dense


def values_of(value: Any) -> torch.Tensor:
    """Return an array's or a number's values as a dense tensor, which shares its memory where it can."""
    if not is_array(value):
        if not isinstance(value, int | float | complex | np.number | np.bool_):
            kind = f"array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
            raise TypeError(f"its answer is not an array of numbers, or a number, but: {kind}")
        value = np.asarray(value)
    if not is_dense(value):
        value = _made_dense(value.detach())
    tensor = memory_of(value).resolve_conj().resolve_neg()
    axes = _reversed_axes(value)
    if axes:
        return tensor.flip(axes)
    return tensor if is_writable(value) else tensor.clone()  # the referee writes to outputs


def address(tensor: torch.Tensor) -> int:
    """Return where the allocation behind a tensor starts, which is the same for all its views."""
    return tensor.untyped_storage().data_ptr()


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return every byte of the allocation behind a tensor, whatever its strides."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def span(tensor: torch.Tensor) -> range:
    """Return the addresses of the allocation behind a tensor."""
    return range(address(tensor), address(tensor) + tensor.untyped_storage().nbytes())


def overlaps(tensor: torch.Tensor, spans: Iterable[range]) -> bool:
    """Say whether the allocation behind a tensor shares memory with any of the spans."""
    memory = span(tensor)
    return any(memory.start < other.stop and other.start < memory.stop for other in spans)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same memory as integers of the element's size."""
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def _is_whole_words(tensor: torch.Tensor) -> bool:
    """Say whether the tensor can be viewed as 8-byte integers."""
    if not tensor.is_contiguous() or not tensor.nbytes:
        return False
    offset = int(tensor.storage_offset()) * tensor.itemsize
    return tensor.nbytes % 8 == 0 and offset % 8 == 0


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Say whether two tensors have the same type, shape, device and bits."""
    if (first.dtype, first.shape, first.device) != (second.dtype, second.shape, second.device):
        return False
    pair = [bits(first), bits(second)]
    if all(map(_is_whole_words, pair)):  # for bytes, that means eight times fewer comparisons
        pair = [tensor.view(-1).view(torch.int64) for tensor in pair]
    return torch.equal(*pair)
