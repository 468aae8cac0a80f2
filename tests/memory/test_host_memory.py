"""Saved tensors in host memory."""

import pytest
import torch
from torch import nn

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.allocator import fallback
from cudnn_guard.environment import host_memory
from cudnn_guard.memory import budget, pinned, watch
from cudnn_guard.testing import inject
from tests.memory.jobs import FORMS, flat, stack, survive

ONLY = {"remedies": ["host_memory"]}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("build", [flat, stack()])
def test_saved_tensors_go_to_the_host(form, build):
    remedies, _, model = survive(build, form, 0.3, **ONLY)
    assert remedies == ["host_memory"] and budget.all_of(model)[0].policy.offload


@pytest.mark.parametrize("form", FORMS)
def test_a_model_that_cannot_be_watched_lets_go_of_each_tensor_at_once(form, monkeypatch):
    monkeypatch.setattr(watch, "is_possible", lambda target: False)
    assert survive(stack(), form, 0.3, **ONLY)[0] == ["host_memory"]


class NoModules(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 1, 1))

    def forward(self, x):
        for _ in range(12):
            first, second = (x * self.weight).chunk(2, 1)
            x = torch.cat([first.transpose(2, 3).sin() * second, second.cos()], 1)
        return x.mean()


@pytest.mark.parametrize("form", FORMS)
def test_it_serves_a_model_that_saves_views(form):
    assert survive(NoModules, form, **ONLY)[0] == ["host_memory"]


def test_only_what_is_needed_is_taken_and_it_goes_with_the_graph(nothing_pinned):
    def forward(model, x):
        output = model(x)
        held.append(fallback.pinned())
        return output

    held = []
    _, fault, _ = survive(NoModules, "block", 0.8, forward=forward, **ONLY)
    assert 0 < held[-1] < fault.peak_bytes / 2
    pinned.drop_spare()
    assert not fallback.pinned()


def test_a_planned_copy_is_not_taken_for_an_overflow():
    model, x = NoModules(), torch.randn(1, 8, 48, 48)
    with inject("out_of_memory", max_bytes=20 * x.nbytes) as fault, safe_cudnn(**ONLY):
        for _ in range(5):
            model(x).backward()
        (known,), fired = budget.all_of(model), fault.fired
        known.has_offloaded = False
        model(x).backward()
        assert known.has_offloaded and 0 < fired == fault.fired and not known.watched


def test_a_long_run_hears_of_it(logs):
    survive(NoModules, "block", steps=12, **ONLY)
    assert sum("NoModules runs with up to" in line and "would end that" in line for line in logs) == 1


@pytest.mark.parametrize("limit", [0, 1000, "1KiB"])
def test_no_more_than_the_option_allows(limit):
    with pytest.raises(torch.cuda.OutOfMemoryError):
        survive(NoModules, "block", host_memory=limit, **ONLY)


@pytest.mark.parametrize("form", FORMS)
def test_they_go_there_too_where_the_allocator_has_no_fallback(form, monkeypatch):
    monkeypatch.setattr(fallback, "may_serve", lambda _: False)
    assert survive(stack(), form, 0.3, **ONLY)[0] == ["host_memory"]


def test_a_remedy_that_is_not_allowed_is_not_said_to_have_been_tried():
    with safe_cudnn() as guard, pytest.raises(torch.cuda.OutOfMemoryError) as caught:
        survive(NoModules, "block", 0.01, host_memory=1000, **ONLY)
    assert "Tried using host memory in vain" in caught.value.__notes__[0]
    assert guard.incidents[-1].to_dict()["facts"]["not_cured_by"] == ["host_memory"]


@pytest.mark.parametrize(
    ("size", "expected"), [(5, 5), ("16GiB", 2**34), ("16 gb", 16 * 10**9), ("1.5M", 3 * 2**19), (2e9, 2 * 10**9)]
)
def test_sizes(size, expected):
    assert host_memory.parse_size(size) == expected


@pytest.mark.parametrize("size", [-1, "lots", "", True, [1], float("nan"), float("inf")])
@pytest.mark.parametrize("form", [cudnn_guard, safe_cudnn])
def test_bad_sizes(form, size):
    with pytest.raises((TypeError, ValueError), match="host_memory must be"):
        form(host_memory=size)
