"""A profile or a race leaves the user's objects as they were, wherever they are kept."""

import copy
import functools
import random
from collections import UserDict, deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import slowcase as sc
from slowcase.profiling import function

X = torch.randn(16, 8)


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(function, "SECONDS", 0.01)
    monkeypatch.setattr(function, "WARM_UP_SECONDS", 0)


class Net(nn.Module):
    """It keeps its own optimizer, schedule and scaler."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Dropout(0.1))
        self.optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        self.seen, self.average, self.losses = 0, torch.zeros(()), []

    def step(self):
        self.train()
        self.optimizer.zero_grad()
        loss = self.layers(X).square().mean()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.schedule.step()
        self.seen += 1
        self.average = 0.9 * self.average + loss.detach()
        self.losses.append(loss.item())
        return loss.detach()

    def everything(self):
        states = [part.state_dict() for part in (self, self.optimizer, self.schedule, self.scaler)]
        gradients = [weight.grad for weight in self.parameters()]
        return copy.deepcopy([*states, gradients, self.seen, self.average, self.losses, self.training])


@dataclass(slots=True)
class Slots:
    net: Net


def in_a_class(net):
    class Config:
        held = net

    return lambda: Config.held.step()


def in_a_generator(net):
    def nets():
        while True:
            yield net

    source = nets()
    return lambda: next(source).step()


def in_a_cache(net):
    only_once = [net]
    get = functools.cache(only_once.pop)
    get()
    return lambda: get().step()


HIDING_PLACES = {
    "a method": lambda net: net.step,
    "slots": lambda net: (lambda holder: lambda: holder.net.step())(Slots(net)),
    "a class": in_a_class,
    "a UserDict": lambda net: (lambda holder: lambda: holder["net"].step())(UserDict(net=net)),
    "a generator": in_a_generator,
    "a cache": in_a_cache,
}


def race(step):
    assert list(sc.race({"one": step, "other": step}, budget=0.001).table.status) == ["ok", "ok"]


def verify(step):
    sc.profile(step).verify({"the same": lambda step: step}, only=[], budget=0.001)


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize(
    ("place", "measure"),
    [
        *((place, sc.profile) for place in HIDING_PLACES),
        ("a cache", race),
        ("a class", race),
        ("slots", verify),
    ],
)
def test_training_goes_on_as_if_nothing_had_been_measured(place, measure, steps_before):
    outcomes = []
    for is_measured in (False, True):
        torch.manual_seed(0)
        net = Net()
        step = HIDING_PLACES[place](net)
        for _ in range(steps_before):
            step()
        net.eval()
        if is_measured:
            measure(step)
        before = net.everything()
        for _ in range(4):
            step()
        outcomes.append(repr([before, net.everything()]))
    assert outcomes[0] == outcomes[1]


STEPS_TAKEN = 0


def test_the_users_own_variables_are_put_back_and_what_is_not_is_named():
    weight, average = [torch.ones(4)], {"in place": torch.zeros(4), "rebound": torch.zeros(4)}
    generators = np.random.RandomState(0), np.random.default_rng(0), random.Random(0)
    settings, recent, history, calls = SimpleNamespace(scale=1.0), deque([0], 1), [], 0
    positions, batches = np.zeros(3), iter(range(10**9))

    def step():
        global STEPS_TAKEN
        nonlocal calls
        STEPS_TAKEN, calls = STEPS_TAKEN + 1, calls + 1
        weight[0] = weight[0] * 0.5
        average["in place"].add_(1)
        average["rebound"] = average["rebound"] + 1
        settings.scale /= 2
        positions[:] += 1
        recent.append(calls)
        history.append([next(batches), *(generator.random() for generator in generators)])

    def state():
        draws = [copy.deepcopy(generator).random() for generator in generators]
        return repr([STEPS_TAKEN, calls, weight, average, settings, recent, positions, draws])

    before = state()
    notes = sc.profile(step).notes
    assert state() == before
    assert notes[-1].endswith("which were not put back: batches, history.")


def test_a_step_that_changes_only_what_is_put_back_gets_no_note():
    assert sc.profile(Net().step).notes == []


@pytest.mark.parametrize(
    "measure", [sc.profile, functools.partial(lambda step: sc.race({"a": step}, check=False, budget=0.01))]
)
def test_an_optimizer_that_first_steps_in_a_later_call_is_put_back(measure):
    weight = torch.ones(3, requires_grad=True)
    get = functools.cache([torch.optim.Adam([weight])].pop)
    optimizer, calls = get(), iter(range(10**9))

    def step():
        weight.sum().backward()
        if next(calls) % 3 == 2:
            get().step()

    measure(step)
    assert (weight.tolist(), weight.grad, dict(optimizer.state)) == ([1, 1, 1], None, {})


def test_a_model_that_the_step_makes_on_first_use_stays_as_it_was_made():
    @functools.cache
    def model():
        layer = nn.Linear(8, 1).double()
        nn.init.ones_(layer.weight)
        return layer, torch.optim.SGD(layer.parameters(), 1e-4)

    def step():
        layer, optimizer = model()
        layer(X.double()).sum().backward()
        optimizer.step()

    sc.profile(step)
    assert torch.equal(model()[0].weight, torch.ones(1, 8).double())


def test_an_interrupt_in_the_first_call_puts_everything_back():
    net = Net()
    before = repr(net.everything())

    def step():
        net.step()
        raise KeyboardInterrupt

    for measure in (sc.profile, race):
        with pytest.raises(KeyboardInterrupt):
            measure(step)
        assert repr(net.everything()) == before


@pytest.mark.parametrize("measure", [sc.profile, lambda step: sc.race({"step": step}, budget=0.01)])
def test_what_a_step_freezes_averages_or_carries_over_is_put_back(measure):
    model, frozen = nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)
    optimizer = torch.optim.SGD([*model.parameters(), *frozen.parameters()], 0.1)
    average, hidden = {"weight": torch.zeros(8, 8)}, torch.zeros(16, 8)

    def step():
        nonlocal hidden
        frozen.requires_grad_(True)
        (loss := frozen(model(X)).square().mean()).backward()
        optimizer.step()
        model.bias.requires_grad_(False)
        average["weight"].lerp_(model.weight.detach(), 0.1)
        hidden = hidden + X
        return loss.detach()

    measure(step)
    assert (model.bias.requires_grad, frozen.weight.requires_grad, frozen.weight.grad) == (True, False, None)
    assert not average["weight"].any() and not hidden.any()


@pytest.mark.parametrize("measure", [sc.profile, lambda step: sc.race({"step": step}, budget=0.01)])
def test_a_lazy_module_is_left_with_its_first_weights(measure):
    model, first = nn.LazyLinear(4), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        (loss := model(X).sum()).backward()
        first.append(model.weight.tolist())
        optimizer.step()
        return loss.detach()

    measure(step)
    assert model.weight.tolist() == first[0]
