"""What a forward pass changes is restored, or else it rules a second run out."""

import argparse
import collections
import copy
import gc
import itertools
import queue
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

from cudnn_guard import safe_cudnn
from cudnn_guard.testing import inject
from tests.endings import AGAIN, IN_BACKWARD, LATE, ROWS, SLICED, Net, Trial, ending, endings, plain_step
from tests.state import schedule
from tests.training import SLICES

LARGE = 2**17  # elements; no copy is kept of so many


def counts(net, hidden):
    net.state.count += 1
    return hidden * net.state.count


def counts_by_key(net, hidden):
    net.state["count"] += 1
    return hidden * net.state["count"]


def streams(net, hidden):
    hidden = hidden + net.state[0]
    net.state[0].copy_(hidden.detach())
    return hidden


def remembers(net, hidden):
    net.state.append(hidden.detach())
    return hidden + sum(net.state)


def caches_by_step(net, hidden):
    net.calls += 1
    if net.cache.key != net.calls // (LATE + 1):
        net.cache.key = net.calls // (LATE + 1)
        net.cache.table = torch.full((8,), float(net.calls))
    return hidden + net.cache.table


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Derived(Slotted):
    __slots__ = ()


def with_class_attribute():
    class Counting(Net):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return super().forward(x * self.calls)

    return Counting()


def with_generator_behind_methods():
    generator = np.random.default_rng(0)

    class Noisy(Net):
        @property
        def noise(self):
            return self.draw()

        def draw(self):
            return generator.normal()

        def forward(self, x):
            return super().forward(x + self.noise)

    return Noisy()


def with_other_file():
    schedule.position = 0
    return Net(lambda net, hidden: hidden * schedule.advance())


def with_argument(middle, argument):
    net = Net(middle)
    return net, lambda x: plain_step(net, x, argument)


def noise(hidden, generator):
    return hidden + torch.randn(hidden.shape, generator=generator)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def keeps_its_activation(net, hidden):
    net.kept = hidden.detach().repeat(1, 1024)
    return hidden


def adds_to_its_activation(net, hidden):
    net.kept = net.kept + 1
    return hidden + net.kept[:8]


def adds_context(net, hidden):
    net.calls += 1
    try:
        return net.last(hidden).repeat(1, 2) * net.calls
    except RuntimeError as error:
        raise type(error)(f"in call {net.calls}: {error}") from error


RESTORED = {
    "counter": lambda: Net(lambda n, h: h * n.set("count", n.count + 1), count=0),
    "counter beside an error raised anew": lambda: Net(adds_context, calls=0),
    "dictionary": lambda: Net(counts_by_key, state={"count": 0}),
    "deque": lambda: Net(remembers, state=collections.deque(maxlen=2)),
    "small tensor through .data": lambda: Net(lambda n, h: h + n.state.data.add_(1).clone(), state=torch.zeros(8)),
    "large tensor that it only replaces": lambda: Net(keeps_its_activation, kept=None),
    "observer": lambda: Net(lambda n, h: n.fake(h), fake=quantization.FakeQuantize(quant_min=0, quant_max=15)),
    "resized observer": lambda: Net(
        lambda n, h: h @ n.fake(n.first.weight), fake=quantization.default_fused_per_channel_wt_fake_quant()
    ),
    "global generators": lambda: Net(lambda n, h: h + torch.rand(8) + random.random() + np.random.rand()),
}
REFUSED = {
    "cache in an object": lambda: Net(caches_by_step, calls=LATE, cache=SimpleNamespace(key=None, table=None)),
    "tensor in a list": lambda: Net(streams, state=[torch.zeros(ROWS, 8)]),
    "namespace": lambda: Net(counts, state=argparse.Namespace(count=0)),
    "inherited slot": lambda: Net(counts, state=Derived()),
    "user dict": lambda: Net(counts_by_key, state=collections.UserDict(count=0)),
    "class attribute": with_class_attribute,
    "another file": with_other_file,
    "torch generator": lambda: Net(lambda n, h: noise(h, n.own), own=torch.Generator().manual_seed(1)),
    "generator argument": lambda: with_argument(lambda n, h, own: noise(h, own), torch.Generator().manual_seed(1)),
    "generator in a closure": with_generator_behind_methods,
    "Sobol engine": lambda: Net(lambda n, h: h + n.engine.draw(1), engine=torch.quasirandom.SobolEngine(8)),
    "iterator": lambda: Net(lambda n, h: h * next(n.steps), steps=itertools.count(1)),
    "queue": lambda: Net(lambda n, h: n.queue.put(1) or h * n.queue.qsize(), queue=queue.Queue()),
    "long list": lambda: Net(lambda n, h: h * n.steps.pop(0), steps=list(range(1, 9999))),
    "large buffer in place": lambda: Net(lambda n, h: h + n.big.add_(1)[:8].clone(), big=torch.zeros(LARGE)),
    "large buffer through .data": lambda: Net(lambda n, h: h + n.big.data.add_(1)[:8].clone(), big=torch.zeros(LARGE)),
    "large tensor that it reads and replaces": lambda: Net(adds_to_its_activation, kept=torch.zeros(LARGE)),
    "large integers through NumPy": lambda: Net(
        lambda n, h: h + int(np.add(n.big.numpy(), 1, out=n.big.numpy())[0]), big=torch.zeros(LARGE, dtype=torch.long)
    ),
    "unregistered module": lambda: Net(lambda n, h: n.others[0](h), others=[Counter()]),
    "TorchScript's attribute": lambda: Net(lambda n, h: n.scripted(h), scripted=torch.jit.script(Counter())),
    "callback": lambda: with_argument(lambda n, h, draw: h * draw(), random.Random(0).random),
    "array argument": lambda: with_argument(lambda n, h, a: h * np.add(a, 1, out=a).item(), np.zeros(1)),
    "sign of a weight": lambda: Net(lambda n, h: h + n.own.data.neg_().clone(), own=nn.Parameter(torch.ones(8))),
}


@pytest.mark.parametrize("case", RESTORED)
def test_state_ends_as_after_one_call(case):
    assert endings(RESTORED[case], AGAIN + SLICED + IN_BACKWARD) == {"equal"}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("case", REFUSED)
def test_any_other_state_rules_a_second_run_out(case):
    assert endings(REFUSED[case], AGAIN + SLICED + IN_BACKWARD) == {"refused"}


def test_a_generator_that_is_first_used_after_the_first_calls_is_drawn_from_once():
    def late(net, hidden):
        return hidden + (np.random.rand() if net.set("calls", net.calls + 1) > LATE else 0)

    assert ending(lambda: Net(late, calls=0), Trial(start=LATE)) == "refused"


def test_a_dictionary_behind_frozen_objects_is_not_taken_for_a_new_one():
    def job():
        net = Net(lambda net, hidden: counts_by_key(net.stats, hidden), stats=SimpleNamespace(state={"count": 0}))
        gc.freeze()
        return net

    try:
        assert ending(job, Trial()) == "refused"
    finally:
        gc.unfreeze()


def test_an_effect_that_begins_under_micro_batches_happens_once():
    log, batch = [], torch.randn(ROWS, 8)
    net = Net(lambda net, hidden: (hidden, len(wanted) and log.append(len(hidden)))[0]).requires_grad_(False)
    wanted, expected = [], None
    with inject("out_of_memory", layer=net.last, max_batch=5), safe_cudnn(remedies=SLICES) as guard:
        expected = net(batch)
        wanted.append(True)
        torch.testing.assert_close(net(batch), expected)
    assert log == [ROWS] and [each.remedy for each in guard.incidents] == ["split_batch"]


@pytest.mark.parametrize("min_batch", [1, ROWS])
def test_a_cache_stays_with_its_key_whether_the_guard_recovers_or_not(min_batch):
    def adds_positions(net, hidden):
        if net.shape != hidden.shape[1:]:
            net.shape = hidden.shape[1:]
            net.grid = torch.arange(hidden.shape[1:-1].numel()).remainder(hidden.shape[1])[:, None]
        return hidden.flatten(1, 2) + net.grid

    net, tall = Net(adds_positions, shape=None, grid=None), torch.randn(ROWS, 3, 2, 8)
    expected = copy.deepcopy(net)(tall)
    with safe_cudnn(remedies=SLICES, min_batch=min_batch) as guard:
        net(torch.randn(ROWS, 2, 3, 8))
        with inject("out_of_memory", layer=net.last, max_batch=5):
            try:
                torch.testing.assert_close(net(tall), expected)
            except torch.cuda.OutOfMemoryError:
                assert min_batch == ROWS
    assert [(each.recovered, each.caveats) for each in guard.incidents] == [(min_batch == 1, ())]
    torch.testing.assert_close(net(tall), expected)
