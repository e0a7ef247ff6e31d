"""Save and put back those of torch's global settings that a measurement or a remedy may change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from slowcase.gpu import torch_internals

# Each of these has an fp32_precision, which reads as its parent's until it is set.
MATMUL_SETTINGS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]


class Flags:
    """A copy of the settings, taken when this object is made."""

    def __init__(self) -> None:
        try:
            self._matmul_precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # only the newer fp32_precision has been set
            self._matmul_precision = "highest"
        self._fp32_precisions = [setting.fp32_precision for setting in MATMUL_SETTINGS]
        self._cudnn_benchmark = torch.backends.cudnn.benchmark
        self._validates = torch_internals.distributions_validate()  # torch.compile turns that off

    def restore(self) -> None:
        """Put the settings back. One that was inherited goes on following its parent."""
        torch.set_float32_matmul_precision(self._matmul_precision)
        for setting, precision in zip(MATMUL_SETTINGS, self._fp32_precisions, strict=True):
            setting.fp32_precision = "none"
            if setting.fp32_precision != precision:
                setting.fp32_precision = precision
        torch.backends.cudnn.benchmark = self._cudnn_benchmark
        torch.distributions.Distribution.set_default_validate_args(self._validates)


@contextmanager
def kept() -> Iterator[None]:
    """Put the settings back when the block ends."""
    before = Flags()
    try:
        yield
    finally:
        before.restore()
