"""The fixes from the casebook, as functions. Nothing compiles or touches a GPU at import.

Each operation has a package: `concat` for `cat`, `elementwise` for `transform`, `gemm` for `matmul` and
`linear`, `plasma` for `sheath`, and `graphs` for `graphed`. They stand on `common`, and not on each other.
`patching.py` puts our kernels in place of torch's operators, and `remedy.py` offers that to slowcase as a
remedy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slowcase_kernels.concat.function import cat
    from slowcase_kernels.elementwise.function import transform
    from slowcase_kernels.gemm.function import linear, matmul
    from slowcase_kernels.graphs.function import graphed
    from slowcase_kernels.patching import patch
    from slowcase_kernels.plasma.function import sheath

__all__ = ["cat", "graphed", "linear", "matmul", "patch", "sheath", "transform"]
_HOMES = {
    "cat": "concat.function",
    "graphed": "graphs.function",
    "linear": "gemm.function",
    "matmul": "gemm.function",
    "patch": "patching",
    "sheath": "plasma.function",
    "transform": "elementwise.function",
}


def __getattr__(name: str) -> Any:
    # On demand, since an edit to any module that a notebook has imported makes its recordings stale.
    if name not in _HOMES:
        raise AttributeError(f"module 'slowcase_kernels' has no attribute {name!r}")
    function = getattr(import_module(f"slowcase_kernels.{_HOMES[name]}"), name)
    globals()[name] = function  # so that later look-ups do not come here
    return function


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
