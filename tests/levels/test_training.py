"""A run with faults ends as a clean one does, bit for bit."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cudnn_guard import cudnn_guard
from cudnn_guard.testing import inject
from tests.training import (
    Guarding,
    Tripwire,
    assert_identical,
    both_forms,
    convnet,
    images,
    note,
    seed,
    train,
    usual_step,
)

phases = pytest.mark.parametrize("phase", ["forward", "backward"])


def noisy_step(model, optimizer, x, y):
    return usual_step(model, optimizer, x * random.uniform(0.9, 1.1) + np.random.rand() + torch.randn(1), y)


def accumulating_step(model, optimizer, x, y):
    """Never clears the gradients, so each backward adds to a sum."""
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


def zeroing_in_place(model, optimizer, x, y):
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad(set_to_none=False)
    loss.backward()
    optimizer.step()
    return loss.detach()


def penalised_step(model, optimizer, x, y):
    """The weights reach the loss twice, so a failed backward cannot be finished in place."""
    loss = F.cross_entropy(model(x), y) + 1e-3 * sum(p.square().sum() for p in model.parameters())
    loss.backward()
    optimizer.step()
    return loss.detach()


def two_backwards(model, optimizer, x, y):
    for part in (slice(0, 6), slice(6, None)):
        F.cross_entropy(model(x[part]), y[part]).backward()
    optimizer.step()


@both_forms
def test_a_healthy_run_is_untouched(form):
    run = train(form, step=noisy_step)
    assert_identical(run, train(step=noisy_step))
    assert not run.incidents


@both_forms
@phases
@pytest.mark.parametrize("layer", [0, 1, 4, 5])
@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("step", [noisy_step, accumulating_step, zeroing_in_place])
def test_a_layers_fault_is_cured_in_place(form, phase, layer, at, step):
    run = train(form, lambda model: inject("no_engine", layer=model[layer], phase=phase, step=at), step=step)
    assert run.fired
    assert_identical(run, train(step=step))
    (incident,) = run.incidents
    assert (incident.remedy, incident.layer, incident.exact) == ("disable_cudnn", str(layer), True)
    assert run.calls == 4 and not incident.replayed


@both_forms
@phases
def test_a_lasting_fault_strikes_once(form, phase):
    run = train(form, lambda model: inject("not_supported", layer=model[4], phase=phase), steps=6)
    assert run.fired == 1
    assert_identical(run, train(steps=6))


@both_forms
@phases
@pytest.mark.parametrize("skip", [0, 2])
def test_an_extension_runs_without_cudnn(form, phase, skip):
    run = train(form, lambda model: Tripwire(skip=skip).on(model[4], phase), step=accumulating_step, steps=6)
    assert run.fired == 2  # once more, to look for the operation
    assert_identical(run, train(step=accumulating_step, steps=6))
    assert [incident.remedy for incident in run.incidents] == ["disable_cudnn"]


@both_forms
def test_only_the_extensions_module_loses_cudnn(form):
    model, flags = convnet(), []
    for layer in model:
        layer.register_forward_pre_hook(lambda *_: note(flags, torch.backends.cudnn.enabled))
    guarding = Guarding(form)
    step = guarding.wrap(lambda: model(images()[0]))
    with Tripwire().on(model[4]), guarding.block():
        step()
        step()
    assert flags[-8:] == [index != 4 for index in range(8)]
    assert torch.backends.cudnn.enabled and len(model[4]._forward_pre_hooks) == 1


@pytest.mark.parametrize("skip", [1, 2])
def test_a_step_is_called_again_where_backward_cannot_be_finished(skip):
    run = train("decorator", lambda m: Tripwire(skip=skip).on(m[0], "backward"), step=penalised_step)
    assert run.fired and run.calls == 6
    assert_identical(run, train(step=penalised_step))
    assert [(incident.replayed, incident.remedy) for incident in run.incidents] == [(True, "disable_cudnn")]


def test_a_block_gives_up_where_backward_cannot_be_finished():
    with pytest.raises(RuntimeError, match="unable to find an engine") as caught:
        train("block", lambda m: Tripwire(skip=1).on(m[0], "backward"), step=penalised_step)
    assert "more than one way" in caught.value.__notes__[0]


@pytest.mark.parametrize("skip", range(6))
def test_a_fault_in_the_loss_between_backward_passes(skip):
    def step(model, optimizer, x, y, wire):
        for part in (slice(0, 4), slice(4, 8), slice(8, None)):
            output = model(x[part])
            wire()
            F.cross_entropy(output, y[part]).backward()
        optimizer.step()

    wire = Tripwire(skip=skip, times=1)
    run = train("decorator", step=lambda *args: step(*args, wire), steps=3)
    assert wire.fired and run.incidents[0].replayed
    assert_identical(run, train(step=lambda *args: step(*args, lambda: None), steps=3))


@both_forms
@pytest.mark.parametrize("skip", range(4))
def test_a_fault_in_the_second_of_two_backward_passes(form, skip):
    run = train(form, lambda model: Tripwire(skip=skip, times=1).on(model[1], "backward"), step=two_backwards)
    assert run.fired
    assert_identical(run, train(step=two_backwards))


GLOBALS = {}


def global_step(x, y, wire):
    return finish(GLOBALS["model"], GLOBALS["optimizer"], x, y, wire)


def finish(model, optimizer, x, y, wire):
    output = model(x)
    wire()
    F.cross_entropy(output, y).backward()
    optimizer.step()


class Trainer:
    def __init__(self, model, optimizer):
        self.parts = {"net": [model], "optimizer": optimizer}

    @cudnn_guard
    def step(self, x, y, wire):
        finish(self.parts["net"][0], self.parts["optimizer"], x, y, wire)


@pytest.mark.parametrize("held", ["argument", "self", "closure", "global"])
def test_the_model_is_found_wherever_it_is_held(held):
    def run(wire):
        seed()
        model = convnet()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        GLOBALS.update(model=model, optimizer=optimizer)
        guarded = cudnn_guard(finish)
        step = {
            "argument": lambda *args: guarded(model, optimizer, *args),
            "self": Trainer(model, optimizer).step,
            "closure": cudnn_guard(lambda *args: finish(model, optimizer, *args)),
            "global": cudnn_guard(global_step),
        }[held]
        for _ in range(3):
            step(*images(), wire)
        return model.state_dict(), torch.rand(1)

    wire = Tripwire(skip=1, times=1)
    torch.testing.assert_close(run(wire), run(lambda: None), rtol=0, atol=0)
    assert wire.fired
