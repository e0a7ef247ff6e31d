"""Recording and replaying, in one process."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot

import slowcase as sc
from slowcase import markup, plots
from slowcase.casebook import catalog, fingerprints, protocols, recording
from slowcase.errors import UsageError
from slowcase.lab import protocol
from slowcase.results.ratios import Speedup


def negate(lab, sizes=(8, 16), names=("neg", "broken"), **options):
    def broken(x):
        raise OSError("no /home/someone/lib/thing.so")

    contenders = {name: {"broken": broken}.get(name, torch.neg) for name in names}
    cases = {"shape": [(n, 2) for n in sizes], "dtype": [torch.float16]}
    return lab.race(
        "negate", contenders, lambda shape, dtype: torch.randn(shape).to(dtype), cases, budget=0.01, **options
    )


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.cu").write_text("one")
    with monkeypatch.context() as command:
        command.setenv(protocol.FOLDER_VARIABLE, str(tmp_path))
        lab = sc.Lab("demo", "live", measures=["mine.cu"])
        table = negate(lab).table
        assert lab.probe("pair", lambda n: (n, torch.arange(n)), n=2) == [2, [0, 1]]
    told = protocol.read_journal(tmp_path)
    sections = {measurement["section"]: [measurement["entry"]] for measurement in told.measurements}
    made = recording.from_json({"format": 3, "date": "2026"} | told.labs[0] | sections)
    made.protocols, made.code = (
        protocols.used_by(made),
        recording.MeasuredCode(0, fingerprints.of_statements([])),
    )
    path = catalog.recording_path("demo", "first", tmp_path)
    path.parent.mkdir(parents=True)
    path.write_text(made.to_text())
    return path, table


def test_a_replay_shows_what_the_live_run_did(recorded, capsys):
    lab = sc.Lab("demo", "first")
    assert "Replayed from a recording" in capsys.readouterr().out
    pd.testing.assert_frame_equal(negate(lab).table, recorded[1])
    assert lab.probe("pair", pytest.fail, n=2) == [2, [0, 1]]
    assert negate(lab, sizes=[16], names=["neg"]).table.time_us.tolist() == [recorded[1].time_us[2]]


def test_a_recording_holds_no_path(recorded):
    assert "OSError: no thing.so" in recorded[0].read_text()
    assert not re.search(r"/\w+/\w+/", recorded[0].read_text())


def test_what_was_not_recorded_is_an_error_that_lists_what_was(recorded):
    lab = sc.Lab("demo", "first")
    with pytest.raises(UsageError, match=re.escape("It has shape: [8, 2], [16, 2]")):
        negate(lab, sizes=[32])
    with pytest.raises(UsageError, match="Known: neg, broken"):
        negate(lab, names=["new"])
    with pytest.raises(UsageError, match="cache=warm"):
        negate(lab, cache="warm")
    with pytest.raises(UsageError, match="recorded with n=2, not n=3"):
        lab.probe("pair", print, n=3)
    with pytest.raises(UsageError, match="Did you mean 'first'"):
        sc.Lab("demo", "frist")


def test_a_live_failure_never_falls_back(recorded):
    with pytest.raises(ZeroDivisionError):
        sc.Lab("demo", "live").probe("pair", lambda n: n / 0, n=2)


def test_a_changed_source_makes_the_recording_stale(recorded, tmp_path, capsys):
    sc.Lab("demo", "first")
    assert "stale" not in capsys.readouterr().out
    (tmp_path / "mine.cu").write_text("two")
    sc.Lab("demo", "first")
    assert "stale: mine.cu changed" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recording_saved_by_an_editor_reads_the_same(recorded, encoding):
    path = recorded[0]
    clean = recording.read(path)
    path.write_bytes(
        json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n").encode(encoding)
    )
    assert recording.read(path) == clean


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "Cannot read the recording"),
        (lambda text: "[]", "not an object"),
        (lambda text: "[" * 100_000, "recursion"),
        (lambda text: text.replace('"format":3', '"format":4'), "format 4"),
        (lambda text: text.replace('"time_ns":[', '"time_ns":[1,', 1), "samples are missing"),
        (lambda text: text.replace('"time_ns":[', '"time_ns":[-', 1), "time_ns"),
    ],
)
def test_a_damaged_recording_is_refused(recorded, damage, message):
    recorded[0].write_text(damage(recorded[0].read_text()))
    with pytest.raises(UsageError, match=message):
        sc.Lab("demo", "first")


def test_csv_cells_cannot_be_formulas():
    assert (
        markup.to_csv([["=1+1", " @x", "-2.5", -3, "-x", "a,b", float("nan")]])
        == "'=1+1,' @x,-2.5,-3,'-x,\"a,b\",\r\n"
    )


def test_an_excerpt_loses_its_margin_whatever_directives_it_holds(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    body = "#pragma unroll\n    for (;;)\n#if A\n        a();\n#endif"
    (tmp_path / "mine.cu").write_text(f"    // begin: loop\n{body}\n    // end: loop\n")
    sc.Lab("demo", "live").excerpt("mine.cu", "loop")
    assert repr("for (;;)\n#if A\n    a();\n#endif") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("show", "message"),
    [
        (lambda lab: lab.claim("x", lambda: False), "not a function"),
        (lambda lab: lab.claim("x", "slower"), "not a str"),
        (lambda lab: lab.claim("x", Speedup(2, 0.5, 8, "inconclusive", 2)), "not a Speedup. Test the end"),
        (lambda lab: lab.probe("x", 3), "needs a function"),
        (lambda lab: lab.figure(None, "x"), "not a NoneType"),
        (lambda lab: lab.figure(pyplot, "x"), "not a module"),
    ],
)
def test_a_slip_is_named(show, message):
    with pytest.raises(UsageError, match=message):
        show(sc.Lab("demo", "live"))


@pytest.mark.parametrize(
    ("data", "cells"),
    [
        (pd.Series({"fast": 1e-5, "slow": 0.5}, name="t"), ["index", "t", "fast", "1e-05", "slow", "0.50"]),
        (pd.DataFrame({"t": [0.0]}, [256]), ["index", "t", "256", "0.00"]),
        (pd.concat([pd.DataFrame({"t": [1]})] * 2), ["t", "1", "1"]),
        ({"t": [1, 2]}, ["t", "1", "2"]),
    ],
)
def test_a_table_keeps_its_labels_and_its_small_numbers(data, cells, monkeypatch):
    lab, shown = sc.Lab("demo", "live"), []
    monkeypatch.setattr("slowcase.lab.display.display", lambda data, raw: shown.append(data["text/html"]))
    lab.table(data)
    assert re.findall(r"<t[hd]>(.*?)<", shown[0]) == cells


def test_a_users_figure_keeps_its_label_and_is_shown_once():
    figure, ax = pyplot.subplots()
    figure.supxlabel("size")
    for _ in range(2):
        sc.Lab("demo", "live").figure(ax, "alt", caption="source")
    assert [text.get_text() for text in figure.texts] == ["size", "source"]
    assert not pyplot.fignum_exists(figure.number)


def test_a_line_is_broken_where_there_is_no_result():
    _, (ax,) = plots.figure()
    plots.columns(ax, pd.DataFrame({"mine": [1.0, None, 3.0]}))
    assert np.isnan(ax.get_lines()[0].get_ydata()).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("condition", "when", "verdict"),
    [
        (1, 1, "Holds"),
        (float("nan"), 1, "Does not hold"),
        (False, 0, "Does not apply"),
        (None, 1, "Does not apply"),
    ],
)
def test_a_claim_holds_only_if_it_applies_and_is_true(condition, when, verdict, capsys):
    sc.Lab("mine", "live").claim("It is so.", condition, when=when)
    assert f"{verdict}: It is so." in capsys.readouterr().out
