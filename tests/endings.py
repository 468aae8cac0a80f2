"""A small job that is run clean and with a fault. It must end equal, or be refused and end as it would unguarded."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from cudnn_guard.testing import inject
from tests.training import SLICES, Guarding, seed

ROWS = 12
LATE = 4  # a call from which the guard does not stop to learn


class Net(nn.Module):
    """Two layers, with `middle(self, hidden, *args)` between them."""

    def __init__(self, middle=lambda self, hidden: hidden, **attributes):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(8, 8), nn.Linear(8, 4), middle
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *args):
        return self.last(self.middle(self, self.first(x).tanh(), *args))

    def set(self, name, value):
        setattr(self, name, value)
        return value


@dataclass(frozen=True)
class Trial:
    """Where and when memory runs out, and which guard is there."""

    form: str = "block"
    phase: str = "forward"
    lasting: bool = False  # then it takes micro-batches
    start: int = 0
    remedies: tuple[str, ...] = SLICES
    max_bytes: int | None = None  # in the place of a layer's fault

    def inject(self, model):
        if self.max_bytes:
            return inject("out_of_memory", max_bytes=self.max_bytes)
        layer = model.last if self.phase == "forward" else model.first
        limit = {"max_batch": 5} if self.lasting else {"times": 1}
        return inject("out_of_memory", layer=layer, phase=self.phase, **limit)


AGAIN = [Trial(), Trial("decorator", start=LATE)]
SLICED = [Trial(lasting=True), Trial("decorator", lasting=True, start=LATE)]
IN_BACKWARD = [Trial(phase="backward", start=LATE), Trial("decorator", "backward", lasting=True)]


def plain_step(model, x, *args):
    output = model(x, *args)
    output.sin().sum().backward()
    return output.detach()


def _run(job, trial, guarding, faulty=True):
    """Whether it has passed, and its state. After an error, that is what one more call makes of it."""
    seed()
    made = job()
    model, step = made if isinstance(made, tuple) else (made, lambda x: plain_step(made, x))
    step, batches, results, passed = guarding.wrap(step), torch.randn(LATE + 2, ROWS, 8), [], True
    with trial.inject(model) as fault, guarding.block():
        for number, batch in enumerate(batches):
            fault.active = faulty and passed and number >= trial.start
            try:
                results.append(step(batch.clone()))
            except torch.cuda.OutOfMemoryError:
                passed = False
                model.zero_grad()
    assert fault.fired or not faulty
    grads = [weight.grad for weight in model.parameters()]
    return passed, (results, grads, dict(model.state_dict()), (torch.rand(1), random.random(), np.random.rand()))


def ending(job, trial):
    """`job()` gives a `Net`, or one and its step, which takes a batch and returns what has to be equal."""
    guarding = Guarding(trial.form, remedies=trial.remedies)
    passed, result = _run(job, trial, guarding)
    assert all(incident.exact for incident in guarding.incidents)
    assert passed == all(incident.recovered for incident in guarding.incidents)
    if passed or all(not incident.recovered for incident in guarding.incidents):
        _, expected = _run(job, trial, Guarding(None), faulty=not passed)
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    return "equal" if passed else "refused"


def endings(job, trials):
    return {ending(job, trial) for trial in trials}
