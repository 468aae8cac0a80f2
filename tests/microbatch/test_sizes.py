"""Finding a size, remembering it, and growing back."""

import random
from array import array

import numpy as np
import pytest
import torch
from torch import nn

from cudnn_guard import safe_cudnn
from cudnn_guard.testing import inject
from tests.training import Guarding, Tripwire, both_forms, convnet, images, note, seed


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    model.rows = rows = array("i")  # a list would be state of the model, and be restored
    model[2].register_forward_hook(lambda module, args, output: note(rows, len(output)))
    return model


def forget(rows):
    del rows[:]


def step(model, rows=64):
    note([], lambda: forget(model.rows))
    model(torch.randn(rows, 4)).sum().backward()
    return model.rows[-1]


@pytest.mark.parametrize("limit", [2, 5, 15, 23, 31, 63])
def test_the_slices_are_near_the_largest_that_fit(model, limit):
    with Tripwire(max_batch=limit).on(model[0]) as wire, safe_cudnn():
        step(model)
        searched = wire.fired
        step(model)
        assert min(limit, 32) * 2 / 3 <= max(model.rows) <= limit
        assert wire.fired == searched <= 13


def test_sizes_are_remembered_by_shape(model):
    with Tripwire(max_batch=16).on(model[0]) as wire, safe_cudnn():
        assert [step(model, rows) for rows in (64, 32, 16)] == [16, 16, 16]
        fired = wire.fired
        assert [step(model, rows) for rows in (64, 32, 16)] == [16, 16, 16]
        assert wire.fired == fired


@both_forms
def test_it_grows_back_when_there_is_room(form, model, logs):
    guarding = Guarding(form)
    guarded = guarding.wrap(step)
    with Tripwire(max_batch=16).on(model[0]) as wire, guarding.block():
        assert guarded(model) == 16
        wire.max_batch = 64
        assert [guarded(model) for _ in range(40)][-1] == 64
    assert len(guarding.incidents) == 1
    assert "from 4 micro-batches to whole batches" in logs[-1]


def test_tries_at_growing_back_off_and_harm_no_step(model):
    with inject("out_of_memory", layer=model[0], phase="backward", max_batch=16) as fault, safe_cudnn() as guard:
        step(model)
        searched = fault.fired
        assert {step(model) for _ in range(250)} == {16}
    assert fault.fired - searched == 2 * 3  # after 32, 64 and 128 steps; whole, and one size up
    assert len(guard.incidents) == 1


@pytest.mark.parametrize("draws", [False, True])
def test_slices_shrink_in_backward_when_room_has_gone(model, draws):
    if draws:  # the new slices must get the numbers that the batch got
        model[1].register_forward_hook(lambda module, args, output: output * (random.random() + np.random.rand()))
    batch = torch.randn(64, 4)
    seed()
    expected = torch.autograd.grad(model(batch).sum(), model[0].weight)[0]
    seed()
    with Tripwire(max_batch=32).on(model[0]) as wire, safe_cudnn() as guard:
        loss = model(batch).sum()
        wire.max_batch = 10
        loss.backward()
    assert [incident.exact for incident in guard.incidents] == [True, True]
    torch.testing.assert_close(model[0].weight.grad, expected)


@both_forms
def test_min_batch_is_kept_and_the_report_says_what_holds_the_memory(form, model):
    with Tripwire(max_batch=7).on(model[0]), pytest.raises(torch.cuda.OutOfMemoryError) as caught:
        Guarding(form, min_batch=8)(step, model)
    (note,) = caught.value.__notes__
    assert "8 micro-batches of at most 8 of the 64 rows" in note
    assert "weights of Sequential" in note


def test_giving_up_leaves_the_probe_no_trace():
    model = convnet()
    with inject("out_of_memory", layer=model[7], max_batch=5), pytest.raises(RuntimeError), safe_cudnn(exact_only=True):
        model(images()[0])
    assert all(module.training for module in model.modules())
    assert not model[1].bias.any()
    assert model[1].num_batches_tracked <= 1
