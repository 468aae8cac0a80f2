"""Exact plans go before inexact ones, at whichever level they are."""

import contextlib
import itertools

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from cudnn_guard.testing import inject
from tests.training import Tripwire, assert_close, both_forms, plainnet, train

SLICES = ("release_memory", "disable_cudnn", "split_batch")


@both_forms
@pytest.mark.parametrize("remedies", [None, SLICES])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("at", [0, 2])
def test_a_convolution_that_fits_in_chunks_spares_batch_norm_the_slices(form, remedies, phase, at):
    @contextlib.contextmanager
    def fault(model):
        """Only the convolution's kernel is short of memory, from one step on."""
        with inject("out_of_memory", layer=model[4], phase=phase, max_batch=4) as injection:
            updates = itertools.count(1)
            injection.active = not at
            with register_optimizer_step_post_hook(lambda *_: setattr(injection, "active", next(updates) >= at)):
                yield injection

    run = train(form, fault, host_memory=0, **({"remedies": remedies} if remedies else {}))
    assert_close(run, train())
    assert run.fired and [(each.remedy, each.exact) for each in run.incidents] == [("split_batch", True)]
    assert "chunks along the batch" in run.incidents[0].action


@both_forms
def test_flagged_slices_are_left_where_no_operation_can_be_cut(form):
    run = train(form, lambda model: Tripwire(max_batch=4).on(model[4]), remedies=SLICES)
    assert run.fired and [(each.remedy, each.exact) for each in run.incidents] == [("split_batch", False)]


@both_forms
def test_a_layer_without_an_engine_in_a_model_without_room(form):
    @contextlib.contextmanager
    def faults(model):
        with inject("no_engine", layer=model[0]) as fault, Tripwire(max_batch=4).on(model[4]):
            yield fault

    run = train(form, faults, plainnet, remedies=SLICES)
    assert_close(run, train(build=plainnet))
    assert run.fired == 2 and [each.remedy for each in run.incidents] == ["disable_cudnn", "split_batch"]
