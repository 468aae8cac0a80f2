"""However the step is written, slices give the update of the whole batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard.testing import inject
from tests.training import assert_close, both_forms, plainnet, train, usual_step


def short_of_memory(phase="forward", layer=4, **options):
    return lambda model: inject("out_of_memory", layer=model[layer], phase=phase, max_batch=5, **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def never_zeroed(model, optimizer, x, y):
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


def zeroed_last(model, optimizer, x, y):
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def own_accumulation(model, optimizer, x, y):
    for shift in (0, 1):
        (F.cross_entropy(model(x + shift), y) / 2).backward()
    optimizer.step()
    optimizer.zero_grad()


def scaled_and_clipped(model, optimizer, x, y):
    scaler = vars(optimizer).setdefault("scaler", torch.amp.GradScaler("cpu", growth_interval=2))
    optimizer.zero_grad()
    scaler.scale(F.cross_entropy(model(x), y)).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    scaler.step(optimizer)
    scaler.update()
    return norm, scaler.get_scale()


def scheduled_with_ema(model, optimizer, x, y):
    if "extras" not in vars(optimizer):
        optimizer.extras = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), copy.deepcopy(model[0].weight.data), []
    scheduler, ema, count = optimizer.extras
    usual_step(model, optimizer, x, y)
    scheduler.step()
    ema.lerp_(model[0].weight.data, 0.1)
    count.append(1)
    return scheduler.get_last_lr(), ema.clone(), len(count)


def summed(model, optimizer, x, y):
    return update(optimizer, F.cross_entropy(model(x), y, reduction="sum") / 10)


def padded(model, optimizer, x, y):
    return update(optimizer, F.cross_entropy(model(x), y.index_fill(0, torch.arange(5), -100)))


def weighted(model, optimizer, x, y):
    return update(optimizer, F.cross_entropy(model(x), y, weight=torch.arange(1.0, 6)))


def contrastive(model, optimizer, x, y):
    first, second = F.normalize(model(x)), F.normalize(model(x.flip(-1)))
    return update(optimizer, F.cross_entropy(first @ second.T, torch.arange(len(x))))


def dice(model, optimizer, x, y):
    scores, target = model(x).softmax(1), F.one_hot(y, 5)
    return update(optimizer, 1 - 2 * (scores * target).sum() / (scores.square().sum() + target.sum()))


def gradient_penalty(model, optimizer, x, y):
    x = x.clone().requires_grad_()
    scores = model(x)
    (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    return update(optimizer, F.cross_entropy(scores, y) + (slope.flatten(1).norm(dim=1) - 1).square().mean() / 10)


def two_optimizers(model, optimizer, x, y):
    if "critic" not in vars(optimizer):
        optimizer.critic = nn.Linear(5, 1)
        optimizer.other = torch.optim.SGD(optimizer.critic.parameters(), lr=0.1)
    fake = model(x)
    update(optimizer.other, optimizer.critic(fake.detach()).sigmoid().mean())
    return update(optimizer, -optimizer.critic(fake).sigmoid().mean())


def hand_written_sgd(model, optimizer, x, y):
    model.zero_grad()
    F.cross_entropy(model(x), y).backward()
    for parameter in model.parameters():
        parameter.data -= 0.05 * parameter.grad


def hooked_gradient(model, optimizer, x, y):
    with model[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01) * 3):
        return usual_step(model, optimizer, x, y)


def input_gradient(model, optimizer, x, y):
    x = x.clone().requires_grad_()
    return usual_step(model, optimizer, x, y), x.grad


def mode_changed_before_backward(model, optimizer, x, y):
    loss = F.cross_entropy(model.train()(x), y)
    model.eval()
    return update(optimizer, loss)


SIMPLE = [
    usual_step,
    never_zeroed,
    zeroed_last,
    own_accumulation,
    scaled_and_clipped,
    scheduled_with_ema,
    summed,
    padded,
    weighted,
    dice,
    two_optimizers,
    hand_written_sgd,
    hooked_gradient,
    input_gradient,
    mode_changed_before_backward,
]


def check(form, fault, step):
    run = train(form, fault, plainnet, step)
    assert run.fired
    assert_close(run, train(build=plainnet, step=step))
    assert run.incidents and all(i.recovered and i.exact and i.remedy == "split_batch" for i in run.incidents)
    return run


@both_forms
@pytest.mark.parametrize("step", [*SIMPLE, contrastive, gradient_penalty])
def test_out_of_memory_in_forward(form, step):
    run = check(form, short_of_memory(), step)
    assert run.calls == 4
    assert [(incident.cause, incident.replayed) for incident in run.incidents] == [("out_of_memory", False)]


@pytest.mark.parametrize("step", SIMPLE)
@pytest.mark.parametrize(("form", "at"), [("block", None), ("decorator", 2)])
def test_out_of_memory_in_backward(form, step, at):
    at = at and {hand_written_sgd: None, two_optimizers: 3}.get(step, at)  # `inject` counts optimizers' steps
    # Group norm is no operation that could run in pieces by itself.
    assert check(form, short_of_memory("backward", layer=5, step=at), step).calls == 4


@pytest.mark.parametrize("step", [contrastive, gradient_penalty])
def test_the_decorator_calls_again_where_backward_cannot_be_finished(step):
    run = check("decorator", short_of_memory("backward", layer=7), step)
    assert run.incidents[0].replayed


def test_a_block_refuses_those_with_the_original_error():
    with pytest.raises(torch.cuda.OutOfMemoryError, match="CUDA out of memory") as caught:
        train("block", short_of_memory("backward", layer=5), plainnet, contrastive)
    assert "called twice" in caught.value.__notes__[0]


@both_forms
def test_a_size_limit_is_cured_at_the_operation(form):
    run = check(form, lambda model: inject("size_limit", layer=model[4], max_batch=5), usual_step)
    assert (run.incidents[0].cause, run.incidents[0].layer) == ("size_limit", "4")


def test_a_caller_may_run_backward_itself():
    from cudnn_guard import cudnn_guard

    forward = cudnn_guard(lambda model, x, y: F.cross_entropy(model(x), y))

    def step(model, optimizer, x, y):
        return update(optimizer, forward(model, x, y))

    run = train(None, short_of_memory(), plainnet, step)
    assert run.fired
    assert_close(run, train(build=plainnet))
