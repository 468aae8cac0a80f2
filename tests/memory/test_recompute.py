"""Recomputing in models: it is exact, and no module is called for it."""

import contextlib
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cudnn_guard import cudnn_guard, safe_cudnn, torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.memory import forward_pass, replay
from cudnn_guard.testing import inject
from tests.memory.jobs import FORMS, Residual, flat, stack, survive, train
from tests.training import Tripwire, needs_held_saves

RECOMPUTED = ["host_memory", "recompute"]  # the first step overflows


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("build", [flat, stack()])
def test_batch_norm_and_dropout_come_out_as_in_a_clean_step(form, build):
    assert survive(build, form)[0] == RECOMPUTED


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("share", [0.2, 0.4, 0.7, 0.97])
def test_whatever_survives_a_small_budget_survives_a_larger_one(form, share):
    assert set(survive(stack(depth=14), form, share, steps=3)[0]) <= {"recompute", "host_memory"}


RUNS = []


class Counted(Residual):
    def branch(self, x):
        RUNS.append(len(RUNS) * 0.5)
        return super().branch(x)


@pytest.fixture
def replayed(monkeypatch):
    """The operations that have run again."""
    found, run = [], replay.Call.run
    monkeypatch.setattr(replay.Call, "run", lambda call: (found.append(call.op), run(call))[1])
    return found


@pytest.mark.parametrize(("share", "most"), [(0.8, 25), (0.5, 45)])  # of about 100 operations
def test_each_forward_runs_once_little_is_replayed_and_nothing_fails_any_more(share, most, replayed):
    fired, counts, size = [], [], int(share * train(stack())[2].peak_bytes)
    for steps in (5, 6):
        del RUNS[:], replayed[:]
        fired.append(train(stack(Counted), "block", size, steps)[2].fired)
        counts.append(len(replayed))
        assert len(RUNS) == 10 * steps
    assert 0 < counts[1] - counts[0] <= most and fired[0] == fired[1] > 0


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("build", [flat, stack()])
def test_without_host_memory(form, build):
    assert survive(build, form, host_memory=0)[0] == ["recompute"]


def settles(step, form):
    """The weights end as a clean run's, and by then nothing overflows any more."""

    def run(size, guarded):
        torch.manual_seed(0)
        incidents, weights = [], [torch.randn(32, 32, requires_grad=True) for _ in range(16)]
        optimizer, x = torch.optim.SGD(weights, 1e-3), torch.randn(2048, 32)
        call = cudnn_guard(step, on_incident=incidents.append) if guarded and form == "decorator" else step
        block = safe_cudnn(on_incident=incidents.append) if guarded and form == "block" else contextlib.nullcontext()
        with inject("out_of_memory", max_bytes=size) as fault, block:
            fired = [(call(weights, optimizer, x), fault.fired)[1] for _ in range(8)]
        assert not torch_private.active_modes() and not torch_private.saves_are_hooked()
        return weights, fault.peak_bytes, fired, {each.remedy for each in incidents}

    clean, peak, _, _ = run(2**40, False)
    result, _, fired, remedies = run(int(0.6 * peak), True)
    torch.testing.assert_close(result, clean, rtol=0, atol=0)
    assert remedies == set(RECOMPUTED) and fired[-1] == fired[-2] > 0


def tower(weights, x):
    for weight in weights:
        x = torch.tanh(x @ weight / 4) + x.sin()
    return x.square().mean()


@needs_held_saves
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_a_loss", [False, True])
def test_code_outside_any_module(form, is_a_loss):
    model = nn.Linear(32, 32).requires_grad_(False) if is_a_loss else torch.clone

    def step(weights, optimizer, x):
        optimizer.zero_grad()
        tower(weights, model(x)).backward()
        optimizer.step()

    settles(step, form)
    assert all(ref() is None or ref().saves for ref in forward_pass.passes)  # or no model's call would settle again


class Stateful(Residual):
    def __init__(self):
        super().__init__()
        self.calls, self.generator = 0, torch.Generator().manual_seed(3)
        self.register_buffer("average", torch.zeros(()))

    def branch(self, x):
        self.calls += 1
        self.average.lerp_(x.detach().mean(), 0.5)
        return super().branch(x * self.calls + self.average + torch.randn(x.shape, generator=self.generator))


class AddsInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Tanh(), Residual())

    def forward(self, x):
        x = x * 1
        x += self.inner(x)
        return x


class Checkpointed(Residual):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False).sin().cos().sin()


class Normalised(Residual):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.conv)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [Stateful, AddsInPlace, Checkpointed, Normalised])
def test_unusual_blocks(form, kind):
    survive(stack(kind), form, 0.6, steps=3)


@pytest.mark.parametrize(
    ("form", "draw"), [("block", lambda: random.random()), ("decorator", lambda: np.random.rand())]
)
@pytest.mark.parametrize(("first_step", "weight"), [(1, 1.0), (6, 1.0), (6, 0.0)])
def test_a_block_that_draws_in_python_from_some_step_on(form, draw, first_step, weight):
    class Drawing(Residual):
        steps = 0

        def branch(self, x):
            self.steps += 1
            return super().branch(x * (1 + weight * draw()) if self.steps >= first_step else x)

    def forward(model, x):
        return model(x) + draw()  # a recomputation that moved the generator would show in the next step

    assert "recompute" in survive(stack(Drawing), form, 0.6, steps=8, forward=forward)[0]


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x)


def twice(model, x):
    return model(x) - model(x.flip(-1))


def with_other_weights(model, x):
    return functional_call(model, {name: 2 * weight for name, weight in model.named_parameters()}, x)


def then_in_eval_mode(model, x):
    output = model.train()(x)
    model.eval()
    return output


def after_a_retained_backward(model, x):
    output = model(x)
    output.sum().backward(retain_graph=True)
    return output


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("forward", [under_autocast, with_other_weights, then_in_eval_mode, after_a_retained_backward])
def test_a_block_is_recomputed_in_the_surroundings_of_its_first_run(form, forward):
    assert survive(stack(), form, forward=forward, steps=4)[0] == RECOMPUTED


@pytest.mark.parametrize("form", FORMS)
def test_a_model_that_is_called_twice(form):
    assert survive(stack(), form, 0.35, forward=twice, steps=4)[0] == RECOMPUTED


def with_a_gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x := x.clone().requires_grad_()).sum(), x, create_graph=True)
    return slope * 100


def with_a_transform(model, x):
    return torch.func.grad(lambda y: y.sin().sum())(model(x))


def with_inference_mode(model, x):
    output = model(x)
    with torch.inference_mode():
        nn.Linear(2, 2)(torch.ones(2))
    return output.cos()


def with_own_modes(model, x):
    with FlopCounterMode(display=False):
        output = model(x)
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.neg):
        return output.sin() + torch.autograd.grad(output.sum(), model[-2].norm.bias, retain_graph=True)[0].sum()


@needs_held_saves
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("forward", [with_a_gradient_penalty, with_a_transform, with_inference_mode, with_own_modes])
def test_what_may_come_between_the_model_and_backward(form, forward):
    assert survive(stack(depth=6), form, 0.3, forward=forward, steps=6)[0] == RECOMPUTED
    assert not torch_private.active_modes() and not torch_private.saves_are_hooked()


@pytest.mark.parametrize("form", FORMS)
def test_a_hook_never_sees_a_recomputation(form):
    def build():
        model = stack()()
        model.seen = []
        model[0].conv.register_forward_hook(lambda _, __, output: model.seen.append(output.sum().item()))
        return model

    assert survive(build, form, 0.6)[2].seen == train(build)[3].seen


@pytest.mark.parametrize("form", FORMS)
def test_inputs_of_changing_sizes(form):
    sizes = [2, 1, 3, 1, 2, 3, 4, 1, 4, 2]
    assert survive(stack(), form, 0.4, steps=10, rows=sizes.__getitem__)[0] == RECOMPUTED


class Unsteady(Residual):
    scale = 1.0

    def branch(self, x):
        return super().branch(x * type(self).scale)


def with_a_change_before_backward(from_step):
    def forward(model, x):
        model.steps = getattr(model, "steps", 0) + 1
        Unsteady.scale = 1.0
        output = model(x)
        Unsteady.scale = -1.0 if model.steps >= from_step else 1.0
        return output

    return forward


def test_a_setting_that_changes_before_backward_does_not_matter():
    assert survive(stack(Unsteady), "block", steps=7, forward=with_a_change_before_backward(6))[0] == RECOMPUTED


def test_a_saved_tensor_that_is_changed_in_place_still_raises():
    model, x = stack()(), torch.randn(1, 8, 48, 48)
    with inject("out_of_memory", max_bytes=2**21), safe_cudnn() as guard:
        model(x).sum().backward()
        loss = model(x).sum()
        model[-2].conv.weight.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert [each.remedy for each in guard.incidents] == RECOMPUTED


def test_it_ends_when_there_is_room_again_and_holds_nothing(replayed):
    model, x, counts = stack(depth=6)(), torch.randn(1, 8, 16, 16), []
    with inject("out_of_memory", max_bytes=2**17 + 2**16) as fault, safe_cudnn() as guard:
        for step in range(40):
            fault.active = step < 5
            replayed.clear()
            model(x).sum().backward()
            counts.append(len(replayed))
    assert [each.remedy for each in guard.incidents] == RECOMPUTED and counts[4] and not counts[-1]
    ref = weakref.ref(model)
    del model
    gc.collect()
    assert ref() is None


def test_a_graph_that_never_runs_backward_is_freed_without_a_collection():
    model, x = stack()(), torch.randn(1, 8, 48, 48)
    gc.disable()
    try:
        with inject("out_of_memory", max_bytes=2**21) as fault, safe_cudnn():
            for _ in range(5):
                model(x)
            assert fault.fired and fallback.simulated[0].room() > 2**21 - 2**14
    finally:
        gc.enable()


def test_named_remedies_gain_no_others():
    with pytest.raises(torch.cuda.OutOfMemoryError):
        survive(flat, "block", remedies=["release_memory", "split_batch"])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["Llama", "GPT2", "Bert"])
def test_language_models_with_dropout_and_a_cache(form, name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 8, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, intermediate_size=32, max_position_embeddings=256)
    auto = transformers.AutoModelForMaskedLM if name == "Bert" else transformers.AutoModelForCausalLM

    def forward(model, x):
        ids = (x.flatten()[None, :256].abs() * 10).long().clamp(max=49)
        return F.softplus(model(ids, labels=ids).loss)

    assert survive(lambda: auto.from_config(config), form, forward=forward, steps=4)[0] == RECOMPUTED


class Tagged(torch.Tensor):
    """Like MONAI's MetaTensor, but it also changes what a function computes."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(torch.sigmoid if function is torch.tanh else function, types, args, kwargs)


@pytest.mark.parametrize("form", FORMS)
def test_a_tensor_subclass_is_recomputed_as_that_subclass(form):
    try:
        with inject("no_engine"):
            torch.ones(1).as_subclass(Tagged)
    except RuntimeError:
        pytest.skip("an old torch makes no subclass under a dispatch mode")
    assert survive(stack(), form, forward=lambda model, x: model(x.as_subclass(Tagged)))[0] == RECOMPUTED


def test_a_compiled_function_inside_stays_compiled():
    runs, wire = [], Tripwire(max_batch=-1, times=2)

    def backend(graph, _):
        return lambda *args: (runs.append("compiled"), graph(*args))[1]

    compiled = torch.compile(lambda x: x.sin().cos(), backend=backend, fullgraph=True)

    class Head(nn.Module):
        def forward(self, x):
            wire()
            return compiled(x)

    model, x = nn.Sequential(stack()(), Head()), torch.randn(1, 8, 8, 8)
    with safe_cudnn(remedies=["recompute"]) as guard:
        for _ in range(5):
            model(x).sum().backward()
    assert wire.fired == 2 and [each.remedy for each in guard.incidents] == ["recompute"] and "compiled" in runs
