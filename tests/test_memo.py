import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from slowcase_kernels.common import memo, torch_internals


def counting():
    numbers = iter(range(1, 10**6))
    return memo.Memo(lambda tensors, *options: next(numbers))


@pytest.mark.parametrize("private", [True, False])
def test_tensors_of_one_kind_share_a_plan_and_no_others_do(private, monkeypatch):
    if not private:
        monkeypatch.setattr(torch_internals, "_GUARDS", None)
    plans, x = counting(), torch.zeros(4, 4)
    assert [plans.look_up([t]).plan for t in (x, torch.ones(4, 4))] == [1, 1]
    others = (x.T, x.half(), x[:2], torch._neg_view(x), x.clone().requires_grad_())
    assert [plans.look_up([t])[1:] for t in others] == [(n, n == 6) for n in range(2, 7)]
    assert plans.look_up([x], "an option").plan == 7
    assert [plans.look_up([x, x]).plan for _ in range(2)] == [8, 8]
    with torch.autocast("cpu"):
        assert plans.look_up([x]).plan == 9
    with FlopCounterMode(display=False):
        assert plans.look_up([x]).plan is None
    assert [plans.look_up([t]).plan for t in (x, x.to_sparse(), "text")] == [1, None, None]


def test_it_does_not_grow_for_ever():
    plans = counting()
    for size in range(3 * memo.MAX_KEYS):
        plans.look_up([torch.empty(size)])
    assert plans.look_up([torch.empty(0)]).plan == 3 * memo.MAX_KEYS + 1
