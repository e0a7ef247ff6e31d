"""The public Remedy, its registry and its entry point."""

import json
import time
from importlib import metadata

import pytest
import torch

import slowcase as sc
from slowcase.errors import UsageError
from slowcase.profiling import function
from slowcase.remedies import built_in, remedy

AWAKE = "sleepy = step\nstep = lambda: sleepy(nap=False)"


@pytest.fixture(scope="module")
def profile():
    x = torch.randn(64, 64)

    def step(nap=True):
        if nap:
            time.sleep(0.003)
        return x @ x

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(function, "SECONDS", 0.01)
        patch.setattr(function, "WARM_UP_SECONDS", 0)
        return sc.profile(step)


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(remedy, "_registered", {})


def test_a_remedys_own_lines_are_checked_raced_and_predicted(profile):
    good = sc.Remedy("awake", AWAKE, addresses=lambda finding: finding.kind == "host code")
    bad = sc.Remedy("doubled", "once = step\nstep = lambda: 2 * once(nap=False)")
    rough = sc.Remedy("rough", "fine = step\nstep = lambda: fine().half().float()", lowers_precision=True)
    found = profile.verify([good, bad, rough], only=[], budget=0.1)
    table = found.table.set_index("remedy")
    assert (found.best.remedy, found.best.lines, table.status["doubled"]) == ("awake", AWAKE, "wrong")
    assert table.predicted["awake"] > 2 and table.measured["awake"] > 2
    assert 1e-5 < table.error["rough"] < 1e-2
    assert json.loads(found.report().json())["best"] == "awake"
    assert f"```python\n{AWAKE}\n```" in found.report().markdown()


def test_a_registered_remedy_is_tried_where_it_applies(profile, monkeypatch):
    monkeypatch.setattr(built_in, "BUILT_IN", ())
    sc.Remedy(
        "awake", lambda situation: AWAKE, applies=lambda situation: "aten::mm" in situation.operators
    ).register()
    sc.Remedy(
        "for convolutions", AWAKE, applies=lambda situation: "convolution" in situation.families
    ).register()
    sc.Remedy("broken", AWAKE, applies=lambda situation: situation.nothing).register()
    table = profile.verify(budget=0.05).table.set_index("remedy")
    assert dict(table.status) == {"awake": "ok", "broken": "failed"}
    assert "AttributeError" in table.reason["broken"]


def test_a_package_offers_remedies_through_an_entry_point(profile, tmp_path, monkeypatch):
    (tmp_path / "offers.py").write_text(f"AWAKE = {{'name': 'awake', 'lines': {AWAKE!r}}}")
    (folder := tmp_path / "offers-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: offers\nVersion: 1\n")
    (folder / "entry_points.txt").write_text("[slowcase.remedies]\ngood = offers:AWAKE\nlost = nowhere:X\n")
    monkeypatch.syspath_prepend(tmp_path)
    table = profile.verify(only=["awake", "lost"], budget=0.05).table.set_index("remedy")
    assert dict(table.status) == {"awake": "ok", "lost": "failed"}
    assert "nowhere" in table.reason["lost"]


def test_our_own_patch_arrives_that_way(profile):
    assert "slowcase_kernels.remedy:PATCH" in [
        one.value for one in metadata.entry_points(group=remedy.ENTRY_POINTS)
    ]
    (reason,) = profile.verify(only="patch()").table.reason
    assert reason == "it does not apply to this step and device"


def test_what_is_no_remedy_is_refused(profile):
    with pytest.raises(UsageError, match="needs a name"):
        sc.Remedy("")
    with pytest.raises(UsageError, match="text or a function as lines"):
        sc.Remedy("mine", ["step = step"])
    with pytest.raises(UsageError, match="list of Remedy objects"):
        profile.verify([print])
