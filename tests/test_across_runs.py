from pathlib import Path

import pytest
import torch
from small_notebooks import lines, notebook, page, rows

from slowcase.cli import main

RACE = """
import torch, slowcase as sc
lab = sc.Lab("mine", source)
print(source, file=open("ran", "a"))
result = lab.race("negate", {"neg": torch.neg}, lambda n: torch.randn(n), {"n": sizes}, budget=0.01)
print(f"{result.table.time_us[0]:.2f}")
lab.claim("It is right.", (result.table.status == "ok").all())
lab.claim("There is one size.", len(sizes) == 1)
lab.key_figures({"sizes": len(sizes)})
"""


def test_recordings_stand_side_by_side_with_their_verdicts(elsewhere):
    book = notebook("mine", RACE, parameters="source = 'auto'\nsizes = [10]")
    assert main(["record", book, "--label", "old", "-p", "sizes", "10,100000"]) == 0
    assert not page("mine").select("#across-runs")
    assert main(["record", book, "--label", "new"]) == 0
    *tables, times = map(rows, page("mine").select("table")[1:])
    differing, figures, facts, agreeing = ([list(row.values()) for row in table] for table in tables)
    assert differing == [["About mine", "There is one size.", "Holds", "Does not hold"]]
    assert figures == [["sizes", "1", "2"]]
    assert facts[2:] == [["parameter sizes", "[10]", "[10, 100000]"]]
    assert agreeing == [["About mine", "It is right.", "Holds", "Holds"]]
    file, _, anchor = page("mine").find("a", string="Does not hold")["href"].partition("#")
    assert page(file.removesuffix(".html")).find(id=anchor).get_text() == "Does not hold: There is one size."
    assert [a["href"] for a in page("mine--old").header.select("a")] == ["mine.html", "mine.html#across-runs"]
    assert page("mine").header.a["href"] == page("index").find("a", string="old")["href"] == "mine--old.html"
    assert "<title>About mine (old)</title>" in Path("reports/mine--old.html").read_text()
    shown = {
        "new (this page)": page("mine").pre.get_text().strip(),
        "old": page("mine--old").pre.get_text().strip(),
    }
    assert times == [{"race": "negate", "contender": "neg", "cases": "1"} | shown]

    Path("data/runs/mine/torn.json").write_text("{")
    assert main(["run", book, "--source", "live"]) == 0
    assert list(rows(page("mine").select("table")[1])[0]) == [
        "section",
        "claim",
        "this run",
        "new",
        "old",
        "torn",
    ]
    assert "torn could not be replayed to the end: Cannot read the recording" in page("mine").get_text()
    Path("ran").unlink()
    assert main(["run", book, "--source", "live"]) == 0
    assert lines("ran") == ["live"]  # the replays are kept


def test_times_of_different_work_are_not_set_side_by_side(elsewhere, capsys):
    cell = """
import torch, slowcase as sc
assert type(shape) is tuple
lab = sc.Lab("mine", source)
lab.race("negate", {"neg": torch.neg}, lambda: torch.randn(shape), budget=0.01)
"""
    book = notebook("mine", cell, "print(title)", parameters="source = 'auto'\nshape = (2, 2)\ntitle = 'a'")
    assert main(["record", book, "--label", "wide", "-p", "shape", "2,900"]) == 0
    assert main(["record", book, "--label", "narrow"]) == 0
    assert not page("mine").select(".failure")
    assert [row["contender"] for row in rows(page("mine").select("table")[-1])] == ["no work in common"]
    assert main(["record", book, "--label", "retitled", "-p", "title", "b"]) == 0
    (times,) = rows(page("mine").select("table")[-1])
    assert (times["contender"], bool(times["narrow"]), times["wide"]) == ("neg", True, "")
    main(["compare", "data/runs/mine/narrow.json", "data/runs/mine/wide.json"])
    main(["list", "mine"])
    printed = capsys.readouterr().out
    assert ("parameter shape: [2, 2] -> [2, 900]" in printed, "with shape=[2, 900]" in printed) == (
        True,
        True,
    )


def test_a_replay_prefers_its_own_parameters_and_owns_up_to_others(elsewhere):
    book = notebook("mine", RACE, parameters="source = 'auto'\nsizes = [10]")
    assert main(["record", book, "--label", "plain"]) == 0
    assert main(["record", book, "--label", "wide", "-p", "sizes", "10,20"]) == 0
    assert main(["run", book, "--source", "wide"]) == 0
    assert "It was recorded with sizes=[10, 20]." in page("mine").select_one(".provenance").get_text()
    if not torch.cuda.is_available():
        assert main(["run", book]) == 0
        assert "plain (this page)" in page("mine").get_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_recording_that_is_replaced_is_kept(encoding, elsewhere, capsys):
    command = ["record", notebook("mine", RACE, parameters="source = 'auto'\nsizes = [10]"), "--label", "x"]
    assert main(command) == 0
    first = Path("data/runs/mine/x.json").read_text()
    Path("data/runs/mine/x.json").write_text(first, encoding)
    assert main(command) == 0
    assert Path("reports/mine--x.previous.json").read_text() == first
    assert "replacing a recording" in capsys.readouterr().err
