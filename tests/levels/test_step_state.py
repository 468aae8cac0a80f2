"""What a decorated function does around its model, when it is called a second time."""

import contextlib
import random
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.endings import LATE, ROWS, Net, Trial, endings

CALLED_AGAIN = [Trial("decorator", "backward"), Trial("decorator", "backward", lasting=True, start=LATE)]


def backward(net, output, weight=1.0):
    """With a penalty on the weights, backward cannot be finished in place."""
    ((output.sin().sum() + net.first.weight.square().sum()) * weight).backward()
    return output.detach()


@contextlib.contextmanager
def counted(net, before):
    net.scale += before
    yield
    net.scale += not before


AROUND = {
    "attribute": lambda net: mock.patch.object(net, "scale", 3.0),
    "configuration": lambda net: mock.patch.object(net.config, "scale", 3.0),
    "tensor": lambda net: mock.patch.object(net, "mask", torch.full((8,), 2.0)),
    "hook": lambda net: net.first.register_forward_hook(lambda _, __, output: output * 2),
    "counted before": lambda net: counted(net, before=True),
    "counted after": lambda net: counted(net, before=False),
}


@pytest.mark.parametrize("case", AROUND)
def test_a_setting_that_it_swaps_around_the_models_call_rules_a_second_call_out(case):
    def scales(net, hidden):
        return hidden * net.scale * net.config.scale * (1 if net.mask is None else net.mask)

    def job():
        net = Net(scales, scale=1.0, config=SimpleNamespace(scale=1.0), mask=None)

        def step(x):
            with AROUND[case](net):
                output = net(x)
            return backward(net, output), net.scale, net.config.scale, net.mask

        return net, step

    assert endings(job, CALLED_AGAIN) == {"refused"}


OWN_GENERATORS = {
    "torch": lambda: partial(torch.rand, (), generator=torch.Generator().manual_seed(1)),
    "NumPy": lambda: np.random.default_rng(1).random,
    "Python": lambda: random.Random(1).random,
    "expression": lambda: (float(number) for number in range(99)).__next__,
}


@pytest.mark.parametrize("kind", OWN_GENERATORS)
def test_its_own_generators_are_drawn_from_once(kind):
    def job():
        net, draw = Net(), OWN_GENERATORS[kind]()
        return net, lambda x: backward(net, net(x), draw())

    assert endings(job, CALLED_AGAIN) == {"refused"}


def test_the_global_generators_are_rewound():
    def job():
        net = Net()
        return net, lambda x: backward(net, net(x + torch.rand(8)), random.random() + np.random.rand())

    assert endings(job, CALLED_AGAIN) == {"equal"}


@pytest.mark.parametrize(("place", "expected"), [("ahead", "refused"), ("after", "equal")])
def test_a_meter_is_an_obstacle_only_ahead_of_the_fault(place, expected):
    def job():
        net, meter = Net(), SimpleNamespace(rows=0, losses=[])

        def step(x):
            if place == "ahead":
                meter.rows += len(x)
            output = backward(net, net(x), 1 + meter.rows / ROWS)
            meter.losses.append(output.sum().item())
            return meter.rows, list(meter.losses)

        return net, step

    assert endings(job, CALLED_AGAIN) == {expected}


def test_a_learning_rate_that_it_computes_from_its_arguments_is_no_obstacle():
    def job():
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(net.parameters(), lr=1.0), 1, 0.5)

        def step(x):
            for group in optimizer.param_groups:
                group["lr"] = x.abs().mean().item() / 100
            optimizer.zero_grad()
            backward(net, net(x))
            optimizer.step()
            scheduler.optimizer.step()
            scheduler.step()
            return scheduler.get_last_lr()

        return net, step

    assert endings(job, CALLED_AGAIN) == {"equal"}


def test_a_list_that_the_model_adds_to_is_rolled_back():
    def job():
        net, cache = Net(lambda net, hidden, cache: cache.append(1) or hidden * len(cache)), []
        return net, lambda x: backward(net, net(x, cache))

    assert endings(job, CALLED_AGAIN) == {"equal"}


def test_a_mode_that_the_error_has_left_behind_is_not_taken_for_the_old_one():
    def job():
        net = Net()

        def step(x):
            was_training = net.training
            net.eval()
            output = backward(net, net(x))
            net.train(was_training)
            return output, [module.training for module in net.modules()]

        return net, step

    assert endings(job, CALLED_AGAIN) == {"refused"}


def test_a_step_that_turns_training_on_after_a_validation():
    def job():
        net = Net()

        def step(x):
            output = backward(net, net.train()(x))
            net.eval()
            return output

        return net, step

    assert endings(job, CALLED_AGAIN) == {"equal"}
