"""Choosing between recomputing first and offloading first, with times that only a GPU would measure."""

import pytest

from cudnn_guard.memory.budget import Amounts, Budget


def one_pass(budget, milliseconds):
    budget.begin(1, None, measures=True)
    budget.meter.milliseconds = lambda: milliseconds[budget.way.offloads_first]
    if budget.way.amounts == Amounts():
        budget.way.amounts, budget.ran_short = Amounts(10, 10), True


@pytest.mark.parametrize(("milliseconds", "offloads_first"), [((5, 3), True), ((3, 5), False)])
def test_the_faster_order_stays(milliseconds, offloads_first):
    budget = Budget()
    for _ in range(12):
        one_pass(budget, milliseconds)
    assert budget.is_settled and not budget.watched and budget.way.offloads_first == offloads_first


def test_a_trial_that_fails_goes_back_for_good():
    budget = Budget()
    while not budget.is_on_trial:
        one_pass(budget, (5, 3))
    budget.end_trial()
    budget.watch()
    for _ in range(8):
        one_pass(budget, (5, 3))
    assert budget.is_settled and not budget.way.offloads_first
