"""Ratios divide times of one kind, and `compare` gates on both kinds."""

import subprocess
from types import SimpleNamespace

import pytest
import torch
from simulated_gpu import LAUNCH, SimulatedGpu

import slowcase as sc
from slowcase import cli, timing
from slowcase.errors import UsageError
from slowcase.model.measurements import Case, Entry, Machine
from slowcase.racing import sampling, sustained
from slowcase.racing.contender import Contender
from slowcase.results.result import Result


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()
    clock = SimpleNamespace(perf_counter=lambda: gpu.now / 1e9, perf_counter_ns=lambda: gpu.now)
    for module in (timing, sampling, sustained):
        monkeypatch.setattr(module, "time", clock)
    return gpu


def contenders_of(calls):
    return [
        Contender(name, SimpleNamespace(call=call), SimpleNamespace(args=())) for name, call in calls.items()
    ]


def raced(clock, **calls):
    contenders = contenders_of(calls)
    sampling.Sampler(contenders, clock, lambda: None).sample(0.001)
    return Result([Case({}, {c.name: c.entry for c in contenders}, "cold")])


def launches(gpu, count, wait_after=None, **options):
    def call():
        for number in range(count):
            gpu.launch(1000, **options)
            if number == wait_after:
                gpu.synchronize()

    return call


def test_one_wait_does_not_make_equal_work_look_unequal(gpu):
    result = raced(timing.TraceClock(gpu), plain=launches(gpu, 100), waits=launches(gpu, 100, wait_after=0))
    speedup = result.speedup("plain", over="waits")
    assert (speedup.by, speedup.verdict, speedup.kernel) == ("end_to_end", "same", 1)
    assert list(result.table.time_us) == [100, 100]
    assert result.table.notes[1].startswith(timing.WAITS)


def test_a_call_longer_than_the_queue_is_not_said_to_wait(gpu):
    result = raced(timing.TraceClock(gpu), short=launches(gpu, 500), long=launches(gpu, 1500))
    for by in (None, "kernel", "end_to_end"):
        assert result.speedup("short", over="long", by=by).ratio == pytest.approx(3, rel=0.01)
    assert result.table.notes[1].startswith(timing.FULL_QUEUE)


def test_events_give_no_kernel_time_for_a_call_that_waits(gpu):
    result = raced(timing.EventClock(gpu), plain=launches(gpu, 9), waits=launches(gpu, 9, wait_after=0))
    assert list(result.table.timer) == ["wall", "wall"]
    with pytest.raises(UsageError, match="no kernel time"):
        result.speedup("plain", over="waits", by="kernel")


def test_kernel_time_never_exceeds_end_to_end_time(gpu):
    row = raced(timing.TraceClock(gpu), a=launches(gpu, 2, wait_after=0, traced_duration=90_000)).table.iloc[
        0
    ]
    assert row.time_us == row.end_to_end_us == 2 * (LAUNCH + 1000) / 1e3


def test_a_sustained_load_is_timed_once_the_clock_has_settled(gpu):
    gpu.megahertz = lambda: max(1400, 1980 - gpu.now // 4_000_000)
    gpu.millijoules = lambda: None
    (contender,) = contenders_of({"a": lambda: gpu.launch(round(2e10 / gpu.megahertz()))})
    sustained.SustainedSampler([contender], timing.GpuClock(gpu), None).sample(0.1)
    assert contender.entry.time_ns == pytest.approx([2e10 / 1400] * 6, rel=0.001)
    assert (contender.entry.timer, contender.entry.watts, contender.entry.notes) == ("sustained", None, [])


def entry(kernel, whole, timer="trace", **more):
    return Entry("ok", "", timer, [], [kernel] * 8, [whole - 1000] * 8, [whole] * 8, **more)


def test_a_disagreement_is_said_in_words():
    result = Result([Case({}, {"torch": entry(20_000, 30_000), "mine": entry(10_000, 60_000)}, "cold")])
    by_kernel, by_wall = (result.speedup("mine", over="torch", by=by) for by in (None, "end_to_end"))
    assert (by_kernel.ratio, by_kernel.verdict) == (pytest.approx(2), "faster")
    assert (by_wall.ratio, by_wall.high, by_wall.verdict) == (
        pytest.approx(0.5),
        pytest.approx(0.5),
        "slower",
    )
    for text in (str(by_kernel), str(by_wall), repr(result), result._repr_html_(), result.markdown()):
        assert "faster in kernel time, but slower end to end" in text
    with pytest.raises(UsageError, match="end_to_end"):
        result.speedup("mine", over="torch", by="wall")


def test_an_axis_may_still_be_called_by():
    cases = [Case({"by": n}, {"a": entry(n * 1000, 9000), "b": entry(1000, 9000)}, "cold") for n in (2, 3)]
    assert Result(cases).speedup("b", over="a", by=3).ratio == pytest.approx(3)


@pytest.fixture
def compare(tmp_path, capsys):
    def run(*results):
        for name, result in zip(("old.json", "new.json"), results, strict=True):
            if isinstance(result, Entry):
                result = Result([Case({}, {"step": result}, "cold")], machine=Machine("a GPU", {}))
            result.save(tmp_path / name)
        return cli.main(
            ["compare", str(tmp_path / "old.json"), str(tmp_path / "new.json")]
        ), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("new", "status", "verdict"),
    [
        (entry(259_000, 13_645_000), 1, "1 REGRESSION: slower end to end"),
        (entry(259_000, 1_540_000), 0, "1 same"),
        (entry(596_000, 1_445_000), 1, "1 REGRESSION: slower."),
        (entry(260_000, 300_000), 0, "1 faster end to end"),
        (entry(200_000, 1_450_000, "busy", held=False), 0, "1 inconclusive end to end"),
        (entry(200_000, 3_000_000, "busy", held=False), 1, "1 REGRESSION: slower end to end"),
    ],
)
def test_compare_gates_on_both_times(compare, new, status, verdict):
    got, printed = compare(entry(260_000, 1_408_000), new)
    assert (got, verdict in printed) == (status, True), printed


def test_compare_lists_the_launches_that_changed(compare):
    old, new = (entry(9000, 19_000, kernels={name: 2, "relu": 1}) for name in ("gemm_tf32", "gemm_ffma"))
    assert "step: gemm_tf32: 2 -> 0; gemm_ffma: 0 -> 2\n" in compare(old, new)[1]


def test_compare_lists_flags_variables_and_the_commit_but_no_secret(compare, monkeypatch, tmp_path):
    def commit_and_race():
        subprocess.run("git -c user.name=a -c user.email=a@b commit -qm a --allow-empty".split(), check=True)  # noqa: SIM905
        return sc.race({"neg": torch.neg}, lambda n: torch.randn(n), {"n": [9]}, budget=0.005)

    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "-q"], check=True)
    monkeypatch.delenv("CUDA_LAUNCH_BLOCKING", raising=False)
    old = commit_and_race()
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    monkeypatch.setenv("CUDA_API_TOKEN", "hunter2")
    with torch.autograd.set_detect_anomaly(True):
        printed = compare(old, commit_and_race())[1]
    for line in (
        "CUDA_LAUNCH_BLOCKING: not given -> 1",
        "torch anomaly_detection: False -> True",
        "git commit: ",
    ):
        assert line in printed
    assert "hunter2" not in (tmp_path / "new.json").read_text()
    assert sc.read(tmp_path / "old.json").table.equals(old.table)
    with pytest.raises(UsageError, match="Cannot save"):
        old.save(tmp_path)


def timed(us):
    return Entry("ok", time_ns=[1000 * us] * 8, host_ns=[1] * 8, end_to_end_ns=[1000 * us] * 8, timer="wall")


def test_a_result_gives_its_times_and_ratios_by_case():
    times = {(1, "a"): (2, 4, 8), (2, "a"): (2, 32, 16), (1, "b"): (6, 3, 3)}
    result = Result(
        [
            Case({"n": n, "kind": kind}, dict(zip("xyz", map(timed, row), strict=True)), "warm")
            for (n, kind), row in times.items()
        ]
    )
    assert {key: tuple(row) for key, row in result.wide().iterrows()} == times
    assert result.speed_over(["y", "z"]).x.to_list() == [2, 8, 0.5]
    assert result.speedups("x", ["y", "z"], "kind").ratio.to_dict() == pytest.approx({"a": 4, "b": 0.5})
    for call, message in [
        (lambda: result.wide("time_us", "n"), "Several cases have the same n"),
        (lambda: result.wide("time"), "no column 'time'. Did you mean"),
        (lambda: result.speedups("x", "y", "m"), "no axis 'm'"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_a_case_is_found_by_the_value_that_it_was_given():
    cases = {"dtype": [torch.float32], "shape": [(2, 3)]}
    result = sc.Lab("mine", "live").race(
        "r", {"a": torch.neg}, lambda dtype, shape: torch.ones(shape, dtype=dtype), cases, budget=0.01
    )
    assert result.speedup("a", over="a", dtype=torch.float32, shape=(2, 3)).ratio == 1


def test_where_all_are_wrong_the_reference_is_suspected_and_no_tolerance_is_offered():
    result = sc.race({"a": torch.neg, "b": lambda x: -x}, lambda: torch.randn(99), reference=torch.exp)
    assert "check that reference=" in repr(result) and "would pass" not in repr(result)
    with pytest.raises(UsageError, match="check that reference="):
        result.speedup("a", over="b")
