"""The built wheel, installed away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest
from small_notebooks import page

from slowcase.casebook.catalog import HOME

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, HOME], check=True)
    target = folder / "site-packages"
    subprocess.run([*pip, "install", "--no-deps", "--target", target, *folder.glob("*.whl")], check=True)
    return target


@pytest.fixture
def command(installed, elsewhere, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed), prepend=":")
    where = "import slowcase, slowcase_kernels as k; print(slowcase.__file__, k.__file__)"
    assert subprocess.check_output([sys.executable, "-c", where], text=True).count(str(installed)) == 2
    return lambda *arguments: subprocess.check_output([installed / "bin/slowcase", *arguments], text=True)


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}


def test_it_holds_every_source(installed):
    assert files(installed / "slowcase_kernels") == files(HOME / "kernels/slowcase_kernels")
    assert files(installed / "slowcase") >= files(HOME / "lib/slowcase")


def test_the_casebook_replays_and_is_no_staler_than_in_the_checkout(command, monkeypatch):
    command("run", "pic_sheath", "--source", "h200")
    assert "9 of 9 hold" in page("index").get_text()
    listed = command("list")
    monkeypatch.undo()
    assert listed == subprocess.check_output([sys.executable, "-m", "slowcase", "list"], text=True)


def test_a_new_investigation_runs_records_and_replays_outside_the_package(command, installed):
    before = files(installed)
    command("new", "mine")
    assert "Measured live" in command("record", "mine.ipynb", "--label", "first")
    live = page("mine").select("p strong")[1].get_text()
    assert "Replayed" in command("run", "mine.ipynb", "--source", "first")
    assert page("mine").select("p strong")[1].get_text() == live
    assert Path("data/runs/mine/first.json").exists()
    assert files(installed) == before
