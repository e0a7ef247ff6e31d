"""The GPU's clocks on a simulated GPU: holds, retries and fallbacks."""

import pytest
from simulated_gpu import EVENT, LAUNCH, LOOSE, SimulatedGpu

from slowcase import timing
from slowcase.errors import TraceLost


@pytest.fixture
def gpu():
    return SimulatedGpu()


def read(clock, call, host_ns=3 * LAUNCH, times=1):
    return clock.read([call] * times, {call: host_ns}, lambda: None)[-1]


def three_kernels(gpu, between=lambda: None):
    def call():
        for _ in range(3):
            gpu.launch(1000)
            between()

    return call


def test_a_hold_leaves_out_the_gaps_between_launches_and_the_flush(gpu):
    assert read(timing.TraceClock(gpu), three_kernels(gpu)) == (3000, "trace", {"work": 3}, 3000)
    assert gpu.flushes == len(gpu.holds)


def test_a_hold_that_runs_out_is_tried_again_for_longer(gpu):
    def dawdle():
        gpu.now += 100_000

    clock, call = timing.TraceClock(gpu), three_kernels(gpu, dawdle)
    assert read(clock, call).time == 3000
    assert gpu.holds[1] == 3 * gpu.holds[0]
    assert not clock.not_held


def test_a_call_that_waits_for_the_gpu_is_not_held(gpu):
    clock, call = timing.TraceClock(gpu), three_kernels(gpu, gpu.synchronize)
    assert read(clock, call) == (3000 + 2 * LAUNCH, "trace", {"work": 3}, 3000)
    assert clock.not_held == {call: timing.WAITS}


def test_work_that_escapes_the_hold_is_timed_without_one(gpu):
    def call():
        gpu.launch(1000, stream=LOOSE)
        gpu.launch(1000)

    clock = timing.TraceClock(gpu)
    assert read(clock, call)[:2] == (LAUNCH + 1000, "trace")
    assert clock.not_held == {call: timing.LOOSE_STREAM}


def test_events_take_over_where_tracing_slows_the_kernel(gpu):
    found = read(timing.TraceClock(gpu), lambda: gpu.launch(1_000_000, traced_duration=1_050_000), times=6)
    assert found == (1_000_000 + EVENT, "events", {"work": 1}, 1_000_000 + EVENT)


def test_a_negative_time_from_events_is_taken_again_and_never_given(gpu):
    gpu.event_errors = [-0.5]
    assert read(timing.EventClock(gpu), three_kernels(gpu)) == (3000 + EVENT, "events", {}, 0)
    gpu.event_errors = [-0.5] * timing.HOLD_ATTEMPTS
    assert read(timing.EventClock(gpu), three_kernels(gpu)).time == 0


def test_a_trace_with_a_record_missing_is_not_used(gpu):
    gpu.drops_records = True
    with pytest.raises(TraceLost):
        read(timing.TraceClock(gpu), three_kernels(gpu))
