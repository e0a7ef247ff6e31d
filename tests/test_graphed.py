"""What `graphed` notices on the host, which needs no GPU. tests/gpu has the graphs themselves."""

import random
from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from slowcase_kernels import graphed
from slowcase_kernels.graphs import optimizers
from slowcase_kernels.graphs.host_state import HostState

step = 0  # a global of the same name as a method
SCALE = 2.0


class Defaults:
    heat = 1.0


@dataclass(slots=True)
class Slots:
    heat: float = 1.0


class Counting:
    calls = 0

    def __call__(self):
        Counting.calls += 1


def counting_in_a_closure():
    count = 0

    def step():
        nonlocal count
        count += 1

    return step


def with_a_scheduler_inside():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    return lambda: (optimizer.step(), schedule.step())


def watched(function):
    state = HostState()
    with state.watching():
        function()
    state.add("function", function)
    for optimizer in state.optimizers:
        optimizers.watch_settings(optimizer, state)
    state.save()
    return state


@pytest.mark.parametrize(
    ("make", "changed"),
    [
        (lambda: torch.ones(3).exp, None),
        (Counting, "Counting.calls"),
        (counting_in_a_closure, "count"),
        (with_a_scheduler_inside, "StepLR"),
        (lambda: lambda: random.random() < 0.001, "random"),
        (lambda: lambda: torch.rand(()) < 0.001, "random"),
        (lambda: lambda: np.random.rand(), "random"),
        (lambda: (lambda own: lambda: own.random())(np.random.default_rng()), "random"),
        (lambda: (lambda count: lambda: count.add_(1))(torch.zeros(())), "count"),
        (lambda: (lambda log: lambda: log.append(1))([]), "log"),
    ],
)
def test_what_a_step_changes_on_the_host_is_found(make, changed):
    function = make()
    state = watched(function)
    random_states = state.random_states()
    function()
    found = "random" if state.random_states() != random_states else state.first_change()
    assert found is None if changed is None else changed in found


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda run: globals().update(step=step + 1), None),
        (lambda run: setattr(run, "epoch", 1), None),
        (lambda run: run.optimizer.param_groups[0].update(lr=0.5), None),
        (lambda run: run.model.load_state_dict(run.model.state_dict()), None),
        (lambda run: globals().update(SCALE=SCALE + 1), "SCALE"),
        (lambda run: run.weights.update(l2=0.5), "weights['l2']"),
        (lambda run: run.model.eval(), "training"),
        (lambda run: setattr(run.model[1], "p", 0.5), ".p"),
        (lambda run: run.model.requires_grad_(False), "a weight"),
        (lambda run: run.model.double(), "a weight"),
        (lambda run: run.optimizer.param_groups[0].update(momentum=0.5), "momentum"),
        (lambda run: run.optimizer.load_state_dict(run.optimizer.state_dict()), "SGD"),
        (lambda run: setattr(run, "x", torch.ones(2, 4)), "run.x"),
        (lambda run: run.model.__setitem__(0, torch.nn.Linear(4, 4)), ".0"),
        (lambda run: setattr(run.model[0], "bias", torch.nn.Parameter(torch.ones(4))), "bias"),
        (lambda run: setattr(run.criterion, "weight", torch.ones(4)), "CrossEntropyLoss.weight"),
        (lambda run: run.optimizer.state.clear(), "SGD's state"),
        (
            lambda run: run.optimizer.state[run.model[0].bias].update(momentum_buffer=torch.ones(4)),
            "SGD's state",
        ),
        (lambda run: setattr(run.defaults, "heat", 0.5), "defaults.heat"),
        (lambda run: setattr(run.slots, "heat", 0.5), "slots.heat"),
        (lambda run: run.mapping.update(heat=0.5), "mapping['heat']"),
    ],
)
def test_a_change_between_calls_counts_only_if_the_step_reads_it(change, named):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.0))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    run = SimpleNamespace(model=model, optimizer=optimizer, x=torch.ones(2, 4), epoch=0, weights={"l2": 1.0})

    run.criterion, run.mapping = torch.nn.CrossEntropyLoss(torch.ones(4)), UserDict(heat=1.0)
    run.defaults, run.slots = Defaults(), Slots()

    def train():
        heat = run.defaults.heat * run.slots.heat * run.mapping["heat"]
        run.criterion(heat * run.x, torch.zeros(2, dtype=torch.long))
        (SCALE * run.weights["l2"] * run.model(run.x).sum()).backward()
        run.optimizer.step()

    state = watched(train)
    change(run)
    assert state.first_change() is None if named is None else named in state.first_change()


def test_with_no_gpu_it_is_the_step_itself_and_works_as_a_method():
    class Trainer:
        scale = torch.tensor(3.0, requires_grad=True)

        @graphed
        def step(self, x):
            return {"y": self.scale * x}

    results = [Trainer().step(torch.tensor(2.0, device="cpu"))["y"] for _ in range(2)]
    assert [(y.item(), y.requires_grad) for y in results] == [(6.0, False)] * 2
