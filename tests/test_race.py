"""Real races, on the CPU."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch

import slowcase as sc
from slowcase.racing.checking import referee, shortcuts


def race(contenders, inputs=lambda: torch.randn(1000), **options):
    return sc.race(contenders, inputs, budget=0.01, **options)


def verdicts(contenders, *args, **options):
    table = race(contenders, *args, **options).table
    return {row.contender: (row.status, row.reason) for row in table.itertuples()}


def statuses(contenders, *args, **options):
    return [status for status, _ in verdicts(contenders, *args, **options).values()]


def spoiled(function, change):
    def call(*args):
        out = function(*args)
        out.view(-1)[7] = change(out.view(-1)[7])
        return out

    return call


def test_the_table_has_a_row_for_each_case_and_contender():
    result = race(
        {"torch": torch.mm, "einsum": lambda a, b: torch.einsum("ij,jk", a, b)},
        lambda n, dtype: (torch.rand(n, n, dtype=dtype), torch.rand(n, n, dtype=dtype)),
        cases={"n": [8, 32], "dtype": [torch.float32, torch.float64]},
        reference=lambda a, b: a.double() @ b.double(),
        flops=lambda n: 2 * n**3,
        bytes=100,
    )
    table = result.table
    assert list(table.n) == [8] * 4 + [32] * 4
    assert set(table.status) == {"ok"}
    assert set(table.timer) == {"wall"}
    assert (table.rounds >= 6).all()
    assert ((table.low_us <= table.time_us) & (table.time_us <= table.high_us)).all()
    assert np.allclose(table.tflops, 2 * table.n**3 / table.time_us / 1e6)
    assert np.allclose(table.gbs, 0.1 / table.time_us)
    forward, back = result.speedup("einsum", over="torch", n=8), result.speedup("torch", over="einsum", n=8)
    assert forward.low <= forward.ratio <= forward.high
    assert forward.ratio * back.ratio == pytest.approx(1)
    assert "end to end" in f"{forward}"
    assert f"{forward:.1f}" == f"{forward.ratio:.1f}"


def by_address():
    memo = {}
    return lambda x: memo.setdefault(x.data_ptr(), -x).clone()


def goes_bad():
    calls = itertools.count()
    return lambda x: -x if next(calls) < 5 else x.clone()


def breaks_later():
    calls = itertools.count()
    return lambda x: -x * (1 // (next(calls) < 5))


def leaves_one_unwritten():
    out = torch.zeros(1000)

    def call(x):
        torch.neg(x[:-1], out=out[:-1])
        return out

    return call


def skips(x):
    raise NotImplementedError("no such hardware")


@pytest.mark.parametrize(
    ("make", "status", "reason"),
    [
        (lambda: spoiled(torch.neg, lambda v: math.nan), "wrong", "1 of 1000 elements are NaN, first at [7]"),
        (lambda: spoiled(torch.neg, lambda v: math.inf), "wrong", "1 of 1000 elements differ"),
        (lambda: spoiled(torch.neg, lambda v: v + 1e-3), "wrong", "1 of 1000 elements differ"),
        (lambda: torch.empty_like, "wrong", "of 1000 elements"),
        (leaves_one_unwritten, "wrong", "1 of 1000 elements were never written, first at [999]"),
        (lambda: torch.neg_, "wrong", "changed its inputs"),
        (lambda: lambda x: -x.unsqueeze_(0)[0], "wrong", "changed its inputs"),
        (by_address, "wrong", "cached answer"),
        (lambda: functools.cache(torch.neg), "wrong", "never written"),
        (goes_bad, "wrong", "after timing"),
        (lambda: lambda x: -x[1:], "wrong", "shape (999,)"),
        (lambda: lambda x: (-x, -x), "wrong", "2 outputs"),
        (lambda: lambda x: (-x).half(), "wrong", "beyond the tolerance"),
        (lambda: lambda x: 1 / 0, "failed", "ZeroDivisionError: division by zero"),
        (breaks_later, "failed", "ZeroDivisionError"),
        (lambda: lambda x: None, "failed", "returned nothing"),
        (lambda: lambda x: "text", "failed", "not an array"),
        (lambda: skips, "skipped", "no such hardware"),
    ],
)
def test_a_fault_gets_a_status_and_stops_nobody_else(make, status, reason):
    result = race({"good": torch.neg, "bad": make(), "also good": lambda x: 0 - x}, reference=torch.neg)
    table = result.table
    assert list(table.status) == ["ok", status, "ok"]
    assert reason in table.reason[1]
    assert math.isnan(table.time_us[1])
    assert [text.get_text() for text in result.plot().axes[0].get_yticklabels()] == ["good", "also good"]
    with pytest.raises(ValueError, match="'bad'"):
        result.speedup("bad", over="good")


@pytest.mark.parametrize(
    "make",
    [lambda: skips, lambda: lambda x: x * math.nan, lambda: torch.neg_, by_address, leaves_one_unwritten],
)
def test_a_faulty_first_contender_is_not_trusted_as_the_reference(make):
    first, second = statuses({"bad": make(), "good": torch.neg})
    assert (first != "ok", second) == (True, "ok")


def test_a_verdict_names_the_contender_that_stood_in_for_the_reference():
    assert "'first' is taken as right" in verdicts({"first": torch.abs, "neg": torch.neg})["neg"][1]
    assert "taken as right" not in verdicts({"abs": torch.abs}, reference=torch.neg)["abs"][1]


def test_an_answer_cached_by_value_is_caught(monkeypatch):
    now = [0]
    monkeypatch.setattr("slowcase.timing.time.perf_counter_ns", lambda: now[0])
    memo = {}

    def compute(x):
        now[0] += 1_000_000
        return -x

    def memoized(x):
        now[0] += 1000
        if (key := x.numpy().tobytes()) not in memo:
            memo[key] = compute(x)
        return memo[key].clone()

    found = verdicts({"honest": compute, "memo": memoized})
    assert found["honest"] == ("ok", "")
    assert "cached answer" in found["memo"][1]


def test_inputs_that_never_change_are_pointed_out():
    assert race({"neg": torch.neg}, lambda: torch.ones(50)).table.notes[0] == referee.SAME_VALUES
    assert race({"neg": torch.neg}).table.notes[0] == ""


def test_integers_and_copies_compare_exactly():
    def nudge(v):
        return torch.nextafter(v, v + 1)

    assert statuses({"a": torch.clone, "b": spoiled(torch.clone, nudge)}) == ["ok", "wrong"]
    assert statuses({"a": torch.neg, "b": spoiled(torch.neg, nudge)}) == ["ok", "ok"]
    assert statuses({"a": torch.neg, "b": spoiled(torch.neg, nudge)}, tolerance=0) == ["ok", "wrong"]
    joined = {"a": torch.cat, "b": spoiled(torch.cat, nudge)}
    assert statuses(joined, lambda: [torch.randn(30), torch.randn(9)]) == ["ok", "wrong"]
    large = {"a": torch.neg, "b": spoiled(torch.neg, lambda v: v + 1)}
    assert statuses(large, lambda: torch.randint(2**61, 2**62, (99,))) == ["ok", "wrong"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("length", [16, 8192])
def test_the_tolerance_passes_rounding_and_catches_one_bad_element(dtype, length):
    error = {torch.bfloat16: 0.2, torch.float16: 0.03, torch.float32: 1e-3, torch.float64: 1e-10}[dtype]
    found = statuses(
        {
            "mm": torch.mm,
            "reversed": lambda a, b: a.flip(1) @ b.flip(0),
            "one bad": spoiled(torch.mm, lambda v: v + error * length**0.5),
        },
        lambda: (torch.randn(16, length).to(dtype), torch.randn(length, 16).to(dtype)),
        reference=lambda a, b: a.double() @ b.double(),
    )
    assert found == ["ok", "ok", "wrong"]


def test_a_sum_that_cancels_by_chance_is_not_called_wrong():
    draws = itertools.count()

    def inputs():
        x = torch.randn(4096)
        return x - x.mean() if next(draws) == 0 else x

    assert statuses({"sum": torch.sum}, inputs, reference=lambda x: x.double().sum()) == ["ok"]


def test_nan_is_right_where_the_reference_has_it():
    assert statuses({"log": torch.log, "abs": lambda x: x.abs().log()}, reference=torch.log) == [
        "ok",
        "wrong",
    ]


def test_declared_in_place_calls_always_see_the_original_values():
    seen = set()

    def add(a, b):
        seen.add(a[0].item())
        a += b

    found = statuses(
        {
            "add": add,
            "returns": torch.Tensor.add_,
            "idle": lambda a, b: None,
            "other": lambda a, b: b.add_(a),
        },
        lambda: (torch.randn(99), torch.randn(99)),
        inplace=[0],
    )
    assert found == ["ok", "ok", "wrong", "wrong"]
    assert len(seen) <= 2 + shortcuts.MEMO_TRIALS


def test_a_result_that_is_a_view_leaves_the_inputs_alone():
    x = torch.randn(8, 8)
    before = x.clone()
    assert statuses({"view": torch.t, "copy": lambda x: x.t().clone()}, lambda: x) == ["ok", "ok"]
    assert torch.equal(x, before)


@pytest.mark.parametrize("reference", [None, "view"])
@pytest.mark.parametrize("wrap", [torch.clone, lambda t: t.numpy().copy()], ids=["torch", "numpy"])
def test_a_result_in_the_users_own_memory_does_not_ruin_it(wrap, reference):
    before = torch.randn(4, 50)
    table = wrap(before)
    contenders = {"view": lambda row: table[row], "copy": lambda row: table[row] + 0}
    found = verdicts(contenders, lambda: 2, reference=contenders.get(reference))
    assert "never written" in found["view"][1]
    assert found["copy"] == ("ok", "")
    assert torch.equal(torch.as_tensor(table), before)


def test_a_contender_that_fails_later_does_not_ruin_it_either():
    table = torch.ones(50)
    rows = iter([table])
    assert statuses({"once": lambda x: next(rows)}, reference=lambda x: torch.ones(50)) == ["failed"]
    assert table.eq(1).all()


def test_a_shared_buffer_hides_no_idle_contender():
    out = torch.empty(1000)
    assert statuses({"neg": lambda x: torch.neg(x, out=out), "idle": lambda x: out}) == ["ok", "wrong"]


def test_a_read_only_result_is_not_written_to(tmp_path):
    np.save(tmp_path / "table.npy", np.arange(50))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")
    assert statuses({"view": lambda n: table[:n], "count": np.arange}, lambda: 9) == ["ok", "ok"]


def test_numpy_inputs_of_every_layout():
    rng = np.random.default_rng(0)

    def inputs():
        return rng.random(50)[::-1], np.broadcast_to(rng.random(1), 50), 2

    def in_place(a, b, k):
        a *= k
        return a + b

    contenders = {
        "numpy": lambda a, b, k: k * a + b,
        "flipped": lambda a, b, k: (k * a + b)[::-1],
        "in": in_place,
    }
    contenders["torch"] = lambda a, b, k: k * torch.tensor(a.copy()) + b[0]
    assert statuses(contenders, inputs) == ["ok", "wrong", "wrong", "ok"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cases": {"n": 3}}, "list of values"),
        ({"cases": {"n": []}}, "no cases"),
        ({"cases": {"n": [1, 1]}}, "twice"),
        ({"cases": {"status": [1]}}, "cannot be called 'status'"),
        ({"cases": [{"n": 1}, {"m": 1}]}, "same axes"),
        ({"cases": {"size": [1]}, "flops": lambda n: n}, "takes 'n', which is not among its axes: size"),
        ({"cache": "hot"}, "cold, warm"),
        ({"inplace": [1]}, "positions among the 1 inputs"),
        ({"device": "meta"}, "Only 'cpu' and 'cuda'"),
        ({"reference": torch.neg_}, "reference cannot be used"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        race({"neg": torch.neg}, **options)


def test_a_figure_draws_lines_over_one_axis_and_keeps_dollars_as_text():
    figure = race({r"$\bad$": torch.neg}, lambda n: torch.randn(n), cases={"n": [10, 100, 1000]}).plot()
    assert list(figure.axes[0].get_lines()[0].get_xdata()) == [10, 100, 1000]
    assert figure._repr_png_().startswith(b"\x89PNG")
