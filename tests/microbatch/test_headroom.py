"""The last slice keeps its graph where there is room. The CPU's allocator counts nothing, so its figures are set."""

import weakref
from array import array
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from cudnn_guard import safe_cudnn
from cudnn_guard.microbatch import headroom
from cudnn_guard.microbatch.verification import Verifier
from tests.microbatch.test_steps import SIMPLE, contrastive, gradient_penalty, short_of_memory
from tests.training import (
    Guarding,
    Tripwire,
    assert_close,
    assert_identical,
    convnet,
    note,
    plainnet,
    train,
)

KEPT, RECOMPUTED = 3, 4  # forward passes of two slices in a step


@pytest.fixture
def allocator(monkeypatch):
    figures = SimpleNamespace(turnover=0, in_use=800, room=400)
    monkeypatch.setattr(headroom, "read", lambda device: headroom.AllocatorStats(device, **vars(figures)))
    return figures


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    model.saved = saved = Activations()
    model[1].register_forward_hook(saved.note)
    with Tripwire(max_batch=4).on(model[0]):
        yield model


class Activations:
    """What a layer has given, as far as that is still alive."""

    def __init__(self):
        self._storages, self._rows = weakref.WeakSet(), array("i")  # a list would be a setting of the model

    def note(self, module, args, output):
        note(self._rows, lambda: self._storages.add(output.untyped_storage()) or len(output))

    def passes(self):
        return len(self._rows)

    def are_held(self):
        return bool(self._storages)


def passes(model, between=lambda: None):
    before = model.saved.passes()
    output = model(torch.randn(8, 4))
    between()
    output.sum().backward()
    return model.saved.passes() - before


def settle(model, between=lambda: None):
    return [passes(model, between) for _ in range(4)][-1]


@pytest.mark.parametrize(
    ("form", "step"), [("block", SIMPLE[0]), ("decorator", contrastive), ("block", gradient_penalty)]
)
def test_steps_end_with_the_same_bits_whatever_the_room(allocator, form, step):
    run = train(form, short_of_memory(), plainnet, step, steps=6)
    assert run.fired
    assert_close(run, train(build=plainnet, step=step, steps=6))
    allocator.room = 0
    assert_identical(run, train(form, short_of_memory(), plainnet, step, steps=6))


def test_batch_norm_and_dropout_do_too(allocator):
    run = train("block", short_of_memory(), convnet, steps=6)
    assert run.fired
    allocator.room = 0
    assert_identical(run, train("block", short_of_memory(), convnet, steps=6))


@pytest.mark.parametrize(
    ("allocated", "room", "expected"), [(100, 400, KEPT), (101, 400, RECOMPUTED), (0, 100, KEPT), (0, 99, RECOMPUTED)]
)
def test_it_needs_room_for_the_loss_several_times_over(allocator, model, allocated, room, expected):
    def loss():
        allocator.turnover += allocated

    allocator.room = room
    with safe_cudnn():
        assert settle(model, loss) == expected


def test_what_the_comparison_of_two_slicings_allocates_is_not_counted(allocator, model, monkeypatch):
    def compare(*args, compare=Verifier._compare):
        note([], lambda: setattr(allocator, "turnover", allocator.turnover + 1000))
        compare(*args)

    monkeypatch.setattr(Verifier, "_compare", compare)
    with safe_cudnn():
        assert settle(model) == KEPT
    assert allocator.turnover


def test_one_greedy_step_is_remembered(allocator, model):
    with safe_cudnn():
        assert settle(model) == KEPT
        passes(model, lambda: setattr(allocator, "turnover", 1000))
        assert settle(model) == RECOMPUTED


def test_it_is_not_kept_if_memory_may_not_be_released(allocator, model):
    with safe_cudnn(remedies=["split_batch"]):
        assert settle(model) == RECOMPUTED


def test_it_makes_way_when_memory_runs_out(allocator, model):
    other, guarding = nn.Linear(2, 2), Guarding("block")

    def needs_the_room(*_):
        if model.saved.are_held():
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    other.register_forward_hook(needs_the_room)
    with guarding.block():
        assert settle(model) == KEPT
        assert passes(model, lambda: other(torch.ones(1, 2))) == RECOMPUTED
    assert [incident.remedy for incident in guarding.incidents] == ["split_batch", "release_memory"]


def test_it_goes_with_the_output_or_with_backward(allocator, model):
    with safe_cudnn():
        settle(model)
        output = model(torch.randn(8, 4))
        assert model.saved.are_held()
        del output
        assert not model.saved.are_held()
        output = model(torch.randn(8, 4))
        output.sum().backward(retain_graph=True)
        assert not model.saved.are_held()


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_graph_may_be_used_twice(allocator, model, create_graph):
    x, weight = torch.randn(8, 4, requires_grad=True), model[0].weight

    def gradients(output):
        (first,) = torch.autograd.grad(output.sum(), x, retain_graph=True, create_graph=create_graph)
        return first, torch.autograd.grad(output.square().sum() + first.square().sum(), weight)

    expected = gradients(torch.cat([model(part) for part in x.chunk(2)]))
    with safe_cudnn():
        assert settle(model) == KEPT
        torch.testing.assert_close(gradients(model(x)), expected)
