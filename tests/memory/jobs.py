"""Small models on one image, and training them under a budget of bytes."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.testing import inject
from tests.training import seed

FORMS = ["decorator", "block"]


def flat(depth=12):
    layers = ((nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout(0.2)) for _ in range(depth))
    return nn.Sequential(*(layer for each in layers for layer in each), nn.AdaptiveAvgPool2d(1))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        return x + self.branch(x)

    def branch(self, x):
        return F.dropout(torch.tanh(F.gelu(self.norm(self.conv(x)))), 0.2).sin()


def stack(kind=Residual, depth=10):
    return lambda: nn.Sequential(*(kind() for _ in range(depth)), nn.AdaptiveAvgPool2d(1))


def train(build, form=None, max_bytes=2**40, steps=5, forward=None, rows=lambda number: 1, **options):
    """What the steps leave behind, the incidents, and the fault's record."""
    seed()
    model, incidents, losses = build(), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        loss = (forward(model, x) if forward else model(x)).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    options["on_incident"] = incidents.append
    guarded = cudnn_guard(step, **options) if form == "decorator" else step
    batches = [torch.randn(rows(number), 8, 48, 48) for number in range(steps)]
    block = safe_cudnn(**options) if form == "block" else contextlib.nullcontext()
    with inject("out_of_memory", max_bytes=max_bytes) as fault, block:
        losses += map(guarded, batches)
    return (losses, model.state_dict(), torch.get_rng_state()), incidents, fault, model


def survive(build, form, share=0.5, **options):
    """The incidents of a run that must equal the clean one bit for bit."""
    shared = {key: options[key] for key in ("steps", "forward", "rows") if key in options}
    clean, _, needs, _ = train(build, **shared)
    result, incidents, fault, model = train(build, form, int(share * needs.peak_bytes), **options)
    assert fault.fired and all(each.recovered and each.exact for each in incidents)
    torch.testing.assert_close(result, clean, rtol=0, atol=0)
    return sorted({each.remedy for each in incidents}), fault, model
