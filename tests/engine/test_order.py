"""The order in which plans are tried."""

import types
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from cudnn_guard import safe_cudnn
from cudnn_guard.engine import retry
from cudnn_guard.engine.plan import Plan
from cudnn_guard.levels.module import ModelTarget
from cudnn_guard.state.errors import NotApplicable
from tests.training import note


@dataclass
class Cheap(Plan):
    remedy = "split_batch"

    count: int


class Costly(Cheap):
    remedy = "host_memory"


class Full(nn.Module):
    def forward(self, x):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    ("patience", "failure", "expected"),
    [
        (1e9, torch.cuda.OutOfMemoryError, [2, 3, 4, 0]),
        (0, torch.cuda.OutOfMemoryError, [2, 3, 0, 4]),
        (0, NotApplicable, [2, 0, 3, 4]),
    ],
)
def test_a_kind_of_plan_that_has_taken_long_goes_after_the_others(monkeypatch, patience, failure, expected):
    tried = []

    def wrap(plan, call, target):
        note(tried, plan.count)
        raise failure("CUDA out of memory.")

    def plans(fault, target):
        if isinstance(target, ModelTarget):
            yield from (*(Cheap(count, cost=count) for count in (2, 3, 4)), Costly(0, cost=10))

    monkeypatch.setattr(Cheap, "wrap", wrap)
    monkeypatch.setattr(retry, "remedies", {"both": types.SimpleNamespace(plans=plans)})
    monkeypatch.setattr(retry, "_PATIENCE", patience)
    with pytest.raises(torch.cuda.OutOfMemoryError), safe_cudnn():
        Full()(torch.ones(1))
    assert tried == expected
