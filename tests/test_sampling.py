"""The order of calls, the stopping rule and the statistics, on a simulated clock."""

import random
from types import SimpleNamespace

import pytest

from slowcase import timing
from slowcase.errors import TraceLost
from slowcase.gpu import machine
from slowcase.model import stats
from slowcase.model.measurements import Case, Entry
from slowcase.model.trace import Activity
from slowcase.racing import sampling
from slowcase.racing.contender import Contender
from slowcase.results.result import Result


class Simulated(timing.Clock):
    """Each contender is a function from the present time to its duration, in nanoseconds."""

    def __init__(self, throttled=lambda now: False):
        self.now, self.order, self.throttled = 0, [], throttled

    def wall(self, call, reset):
        duration = round(call.player(self.now))
        self.now += duration
        self.order.append(call.name)
        return timing.Wall(duration, duration)

    def is_throttled(self):
        return self.throttled(self.now)


@pytest.fixture
def run(monkeypatch):
    def run(durations, clock=None, warm=0.0, budget=1.0, seed=0):
        clock = clock or Simulated()
        monkeypatch.setattr(sampling, "time", SimpleNamespace(perf_counter=lambda: clock.now / 1e9))
        contenders = [Contender(name, function, None) for name, function in durations.items()]
        sampler = sampling.Sampler(contenders, clock, lambda: None)
        sampler._random.seed(seed)
        sampler.warm_up(warm, warm + budget)
        throttled = sampler.sample(budget)
        return Result([Case({}, {c.name: c.entry for c in contenders}, "warm", throttled_rounds=throttled)])

    return run


def noisy(rng, mean):
    """With 1% noise, rare spikes and a drift that every contender shares."""
    return lambda now: mean * rng.gauss(1, 0.01) * (3 if rng.random() < 0.03 else 1) * (1 + now / 2e7 % 0.2)


def test_equals_are_rarely_told_apart_and_two_percent_is_found(run):
    rng = random.Random(0)

    def count(slower):
        results = (run({"a": noisy(rng, 1e5), "b": noisy(rng, slower)}, seed=seed) for seed in range(200))
        return [result.speedup("a", over="b").verdict for result in results]

    equal = count(1e5)
    assert equal.count("faster") + equal.count("slower") <= 16
    assert count(1.02e5).count("faster") >= 180


def test_warm_up_outlasts_a_slow_start(run):
    def plateau(now):
        return 11_230_000 if now < 150e6 else 8_790_000

    assert list(run({"a": plateau, "b": plateau}, warm=0.25).table.time_us) == [8790, 8790]
    assert run({"ramp": lambda now: max(1e6, 9e6 - now / 5)}).table.time_us[0] == 1000


def test_rounds_are_complete_and_shuffled(run):
    clock = Simulated()
    run(dict.fromkeys("abc", lambda now: 1000), clock)
    rounds = [tuple(clock.order[i : i + 3]) for i in range(0, len(clock.order), 3)]
    assert {tuple(sorted(one)) for one in rounds} == {("a", "b", "c")}
    assert len(set(rounds)) > 3


def test_sampling_stops_when_precise_or_out_of_time(run):
    rng = random.Random(0)
    assert run({"a": lambda now: 1e6, "b": lambda now: 2e6}).table.rounds[0] == 12
    clock = Simulated()
    wild = run(dict.fromkeys("ab", lambda now: rng.uniform(1e6, 9e6)), clock, budget=0.5)
    assert wild.table.rounds[0] > 12
    assert clock.now < 0.65e9
    assert run({"slow": lambda now: 5e9}).table.rounds[0] == sampling.MIN_ROUNDS


def test_throttled_rounds_are_dropped_or_owned_up_to(run):
    def hot(now):
        return 3e6 < now < 9e6

    row = run({"a": lambda now: 1.5e6 if hot(now) else 1e6}, Simulated(hot)).table.iloc[0]
    assert (row.time_us, row.throttled_rounds > 0, row.notes) == (1000, True, "")
    assert run({"a": lambda now: 1e6}, Simulated(lambda now: True)).table.notes[0] == sampling.THROTTLED


@pytest.mark.parametrize(
    ("reasons", "clock", "expected"), [(0x40, 1200, True), (0x4, 1950, False), (0x1, 345, False)]
)
@pytest.mark.parametrize(("present", "absent"), [("Event", "Throttle"), ("Throttle", "Event")])
def test_throttling_needs_a_reason_and_a_low_clock(monkeypatch, present, absent, reasons, clock, expected):
    def not_found(handle):
        raise machine.pynvml.NVMLError(machine.pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    monkeypatch.setattr(machine, "_nvml_handle", lambda device: object())
    monkeypatch.setattr(machine.pynvml, f"nvmlDeviceGetCurrentClocks{absent}Reasons", not_found)
    monkeypatch.setattr(machine.pynvml, f"nvmlDeviceGetCurrentClocks{present}Reasons", lambda handle: reasons)
    monkeypatch.setattr(machine.pynvml, "nvmlDeviceGetClockInfo", lambda handle, kind: clock)
    monkeypatch.setattr(machine.pynvml, "nvmlDeviceGetMaxClockInfo", lambda handle, kind: 3105)  # a GeForce's
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(clock_rate=1_980_000))
    assert machine.is_throttled(0) is expected


def test_the_interval_is_the_sign_tests():
    # The 95% interval for the median of 20 runs from the 6th value to the 15th.
    assert stats.paired_ratio(range(1, 21), [1] * 20)[1:] == pytest.approx((6, 15))
    assert stats.paired_ratio([9] * 5, [1] * 5).verdict() == "inconclusive"


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(1.01, 1.03, "faster"), (0.9, 0.98, "slower"), (1.002, 1.004, "same"), (0.97, 1.2, "inconclusive")],
)
def test_verdicts(low, high, verdict):
    assert stats.Interval((low + high) / 2, low, high).verdict() == verdict


def test_speedups_take_the_best_rival_in_each_case_and_rates_are_held_to_the_peak():
    def case(n, **times):
        entries = {
            name: Entry("ok", "", "trace", [], [t] * 6, [1] * 6, [t + 100] * 6) for name, t in times.items()
        }
        return Case({"n": n}, entries, "cold", bytes=1000, peak_gbs=9)

    result = Result([case(1, ours=100, a=200, b=900), case(2, ours=100, a=900, b=800)])
    speedup = result.speedup("ours", over=["a", "b"])
    assert (speedup.ratio, speedup.end_to_end) == pytest.approx((4, (1.5 * 4.5) ** 0.5))
    assert list(result.table.above_peak) == [True, False, False] * 2
    with pytest.raises(ValueError, match="Known: 1, 2"):
        result.speedup("ours", over="a", n=3)


def test_a_trace_is_split_by_launch_order():
    def marker(launch, start):
        return Activity(launch, start, start + 10, "spin", stream=9)

    work = [
        Activity(4, 150, 160, "void at::k<1>()", 7),
        Activity(5, 120, 190, "Memcpy DtoD", 8),
        Activity(6, 160, 170, "spin", 7),
    ]
    trace = [marker(7, 130), *work, Activity(2, 20, 90, "flush", 7), marker(3, 100), marker(1, 0)]
    ((hold, found, end),) = timing.split_trace(trace, calls=1)
    assert (hold.launch, found, end.launch) == (3, work, 7)
    assert timing.summarize(found) == (70, "trace", {"k<1>()": 1, "Memcpy DtoD": 1, "spin": 1}, 70)
    for incomplete in (trace[1:], []):
        with pytest.raises(TraceLost):
            timing.split_trace(incomplete, calls=1)


def test_events_replace_the_trace_only_when_they_read_lower():
    assert timing.is_slowed_by_tracing([(8711_000, 8180_000)] * 6)
    assert not timing.is_slowed_by_tracing([(5500, 7800)] * 6)
    assert not timing.is_slowed_by_tracing([(2002_000, 2001_000)] * 6)
    assert not timing.is_slowed_by_tracing([(2100, 2000)] * 5 + [(2000, 2100)])
