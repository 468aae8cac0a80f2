"""Calls that have passed are compared again for the whole run, and a card that miscalculates is named."""

import collections
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import safe_cudnn, torch_private
from cudnn_guard.checks import comparison, operation, schedule
from tests.checks.layers import Function
from tests.checks.test_references import Spoiling
from tests.training import SLICES, Guarding, Tripwire, both_forms

CHECK_SECONDS = 0.02


@pytest.fixture
def clock(monkeypatch):
    """It moves only as the test says, and by `CHECK_SECONDS` in each check. `checked` has their weights and phases."""
    clock, judge = SimpleNamespace(now=0.0, checked=[]), comparison.judge
    clock.monotonic = lambda: clock.now

    def slow(reference, call, *args):
        clock.now += CHECK_SECONDS
        clock.checked.append((id(call["weight"]), reference.op.phase))
        return judge(reference, call, *args)

    for module, name, value in [(schedule, "time", clock), (operation, "time", clock), (comparison, "judge", slow)]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(schedule, "_process", schedule._Process(restarts=schedule._process.restarts))
    return clock


def layers(count=3):
    return nn.Sequential(*(nn.Conv1d(2, 2, 3, padding=1) for _ in range(count)))


def test_each_call_of_each_model_has_its_turn_within_the_budget(clock):
    models, weight, x = [layers(), layers()], torch.randn(2, 2, 1), torch.randn(2, 2, 5, requires_grad=True)
    with safe_cudnn():
        for step in range(250):
            if step == 2:
                del clock.checked[:]
            clock.now += 0.5
            sum(model(x).sum() for model in models).backward()
            F.conv1d(x.detach(), weight)
    counts = collections.Counter(clock.checked)
    assert len(counts) == 2 * 3 * 2 + 1
    assert 0.005 < CHECK_SECONDS * len(clock.checked) / clock.now < 0.01


@both_forms
@pytest.mark.parametrize("name", ["convolution", "convolution_backward"])
def test_a_fault_that_comes_late_is_found(clock, form, name):
    model, x, guarding = layers(), torch.randn(2, 2, 5, requires_grad=True), Guarding(form)

    def bare():
        clock.now += 10
        return torch.autograd.grad(model(x).square().sum(), x)

    step = guarding.wrap(bare)
    with guarding.block():
        for _ in range(20):
            step()
        with Spoiling(name, torch.Tensor.neg_):
            results = [step() for _ in range(8)]
    assert [(each.cause, each.remedy) for each in guarding.incidents] == [("cudnn_bug", "disable_cudnn")] * 3
    torch.testing.assert_close(results[-1], bare())


def test_a_turn_does_not_make_micro_batches_start_over(clock):
    model, x, wire = layers(), torch.randn(4, 2, 5), Tripwire(max_batch=2)
    with wire.on(model[1]), safe_cudnn(remedies=SLICES), torch.no_grad():
        model(x)
        fired, clock.checked, clock.now = wire.fired, [], 600.0
        model(x)
    assert clock.checked and wire.fired == fired > 0


def test_a_rare_call_has_its_turn_too(clock):
    model, x = layers(1), torch.randn(2, 2, 5)
    with safe_cudnn(), torch.no_grad():
        for _ in range(3):
            model(x)
            clock.now += 600
    assert len(clock.checked) == 3


def test_two_different_wrong_answers_point_to_the_hardware(clock):
    model, x, offsets = layers(1), torch.randn(2, 2, 5), itertools.count(1)
    with safe_cudnn() as guard, torch.no_grad():
        expected = model(x)
        clock.now += 600
        with Spoiling("convolution", lambda result: result.add_(next(offsets))):
            torch.testing.assert_close(model(x), expected)
    [incident] = guard.incidents
    assert (incident.cause, incident.recovered) == ("hardware", True)
    assert "hardware" in incident.error and "another GPU" in incident.fix


class AlwaysWrong(torch_private.DispatchMode):
    def dispatch(self, op, args, kwargs):
        return op(*args, **kwargs) * (-1 if torch_private.op_name(op) == "aten::convolution" else 1)


@both_forms
def test_a_result_that_is_wrong_without_cudnn_too_is_raised(clock, form):
    guarding, model, x = Guarding(form), layers(1), torch.randn(2, 2, 5)
    step = guarding.wrap(lambda: model(x))
    with guarding.block():
        step()
        clock.now += 600
        for _ in range(2):
            with AlwaysWrong(), pytest.raises(RuntimeError, match="with and without cuDNN"):
                step()
    assert [(each.cause, each.recovered) for each in guarding.incidents] == [("hardware", False)] * 2


def test_values_that_no_kernel_gets_right_are_no_hardware_fault(clock):
    torch.manual_seed(0)
    attention, ctc = Function(F.scaled_dot_product_attention), Function(F.ctc_loss)
    (query, key, value), labels = torch.randn(3, 1, 2, 32, 64), (torch.tensor([1, 2]), [32, 32], [1, 1])
    with safe_cudnn() as guard:
        for offset in (0, 1000):
            attention(query + offset, key / 1000 + offset, value)
            ctc(query[0].transpose(0, 1).log_softmax(2) + offset, *labels)
            clock.now += 600
    assert len(clock.checked) == 4 and not guard.incidents


def test_a_mode_that_changes_results_from_the_start_is_no_fault(clock):
    model, x = layers(1), torch.randn(2, 2, 5)
    with safe_cudnn() as guard, AlwaysWrong():
        for _ in range(3):
            model(x)
            clock.now += 600
    assert len(clock.checked) == 3 and not guard.incidents
