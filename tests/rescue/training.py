"""A small training run that uses everything a resume can get wrong."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from cudnn_guard import Rescue, cudnn_guard, safe_cudnn

DEAD = "CUDA error: device-side assert triggered"
FORMS = ("decorator", "with")


def die(*_):
    raise RuntimeError(DEAD)


def dying():
    return pytest.raises(RuntimeError, match=DEAD)


class Run:
    """Batch norm, dropout, momentum, a scheduler, an EMA, and batches from all three random generators."""

    def __init__(self, seed=0, fault=None):
        torch.set_num_threads(1)  # in child processes too: the rounding depends on it
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        self.fault = fault  # (step, place)
        self.step = 0
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.ema = copy.deepcopy(self.model).eval().requires_grad_(False)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.model[3].register_forward_pre_hook(self._in_model)

    def objects(self):
        return {"model": self.model, "ema": self.ema, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def reach(self, place):
        if self.fault == (self.step, place):
            die()

    def batch(self):
        return torch.randn(6, 4) + random.random() + np.random.rand()

    def update(self, x):
        self.optimizer.zero_grad()
        self.model(x).square().mean().backward()
        self.reach("backward")
        self.optimizer.step()
        self.reach("updated")

    def follow(self):
        self.scheduler.step()
        with torch.no_grad():
            for average, parameter in zip(self.ema.parameters(), self.model.parameters(), strict=True):
                average.lerp_(parameter, 0.1)

    def validate(self, x):
        self.model.eval()
        with torch.no_grad():
            loss = self.model(x).square().mean().item()
        self.model.train()
        return loss

    def iterate(self, guard):
        guard(self.update)(self.batch())
        self.follow()

    def train(self, steps, form=None, rescue=None, start=0):
        guard = cudnn_guard(rescue=rescue) if form == "decorator" else lambda function: function
        with safe_cudnn(rescue=rescue) if form == "with" else contextlib.nullcontext():
            for self.step in range(start, steps):
                self.iterate(guard)
        return self

    def resume(self, directory, steps, form, every=1):
        self.rescue = Rescue(directory, self.objects(), every=every)
        self.start = self.rescue.restore()
        return self.train(steps, form, self.rescue, self.start)

    def outcome(self):
        state = {name: item.state_dict() for name, item in self.objects().items()}
        return listed(state), torch.rand(1).item(), random.random(), np.random.rand()

    def _in_model(self, module, inputs):
        self.reach("forward" if module.training else "validation")


def listed(state):
    """The state with lists for tensors, so that `==` compares it bit for bit."""
    if isinstance(state, dict):
        return {key: listed(value) for key, value in state.items()}
    if isinstance(state, (list, tuple)):
        return [listed(value) for value in state]
    return state.tolist() if hasattr(state, "tolist") else state


def crash_and_resume(kind, directory, form, fault, steps=10, every=1):
    """Returns the step that the run resumed from, after checking that it ended as an unguarded one does."""
    expected = kind().train(steps).outcome()
    with dying():
        kind(fault=fault).resume(directory, steps, form, every)
    resumed = kind(seed=1).resume(directory, steps, form, every)
    assert resumed.outcome() == expected
    return resumed.start


def held(directory):
    """The steps of the rescue files, oldest first."""
    return sorted(int(path.name[5:14]) for path in directory.glob("step-*.pt"))
