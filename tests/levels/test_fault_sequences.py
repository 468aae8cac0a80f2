"""Seeded runs of faults, each at any operation of any attempt. A loop ends as a clean one does, or with the error."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.func import functional_call

from cudnn_guard import cudnn_guard, safe_cudnn, torch_private
from tests.levels.test_later_attempts import OwnCheckpoint
from tests.training import ENGINE, seed

ERRORS = {"memory": (torch.cuda.OutOfMemoryError, "CUDA out of memory."), "cuDNN": (RuntimeError, ENGINE)}
STEPS = 4


class Faults(torch_private.DispatchMode):
    """Raises at the products and activations that have these numbers."""

    def __init__(self, kinds):
        super().__init__()
        self.kinds, self.count, self.fired = kinds, 0, 0

    def dispatch(self, op, args, kwargs):
        if torch_private.op_name(op).endswith(("mm", "gelu", "gelu_backward")) and not args[0].is_meta:
            self.count += 1
            if self.count in self.kinds:
                self.fired += 1
                kind, text = ERRORS[self.kinds[self.count]]
                raise kind(text)
        return op(*args, **kwargs)


class Pair(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)) for _ in range(2))
        self.codebook, self.run = nn.Parameter(torch.ones(8), requires_grad=False), forward

    def forward(self, x):
        return self.run(self, x)


def chained(pair, x):
    return pair.second(pair.first(x))


def forces(pair, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(chained(pair, x).sin().sum(), x, create_graph=True)[0]


def with_a_codebook(pair, x):
    hidden = pair.first(x)
    pair.codebook.data.lerp_(hidden.detach().mean(0), 0.5)
    return pair.second(hidden + pair.codebook)


PROGRAMS = {
    "one model": lambda pair, x: pair(x),
    "two models": chained,
    "called twice": lambda pair, x: pair(x) * pair(x + 1),
    "made weights": lambda pair, x: functional_call(pair.second, {"0.weight": pair.first(x)}, x),
}
FORWARDS = {
    "forces": forces,
    "codebook": with_a_codebook,
    "reentrant": lambda pair, x: pair.first(OwnCheckpoint.apply(pair.first(x), pair.second)),
}


def train(name, wrap, every, clears_inside, set_to_none):
    seed()
    pair = Pair(FORWARDS.get(name, chained))
    optimizer = torch.optim.SGD(pair.parameters(), lr=0.1, momentum=0.9)

    @wrap
    def step(x, is_first):
        if clears_inside and is_first:
            optimizer.zero_grad(set_to_none)
        PROGRAMS.get(name, PROGRAMS["one model"])(pair, x).sin().mean().backward()

    for number in range(STEPS):
        if not (clears_inside or number % every):
            optimizer.zero_grad(set_to_none)
        step(torch.randn(8, 8), not number % every)
        if not (number + 1) % every:
            optimizer.step()
    return pair.state_dict(), torch.rand(1)


@pytest.mark.parametrize("name", [*PROGRAMS, *FORWARDS])
def test_random_runs_of_faults(name):
    recovered = 0
    for number in range(16):
        chooser = random.Random(f"{name} {number}")
        loop = {"every": chooser.choice([1, 2]), "clears_inside": number % 3 == 0, "set_to_none": number % 5 > 0}
        with (counter := Faults({})).pushed():
            expected = train(name, lambda step: step, **loop)
        place, kinds = chooser.randint(1, counter.count), {}
        for _ in range(chooser.randint(2, 4)):
            kinds[place], place = chooser.choice([*ERRORS]), place + chooser.randint(1, 3)
        is_block = number % 4 == 0
        try:
            with (faults := Faults(kinds)).pushed(), safe_cudnn() if is_block else contextlib.nullcontext():
                found = train(name, (lambda step: step) if is_block else cudnn_guard, **loop)
        except RuntimeError as error:
            assert (type(error), str(error)) in ERRORS.values(), number
        else:
            recovered += 1
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, msg=f"run {number}")
        assert faults.fired
    assert recovered >= 2  # the codebook rules out most second runs
