"""The set-up script's choices. CI runs the script itself."""

import runpy
import subprocess
import sys
from importlib import metadata

import pytest
import stand_in_driver

from slowcase.casebook.catalog import HOME

script = runpy.run_path(str(HOME / "slowcase"))


def names(command, gpu, present=()):
    return {item.partition("==")[0] for item in script["requirements"](command, gpu, set(present))}


def test_a_replay_installs_no_gpu_package():
    assert not any(
        word in name for name in names("run", None) for word in ("cupy", "triton", "nvrtc", "jupyterlab")
    )


@pytest.mark.parametrize(
    ("gpu", "cupy"), [("cuda12", "cupy-cuda12x"), ("cuda13", "cupy-cuda13x"), ("rocm", "cupy-rocm-7-0")]
)
def test_everything_is_pinned_and_cupy_matches_the_driver(gpu, cupy):
    for command in ("run", "test", "lab"):
        wanted = script["requirements"](command, gpu, set())
        assert all("==" in item or item.startswith(f"cuda-bindings>={gpu[4:]}") for item in wanted)
        assert {name for name in names(command, gpu) if "cupy" in name or name == "triton"} == {cupy}


def test_the_users_packages_are_kept():
    wanted = script["requirements"]("run", "cuda13", {"torch", "cupy", "numpy"})
    assert [item for item in wanted if item.startswith(("torch", "cupy", "numpy"))] == ["numpy>=1.26"]


@pytest.mark.parametrize(
    ("cuda", "hip", "driver", "extra"),
    [
        ("'12.8'", None, "13", "cuda12"),
        ("'13.0'", None, None, None),
        (None, "'7.1'", None, "rocm"),
        (None, None, "13", None),
    ],
)
def test_gpu_packages_follow_a_torch_that_is_kept(tmp_path, cuda, hip, driver, extra):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text(f"cuda: Optional[str] = {cuda}\nhip: Optional[str] = {hip}\n")
    assert script["gpu_extra"](metadata.PathDistribution(tmp_path / "torch.dist-info"), driver) == extra


@pytest.mark.parametrize(
    ("asked", "driver", "installed", "cuda"),
    [
        ("", None, None, None),
        ("", None, "13", "13"),
        ("", "12", "13", "12"),
        ("13", None, None, "13"),
        ("12 ", "13", "13", "12"),
    ],
)
def test_a_login_node_keeps_the_gpu_packages_or_can_ask_for_them(monkeypatch, asked, driver, installed, cuda):
    monkeypatch.setitem(script["wanted_cuda"].__globals__, "driver_cuda", lambda: driver)
    monkeypatch.setenv("SLOWCASE_CUDA", asked)
    assert script["wanted_cuda"](installed) == cuda


@pytest.mark.parametrize(
    ("driver", "cards", "build"),
    [
        (12080, "100", "+cu129"),
        (12090, "120", "+cu129"),
        (13000, "120", "==="),
        (12020, "75", "+cu126"),
        (13000, "75", "==="),
        (13000, "70", "+cu126"),
        (13000, "61,90", "==="),
        (12000, "90", "+cpu"),
        (13000, "", "+cpu"),
    ],
)
def test_torch_has_code_for_the_card_and_suits_the_driver(driver, cards, build, tmp_path, monkeypatch):
    stand_in_driver.install(tmp_path, monkeypatch, cards)
    monkeypatch.setenv("DRIVER", str(driver))
    monkeypatch.delenv("SLOWCASE_CUDA", raising=False)
    install = f"""
import runpy
script = runpy.run_path({str(HOME / "slowcase")!r})["install_torch"].__globals__
script["pip"] = lambda wanted, **_: print(wanted) or True
script["install_torch"](script["wanted_cuda"](None))
"""
    assert build in subprocess.check_output([sys.executable, "-c", install], text=True)


def test_an_unknown_cuda_is_refused(monkeypatch):
    monkeypatch.setenv("SLOWCASE_CUDA", "12.8")
    with pytest.raises(SystemExit, match="or 13, not"):
        script["wanted_cuda"](None)


def test_an_environment_that_another_python_made_gets_this_one(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to("/bin/true")
    stand_ins = {"VENV": tmp_path, "PYTHON": tmp_path / "bin/python", "pip": lambda *_, **__: True}
    for name, value in stand_ins.items():
        monkeypatch.setitem(script["set_up"].__globals__, name, value)
    script["set_up"]("run", slurm=False)
    version = subprocess.check_output([tmp_path / "bin/python", "-c", "import sys; print(sys.version)"])
    assert version.decode().strip() == sys.version


def test_a_python_that_the_pins_do_not_cover_moves_to_an_older_one_or_says_so(tmp_path, monkeypatch):
    monkeypatch.setitem(script["has_pins"].__globals__, "PINNED_FOR", ("3.9", "3.8"))
    assert not any("==" in item for item in script["requirements"]("run", None, set()))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match=r"only with Python 3\.8 to 3\.9"):
        script["move_to_a_pinned_python"](["run"])
    (tmp_path / "python3.8").symlink_to(sys.executable)
    monkeypatch.setattr(script["os"], "execv", lambda python, arguments: sys.exit(" ".join(arguments)))
    with pytest.raises(SystemExit, match=r"python3\.8 .*slowcase run"):
        script["move_to_a_pinned_python"](["run"])
