"""The guard holds no large tensor that a healthy program has dropped."""

import contextlib

import pytest
import torch
from torch import nn

from cudnn_guard import safe_cudnn
from cudnn_guard.testing import inject


class WithLoss(nn.Sequential):
    def forward(self, x):
        logits = super().forward(x)
        return logits.square().mean(), logits


class Keeping(nn.Sequential):
    def forward(self, x):
        self.kept = None
        self.kept = super().forward(x).detach().repeat(4, 1)
        return super().forward(x)


def layers():
    return [nn.Linear(1024, 1024) for _ in range(4)]


STEPS = {
    "the gradient of its output": (lambda: nn.Sequential(*layers()), lambda m: (m(torch.ones(512, 1024)) * 2).sum()),
    "that of the logits beside a loss": (lambda: WithLoss(*layers()), lambda m: m(torch.ones(512, 1024))[0]),
    "an input": (lambda: nn.Sequential(nn.AvgPool1d(8), *layers()), lambda m: m(torch.ones(64, 8192)).sum()),
    "an attribute's old value": (lambda: Keeping(*layers()), lambda m: m(torch.ones(128, 1024)).sum()),
}


@pytest.mark.parametrize("host_memory", [None, 0])
@pytest.mark.parametrize("case", STEPS)
def test_a_step_has_the_peak_that_it_has_unguarded(case, host_memory):
    def peak(guard):
        build, loss = STEPS[case]
        model = build()
        with inject("out_of_memory", max_bytes=2**40) as device, guard:
            for _ in range(3):
                model.zero_grad()
                loss(model).backward()
        return device.peak_bytes

    assert peak(safe_cudnn(host_memory=host_memory)) <= peak(contextlib.nullcontext()) + 2**20
