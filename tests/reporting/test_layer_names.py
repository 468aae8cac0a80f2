"""A layer has its full path, also where the stack begins in the middle of the model."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from cudnn_guard import safe_cudnn
from cudnn_guard.testing import inject
from tests.memory.jobs import Residual


class Checkpointed(nn.Module):
    def __init__(self, use_reentrant):
        super().__init__()
        self.blocks, self.use_reentrant = nn.ModuleList(Residual() for _ in range(3)), use_reentrant

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.use_reentrant)
        return x


def incidents_of_a_backward_pass(model, fault):
    x = torch.randn(1, 8, 48, 48, requires_grad=True)
    with safe_cudnn() as guard:
        output = model(x)
        loss = nn.MSELoss()(output, torch.zeros_like(output))
        with inject(fault), pytest.raises(RuntimeError, match="cuDNN error"):
            loss.backward()
    return guard.incidents


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_the_models_own_checkpointing(use_reentrant):
    (incident,) = incidents_of_a_backward_pass(Checkpointed(use_reentrant), "dead_context")
    assert incident.layer == "blocks.2.conv"
