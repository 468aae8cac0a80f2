"""What holds a real GPU's memory, and the batch that then fits."""

import re

import pytest
import torch
from torch import nn

from cudnn_guard import safe_cudnn
from tests.benchmark.memory import capped

pytestmark = pytest.mark.gpu
MIB = 2**20


def train(rows, parts=1):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(16))).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        for _ in range(parts):
            (model(torch.ones(rows, 256, device="cuda")).mean() / parts).backward()
        optimizer.step()
        optimizer.zero_grad()


def the_advised_batch_fits(host_memory):
    with capped(1600 * MIB):
        try:
            with safe_cudnn(host_memory=host_memory, remedies=("host_memory",)) as guard:
                train(131072)
        except torch.cuda.OutOfMemoryError:
            assert host_memory == 0
        first = guard.incidents[0]
        memory = first.to_dict()["facts"]["memory"]
        assert memory["holders"][0]["name"] == "saved activations in model.*"
        assert memory["capacity"] == pytest.approx(1600 * MIB, rel=0.2)
        train(*map(int, re.search(r"`batch_size=(\d+)` in place of 131072, with `\(loss / (\d+)", first.fix).groups()))


@pytest.mark.parametrize("host_memory", [None, 0])
def test_the_advised_batch_fits(in_a_process, host_memory):
    in_a_process(the_advised_batch_fits, host_memory)
