"""The edits that `speedup` writes. The scripts run in this process, where a graph is just its function."""

import re
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from slowcase.gpu import flags
from slowcase.hosting import loops
from slowcase.hosting.line_watcher import UPLOADS, LineWatcher
from slowcase.hosting.outline import Stepping
from slowcase.hosting.survey import Survey
from slowcase.model.step import Step
from slowcase.remedies import built_in
from slowcase.remedies.editing import diffs
from slowcase.remedies.remedy import Remedy, Situation
from slowcase.remedies.scripts.candidates import Candidates

pytestmark = pytest.mark.usefixtures("elsewhere")
REMEDIES = {remedy.name: remedy for remedy in built_in.BUILT_IN}
EVERYTHING = Situation(
    True, set(), {"convolution"}, {"float32"}, set(), idle_share=0.5, loading_share=0.5, is_a_script=True
)
START = """\
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
batches = [(torch.randn(4, 8), torch.randn(4, 1)) for _ in range(6)]
log = []
"""


class Surveyed(BaseException):
    pass


def stop():
    raise Surveyed


def candidates_for(source, loop=None, remedies=built_in.BUILT_IN):
    path = Path("s.py").resolve()
    path.write_bytes(source if isinstance(source, bytes) else source.encode())
    survey = loops.listener = Survey(Stepping(loop and (str(path), loop)), False, stop)
    variables = {"__name__": "__main__"}
    code = loops.compile_with_marks(path.read_bytes(), str(path), variables)
    try:
        with survey.running(), survey._watching, suppress(Surveyed), flags.kept():
            survey.follow_calls()
            exec(code, variables)
    finally:
        sys.setprofile(None)
        loops.listener = loops.Listener()
    return Candidates(remedies, EVERYTHING, Step("", True, 2, 1), survey.inventory(), str(path))


def edited(source, *names, loop=None):
    files = candidates_for(source, loop).files([REMEDIES[name] for name in names])
    return next(iter(files.values()), b"").decode()


def outcome(source):
    variables = {"__name__": "__main__"}
    with flags.kept():
        exec(source, variables)
    return variables["log"], variables["model"].state_dict()


def graphed(body, loop=None):
    source = START + textwrap.dedent(body)
    new = edited(source, "CUDA graph", loop=loop)
    torch.testing.assert_close(outcome(new), outcome(source), rtol=0, atol=0)
    return new.partition("log = []\n")[2]


def test_logging_and_the_schedule_stay_outside_the_graph():
    assert graphed("""
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        for step, (x, y) in enumerate(batches):
            optimizer.zero_grad()
            # The forward pass.
            prediction = model(x)
            loss = (prediction - y).square().mean()
            log.append(loss.item())
            loss.backward()
            optimizer.step()
            schedule.step()
            if step % 2:
                log.append(prediction.sum().item())
    """) == textwrap.dedent("""
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)


        @slowcase_kernels.graphed
        def train_step(x, y):
            optimizer.zero_grad()
            # The forward pass.
            prediction = model(x)
            loss = (prediction - y).square().mean()
            loss.backward()
            optimizer.step()
            return prediction, loss


        for step, (x, y) in enumerate(batches):
            prediction, loss = train_step(x, y)
            log.append(loss.item())
            schedule.step()
            if step % 2:
                log.append(prediction.sum().item())
    """)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            """
            def train(model, optimizer):
                total = 0
                for x, y in batches:
                    loss = (model(x) - y).square().mean()
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    total += loss.detach()
                return total
            for epoch in range(2):
                log.append(train(model, optimizer))
            """,
            "\n@slowcase_kernels.graphed\ndef train_step(model, x, y, optimizer, total):",
        ),
        (
            """
            def main(scale):
                for x, y in batches:
                    (scale * (model(x) - y).square().mean()).backward()
                    optimizer.step()
                    optimizer.zero_grad()
            main(2)
            """,
            "\n    def train_step(x, y):",
        ),
        (
            """
            class Trainer:
                def __init__(self):
                    self.net, self.steps = model, 0

                def train_step(self, batch):
                    x, y = batch
                    loss = (self.net(x) - y).square().mean()
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    self.steps += 1
                    return loss.item()
            trainer = Trainer()
            for batch in batches:
                log.append(trainer.train_step(batch))
            """,
            "loss = self.graphed_train_step(x, y)\n        self.steps += 1",
        ),
        (
            """
            for step, (x, y) in enumerate(batches):
                loss = (model(x) - y).square().mean() / 2
                loss.backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
            """,
            "    forward_and_backward(x, y)\n    if step % 2:",
        ),
        (
            """
            def update(x, y):
                optimizer.zero_grad()
                (loss := (model(x) - y).square().mean()).backward()
                optimizer.step()
                return loss
            step = 0
            while step < 6:
                x, y = batches[step]
                loss = update(x, y)
                log.append(loss.item())
                step += 1
            """,
            "def train_step(x, y):\n    loss = update(x, y)\n    return loss",
        ),
        (
            """
            values = torch.zeros(3, 4)
            for x, y in batches:
                for t in range(3):
                    with torch.no_grad():
                        policy = torch.distributions.Normal(model(x), 1.0)
                        action = policy.sample()
                        values[t] = policy.log_prob(action).flatten()
                    log.append(action.sum().item())
                (model(x) - values.mean()).square().mean().backward()
                optimizer.step()
            """,
            "action, values[t] = compute_action(x)",
        ),
    ],
    ids=["a function for each epoch", "main", "a method", "accumulation", "a step function", "a rollout"],
)
def test_a_graph_is_written_for_loops_as_people_write_them(body, expected):
    assert expected in graphed(body)


def test_a_compiled_graph_ends_with_its_backward_pass_and_takes_a_second_derivative():
    new = edited(
        START
        + textwrap.dedent("""
        for x, _ in batches:
            optimizer.zero_grad()
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            slope.square().mean().backward()
            optimizer.step()
        """),
        "compiled graph",
    )
    assert (
        "trace_autograd_ops = True" in new and "graphed\n@torch.compile\ndef forward_and_backward(x):" in new
    )
    assert new.endswith("    optimizer.zero_grad()\n    forward_and_backward(x)\n    optimizer.step()\n")


def test_an_inference_loops_result_comes_out_of_its_graph():
    source = "with torch.no_grad():\n    for x, _ in batches:\n        model(model(model(x) * x) * x)\n"
    assert "return model(model(model(x) * x) * x)" in graphed(source, loop=10)


@pytest.mark.parametrize(
    ("statement", "obstacle"),
    [
        ("if loss.isnan(): continue", "s.py:11 waits for the GPU, to read a value"),
        ("loss = loss + x[x > 0].sum()", "s.py:11 waits for the GPU, since the size of index's result"),
        ("loss = loss * min(1, step / 3)", "s.py:11 reads step"),
    ],
)
def test_what_blocks_a_graph_is_named_by_its_line(statement, obstacle):
    loop = (
        f"for step, (x, y) in enumerate(batches):\n loss = model(x).sum()\n {statement}\n loss.backward()\n"
    )
    candidates = candidates_for(START + loop + " optimizer.step()\n")
    assert not candidates.graphs and obstacle in candidates.obstacles["CUDA graph"][0]


LOOP = "for x, y in batches:\n\tmodel(x).sum().backward()\n\toptimizer.step()\n"


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        ("SGD(model.parameters(), 0.1)  # é", "SGD(model.parameters(), 0.1, fused=True)  # é"),
        ("Adam([{'é': 1, 'params': model.parameters()}], foreach=True)", "}], foreach=False, fused=True)"),
        ("AdamW(\n  model.parameters(),\n  lr=1e-3,  # low\n)", "  lr=1e-3,  # low\n  fused=True,\n)"),
        ("AdamW(model.parameters(),\n      lr=1e-3)", ",\n      lr=1e-3, fused=True)"),
        ("AdamW(\n    model.parameters()\n)", "(\n    model.parameters(), fused=True\n)"),
        ("AdamW(model.parameters(), fused=True)", None),
        ("RMSprop(model.parameters())", None),
    ],
)
def test_a_keyword_follows_the_calls_own_layout(made, expected):
    new = edited(START.replace("Adam(model.parameters())", made) + LOOP, "fused optimizer")
    assert expected in new if expected else not new


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n# é\n{text}".encode("latin-1"),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\nlog", "\n\f\nlog").encode(),
    ],
    ids=["CRLF", "BOM", "Latin-1", "no last newline", "a form feed"],
)
def test_the_diff_applies_from_a_subfolder_and_keeps_every_other_byte(encode, monkeypatch):
    subprocess.run(["git", "init", "-q"], check=True)
    Path("my work").mkdir()
    monkeypatch.chdir("my work")
    source = encode(START + LOOP)
    files = candidates_for(source).files([REMEDIES[name] for name in ("fused optimizer", "CUDA graph")])
    subprocess.run(["git", "apply"], input=diffs.unified(files, diffs.folder_for(files)), check=True)
    new = Path("s.py").read_bytes()
    assert [new] == list(files.values()) and b"\ttrain_step(x)" in new
    assert new.startswith(source[: source.index(b"torch") + 5]) and new.count(b"\r\n") in (
        0,
        new.count(b"\n"),
    )
    assert new.endswith(b"\n") == source.endswith(b"\n")


def test_what_changes_nothing_is_taken_out():
    source = """\
import gc
import torch
from torch.utils.checkpoint import checkpoint
model = torch.nn.Linear(2, 2)
optimizer, log = torch.optim.SGD(model.parameters(), 0.1), []
torch.cuda.empty_cache()
for step in range(4):
    checkpoint(model, torch.ones(2), use_reentrant=False).sum().backward()
    if step == 3:
        torch.cuda.empty_cache()
        gc.collect()
    if step % 50 == 0: torch.cuda.empty_cache()

    optimizer.step()
"""
    new = edited(source, "no cache clearing", "no checkpointing")
    assert new.endswith(
        "cache()\nfor step in range(4):\n    model(torch.ones(2)).sum().backward()\n\n    optimizer.step()\n"
    )


def test_a_model_is_set_up_after_it_is_made_and_outside_its_loops():
    source = """\
import torch.nn as nn
from torch.optim import SGD
from torch import ones
def epoch(net, optimizer):
    for _ in range(3):
        net.body(ones(1, 2, 4, 4)).sum().backward()
        optimizer.step()
for fold in range(2):
    model = nn.ModuleDict({"body": nn.Sequential(nn.Conv2d(2, 2, 3))})
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(2):
        epoch(model, optimizer)
"""
    new = edited(source, "channels-last", "torch.compile")
    lines = (
        "    model.body.to(memory_format=torch.channels_last)\n    model.body = torch.compile(model.body)\n"
    )
    assert lines in new and "import torch\n" not in source
    exec(new.replace("torch.compile", ""), {})


@pytest.mark.parametrize(
    ("more", "line"),
    [
        ("", "model = torch.compile(model)"),
        ("model.state_dict()", "model.forward = torch.compile(model.forward)"),
        (
            "class Net(nn.Sequential):\n def forward(self, x): return self[0](x).sin()\nmodel = Net(*model)",
            "model.compile()",
        ),
    ],
)
@pytest.mark.slow
def test_the_line_that_compiles_a_model_really_does(more, line, monkeypatch):
    new, graphs, compile = edited(f"{START}{more}\n{LOOP}", "torch.compile"), [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model: compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    _, weights = outcome(new)
    assert f"\n{line}\n" in new and graphs
    assert ("0.weight" in weights) == bool(more)


def test_workers_go_to_the_loaders_that_are_read_and_never_to_a_stream():
    source = START + textwrap.dedent("""
        from torch.utils.data import DataLoader, IterableDataset
        class Stream(IterableDataset):
            def __iter__(self):
                return iter(batches)
        read, unread, stream = DataLoader(batches), DataLoader(log), DataLoader(Stream())
        for (x, _), _ in zip(read, stream):
            model(x).sum().backward()
            optimizer.step()
    """)
    new = edited(source, "DataLoader workers", "non-blocking copies")
    assert (
        "DataLoader(batches, num_workers=" in new
        and "DataLoader(log), DataLoader(Stream(), pin_memory=True)" in new
    )


def test_autocast_covers_the_forward_pass_and_not_the_backward():
    loop = (
        "for x, y in batches:\n  out = model(x)\n  loss = out.sum()\n  loss.backward()\n  optimizer.step()\n"
    )
    wrapped = (
        '  with torch.autocast("cpu", torch.bfloat16):\n    out = model(x)\n    loss = out.sum()\n  loss'
    )
    assert wrapped in edited(START + loop, "bf16 autocast")


def test_a_remedy_that_raises_is_reported_and_stops_no_other():
    broken = Remedy("broken", edit=lambda draft: 1 / 0)
    candidates = candidates_for(
        START + LOOP, remedies=[broken, Remedy("flag", setup="torch.set_num_threads(1)")]
    )
    assert [each.name for each in candidates.light] == ["flag"]
    assert "ZeroDivisionError" in candidates.obstacles["broken"][0]


@pytest.mark.parametrize(("also", "lasts"), [("pass", True), ("rows.append(rows[0])", False)])
def test_workers_last_between_epochs_unless_a_loop_changes_the_dataset(also, lasts):
    source = f"""{START}rows = list(batches)
loader = torch.utils.data.DataLoader(rows)
for epoch in range(2):
    for x, y in loader:
        model(x).sum().backward()
        optimizer.step()
    {also}
"""
    assert ("persistent_workers=True" in edited(source, "DataLoader workers")) == lasts


def test_a_batch_that_a_function_uploads_is_uploaded_before_the_graph(monkeypatch):
    # A cast stands in for the upload, and fp64 for the host.
    kind, obstacle = LineWatcher._kind, LineWatcher._obstacle

    def is_on_the_host(value):
        return isinstance(value, list) and any(getattr(each, "dtype", 0) == torch.float64 for each in value)

    monkeypatch.setattr(
        LineWatcher,
        "_kind",
        lambda self, value: "host tensors" if is_on_the_host(value) else kind(self, value),
    )
    monkeypatch.setattr(
        LineWatcher,
        "_obstacle",
        lambda self, op, *rest: UPLOADS if "_to_copy" in str(op) else obstacle(self, op, *rest),
    )
    new = graphed("""
        def loss_of(batch):
            x, y = (tensor.float() for tensor in batch)
            return (model(x) - y).square().mean()
        for batch in [[x.double(), y.double()] for x, y in batches]:
            loss_of(batch).backward()
            optimizer.step()
    """)
    assert "@slowcase_kernels.graphed.uploading\ndef train_step(batch):" in new


def test_a_branch_that_was_not_seen_is_not_moved_past_the_optimizer():
    new = graphed("""
        weights = list(model.parameters())
        for step, (x, y) in enumerate(batches):
            optimizer.zero_grad()
            model(x).sum().backward()
            if step > 3:
                nn.utils.clip_grad_value_(weights, 1e-9)
            optimizer.step()
    """)
    assert "    forward_and_backward(x)\n    if step > 3:" in new


@pytest.mark.parametrize(
    ("more", "added"),
    [
        ("self.size = 1", "num_workers persistent_workers"),
        ("self.size = 1\ndef grow(rows): rows.size = 2", "num_workers"),
        ("self.transforms = [__import__('random').Random(0)]", ""),
    ],
)
def test_workers_neither_miss_a_change_nor_copy_a_generator(more, added):
    rows = f"class Rows(list):\n def __init__(self):\n  super().__init__(batches)\n  {more}\n"
    source = START + rows + LOOP.replace("in batches", "in torch.utils.data.DataLoader(Rows())")
    assert re.findall(r"\w+_workers", edited(source, "DataLoader workers")) == added.split()


def test_clearing_stays_where_the_script_depends_on_it():
    loop = LOOP + "\tgc.collect()\n\ttry:\n\t\tpass\n\texcept MemoryError:\n\t\ttorch.cuda.empty_cache()\n"
    source = f"{START}import gc\nif not log: pass\nelse: gc.disable()\n{loop}"
    assert not edited(source, "no cache clearing")
    assert (
        "collect" not in (new := edited(source.replace("disable", "enable"), "no cache clearing"))
        and "empty" in new
    )


def test_a_scalers_stages_stay_together_outside_the_graph():
    new = graphed("""
        scaler = torch.amp.GradScaler("cpu")
        for x, y in batches:
            optimizer.zero_grad()
            scaler.scale(model(x).sum()).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    """)
    assert "    forward_and_backward(x)\n    scaler.unscale_(optimizer)\n    scaler.step(optimizer)\n" in new
