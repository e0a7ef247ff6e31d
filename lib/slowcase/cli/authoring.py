"""What `slowcase new` and `slowcase lab` do."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from slowcase.casebook import catalog
from slowcase.errors import UsageError


def new(name: str) -> int:
    """Copy the template to a notebook of this name in the working folder, and return the exit status."""
    name = name.removesuffix(".ipynb")
    if not re.fullmatch(r"\w[\w-]{0,99}", name):
        raise UsageError(f"{name!r} cannot be a name: use letters, digits, - and _.")
    if name == "index" or name in (investigation.name for investigation in catalog.casebook()):
        raise UsageError(f"The name {name!r} is taken by one of slowcase's own pages: choose another.")
    path = Path(f"{name}.ipynb")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(catalog.TEMPLATE.read_text(encoding="utf-8").replace("NAME", name))
    except FileExistsError:
        raise UsageError(f"{path} exists already, and was left as it is.") from None
    on_path = catalog.INSTALLED or shutil.which("slowcase")
    print(f"Wrote {path}. Run it with: {'slowcase' if on_path else catalog.HOME / 'slowcase'} run {path}")
    return 0


def open_lab(arguments: Sequence[str]) -> int:
    """Replace this process with JupyterLab, which gets the arguments."""
    if not find_spec("jupyterlab"):
        raise UsageError("JupyterLab is not installed: pip install jupyterlab ipywidgets.")
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *arguments])
