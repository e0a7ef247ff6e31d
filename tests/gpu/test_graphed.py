"""`graphed` trains as the plain step does, through all that a real loop brings."""

import random
import warnings
from functools import partial

import pytest
import torch
from torch import nn

from slowcase_kernels import graphed

OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "fused AdamW": partial(torch.optim.AdamW, fused=True),
    "SGD": partial(torch.optim.SGD, momentum=0.9),
    "RMSprop": torch.optim.RMSprop,
}


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(graph), replay(graph))[1])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*CUDA graph")
        yield seen


def training(optimizer=torch.optim.Adam):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 4))
    model[0].bias = None  # before a norm, rounding alone would decide it
    batches = list(
        zip(torch.randn(70, 16).cuda().split(16), torch.randn(70, 4).cuda().split(16), strict=True)
    )
    return model.cuda(), optimizer(model.parameters(), lr=1e-2), batches


def assert_trains_alike(loop):
    torch.testing.assert_close(loop(graphed), loop(lambda step: step), rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_new_batches_a_short_last_one_a_schedule_and_evaluation(name, replays):
    def loop(wrap):
        model, optimizer, batches = training(OPTIMIZERS[name])
        schedule, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 25), []

        @wrap
        def step(batch):
            optimizer.zero_grad()
            (loss := (model(batch["x"]) - batch["y"]).square().mean()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss

        for _ in range(5):
            model.train()
            for x, y in batches:
                losses.append(step({"x": x, "y": y}).detach())
                schedule.step()
            losses.append(model.eval()(x).sum().detach())
        assert isinstance(optimizer.param_groups[0]["lr"], float)
        return losses, model.state_dict(), [weight.grad for weight in model.parameters()]

    assert_trains_alike(loop)
    assert (len(replays), len(set(replays))) == (22, 2)


def test_gradients_accumulate_for_an_optimizer_outside(replays):
    def loop(wrap):
        model, optimizer, batches = training()
        total = torch.zeros((), device="cuda")

        @wrap
        def step(x, y, total):
            with torch.autocast("cuda", torch.bfloat16):
                loss = (model(x) - y).square().mean()
            loss.backward()
            total += loss.detach()

        for number, batch in enumerate(batches[:4] * 6):
            step(*batch, total)
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return total, model.state_dict()

    assert_trains_alike(loop)
    assert len(replays) >= 20


def test_a_batch_on_the_host_is_uploaded_before_the_graph(replays):
    model = training()[0].eval()
    step = graphed.uploading(lambda batch: model(batch[0].to("cuda")))
    for x in torch.randn(5, 8, 16):
        with torch.no_grad():
            torch.testing.assert_close(step([x]), model(x.cuda()))
    assert len(replays) == 3


def test_a_value_that_changes_late_is_noticed(replays):
    def loop(wrap):
        model, optimizer, batches = training()
        weight, noise = 1.0, torch.zeros(4, device="cuda")

        @wrap
        def step(x, y):
            (weight * (model(x) + noise - y).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()

        for number in range(48):
            if number == 8:
                weight = 0.01
            if number == 16:
                noise = torch.ones(4, device="cuda")
            if number == 24:
                model[3].p = 0.5
            if number == 32:
                model[0].weight.requires_grad_(False)
            if number == 40:
                optimizer.param_groups[0]["betas"] = (0.5, 0.9)
            step(*batches[number % 4])
        return model.state_dict()

    assert_trains_alike(loop)
    assert len(replays) >= 30


def test_a_scaler_with_a_fused_optimizer_and_a_compiled_model(replays):
    def loop(wrap):
        model, optimizer, batches = training(OPTIMIZERS["fused AdamW"])
        model[3].p = 0.0
        model.compile(backend="aot_eager")
        scaler = torch.amp.GradScaler(growth_interval=3)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            scaler.scale((model(x) - y).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()

        for batch in batches[:4] * 3:
            step(*batch)
        return model.state_dict(), scaler.get_scale()

    assert_trains_alike(loop)
    assert len(replays) == 10


@pytest.mark.parametrize(
    ("also", "reason"),
    [
        (lambda x, log: x.sum().item(), r"at test_graphed.py:\d+, .*synchronizing"),
        (lambda x, log: random.random(), "random numbers"),
        (lambda x, log: log.append(1), "it changes log"),
        (lambda x, log: print(end=""), "it prints"),
        (lambda x, log: x + torch.ones(16).cuda(), "at test_graphed.py"),
    ],
)
def test_a_step_that_cannot_be_a_graph_says_why_and_still_trains(also, reason):
    def loop(wrap):
        model, optimizer, batches = training()
        log = []

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            also(x, log)
            optimizer.step()

        for batch in batches[:4] * 2:
            step(*batch)
        return model.state_dict(), log

    with pytest.warns(UserWarning, match=f"step runs without a CUDA graph: .*{reason}"):
        assert_trains_alike(loop)
    assert (torch.cuda.get_sync_debug_mode(), torch.cuda.current_stream()) == (0, torch.cuda.default_stream())
