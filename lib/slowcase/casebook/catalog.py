"""Where investigations, the reporters' figures and recordings are found."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from slowcase.errors import UsageError, unknown

_PACKAGE = Path(__file__).resolve().parents[1]
INSTALLED = (_PACKAGE / "notebooks").is_dir()  # from a wheel, as opposed to run from a clone
HOME = _PACKAGE if INSTALLED else _PACKAGE.parents[1]
TEMPLATE = HOME / "notebooks/template.ipynb"


@dataclass(frozen=True)
class Investigation:
    """A notebook that slowcase can run: one of the casebook's, or a user's own."""

    path: Path

    @property
    def name(self) -> str:
        """The notebook's name, which its page and its recordings share."""
        return self.path.stem

    @property
    def folder(self) -> Path:
        """The folder where it runs and is recorded, which is never inside an installed package."""
        if self.path.parent != HOME / "notebooks":
            return self.path.parent
        return Path.cwd() if INSTALLED else HOME


def casebook() -> list[Investigation]:
    """Return the investigations that come with slowcase."""
    return [Investigation(path) for path in sorted((HOME / "notebooks").glob("*.ipynb")) if path != TEMPLATE]


def find(name_or_file: str) -> Investigation:
    """Return the casebook's investigation of this name, or else the notebook at this path."""
    known = {investigation.name: investigation for investigation in casebook()}
    if name_or_file in known:
        return known[name_or_file]
    for path in (Path(f"{name_or_file}.ipynb"), Path(name_or_file)):
        if path.is_file():
            return Investigation(path.resolve())
    if path.suffix or len(path.parts) > 1:
        raise UsageError(f"There is no file {name_or_file!r}.")
    raise unknown("investigation", name_or_file, known)


def choose(names: Sequence[str]) -> list[Investigation]:
    """Return the investigations that are named, or the whole casebook if none is."""
    chosen = list(dict.fromkeys(map(find, names))) or casebook()
    for stem in (investigation.name for investigation in chosen):
        if stem.startswith("."):
            raise UsageError(f"The page {stem}.html would be hidden: rename the notebook.")
        if stem == "index":
            raise UsageError(f"Two pages would be called {stem}.html: rename the notebook.")
    return chosen


def reported(name: str, folder: Path) -> Path | None:
    """Return the file of the figures that an investigation's reporters gave, if there is one."""
    paths = (root / "data/reports" / f"{name}.json" for root in (folder, HOME))
    return next((path for path in paths if path.is_file()), None)


def recording_path(name: str, label: str, folder: Path) -> Path:
    """Return where to write a recording, or raise if the label cannot be one."""
    if not re.fullmatch(r"\w[\w.+-]{0,99}", label) or label in ("auto", "live"):
        raise UsageError(
            f"{label!r} cannot be a label: use letters, digits and . + - _, and not auto or live."
        )
    return folder / "data/runs" / name / f"{label}.json"


def recordings(name: str, folder: Path) -> dict[str, Path]:
    """Return each recording's file by its label. The user's, under `folder`, come before the casebook's."""
    by_label: dict[str, Path] = {}
    for root in (folder, HOME):
        for path in sorted((root / "data/runs" / name).glob("[!.]*.json")):
            by_label.setdefault(path.stem, path)
    return by_label
