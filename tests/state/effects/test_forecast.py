"""The guess at a model's side effects errs towards intercepting its operations."""

# ruff: noqa: F401 (the sources in the table use the imports)

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard.state.effects.forecast import may_have_side_effects

LOG = []


def helper(x):
    LOG.append(len(x))
    return x


def model(body):
    found = {}
    exec(compile(f"def forward(self, x, report=None):\n    {body}", __file__ + ".source", "exec"), globals(), found)
    net = type("Net", (nn.Module,), found)()
    net.layer, net.sizes, net.steps = nn.Linear(2, 2), [], iter(range(9))
    return net


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return F.relu(self.layer(x)).view(len(x), -1) + torch.ones(1)", False),
        ("out = {}; out['a'] = [self.layer(x).relu_() for _ in range(2)]; return out", False),
        ("self.calls += 1", True),
        ("self.sizes.append(len(x))", True),
        ("return helper(x)", True),
        ("report(x)", True),
        ("print(x)", True),
        ("return x * next(self.steps)", True),
        ("self.layer.weight.data.mul_(2)", True),
    ],
)
def test_it_reads_the_forward(body, expected):
    assert may_have_side_effects(model(body).modules()) == expected
