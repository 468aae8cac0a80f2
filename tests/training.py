"""Small trainings, and comparing how they end."""

import contextlib
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import cudnn_guard, safe_cudnn, torch_private
from cudnn_guard.state.effects import known

ENGINE = "GET was unable to find an engine to execute this computation"
SLICES = ("release_memory", "split_batch")  # for tests that are about micro-batches
both_forms = pytest.mark.parametrize("form", ["decorator", "block"])
needs_held_saves = pytest.mark.skipif(not torch_private.CAN_READ_SAVED_TENSOR_HOOKS, reason="needs torch 2.8")
needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 runs on the CPU from torch 2.7")


def note(log, value=1):
    """Add to a test's own record. The guard does not see it, and so does not take it for the program's side effect."""
    log.append(value() if callable(value) else value)


known._ROLES[f"{__name__}:note"] = known.Role.IGNORED


def seed(number=0):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def convnet(norm=True, dropout=True):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4) if norm else nn.GroupNorm(2, 4),
        nn.ReLU(),
        nn.Dropout(0.3) if dropout else nn.Identity(),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.BatchNorm2d(4) if norm else nn.GroupNorm(2, 4),
        nn.Flatten(),
        nn.Linear(4 * 6 * 6, 5),
    )


def plainnet():
    return convnet(norm=False, dropout=False)


def images(rows=12):
    return torch.randn(rows, 3, 6, 6), torch.randint(5, (rows,))


class Guarding:
    """Runs a function in one of the two forms, or bare, and collects the incidents."""

    def __init__(self, form, **options):
        self.form, self.incidents = form, []
        self.options = {"on_incident": self.incidents.append, **options}

    def wrap(self, function):
        return cudnn_guard(**self.options)(function) if self.form == "decorator" else function

    def block(self):
        return safe_cudnn(**self.options) if self.form == "block" else contextlib.nullcontext()

    def __call__(self, function, *args, **kwargs):
        with self.block():
            return self.wrap(function)(*args, **kwargs)


@dataclass
class Run:
    state: dict
    incidents: list = field(default_factory=list)
    fired: int = 0
    calls: int = 0


def usual_step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(form=None, fault=None, build=convnet, step=usual_step, data=images, steps=4, **options):
    """`fault(model)` gives a context manager from `inject`. Returns all that a recovered run must share."""
    seed()
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    guarding, calls = Guarding(form, **options), []

    def counted(*batch):
        note(calls)
        return step(model, optimizer, *batch)

    guarded = guarding.wrap(counted)
    with fault(model) if fault else contextlib.nullcontext() as injection, guarding.block():
        results = [guarded(*data()) for _ in range(steps)]
    state = {
        "results": results,
        "model": dict(model.state_dict()),
        "grads": {name: p.grad for name, p in model.named_parameters() if p.grad is not None},
        "momentum": optimizer.state_dict()["state"],
        "random": (torch.rand(1), random.random(), np.random.rand()),
    }
    return Run(state, guarding.incidents, injection.fired if injection else 0, len(calls))


def assert_identical(run, clean):
    torch.testing.assert_close(run.state, clean.state, rtol=0, atol=0)


def assert_close(run, clean):
    torch.testing.assert_close(run.state, clean.state, rtol=1e-3, atol=2e-5)


class FailsInBackward(torch.autograd.Function):
    """Like an extension that calls cuDNN itself."""

    @staticmethod
    def forward(ctx, x, check):
        ctx.check, ctx.rows = check, len(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.check(ctx.rows)
        return grad, None


@dataclass
class Tripwire:
    """A fault in code that the guard has no wrapper for."""

    error: Exception | None = None
    skip: int = 0  # passes that it lets through first
    times: int | None = None
    max_batch: int | None = None  # strikes by size; otherwise while cuDNN is on
    fired: int = 0

    def __call__(self, rows=0):
        strikes = torch.backends.cudnn.enabled if self.max_batch is None else rows > self.max_batch
        self.skip -= 1
        if strikes and self.skip < 0 and self.fired != self.times:
            self.fired += 1
            if self.error is not None:
                raise type(self.error)(*self.error.args)
            raise RuntimeError(ENGINE) if self.max_batch is None else torch.cuda.OutOfMemoryError("CUDA out of memory.")

    @contextlib.contextmanager
    def on(self, layer, phase="forward"):
        def hook(module, args, output):
            if phase == "forward":
                return self(len(output))
            return FailsInBackward.apply(output, self)

        with layer.register_forward_hook(hook):
            yield self
