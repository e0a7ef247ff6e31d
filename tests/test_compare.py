import json
import math

import pytest
from result_files import FILES, FLOOR, NCU, google_run, nvbench

from slowcase import cli
from slowcase.casebook import catalog


@pytest.fixture
def compare(tmp_path, capsys):
    def run(old, new, *options):
        for name, text in (("old", old), ("new", new)):
            (tmp_path / name).write_text(text)
        status = cli.main(["compare", str(tmp_path / "old"), str(tmp_path / "new"), *options])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("seconds", "options", "status", "verdict"),
    [
        (1.005, [], 0, "1 same"),
        (1.04, [], 0, "1 slower"),
        (0.8, [], 0, "1 faster"),
        (1.07, [], 1, "1 REGRESSION: slower"),
        (1.07, ["--threshold", "10"], 0, "1 slower"),
        (1.04, ["--threshold", "0.5%"], 1, "1 REGRESSION"),
    ],
)
def test_verdicts_and_exit_status(seconds, options, status, verdict, compare):
    got, printed = compare(nvbench([1.0]), nvbench([seconds]), *options)
    assert (got, verdict in printed) == (status, True)


def test_drift_over_many_cases_is_no_regression_but_one_slow_case_is(compare):
    drifted = [1 + 0.06 * math.sin(index) for index in range(40)]
    assert max(drifted) > 1.05
    assert compare(nvbench([1.0] * 40), nvbench(drifted))[0] == 0
    status, printed = compare(nvbench([1.0] * 40), nvbench([1.2, *drifted[1:]]))
    assert (status, "Regressions: 1," in printed) == (1, True)


def test_everything_slowing_together_is_not_taken_for_drift(compare):
    assert "Regressions: 40" in compare(nvbench([1.0] * 40), nvbench([1.08] * 40))[1]


def test_it_lists_what_changed_and_what_one_side_lacks(compare):
    status, printed = compare(nvbench([1.0, 1.0]), nvbench([1.0], device="Card B"))
    assert status == 1
    assert "machine: Card A -> Card B" in printed
    assert "Only in the old file:\n  fill Elements=2048, device=0" in printed


def test_formats_can_be_mixed(compare):
    assert "1 same" in compare(FILES["nvbench.md"][0], FILES["nvbench.json"][0])[1]


def test_a_lower_rate_is_slower(compare):
    old, new = (f"n,mine\n64,{rate}\n" for rate in (100.5, 80.5))
    assert [compare(old, new, "--unit", unit)[0] for unit in ("GB/s", "ms")] == [1, 0]


def test_a_result_that_turned_wrong(compare):
    text = (catalog.HOME / "data/runs/pic_sheath/h200.json").read_text()
    broken = json.loads(text)
    (race,) = (race for race in broken["races"] if race["name"] == "sheath")
    race["cases"][0]["entries"]["sheath"].update(status="wrong", time_ns=[], host_ns=[], end_to_end_ns=[])
    assert compare(text, text)[0] == compare(json.dumps(broken), text)[0] == 0
    status, printed = compare(text, json.dumps(broken))
    assert (status, "now wrong" in printed) == (1, True)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (FLOOR, FLOOR, "--unit"),
        (nvbench([1.0]), FILES["ncu.csv"][0], "no case in common"),
        ("", FLOOR, "empty"),
    ],
    ids=["unit", "disjoint", "empty"],
)
def test_bad_input(old, new, cause, compare):
    status, printed = compare(old, new)
    assert (status, cause in printed) == (2, True)


def test_a_threshold_that_could_be_a_fraction_is_refused(compare, capsys):
    with pytest.raises(SystemExit, match="2"):
        compare(FLOOR, FLOOR, "--threshold", "0.05")
    assert "0.05% or 5%" in capsys.readouterr().err


TABLE = "N,mine (ms),torch (ms),speedup\n64,1.5,3.0,2.0\n128,3.0,6.0,2.0\n"


def repeats(*times):
    return json.dumps({"benchmarks": [google_run("A", time) for time in times]})


@pytest.mark.parametrize(
    ("old", "new", "status", "last_line"),
    [
        (TABLE, TABLE, 0, "No regression, at a threshold of 5%."),
        (TABLE, TABLE.replace("3.0,6.0,2.0", "6.0,6.0,1.0"), 1, "Regressions: 1, at a threshold of 5%."),
        *(
            (TABLE, TABLE.replace("128,3.0", f"128,{cell}"), 1, "Lost: 1 result that the old file has.")
            for cell in ("OOM", "nan", "inf", "", "0")
        ),
        (TABLE, TABLE.partition("128")[0], 1, "Lost: 2 results that the old file has."),
        (TABLE.partition("128")[0], TABLE, 0, "Unsettled: 2 in one file only."),
        (TABLE.replace("1.5", "OOM"), TABLE, 0, "No regression, at a threshold of 5%."),
        (TABLE.replace("1.5", "error"), TABLE.replace("1.5", "error"), 0, "Unsettled: 1 still failed."),
        (TABLE, TABLE.replace("mine (ms)", "mine (GB/s)"), 0, "Unsettled: 2 no time."),
        (repeats(100, 101, 99), repeats(200, 201, 600), 0, "Unsettled: 1 inconclusive, at up to 2.01x."),
        (NCU, NCU.replace("(8,", "(4,").replace("12.5", "99.5"), 1, "Regressions: 1, at a threshold of 5%."),
    ],
)
def test_the_last_line_says_no_regression_only_when_all_is_settled(old, new, status, last_line, compare):
    got, printed = compare(old, new)
    assert (got, printed.splitlines()[-1]) == (status, last_line)


def test_it_shows_the_readers_notes(compare):
    printed = compare(TABLE, TABLE + "Total,4.5,9.0,2.0\n")[1]
    assert "Notes:\n  Axes: N." in printed and "Notes on the new file:\n  Rows left out" in printed


def test_a_counter_as_the_time(compare):
    old, new = (json.dumps({"benchmarks": [google_run("A", 5, gpu_ms=time)]}) for time in (1, 2))
    assert [compare(old, new)[0], compare(old, new, "--counter", "gpu_ms")[0]] == [0, 1]


@pytest.mark.parametrize("runs", [1, 2])
def test_babelstreams_rounded_times_raise_no_alarm_and_hide_none(runs, compare):
    def printed(rate, seconds):
        return f"Function MBytes/sec Min (sec) Max Average\nCopy {rate} {seconds} 0.0001 0.0001\n" * runs

    old = printed(3_580_000, "0.00007")
    assert "1 same" in compare(old, printed(3_578_000, "0.00008"))[1]
    assert compare(printed(4_100_000, "0.00007"), old)[0] == 1
