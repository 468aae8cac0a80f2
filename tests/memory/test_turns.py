"""Threads that share a model take turns while memory is short."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from cudnn_guard import safe_cudnn
from cudnn_guard.memory import turns
from cudnn_guard.testing import inject


class Meeting(nn.Linear):
    """Says whether another thread's call has come in during this one."""

    barrier = None

    def forward(self, x):
        try:
            return super().forward(x), self.barrier is not None and self.barrier.wait() is not None
        except threading.BrokenBarrierError:
            return super().forward(x), False


def meet(rows, is_short=True, seconds=30):
    def serve(x):
        with torch.no_grad():
            found, has_met = model(x)
            return torch.equal(found, nn.Linear.forward(model, x)), has_met

    model = Meeting(64, 64)
    with inject("out_of_memory", max_bytes=2**10 if is_short else 2**30) as fault, safe_cudnn(), torch.no_grad():
        kept, _ = model(torch.ones(1, 64, 64))
        model.barrier = threading.Barrier(2, timeout=seconds)
        with ThreadPoolExecutor(2) as pool:
            are_right, have_met = zip(*pool.map(serve, [torch.ones(1, each, 64) for each in rows]), strict=True)
    assert all(are_right) and bool(fault.fired) == is_short and len(kept)
    return all(have_met)


def test_large_calls_do_not_overlap():
    assert not meet([64, 64], seconds=0.2)


@pytest.mark.parametrize("options", [{"rows": [64, 64], "is_short": False}, {"rows": [64, 2]}])
def test_a_call_with_room_or_a_small_one_does_not_wait(options, monkeypatch, nothing_pinned):
    monkeypatch.setattr(turns, "_PATIENCE", 60)
    assert meet(**options)


def test_calls_that_wait_for_each_other_go_on(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE", 0.05)
    assert meet([64, 64])
