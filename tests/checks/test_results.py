"""`check_results`: when a call is compared, and what follows from a difference."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cudnn_guard import safe_cudnn
from cudnn_guard.checks import comparison, known_bugs, schedule
from cudnn_guard.diagnosis.tables.bugs import BUGS
from cudnn_guard.environment.portable.known_bugs import TRIALS
from cudnn_guard.testing import inject
from tests.checks.test_references import Spoiling
from tests.ops.faults import patches
from tests.training import Guarding, assert_identical, both_forms, convnet, images, needs_held_saves, train, usual_step


@pytest.fixture
def compared(monkeypatch):
    """The kind and the phase of each check. The budget's clock stands still."""
    found, judge = [], comparison.judge

    def noting(reference, *args, **kwargs):
        found.append((reference.op.kind, reference.op.phase))
        return judge(reference, *args, **kwargs)

    monkeypatch.setattr(comparison, "judge", noting)
    monkeypatch.setattr(schedule.History, "spend", lambda history, seconds: None)
    monkeypatch.setattr(schedule.Turn, "begins", lambda turn: False)
    return found


@both_forms
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("layer", [0, 4, 5])
def test_training_goes_on_with_the_right_values(form, phase, layer):
    run = train(form, lambda model: inject("wrong_values", layer=model[layer], phase=phase))
    assert run.fired == 1 and run.calls == 4
    assert_identical(run, train())
    [incident] = run.incidents
    assert (incident.cause, incident.layer, incident.exact) == ("cudnn_bug", str(layer), True)
    assert re.search(r"wrong values: .* by \d\d+%", incident.error)


def test_the_layer_stays_off_the_kernel():
    run = train("block", lambda model: inject("wrong_values", layer=model[0]), steps=70)
    assert run.fired == 1


def test_it_can_be_turned_off():
    run = train("block", lambda model: inject("wrong_values", layer=model[0]), check_results=False)
    assert run.fired == 4 and not run.incidents


@both_forms
def test_garbage_that_may_not_be_cured_is_raised(form):
    with pytest.raises(RuntimeError, match="cuDNN gave wrong values"):
        train(form, lambda model: inject("wrong_values", layer=model[0]), remedies=())


@needs_held_saves
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_under_activation_checkpointing(reentrant, phase):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[1], self[0](x), use_reentrant=reentrant))

    def build():
        return Checkpointed(nn.Conv2d(3, 3, 1), convnet(), nn.Linear(5, 5))

    run = train("block", lambda model: inject("wrong_values", layer=model[1][4], phase=phase), build)
    assert run.fired and len(run.incidents) == 1
    assert_identical(run, train(build=build))


def test_the_users_hooks_and_modes_see_nothing_of_a_check(compared):
    def observed(guard):
        model, saved = convnet(), []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t.detach(), lambda t: t)
        with guard, hooks, FlopCounterMode(display=False) as counter:
            scores = model(images()[0]).log_softmax(1)[:, None]
            F.ctc_loss(scores, torch.tensor([1, 2]), [12], [2]).backward()
        return saved, counter.get_total_flops()

    assert observed(safe_cudnn()) == observed(contextlib.nullcontext())
    assert ("ctc", "forward") in compared


@both_forms
def test_a_signature_is_compared_once(form, compared):
    train(form, steps=1)
    once = len(compared)
    assert set(compared) == {
        (kind, phase) for kind in ("convolution", "batch_norm") for phase in ("forward", "backward")
    }
    assert_identical(train(form, steps=20), train(steps=20))
    assert len(compared) == 2 * once


def test_a_smaller_batch_or_another_layout_is_new(compared):
    layer, x = nn.Conv2d(3, 4, 3), torch.randn(8, 3, 6, 6)
    with safe_cudnn(), torch.no_grad():
        for batch in (x, x[:5], x.contiguous(memory_format=torch.channels_last), x, x[:5]):
            layer(batch)
        assert len(compared) == 3
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            layer(x)
        assert len(compared) == 4


def test_shapes_that_change_inside_a_model_are_noticed(compared):
    class Growing(nn.Conv1d):
        length = 4

        def forward(self, x):
            return super().forward(x[..., : self.length])

    model, x = Growing(1, 1, 1), torch.randn(1, 1, 50)
    with safe_cudnn(), torch.no_grad():
        for model.length in range(4, 24):
            model(x)
    assert len(compared) > 10


def test_a_dummy_batch_of_zeros_settles_nothing():
    layer, x = nn.Conv2d(3, 4, 3, bias=False), torch.randn(8, 3, 6, 6)
    with safe_cudnn() as guard, inject("wrong_values"), torch.no_grad():
        layer(torch.zeros_like(x))
        result = layer(x)
    assert len(guard.incidents) == 1 and torch.equal(result, layer(x))


def test_any_fault_makes_everything_new_again():
    model, (x, y) = convnet(), images()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with safe_cudnn() as guard:
        for _ in range(2):
            usual_step(model, optimizer, x, y)
        with Spoiling("native_batch_norm", torch.Tensor.neg_):
            usual_step(model, optimizer, x, y)
            assert not guard.incidents
            with inject("no_engine"):
                nn.Conv1d(1, 1, 1)(torch.ones(1, 1, 1))
            usual_step(model, optimizer, x, y)
    assert [each.layer for each in guard.incidents if "wrong values" in each.error] == ["1", "5"]


def test_changing_shapes_get_their_share_of_the_time(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    clock, sizes, judge = Clock(), [], comparison.judge

    def slow(reference, *args):
        clock.now += 0.05
        sizes.append(reference.call["input"].shape[-1])
        return judge(reference, *args)

    for name, value in {"schedule.time": clock, "operation.time": clock}.items():
        monkeypatch.setattr(f"cudnn_guard.checks.{name}", value)
    monkeypatch.setattr(comparison, "judge", slow)
    monkeypatch.setattr(schedule, "_process", schedule._Process(restarts=schedule._process.restarts))
    layer = nn.Conv1d(1, 1, 1)
    with safe_cudnn(), torch.no_grad():
        for size in range(400, 0, -1):
            clock.now += 0.2
            layer(torch.randn(1, 1, size))
        assert 0.005 < 0.05 * len(sizes) / clock.now < 0.02
        left_out = max(set(range(1, 400)) - set(sizes))
        clock.now += 60
        layer(torch.randn(1, 1, left_out))
    assert sizes[-1] == left_out


def test_a_check_that_finds_no_memory_gives_way(monkeypatch, logs):
    judge, failures = comparison.judge, [torch.cuda.OutOfMemoryError("CUDA out of memory.")]

    def short(*args):
        if failures:
            raise failures.pop()
        return judge(*args)

    monkeypatch.setattr(comparison, "judge", short)
    layer, x = nn.Conv2d(3, 4, 3), torch.randn(8, 3, 6, 6)
    with safe_cudnn(), inject("wrong_values"), torch.no_grad():
        layer(x)
        assert not failures and not logs
        result = layer(x)
    assert torch.equal(result, layer(x))


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("fault", ["wrong_values", "non_finite"])
@pytest.mark.parametrize("step", ["_without_cudnn", "_from_reference", "_noise", "_between"])
@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError("CUDA out of memory."), RuntimeError("invalid dtype")])
def test_a_check_that_fails_halfway_lets_nothing_pass(monkeypatch, fault, step, error):
    monkeypatch.setattr(comparison, step, failing(error))
    run = train("block", lambda model: inject(fault, layer=model[0]), steps=2)
    assert run.fired == 1 and [(each.cause, each.layer) for each in run.incidents] == [("cudnn_bug", "0")]
    assert_identical(run, train(steps=2))


def test_a_fallback_that_does_not_fit_runs_in_chunks():
    layer, x = nn.Conv2d(3, 4, 3), torch.randn(8, 3, 6, 6)
    with patches(x.numel() // 3) as limit, inject("wrong_values"), safe_cudnn() as guard, torch.no_grad():
        result = layer(x)
    assert limit.fired and "chunks" in guard.incidents[0].action
    torch.testing.assert_close(result, layer(x))


@both_forms
def test_a_wrong_value_that_nothing_can_cure_is_raised(form):
    layer, x = nn.Conv2d(3, 4, 3), torch.randn(8, 3, 6, 6)
    with patches(0), inject("wrong_values"), pytest.raises(RuntimeError, match="cuDNN gave wrong values"):
        Guarding(form)(lambda: layer(x))


def test_a_signature_that_was_wrong_does_not_pass_unchecked(monkeypatch):
    layer, x = nn.Conv2d(3, 4, 3), torch.randn(8, 3, 6, 6)
    with inject("wrong_values"), safe_cudnn(remedies=()):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="cuDNN gave wrong values"):
                layer(x)
            monkeypatch.setattr(comparison, "_fit_tile", lambda *_: False)


def test_another_layout_is_compared_whatever_the_budget(monkeypatch, compared):
    monkeypatch.setattr(schedule.History, "has_time", lambda history: False)
    layer, x = nn.Conv2d(3, 4, 3), torch.randn(8, 3, 6, 12)
    with safe_cudnn(), torch.no_grad():
        for batch in (x, x[:5], x.contiguous(memory_format=torch.channels_last), x[..., ::2], x.mT.contiguous().mT):
            layer(batch)
    assert len(compared) == 4


class Attention(nn.Module):
    def forward(self, x, mask=None):
        return F.scaled_dot_product_attention(x, x, x, mask, is_causal=mask is None)


@pytest.mark.parametrize(
    ("version", "length", "is_known"),
    [(91900, 64, True), (91900, 72, False), (92600, 64, False), (92600, 1, True)],
)
def test_a_known_bug_is_looked_for_at_every_step(monkeypatch, version, length, is_known):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    model, x = Attention(), torch.randn(1, 1, length, 8, requires_grad=True)
    mask = torch.ones(length, length, dtype=torch.bool)
    with safe_cudnn() as guard:
        for _ in range(2):
            model(x, mask).sum().backward()
        with inject("non_finite", phase="backward"):
            model(x, mask).sum().backward()
    assert bool(guard.incidents) == bool(x.grad.isfinite().all()) == is_known


@pytest.mark.parametrize(("version", "checks"), [(91002, 5), (91500, 1)])
def test_a_known_bug_is_tied_to_its_versions(monkeypatch, compared, version, checks):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    layer, x = nn.Conv3d(2, 2, 2).bfloat16(), torch.randn(1, 2, 3, 3, 3).bfloat16()
    with safe_cudnn(), torch.no_grad():
        for _ in range(5):
            layer(x)
    assert len(compared) == checks


def test_each_silent_bug_can_be_matched_and_tried():
    silent = [bug for bug in BUGS if bug.silent]
    assert silent and all(set(bug.needs) <= set(known_bugs.TESTS) for bug in silent)
    assert {bug.trial for bug in silent} - {None} == set(TRIALS)


def test_the_fix_names_a_setting_that_is_known_to_give_garbage(monkeypatch):
    monkeypatch.setenv("CUDNN_LIB_CONFIG", "GRAPH_JIT_ONLY")
    [incident] = train("block", lambda model: inject("wrong_values", layer=model[0]), steps=1).incidents
    assert incident.cause == "cudnn_bug" and "Unset CUDNN_LIB_CONFIG" in incident.fix
