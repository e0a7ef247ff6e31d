"""Live profiles of functions and scripts, on the CPU."""

import copy
import sys
import time
from dataclasses import replace
from itertools import pairwise

import nbformat
import pytest
import torch
from torch import nn

import slowcase as sc
from slowcase import cli
from slowcase.errors import UsageError
from slowcase.gpu import torch_internals
from slowcase.model.stats import Interval
from slowcase.model.step import Step
from slowcase.profiling import steps, verifying, watching
from slowcase.profiling.pace import Pace
from slowcase.profiling.remedies import Remedy
from slowcase.profiling.result import Profile


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(watching, "SECONDS", 0.02)
    monkeypatch.setattr(watching, "WARM_UP_SECONDS", 0)


def line_of(function, offset):
    return f"test_profile.py:{function.__code__.co_firstlineno + offset}"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.norm = nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x):
        x = self.convolve(x)
        return self.norm(x).square().mean()


@pytest.fixture
def training():
    model, x = Net(), torch.randn(4, 4, 16, 16)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        (loss := model(x)).backward()
        optimizer.step()
        return loss.detach()

    before = copy.deepcopy(model.state_dict())
    yield step
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=True)
    assert not optimizer.state


def test_operators_have_their_module_and_line_backward_too(training):
    tracer = sys.gettrace()
    operators = sc.profile(training).operators.drop_duplicates("operator").set_index("operator")
    for name, backward in (("aten::convolution", False), ("aten::convolution_backward", True)):
        row = operators.loc[name]
        assert (row.module, row["where"], row.backward) == (
            "convolve (Conv2d)",
            line_of(Net.forward, 1),
            backward,
        )
    assert operators["where"]["aten::addcdiv_"] == line_of(training, 3)
    assert sys.gettrace() is tracer


def test_compiled_code_is_found_at_the_line_that_calls_it(tmp_path, monkeypatch):
    from torch._inductor.codecache import PyCodeCache

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "moved"))
    generated, x = PyCodeCache.load("def call(x):\n    return x @ x"), torch.randn(64, 64)

    def step():
        return generated.call(x)

    assert set(sc.profile(step).operators["where"]) == {line_of(step, 1)}


def test_host_code_is_found_at_its_line():
    x = torch.randn(64)

    def step():
        x.neg()
        time.sleep(0.05)
        x.neg()

    first = (profile := sc.profile(step)).findings[0]
    assert (first.kind, first.where) == ("host code", line_of(step, 2))
    with pytest.raises(UsageError, match="no finding 0 about an operator"):
        profile.case(0, "never.ipynb")


def test_a_step_that_runs_out_is_told_why():
    batches = iter(torch.ones(3, 4))
    with pytest.raises(UsageError, match=r"ran once, and then raised StopIteration.*must not run out"):
        sc.profile(lambda: next(batches).neg())


def test_waits_for_workers_count_by_their_mean_and_other_long_steps_are_named():
    assert Pace([10, 10, 10, 90] * 3, [0, 0, 0, 80] * 3).wall_ns == 30
    assert Pace([10] * 4, [0, 0, 0, 8]).wall_ns == 10  # the GPU worked through the wait
    assert Pace([10, 10, 10, 90] * 3, [0] * 12).wall_ns == 10
    for mean_us, is_named in ((30, True), (11, False)):
        assert (
            "the mean is" in Profile(Step("a CPU", False, 10, 5, mean_wall_us=mean_us)).answer
        ) == is_named


def test_a_finding_that_goes_below_the_floor_says_how():
    profile = sc.profile(lambda: [torch.ones(2).neg() for _ in range(200)])
    room = profile.floor_us
    profile.wall_us = profile.floor_us + room
    for share, is_said in ((1.1, True), (0.9, False)):
        profile.findings = [replace(profile.findings[0], us=share * room)]
        assert ("also removes operators" in profile.answer) == is_said


def test_no_profiler_runs_while_a_range_of_an_earlier_one_closes():
    finder, profiling = steps.StepFinder(), []
    for _ in range(8):
        torch.ones(2).neg()
        finder.tick(steps.OPTIMIZER)
        profiling.append(torch_internals.is_profiling())
    assert (sum(profiling), (True, True) in pairwise(profiling)) == (2, False)
    assert finder.steady().usual_watch().was_followed


def test_a_step_that_evaluates_is_not_taken_for_the_usual_one():
    finder = steps.StepFinder()
    for number in range(22):
        torch.ones(2).neg()
        if number == 17:
            torch.ones(2).cumsum(0)
            time.sleep(0.5)
        finder.tick(steps.OPTIMIZER)
    loop = finder.steady()
    assert loop.watches[1].length_ns > 5e8
    assert loop.usual_watch() is loop.watches[0]


def test_verify_checks_each_remedy_and_says_why_one_fails(training):
    more = {"wrapper": lambda step: step, "wrong": lambda: -training(), "raises": lambda: 1 / 0}
    found = sc.profile(training).verify(
        more, only=["channels-last", "bf16 autocast", "CUDA graph"], budget=0.01
    )
    table = found.table.set_index("remedy")
    assert dict(table.status[[*more, "channels-last"]]) == {
        "wrapper": "ok",
        "wrong": "wrong",
        "raises": "failed",
        "channels-last": "ok",
    }
    assert "ZeroDivisionError" in table.reason["raises"]
    assert "torch.channels_last" in table.lines["channels-last"]
    assert (table.lowers_precision["bf16 autocast"], 0 < table.error["bf16 autocast"] < 0.1) == (True, True)
    assert "does not apply" in table.reason["CUDA graph"]
    assert "With less precision" in repr(found)


def test_verify_combines_the_remedies_that_help():
    naps = {"a": 0.02, "b": 0.02}

    def step():
        time.sleep(sum(naps.values()))
        return torch.ones(3) * 2

    def without(name):
        def call(step):
            naps[name] = 0
            try:
                return step()
            finally:
                naps[name] = 0.02

        return lambda step: lambda: call(step)

    found = sc.profile(step).verify({name: without(name) for name in naps}, only=[], budget=1)
    assert found.best.remedy == "a + b"  # the budget buys enough rounds to outvote a stall


def test_a_remedy_that_stalled_once_is_still_tried_with_the_others():
    a, b, idle = (Remedy(name, None, "") for name in ("a", "b", "idle"))
    tried = [(a, Interval(2, 1.9, 2.1)), (b, Interval(2, 0.6, 2.1)), (idle, Interval(1.05, 0.6, 1.1))]
    assert verifying._combinations(tried) == [[a, b]]


def test_a_case_has_the_real_arguments_and_runs(tmp_path):
    x = torch.randn(1 << 20)[3:]

    def step():
        return nn.functional.gelu(x, approximate="tanh").add_(1e-9).mul_(2).mul_(0.5)

    profile, names = sc.profile(step), {}
    index = [finding.kind for finding in profile.findings].index("memory-bound chains")
    source = nbformat.read(path := profile.case(index, tmp_path / "mine.ipynb"), 4).cells[3].source
    exec(source, names)
    assert "approximate='tanh'" in source
    assert names["inputs"]()[0].data_ptr() % 64 == x.data_ptr() % 64 == 12
    assert cli.main(["run", str(path), "--out", str(tmp_path / "out")]) == 0


@pytest.mark.parametrize(
    ("subject", "words"), [(3, "not a int"), ("missing.py", "no file"), ("missing", "No such")]
)
def test_bad_subjects_are_refused(subject, words):
    with pytest.raises(UsageError, match=words):
        sc.profile(subject)


TRAINING = """import pathlib, sys, time, torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(2):
    for batch in range(4):
        time.sleep(0.05)
        model(torch.ones(8)).sum().backward()
        optimizer.step()
print("the script's own output")
with pathlib.Path(__file__).with_name("runs").open("a") as file:
    print(__name__, sys.argv[1:], file=file)
"""
INFERENCE = """import time, torch
weights = []
for _ in range(9):
    weights.append(torch.randn(8, 8))
turns = 0
while (turns := turns + 1) < 9:
    time.sleep(0.05)
    for weight in weights:
        weight @ weight
"""
STARVED = """import time, torch
def load(items):
    time.sleep(0.2)
    return torch.ones(8)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.utils.data.DataLoader(range(60), num_workers=4, collate_fn=load):
    model(x).sum().backward()
    optimizer.step()
"""


def test_a_script_runs_once_with_its_arguments(tmp_path, capfd):
    (script := tmp_path / "train.py").write_text(TRAINING)
    assert cli.main(["profile", str(script), "--lr", "3", "--csv", "--", "--out", "x"]) == 0
    assert (tmp_path / "runs").read_text() == "__main__ ['--lr', '3', '--out', 'x']\n"
    printed = capfd.readouterr()
    assert printed.out.startswith("kernel,count,total_us")
    assert ("aten::addmm,1," in printed.out, "own output" in printed.err) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "step", "where"),
    [
        (TRAINING, "optimizer.step()", "s.py:6"),
        (INFERENCE, "loop at line 6", "s.py:7"),
        (STARVED, "optimizer.step()", "s.py:7"),
    ],
    ids=["training", "inference", "starved"],
)
def test_a_scripts_steady_steps_are_found(source, step, where, tmp_path):
    (script := tmp_path / "s.py").write_text(source)
    profile = sc.profile(script)
    assert (profile.findings[0].kind, profile.findings[0].where) == ("host code", where)
    assert step in profile.notes[0]
    assert profile.startup_us > 0


@pytest.mark.slow
def test_a_script_with_no_loop_is_profiled_whole_and_one_that_fails_is_not(tmp_path):
    (script := tmp_path / "s.py").write_text("import sys, torch\ntorch.ones(9).cumsum(0)\nsys.exit()")
    profile = sc.profile(script)
    assert ("ran twice" in profile.notes[0], "aten::cumsum" in set(profile.operators.operator)) == (
        True,
        True,
    )
    script.write_text("raise SystemExit(3)")
    with pytest.raises(UsageError, match="status 3"):
        sc.profile(script)
