"""What a profile sees on a real GPU. How well it ranks is benchmarks/profiles.py's job."""

import random
import sys
from functools import partial

import nbformat
import pytest
import torch
from torch import nn

import slowcase as sc
from slowcase.racing.commands import Command
from slowcase.remedies.families import compiling, graphs


def test_backward_kernels_are_credited_to_the_forward_line_and_module():
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 8)).cuda()
    x = torch.randn(64, 256, device="cuda")

    def step():
        loss = model(x).sum()
        loss.backward()

    operators = sc.profile(step).operators.set_index("operator")
    row = operators.loc["aten::gelu_backward"]
    line = step.__code__.co_firstlineno + 1
    assert (row["where"], row.module, row.backward) == (f"test_profile.py:{line}", "1 (GELU)", True)


@pytest.mark.parametrize("activities", [None, [torch.profiler.ProfilerActivity.CUDA]])
def test_torchs_profiler_works_after_a_profile(activities):
    x = torch.randn(1 << 20, device="cuda")
    sc.profile(x.neg)
    with torch.profiler.profile(activities=activities) as profile:
        x.neg()
        torch.cuda.synchronize()
    assert any("neg_kernel" in event.key and event.self_device_time_total for event in profile.key_averages())


def test_a_graph_that_cannot_be_captured_says_why_and_spoils_nothing():
    x = torch.randn(256, device="cuda")
    row = sc.profile(lambda: x.sum().item()).verify(only=["CUDA graph"], budget=0.05).table.iloc[0]
    assert (row.status, "synchronizing" in row.reason) == ("failed", True)
    assert torch.rand(9, device="cuda").isfinite().all()
    assert (torch.cuda.get_sync_debug_mode(), torch.cuda.current_stream()) == (0, torch.cuda.default_stream())


def test_remedies_leave_the_model_and_the_settings_as_they_were():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.Flatten(2), nn.Linear(196, 64)).cuda()
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.randn(8, 16, 16, 16, device="cuda")

    def step():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    def state():
        flags = torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32
        return flags, [(t.stride(), t.tolist()) for t in model.state_dict().values()], len(optimizer.state)

    before, names = state(), ["CUDA graph", "channels-last", "cuDNN autotuning", "TF32"]
    table = sc.profile(step).verify(only=names, budget=0.05).table.set_index("remedy")
    assert list(table.status[names]) == ["ok"] * 4, list(table.reason)
    assert 0 < table.error["TF32"] < 0.01
    assert state() == before


def test_a_case_has_the_operands_alignment(tmp_path):
    columns = [torch.randn((1 << 24) + 1, 1, dtype=torch.float16, device="cuda")[1:] for _ in range(3)]
    path, names = sc.profile(lambda: torch.cat(columns, 1)).case(0, tmp_path / "mine.ipynb"), {}
    exec(nbformat.read(path, 4).cells[3].source, names)
    assert [(t.data_ptr() % 16, t.dtype) for t in names["inputs"]()[0]] == [(2, torch.float16)] * 3
    assert names["original"](*names["inputs"]()).shape == (1 << 24, 3)


def small_training(make_optimizer, also=lambda optimizer: lambda: None):
    torch.manual_seed(0)
    model = nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh())]).cuda()
    x, y = torch.randn(2, 32, 64, device="cuda") / 2
    optimizer = make_optimizer(model.parameters())
    after_the_step = also(optimizer)

    def step():
        optimizer.zero_grad()
        (loss := (model(x) - y).square().mean()).backward()
        optimizer.step()
        after_the_step()
        return loss.detach()

    return step


@pytest.mark.parametrize(
    "make_optimizer",
    [partial(torch.optim.SGD, lr=0.3, momentum=0.9), torch.optim.Adam],
    ids=["momentum", "Adam"],
)
def test_a_graphs_printed_lines_train_as_the_step_does(make_optimizer):
    eager, step = small_training(make_optimizer), small_training(make_optimizer)
    pasted = {"torch": torch, "step": step}
    exec(sc.profile(step).verify(only=["CUDA graph"], budget=0.2).best.lines, pasted)
    del step
    want = [eager().item() for _ in range(100)]
    assert [pasted["step"]().item() for _ in range(100)] == pytest.approx(want, rel=1e-4)


def test_the_lines_of_a_compiled_graph_run_when_pasted():
    make_optimizer = partial(torch.optim.SGD, lr=0.3, momentum=0.9)
    lines = [compiling.COMPILE, graphs.GRAPH]
    pasted, eager = {"torch": torch, "step": small_training(make_optimizer)}, small_training(make_optimizer)
    exec("\n".join(remedy.lines for remedy in lines), pasted)
    want = [eager().item() for _ in range(20)]
    assert [pasted["step"]().item() for _ in want] == pytest.approx(want, rel=1e-3)


def counting(optimizer):
    counts = [0]
    return lambda: counts.append(counts.pop() + 1)


@pytest.mark.parametrize(
    ("also", "reason"),
    [
        (lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 5000).step, "StepLR"),
        (lambda optimizer: lambda: random.random() < 1e-6, "random numbers"),
        (counting, "counts"),
    ],
)
def test_a_graph_that_would_freeze_something_is_refused(also, reason):
    step = small_training(partial(torch.optim.SGD, lr=0.1), also)
    found = sc.profile(step).verify(only=["CUDA graph"], budget=0.05)
    assert found.best is None and reason in found.table.reason[0]


def test_a_step_with_a_scaler_is_profiled_verified_and_raced():
    model, x = nn.Linear(64, 64).cuda(), torch.randn(32, 64, device="cuda")
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    step()
    assert sc.profile(step).verify({"same": lambda step: step}, only=[], budget=0.05).table.status[0] == "ok"
    assert list(sc.race({"a": step, "b": step}, budget=0.05).table.status) == ["ok", "ok"]
    step()


@pytest.mark.parametrize(("visible", "is_on_gpu"), [("0", True), ("", False)])
def test_a_script_with_no_loop_chooses_its_own_gpus(visible, is_on_gpu, tmp_path):
    (script := tmp_path / "s.py").write_text(
        f"import os, torch\nos.environ['CUDA_VISIBLE_DEVICES'] = {visible!r}\n"
        "torch.ones(999, device='cuda' if torch.cuda.is_available() else 'cpu').cumsum(0)"
    )
    profile = sc.profile(script)
    assert ("GPU is busy" in profile.answer) == is_on_gpu and "all of it" in profile.notes[0]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_gpu_work_of_a_pools_workers_is_traced(method, tmp_path):
    (script := tmp_path / "s.py").write_text(f"""import multiprocessing
def work(count):
    import cupy
    x = cupy.ones(1000)
    for _ in range(count): x += 1
    return float(x[0])
if __name__ == "__main__":
    with multiprocessing.get_context({method!r}).Pool(2) as pool: pool.map(work, [50, 50])
    worker = multiprocessing.get_context({method!r}).Process(target=work, args=[50])
    worker.start(); worker.join()""")
    traced = Command(f"{sys.executable} {script}", 120).traced().traced
    assert (traced.problem, sum("add" in one.name for one in traced.trace.activities)) == ("", 150)
