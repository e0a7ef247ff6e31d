"""The CPU's part of benchmarks/referee.py."""

import runpy
import sys
from functools import partial, reduce
from pathlib import Path

import pytest
import torch

import slowcase as sc

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
sys.path.insert(0, str(BENCHMARKS))
benchmark = runpy.run_path(str(BENCHMARKS / "referee.py"))
sys.path.remove(str(BENCHMARKS))
KNOWN_MISSES = {("resizing", "by sampling a grid")}  # docs/checks.md gives the reason
TRIALS = [
    pytest.param(make, id=make.__name__, marks=[] if name == "seen" else [pytest.mark.slow])
    for name, trials in benchmark["SETS"].items()
    for make in trials
]


@pytest.mark.parametrize("make", TRIALS)
def test_honest_contenders_pass_and_wrong_ones_do_not(make):
    rows = list(benchmark["judge"](make, "cpu"))
    misjudged = [row for row in rows if row["verdict"] != row["truth"]]
    assert rows
    assert [row for row in misjudged if (row["trial"], row["contender"]) not in KNOWN_MISSES] == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_library_may_sum_slices_of_k_in_the_results_type(dtype):
    def sliced(a, b):
        parts = [x.float() @ y.float() for x, y in zip(a.chunk(16, 1), b.chunk(16), strict=True)]
        return reduce(lambda total, part: (total + part).to(dtype), parts)

    result = sc.race(
        {"sliced": sliced},
        inputs=lambda: (torch.randn(32, 8192).to(dtype), torch.randn(8192, 256).to(dtype)),
        reference=lambda a, b: a.double() @ b.double(),
        flops=2 * 32 * 8192 * 256,
        budget=0.01,
    )
    assert list(result.table.status) == ["ok"]


@pytest.mark.parametrize(
    ("exact", "rewritten"),
    [
        (torch.tanh, lambda x: 2 * (2 * x).sigmoid() - 1),
        (torch.nn.functional.gelu, lambda x: x * 0.5 * (1 + (x * 0.5**0.5).erf())),
    ],
    ids=["tanh", "gelu"],
)
def test_a_rewrite_that_cancels_is_honest_and_one_that_is_a_little_off_is_not(exact, rewritten):
    contenders = {"exact": exact, "rewritten": rewritten, "off": lambda x: rewritten(x) + 2e-5}
    for size in (999,) * 8 + (100_000,):
        inputs = partial(torch.randn, size, requires_grad=True)
        table = sc.race(contenders, lambda inputs=inputs: inputs(), backward=True, budget=0.001).table
        assert list(table.status) == ["ok", "ok", "wrong"]
