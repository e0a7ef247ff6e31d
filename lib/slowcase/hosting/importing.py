"""Watch a script's imports: mark the loops in its own modules, and notice when it has imported torch."""

import sys
import sysconfig
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from slowcase.hosting import loops

# These are libraries even where they are installed from a checkout.
LIBRARIES = ("torch", "functorch", "torchgen", "triton", "numpy", "slowcase", "slowcase_kernels")
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@cache
def _holds_installed_packages(folder: Path) -> bool:
    """Say whether pip has installed into the folder, as it does with --target too."""
    return str(folder) != sys.path[0] and any(folder.glob("*.dist-info"))


def _is_the_users(name: str, path: str) -> bool:
    if "-packages/" in path or path.startswith(STANDARD_LIBRARY) or name.partition(".")[0] in LIBRARIES:
        return False
    depth = name.count(".") + int(path.endswith("__init__.py"))
    return not any(map(_holds_installed_packages, Path(path).parents[depth : depth + 1]))


class _MarkingLoader(SourceFileLoader):
    """A loader that marks a module's loops, and leaves no such code in __pycache__."""

    def exec_module(self, module: ModuleType) -> None:
        """Compile the module's source with marks, and run it."""
        exec(loops.compile_with_marks(self.get_data(self.path), self.path, vars(module)), vars(module))


class _AnnouncingLoader(SourceFileLoader):
    """A loader that says when its module has been imported."""

    after: Callable[[], None]

    def exec_module(self, module: ModuleType) -> None:
        """Run the module as usual, and then call `after`."""
        super().exec_module(module)
        self.after()


class ImportWatcher:
    """An entry of sys.meta_path. It finds each module through the other entries, and changes its loader."""

    def __init__(self, after_torch: Callable[[], None], marks_loops: bool) -> None:
        self._after_torch = after_torch
        self._marks_loops = marks_loops

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        """Return the module's spec, as the import system asks."""
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, *arguments) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if not spec or not spec.origin or type(spec.loader) is not SourceFileLoader:
            return spec
        if name == "torch":
            spec.loader = loader = _AnnouncingLoader(name, spec.origin)
            loader.after = self._after_torch
        elif self._marks_loops and _is_the_users(name, spec.origin):
            spec.loader = _MarkingLoader(name, spec.origin)
        return spec
