"""A pool that stands by, behind a simulated GPU that lags. The real one is in tests/gpu/test_memory.py."""

import ctypes
from unittest import mock

import pytest
import torch
from torch import nn

from cudnn_guard import safe_cudnn
from cudnn_guard.memory import foresight, overflow

CPU = torch.device("cpu")


class LaggingGpu:
    """A pool of one segment, and a stream whose kernel writes to it only once the host waits."""

    def __init__(self, monkeypatch, overflows):
        self.mark, self.overflows, self.waits = ctypes.c_uint64(overflow._UNTOUCHED), overflows, 0
        with mock.patch.multiple(overflow, torch=mock.DEFAULT, fragmentation=mock.DEFAULT, _allocator=mock.DEFAULT):
            self.pool = overflow.Pool(CPU)
        self.pool._segments[ctypes.addressof(self.mark)] = 8
        self.pool.close = mock.Mock()
        monkeypatch.setitem(overflow.pools, CPU, self.pool)
        monkeypatch.setattr(foresight._Overflowed, "gpu", lambda target: None)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self)

    def synchronize(self):
        self.waits += 1
        if self.overflows:
            self.mark.value = 0


def train(gpu, holder):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gpu.pool.holders.put(optimizer if holder == "optimizer" else getattr(foresight, holder), True)
    with safe_cudnn() as guard:
        model(torch.ones(2, 2)).sum().backward()
        optimizer.step()
    return [each.remedy for each in guard.incidents]


@pytest.mark.parametrize("holder", ["optimizer", "_for_one_pass"])
def test_an_overflow_is_reported_though_the_host_is_ahead(monkeypatch, holder):
    gpu = LaggingGpu(monkeypatch, overflows=True)
    assert train(gpu, holder) == ["host_memory"]
    assert gpu.waits == 1 and not gpu.pool.close.called


@pytest.mark.parametrize("holder", ["optimizer", "_for_one_pass"])
def test_an_unused_pool_is_given_back_after_one_wait(monkeypatch, holder):
    gpu = LaggingGpu(monkeypatch, overflows=False)
    assert train(gpu, holder) == []
    assert gpu.waits == 1 and gpu.pool.close.called


def test_training_never_waits_for_memory_that_the_user_has_set_aside(monkeypatch):
    gpu = LaggingGpu(monkeypatch, overflows=False)
    assert train(gpu, "_set_aside") == []
    assert gpu.waits == 0 and not gpu.pool.close.called


@pytest.mark.parametrize("overflows", [False, True])
def test_inference_waits_for_it_only_at_a_new_size(monkeypatch, overflows):
    gpu, model = LaggingGpu(monkeypatch, overflows), nn.Linear(2, 2).eval()
    gpu.pool.holders.put(foresight._set_aside, True)
    with safe_cudnn() as guard, torch.no_grad():
        for _ in range(3):
            model(torch.ones(2, 2))
    assert gpu.waits == 1 and len(guard.incidents) == overflows
