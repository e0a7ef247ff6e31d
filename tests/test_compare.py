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
        (repeats(100, 101, 99), repeats(200, 201, 600), 0, "Unsettled: 1 inconclusive, at up to 4.93x."),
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


@pytest.mark.parametrize(
    "rate",
    [
        "train_samples_per_second",
        "throughput_tok_s",
        "tokens/ms",
        "ops/ms",
        "elements per us",
        "mine (images/sec)",
        "tokensPerSecond",
        "QPS",
    ],
)
def test_half_the_throughput_is_a_regression_and_twice_is_not(rate, compare):
    fast, slow = (f"batch,{rate}\n1,{one}\n8,{7 * one}\n" for one in (100.5, 50.5))
    assert (compare(fast, slow)[0], compare(slow, fast)[0]) == (1, 0)
    assert "2 faster" in compare(slow, fast)[1]
    fast, slow = (f"batch,step (ms),{rate}\n1,3.5,{one}\n8,9.5,{7 * one}\n" for one in (100.5, 50.5))
    assert (compare(fast, slow)[0], compare(slow, fast)[0]) == (1, 0)


@pytest.mark.parametrize("name", ["tok_s", "steps_sec", "torch/ms", "throughput (ms)", "ops_ms"])
def test_a_column_that_could_be_a_time_or_a_rate_decides_nothing(name, compare):
    old, new = (f"batch,{name}\n1,{one}\n8,{7 * one}\n" for one in (100.5, 50.5))
    assert compare(old, new)[0] == compare(new, old)[0] == 2


@pytest.mark.parametrize("name", ["time/ms", "step_s", "ms_per_token", "time per step (s)", "speed (ms)"])
def test_a_time_is_still_a_time(name, compare):
    old, new = (f"batch,{name}\n1,{one}\n8,{7 * one}\n" for one in (50.5, 100.5))
    assert (compare(old, new)[0], compare(new, old)[0]) == (1, 0)


NSYS = "Time (%),Total Time (ns),Instances,Avg (ns),Name\n"
TRACE = "Kernel_Name,Start_Timestamp,End_Timestamp\n"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            "model,forward (ms),total (ms)\nbert,1.5,4.5\n",
            "model,forward (ms),total (ms)\nbert,1.5,14.5\n",
            "slower",
        ),
        (
            NSYS + "100,1000000,100,10000,gemm\n",
            NSYS + "100,10000000,1000,10000,gemm\n",
            "10 times the launches",
        ),
        (NSYS + "100,1000,1,1000,a\n", NSYS + "10,1000,1,1000,a\n90,9000,1,9000,b\n", "new kernels"),
        (TRACE + "k,100,200\n", TRACE + "k,100,200\nk,300,400\nk,500,600\n", "3 times the launches"),
        (
            "kernel,calls,mean (us)\nqr,10,5.5\n",
            "kernel,calls,mean (us)\nqr,40,5.5\n",
            "4 times the launches",
        ),
        (
            "N,mine (ms),mine (GB/s)\n64,1.5,900.5\n",
            "N,mine (ms),mine (GB/s)\n64,1.5,300.5\n",
            "(GB/s) is 0.334",
        ),
    ],
)
def test_a_regression_that_the_main_time_hides_fails_the_gate(old, new, said, compare):
    status, printed = compare(old, new)
    assert status == 1 and said in printed
    assert compare(old, old)[1].endswith("No regression, at a threshold of 5%.\n")


def test_what_is_not_judged_and_has_changed_is_unsettled(compare):
    old, new = (f"N,median (ms),p99 (ms)\n64,1.5,{tail}\n" for tail in (2.5, 9.5))
    status, printed = compare(old, new)
    assert (status, printed.splitlines()[-1]) == (
        0,
        "Unsettled: 1 with a change in p99 (ms), which is not judged.",
    )


def test_an_interval_that_includes_a_regression_is_unsettled(compare):
    old, new = (
        TRACE + "".join(f"k,100,{100 + ns}\n" for ns in times) for times in ([50, 100, 200], [51, 102, 204])
    )
    assert compare(old, new)[1].splitlines()[-1].startswith("Unsettled: 1 inconclusive")


def test_rocprof_computes_count_is_of_launches(read):
    text = (
        'Kernel_Name,Count,Sum(ns),Mean(ns),Median(ns),Pct\n"gemm<1, 2>",150,4500000.5,30000.5,29000.5,83.5\n'
    )
    row = read(text).table.iloc[0]
    assert (row.contender, row.rounds, row.time_us) == ("gemm<1, 2>", 150, pytest.approx(30.0005))


@pytest.mark.parametrize(
    ("header", "old", "new", "status", "last_line"),
    [
        ("name,time_ms,status", "a,10.0,PASS", "a,10.0,FAIL", 1, "Regressions"),
        ("name,time_ms,correct", "a,10.0,True", "a,1.0,False", 1, "Regressions"),
        ("N,a (ms),b (ms),correct", "8,1.5,2.5,True", "8,1.5,2.5,False", 0, "Unsettled"),
        ("name,tok/s", "a,1000\nb,500", "a,0\nb,500", 1, "Lost"),
        ("name,time_s", "a,0.00\nb,5.0", "a,3.00\nb,5.0", 0, "Unsettled"),
        ("name,iters,total_s", "a,1000,10.0", "a,500,10.0", 0, "Unsettled"),
        ("phase,time_ms", "fwd,10.0\nbwd,20.0\nTotal,35.0", "fwd,10.0\nbwd,20.0\nTotal,70.0", 0, "Unsettled"),
        (
            "phase,time_ms",
            "fwd,10.0\nbwd,20.0\nTotal,35.0",
            "fwd,5.0\nbwd,20.0\nTotal,30.0",
            0,
            "No regression",
        ),
        ("model,MFU (%),load_s", "a,45.1,3.2", "a,22.1,3.2", 0, "Unsettled"),
        ("name,iters,total_s,ms/iter", "a,1000,10.0,10.0", "a,4000,20.0,5.0", 0, "Unsettled"),
        ("name,time_ms,saved_ms", "a,10.0,2.0", "a,5.0,7.0", 0, "No regression"),
        ("name,timestamp_s,time_ms", "a,100.0,10.0", "a,900.0,5.0", 0, "No regression"),
    ],
)
def test_the_rest_of_a_table_counts_for_what_it_says(header, old, new, status, last_line, compare):
    got, printed = compare(f"{header}\n{old}\n", f"{header}\n{new}\n")
    assert (got, printed.splitlines()[-1][: len(last_line)]) == (status, last_line)
