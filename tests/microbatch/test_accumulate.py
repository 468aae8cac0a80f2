"""`accumulate=`, `split=` and `merge=`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import cudnn_guard
from cudnn_guard.testing import inject
from tests.training import Tripwire, convnet, images, note, plainnet, seed


def run(guard, where=None, reduction="mean", zero=None, steps=3, build=plainnet):
    """The gradients are never cleared unless `zero` says so, and so hold sums from the second step on."""
    seed()
    model, wire, rows = build(), Tripwire(max_batch=99, skip=0), []

    def step(x, y):
        note(rows, len(x))
        if zero is not None:
            model.zero_grad(set_to_none=zero)
        logits = model(x)
        if where == "loss":
            wire(len(x))
        loss = F.cross_entropy(logits, y, reduction=reduction)
        loss.backward()
        return {"loss": loss.item(), "logits": logits.detach(), "name": "train"}

    guarded, results = guard(step), []
    with wire.on(model[4], where) if where in ("forward", "backward") else torch.enable_grad():
        for number in range(steps):
            wire.max_batch = 4 if number else 99
            results.append(guarded(*images(11)))
    assert {result.pop("name") for result in results} == {"train"}
    return (results, [p.grad for p in model.parameters()]), wire.fired, rows, model


@pytest.mark.parametrize("where", ["forward", "loss", "backward"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("zero", [None, True, False])
def test_pieces_give_the_whole_batchs_gradient(where, reduction, zero):
    incidents = []
    guard = cudnn_guard(accumulate=reduction, on_incident=incidents.append)
    result, fired, rows, _ = run(guard, where, reduction, zero)
    assert fired and rows[-3:] == [4, 4, 3]
    torch.testing.assert_close(result, run(lambda step: step, None, reduction, zero)[0], rtol=1e-4, atol=1e-4)
    assert [(each.remedy, each.exact, each.replayed) for each in incidents] == [("split_batch", True, True)]


def test_batch_norm_and_dropout_are_flagged():
    incidents = []
    *_, model = run(cudnn_guard(accumulate="mean", on_incident=incidents.append), "loss", build=convnet)
    assert len(incidents[0].caveats) == 2
    assert model[1].num_batches_tracked == 3


def test_it_goes_back_to_whole_batches():
    model, wire, rows = nn.Linear(4, 1), Tripwire(max_batch=4), []

    @cudnn_guard(accumulate="sum")
    def step(x):
        wire(len(x))
        note(rows, len(x))
        model(x).sum().backward()

    step(torch.ones(8, 4))
    wire.max_batch = 8
    for _ in range(39):
        step(torch.ones(8, 4))
    assert (rows[0], rows[-1]) == (4, 8)
    assert model.bias.grad == 8 * 40


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_update_inside_is_an_error(by_hand):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @cudnn_guard(accumulate="mean")
    def step(x):
        model(x).mean().backward()
        model.bias.data.sub_(model.bias.grad) if by_hand else optimizer.step()

    with pytest.raises(RuntimeError, match="must not update weights"):
        step(torch.ones(2, 4))


def test_split_and_merge_handle_an_odd_batch():
    model, wire = nn.Linear(4, 1), Tripwire(max_batch=3)
    points, owners = torch.randn(20, 4), torch.randint(8, (20,))

    def step(images, points, owners):
        wire(len(images))
        loss = (model(points) * images[owners]).sum()
        loss.backward()
        return len(points)

    def split(args, kwargs, count):
        images, points, owners = args
        for rows in torch.arange(len(images)).chunk(count):
            mine = torch.isin(owners, rows)
            yield (images[rows], points[mine], owners[mine] - rows[0]), kwargs, len(rows)

    batch = torch.randn(8, 1), points, owners
    expected = torch.autograd.grad((model(points) * batch[0][owners]).sum(), model.weight)[0]
    assert cudnn_guard(step, accumulate="sum", split=split, merge=lambda results, weights: sum(results))(*batch) == 20
    assert wire.fired
    torch.testing.assert_close(model.weight.grad, expected)


@pytest.mark.parametrize("trap", ["flat targets", "clipping", "count", "own batch"])
def test_where_pieces_would_be_wrong_the_model_is_sliced(trap):
    def attempt(guard, max_batch):
        seed()
        model, batch = nn.Sequential(nn.Linear(4, 3)), torch.randn(8, 2, 4)

        def step(x, y):
            logits = model(batch if trap == "own batch" else x)
            F.cross_entropy(logits.flatten(0, 1)[: y.numel()], y.flatten()).backward()
            if trap == "clipping":
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            return len(x) if trap == "count" else None

        with inject("out_of_memory", layer=model[0], max_batch=max_batch) as fault:
            result = guard(step)(batch, torch.randint(3, (16,) if trap == "flat targets" else (8, 2)))
        return result, model[0].weight.grad, fault.fired > 0

    result, grad, fired = attempt(cudnn_guard(accumulate="mean"), 4)
    assert fired
    torch.testing.assert_close((result, grad), attempt(lambda step: step, 8)[:2])


def test_a_bad_split_is_named_and_the_model_is_sliced(logs):
    model = nn.Sequential(nn.Linear(4, 1))
    step = cudnn_guard(lambda x: model(x).sum().backward(), accumulate="sum", split=lambda args, kwargs, count: args)
    with inject("out_of_memory", layer=model[0], max_batch=4):
        step(torch.ones(8, 4))
    assert model[0].bias.grad == 8
    assert "(args, kwargs, weight)" in logs[0]


LABELS = torch.tensor([0, 1, 2, 2, -100, -100, 0, -100, -100, -100, 1])
WEIGHTED = {
    "ignored labels": lambda logits, y: F.cross_entropy(logits, y),
    "class weights": lambda logits, y: F.cross_entropy(logits, y.abs() % 3, weight=torch.tensor([1.0, 5.0, 0.2])) * 3,
    "selected rows": lambda logits, y: logits[y >= 0].square().mean(),
    "divided by a mask's sum": lambda logits, y: (logits.sum(1).sin() * (y >= 0)).sum() / (y >= 0).sum(),
    "beside a penalty": lambda logits, y, weight: F.cross_entropy(logits, y) + weight.square().sum() / 10,
}
NO_MEANS = {
    "two denominators": lambda logits, y: F.cross_entropy(logits, y) + logits.square().mean(),
    "a root": lambda logits, y: logits.square().mean().sqrt(),
    "a sum": lambda logits, y: logits.square().sum(),
}


@pytest.mark.parametrize("case", [*WEIGHTED, *NO_MEANS])
def test_a_loss_that_is_no_mean_over_rows_gets_the_whole_batchs_gradient(case):
    model, x, incidents = nn.Sequential(nn.Linear(4, 3)), torch.randn(len(LABELS), 4), []

    def step(x, y):
        loss = (WEIGHTED | NO_MEANS)[case](model(x), y, *[model[0].weight] * ("penalty" in case))
        loss.backward()
        return loss.detach()

    def twice(step):
        model.zero_grad()
        return step(x, LABELS), step(x, LABELS.flip(0)), model[0].weight.grad

    expected = twice(step)
    with inject("out_of_memory", layer=model[0], max_batch=6) as fault:
        torch.testing.assert_close(twice(cudnn_guard(step, accumulate="mean", on_incident=incidents.append)), expected)
    assert fault.fired and ["Called the function on" in each.action for each in incidents] == [case in WEIGHTED]


def test_a_meter_sees_the_whole_batch_since_the_model_is_split_instead():
    model, meter = nn.Sequential(nn.Linear(4, 1)), []

    @cudnn_guard(accumulate="sum")
    def step(x):
        model(x).sum().backward()
        meter.append(len(x))

    with inject("out_of_memory", layer=model[0], max_batch=4) as fault:
        step(torch.ones(8, 4))
    assert fault.fired and meter == [8] and model[0].bias.grad == 8


ACROSS_ROWS = {
    "contrastive": lambda out, y: F.cross_entropy(out @ out.T, torch.arange(len(out))),
    "dice": lambda out, y: ((out.sigmoid() * y[:, None]).sum(0) / (out.sigmoid().sum(0) + y.sum())).mean(),
    "advantages": lambda out, y: ((out - out.detach())[:, 0].exp() * (y - y.float().mean())).mean(),
    "hard examples": lambda out, y: F.cross_entropy(out, y, reduction="none").topk(len(y) // 4).values.mean(),
    "balanced classes": lambda out, y: F.cross_entropy(out, y, weight=1 / (1 + y.bincount(minlength=4))),
    "pairs": lambda out, y: F.logsigmoid(torch.sub(*out.chunk(2))).mean(),
}


@pytest.mark.parametrize("loss", ACROSS_ROWS)
def test_a_loss_that_mixes_the_rows_gets_the_whole_batch(loss):
    seed()
    model, incidents = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4)), []
    x, y = torch.randn(32, 4), torch.randint(4, (32,)).sort().values

    def step(x, y):
        ACROSS_ROWS[loss](model(x), y).backward()

    step(x, y)
    expected = [3 * weight.grad for weight in model.parameters()]
    guarded = cudnn_guard(step, accumulate="mean", on_incident=incidents.append)
    with inject("out_of_memory", layer=model[2], max_batch=16) as fault:
        for _ in range(2):
            guarded(x, y)
    assert fault.fired and all(each.exact for each in incidents)
    torch.testing.assert_close([weight.grad for weight in model.parameters()], expected)


@pytest.mark.parametrize("scale", [1.0, 1e38], ids=["bfloat16", "overflowing"])
def test_rounding_is_not_taken_for_a_loss_that_mixes_the_rows(scale):
    seed()
    model, wire = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6))), Tripwire(max_batch=16)
    x, y = torch.randn(33, 32), torch.randint(32, (33,)).masked_fill(torch.arange(33) < 7, -100)

    @cudnn_guard(accumulate="mean")
    def step(x, y):
        wire(len(x))
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model(x * scale), y)
        (loss * scale).backward()

    step(x, y)
    assert wire.fired and model[0].weight.grad.isfinite().all() == (scale == 1)
