"""`patch()` as a remedy: when it is offered, and what its lines do."""

import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import slowcase_kernels
from slowcase_kernels.remedy import PATCH


@pytest.mark.parametrize(
    ("on_gpu", "operators", "kinds", "applies"),
    [
        (True, {"aten::cat", "aten::mm"}, set(), True),
        (True, set(), {"lost alignment"}, True),
        (True, set(), {"layout conversions"}, True),
        (True, set(), {"uncoalesced access", "unfused attention"}, True),
        (True, {"aten::mm"}, {"unfused attention"}, False),
        (False, {"aten::cat"}, {"lost alignment"}, False),
    ],
)
def test_it_applies_on_a_gpu_to_what_our_kernels_cure(on_gpu, operators, kinds, applies):
    step = SimpleNamespace(on_gpu=on_gpu, operators=operators, kinds=kinds, idle_share=0.1)
    assert PATCH["applies"](step) is applies
    step.idle_share = 0.9
    assert PATCH["applies"](step) is (applies and bool(kinds))


def test_its_lines_call_the_old_step_inside_a_patch(monkeypatch):
    events = []

    @contextmanager
    def patch():
        events.append("on")
        yield
        events.append("off")

    def step():
        events.append("step")
        return 7

    monkeypatch.setattr(slowcase_kernels, "patch", patch)
    names = {"step": step}
    exec(PATCH["lines"], names)
    assert names["step"]() == 7
    assert events == ["on", "step", "off"]
    assert names["unpatched_step"] is step


def test_it_imports_neither_slowcase_nor_torch():
    script = "import sys, slowcase_kernels.remedy; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"slowcase", "torch"} & set(imported)
