"""The guard's own report says what it saw, briefly, and advises only what fits."""

import contextlib

import pytest
import torch
from torch import nn

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.reporting import text
from cudnn_guard.testing import inject

pytestmark = pytest.mark.parametrize("form", ["decorator", "block"])


def convs(count=2):
    return nn.Sequential(*(nn.Sequential(nn.Conv1d(2, 2, 1)) for _ in range(count)))


def incidents_of(form, model, fault, *, grad=True, injection=None, **options):
    """Those of one guarded forward pass, whether or not it ends in the fault's error."""
    incidents = []
    options["on_incident"] = incidents.append

    def step(x):
        return model(x)

    with (
        inject(fault, **(injection or {})) as injected,
        torch.set_grad_enabled(grad),
        contextlib.suppress(RuntimeError),
    ):
        if form == "decorator":
            cudnn_guard(step, **options)(torch.ones(4, 2, 3))
        else:
            with safe_cudnn(**options):
                step(torch.ones(4, 2, 3))
    assert injected.fired
    return incidents


def test_many_layers_that_lose_cudnn_get_one_line(form, logs):
    incidents_of(form, convs(66), "no_engine")
    first, line = logs
    assert "in Sequential.0.0, a Conv1d" in first
    assert "in 66 layers of Sequential" in line
    assert "all run without cuDNN" in line


def test_inference_hears_nothing_of_training(form, logs):
    (incident,) = incidents_of(form, convs().eval(), "out_of_memory", grad=False)
    report = logs[0].partition("\n\n")[0] + incident.fix
    assert not [word for word in ("loss", "gradient", "optimizer", "no_grad", "checkpoint") if word in report]


@pytest.mark.parametrize("evaluates", [True, False])
def test_no_grad_is_advised_only_for_a_model_in_eval_mode(form, evaluates):
    (incident,) = incidents_of(form, convs().train(not evaluates), "out_of_memory")
    assert ("no_grad" in incident.fix) is evaluates


def test_only_the_decorator_is_offered_accumulation(form, logs):
    incidents_of(form, convs(), "out_of_memory")
    assert ("accumulate=" in logs[0]) is (form == "decorator")


def test_the_fix_follows_the_guards_options(form):
    def fix(**options):
        return incidents_of(form, convs(), "out_of_memory", **options)[0].fix

    assert "checkpoint" not in fix()
    barred = fix(remedies=("release_memory",))
    assert barred.startswith("Add `split_batch` or `recompute` or `host_memory` to `remedies=`")
    assert "smaller batch" in barred
    assert "host_memory=" not in barred


def test_a_fault_that_passes_by_itself_is_not_blamed_on_memory(form):
    (incident,) = incidents_of(form, convs(), "execution_failed", injection={"times": 1})
    assert (incident.recovered, incident.cause) == (True, "unknown")
    assert incident.fix.startswith("Nothing has to change")


def test_giving_up_takes_one_short_sentence(form):
    (incident,) = incidents_of(form, convs(), "no_engine", remedies=("release_memory",))
    assert incident.action.endswith("disable_cudnn and split_batch are not among the allowed remedies.")
    reasons = [f"reason {number} is {'very ' * 15}long" for number in range(6)]
    action, notes = text.why_not(["split_batch"], reasons, is_final=form == "block")
    assert len(action) < 250
    assert reasons[-1 if form == "block" else 0] in action
    assert all(reason in " ".join([action, *notes]) for reason in reasons)
