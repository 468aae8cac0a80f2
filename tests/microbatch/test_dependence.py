"""Dependence on the batch that a few rows do not show, and specs that must not be reused."""

import os
import random
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from torch.func import functional_call
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

from cudnn_guard import safe_cudnn
from cudnn_guard.engine import scope
from cudnn_guard.microbatch import specs
from tests.endings import AGAIN, IN_BACKWARD, LATE, ROWS, SLICED, Net, Trial, ending, endings, plain_step


def with_capacity(h):
    chosen = nn.functional.one_hot(h[:, :2].argmax(1), 2)
    return h * ((chosen.cumsum(0) <= 5) * chosen).sum(1, keepdim=True)


ACROSS_ROWS = {
    "capacity": with_capacity,
    "capacity by a slice": lambda h: h.index_fill(0, (h[:, 0] > -2).nonzero()[6:, 0], 0),
    "capacity by rank": lambda h: h * (h.detach().flatten().argsort().argsort().view_as(h) < 70),
    "capacity by a product": lambda h: h * (torch.ones(len(h), len(h)).tril() @ torch.ones(len(h), 1) <= 8),
    "load by scattering": lambda h: h / torch.zeros(8).index_add(0, h.argmax(1), torch.ones(len(h))).clamp(min=3),
    "branch on the maximum": lambda h: h / 2 if h.max() > 0.93 else h,
    "branch on a list's maximum": lambda h: h / 2 if max(h.flatten().tolist()) > 0.93 else h,
    "branch on the first row": lambda h: h * 2 if h[0, 0] > 0.6 else h,
    "branch on the size": lambda h: h / 2 if len(h) > 8 else h,
    "branch on a selection's size": lambda h: h / 2 if len(h[h[:, 0] > -2]) > 8 else h,
    "branch on a middling size": lambda h: h / 2 if 3 < len(h) < 8 else h,
    "clamped maximum": lambda h: h / h.abs().max().clamp(min=0.95),
    "position": lambda h: h * (torch.arange(len(h)) < 8)[:, None],
    "last rows": lambda h: torch.cat([h[:-8], h[-8:] * 2]),
    "the row before, where a value is rare": lambda h: torch.where(h > 0.93, h.roll(1, 0), h),
    "mixup now and then": lambda h: h + h.flip(0) if random.random() < 0.4 else h,
}


@pytest.mark.parametrize("case", ACROSS_ROWS)
def test_such_a_module_runs_whole(case):
    assert endings(lambda: Net(lambda _, hidden: ACROSS_ROWS[case](hidden)), SLICED) == {"equal"}


def mixed(hidden, share):
    return hidden + hidden.flip(0) * share if share else hidden


def by_argument():
    net = Net(lambda _, hidden, share: mixed(hidden, share))
    return net, lambda x, on: plain_step(net, x, float(on))


def by_attribute():
    net = Net(lambda net, hidden: mixed(hidden, net.share))
    return net, lambda x, on: (net.set("share", on), plain_step(net, x))


def by_builtin_attribute():
    net = Net(lambda net, hidden: net.softmax(hidden), softmax=nn.Softmax(1))
    return net, lambda x, on: (setattr(net.softmax, "dim", int(not on)), plain_step(net, x))


def by_closure():
    options = {}
    net = Net(lambda _, hidden: mixed(hidden, options["share"]))
    return net, lambda x, on: (options.update(share=on), plain_step(net, x))


def by_tensor():
    net = Net(lambda net, hidden: hidden + net.share * hidden.flip(0), share=torch.zeros(8))
    return net, lambda x, on: (net.share.fill_(on).clone(), plain_step(net, x))


def by_dim(read, write):
    """No branch shows the change."""
    net = Net(read)
    return net, lambda x, on: (write(int(not on)), plain_step(net, x))


CONFIG = SimpleNamespace(head={"dim": 1})


def by_nested_global():
    return by_dim(lambda _, hidden: hidden.softmax(CONFIG.head["dim"]), lambda dim: CONFIG.head.update(dim=dim))


def by_nonlocal():
    dim = 1

    def write(value):
        nonlocal dim
        dim = value

    return by_dim(lambda _, hidden: hidden.softmax(dim), write)


def by_class_attribute():
    class Head(nn.Module):
        def forward(self, hidden):
            return hidden.softmax(self.dim)

    net = Net(lambda net, hidden: net.head(hidden), head=Head())
    return net, lambda x, on: (setattr(Head, "dim", int(not on)), plain_step(net, x))


def by_environment():
    return by_dim(lambda _, h: h.softmax(int(os.getenv("HEAD_DIM"))), lambda dim: os.environ.update(HEAD_DIM=str(dim)))


@pytest.mark.parametrize(
    "build",
    [
        *(by_argument, by_attribute, by_builtin_attribute, by_closure, by_tensor),
        *(by_nested_global, by_nonlocal, by_class_attribute, by_environment),
    ],
)
@mock.patch.dict(os.environ)
def test_a_verdict_holds_for_its_own_settings_only(build):
    def job():
        (net, step), switches = build(), [number == LATE for number in reversed(range(LATE + 2))]
        return net, lambda x: step(x, switches.pop())

    assert ending(job, Trial(lasting=True)) == "equal"


PICKS = {
    "index": lambda hidden, parent: hidden[parent.clamp(min=0)],
    "index_select": lambda hidden, parent: hidden.index_select(0, parent.float().relu().long()),
    "gather": lambda hidden, parent: hidden.gather(0, parent.abs()[:, None].expand_as(hidden) // 2),
}


@pytest.mark.parametrize("pick", PICKS)
def test_an_index_of_rows_among_the_arguments_is_never_split_though_it_is_unused_at_first(pick):
    def job():
        net = Net(lambda _, h, parent: h + torch.where(parent[:, None] >= 0, PICKS[pick](h, parent), 0))
        parents = [torch.arange(ROWS) % 2, *[torch.full((ROWS,), -1)] * (LATE + 1)]
        return net, lambda x: plain_step(net, x, parents.pop(0 if len(parents) == 1 else -1))

    assert ending(job, Trial(lasting=True)) == "equal"


@pytest.mark.parametrize("flat", [False, True])
def test_an_index_within_each_row_is_split(flat):
    def pick(_, hidden, column):
        rows = torch.arange(len(hidden))
        return hidden * (hidden.flatten()[rows * 8 + column] if flat else hidden[rows, column])[:, None]

    with safe_cudnn():
        spec = specs.of(Net(pick), ((torch.randn(ROWS, 8), torch.randint(8, (ROWS,))), {}), scope.current())
    assert spec.inputs == {0: {0: 0, 1: 0}}


def test_a_module_whose_cache_is_keyed_by_the_batchs_size_runs_whole():
    def adds_anchors(net, hidden):
        if net.shape != hidden.shape:
            net.shape, net.anchors = hidden.shape, torch.arange(8.0)
        return hidden + net.anchors

    net, batch = Net(adds_anchors, shape=None), torch.randn(ROWS, 8)
    expected = net(batch)
    for cached in (batch, batch[:2]):
        net(cached)
        with safe_cudnn():
            spec = specs.of(net, ((batch,), {}), scope.current())
        assert "keeps something of the batch in `shape`" in spec
    torch.testing.assert_close(net(batch), expected)


def tangents(net, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(net(forward_ad.make_dual(x, x.cos()))).tangent.detach()


def other_weights(net, x):
    weights = {name: (weight.detach() * 2).requires_grad_() for name, weight in net.named_parameters()}
    return torch.autograd.grad(functional_call(net, weights, (x,)).sin().sum(), list(weights.values()))


def adapted_weights(net, x):
    weights = dict(net.named_parameters())
    grads = torch.autograd.grad(net(x).sin().sum(), list(weights.values()), create_graph=True)
    adapted = {name: weight - grad / 10 for (name, weight), grad in zip(weights.items(), grads, strict=True)}
    functional_call(net, adapted, (x,)).sin().sum().backward()


def per_sample(net, x):
    for weight in net.parameters():
        weight.grad_sample = None
    call_for_per_sample_grads(net, batch_size=ROWS)(x).sin().sum().backward()
    return [weight.grad_sample for weight in net.parameters()]


class Tagged(torch.Tensor):
    pass


def subclass(net, x):
    return type(plain_step(net, x.as_subclass(Tagged))) is Tagged


@pytest.mark.parametrize(
    ("step", "trials", "expected"),
    [
        (tangents, SLICED, {"refused"}),
        (other_weights, AGAIN + SLICED, {"equal"}),
        (adapted_weights, AGAIN, {"equal"}),
        (adapted_weights, SLICED + IN_BACKWARD, {"refused"}),
        (per_sample, SLICED, {"refused"}),
        pytest.param(
            *(subclass, SLICED, {"refused"}),
            marks=pytest.mark.skipif(torch.__version__ < "2.6", reason="`as_subclass` fails under an injected fault"),
        ),
    ],
)
def test_no_internal_error_takes_the_place_of_the_users(step, trials, expected):
    def job():
        net = Net()
        return net, partial(step, net)

    assert endings(job, trials) == expected
