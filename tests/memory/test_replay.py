"""Replayed operations against plain autograd, bit for bit."""

import contextlib
import ctypes
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from cudnn_guard import torch_private
from cudnn_guard.memory import chunks, forward_pass, rates, replay, saved
from cudnn_guard.memory.budget import Budget
from cudnn_guard.memory.forward_pass import ForwardPass, Setting
from cudnn_guard.memory.planner import Limit, Policy, Profile

SIDE = 16
CPU = torch.device("cpu")


def begin(budget, policy, device=CPU, room=math.inf, limit=0, limits=()):
    saving = ForwardPass(device, budget, policy, list(limits), Setting(1, room, 0, True, limit, rates.of(CPU, 0)))
    saving.begin(object(), None)
    return saving


@contextlib.contextmanager
def dropping_everything(budget, room=math.inf, limit=None):
    saving = begin(budget, Policy(recompute=math.inf), room=room, limit=limit)
    try:
        yield saving
    finally:
        saving.end()


def settled():
    return Budget(watched=False)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.empty_like(x).copy_(x**3 / 8)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 / 8 * ctx.saved_tensors[0] ** 2


def under_autocast(a, b, weight):
    with torch.autocast("cpu", torch.bfloat16):
        return (a @ weight).float() / 4


def with_own_hooks(a, b, weight):
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.neg):
        return (a * b).tanh()


def in_double_precision(a, b, weight):
    torch.set_default_dtype(torch.float64)
    try:
        return (a * ((b > 0).int() / 3) * torch.ones(SIDE, SIDE)).float()
    finally:
        torch.set_default_dtype(torch.float32)


def normalised(a, b, weight):
    mean, variance = torch.zeros(SIDE), torch.ones(SIDE)
    first = F.batch_norm(a, mean, variance, training=False).sin()
    return first + F.batch_norm(b, mean, variance, training=True).cos() + mean


def without_grad(a, b, weight):
    with torch.no_grad():
        a.mul_(0.5)
    return a


STEPS = [
    lambda a, b, weight: a.sin() + b,
    lambda a, b, weight: (a * b).tanh(),
    lambda a, b, weight: a @ weight / 4,
    lambda a, b, weight: F.layer_norm(a, (SIDE,), weight[0]).softmax(1),
    lambda a, b, weight: F.conv2d(a[None, None], weight[None, None, :3, :3], padding=1)[0, 0].cos(),
    lambda a, b, weight: torch.cat([a[:4], b.t()[4:]]).sigmoid(),
    lambda a, b, weight: a.max(0, keepdim=True).values * b.sort(1).values.cos(),
    lambda a, b, weight: a.t(),
    lambda a, b, weight: a[:1].expand(SIDE, SIDE) + 1,
    lambda a, b, weight: a.detach(),
    lambda a, b, weight: (a + b).relu_(),
    lambda a, b, weight: a.add_(b.cos()),
    lambda a, b, weight: (a[2:9].mul_(0.5), a)[1],
    lambda a, b, weight: (a.data.clamp_(-0.5, 0.5), a)[1],
    lambda a, b, weight: (torch.add(b.detach(), 1, out=a.data), a)[1],
    lambda a, b, weight: (torch._foreach_mul_([a.data, b.data], 0.9), a)[1],
    lambda a, b, weight: (weight.data.mul_(0.9), a)[1],
    lambda a, b, weight: (a + 0).t_(),
    lambda a, b, weight: F.dropout(a, 0.3) + torch.randn_like(b),
    lambda a, b, weight: (a + 0).index_add_(0, torch.tensor([1, 1]), b[:2]),
    lambda a, b, weight: a * torch.tensor(0.5) + b.masked_fill(a > 0, 1),
    lambda a, b, weight: Cube.apply(a.tanh()),
    lambda a, b, weight: checkpoint(lambda x: x.sin().cos(), a + 0, use_reentrant=False),
    under_autocast,
    with_own_hooks,
    in_double_precision,
    normalised,
    without_grad,
]


def gradients(seed, context, grows=False):
    """Those of a random graph, or the kind of error that autograd has for it."""
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [torch.randn(SIDE, SIDE, requires_grad=True) for _ in range(3)]
    try:
        with context as saving:
            alive = [leaf * 1 for leaf in leaves[:2]]
            for _ in range(chooser.randint(5, 25)):
                alive.append(chooser.choice(STEPS)(chooser.choice(alive[-2:]), chooser.choice(alive), leaves[2]))
                while len(alive) > 3:
                    del alive[chooser.randrange(len(alive) - 1)]
            loss = sum(each.square().mean() for each in (*alive, leaves[2]))
            del alive
            if grows:
                saving and saving.go_through_backward()
                slopes = torch.autograd.grad(loss, leaves, allow_unused=True, create_graph=True)
                loss = loss + sum(each.sin().mean() for each in slopes if each is not None)
                del slopes
        found = [
            loss,
            *torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True, create_graph=seed % 2 == 0),
        ]
        (loss + sum(each.square().sum() for each in found[1:] if each is not None)).backward()
    except RuntimeError as error:
        return "modified by an inplace" in str(error)
    return [*found, *(leaf.grad for leaf in leaves), torch.rand(1)]


@pytest.mark.parametrize("room", [math.inf, 12_000])
@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in (0, 100, 200)], ids=str)
def test_random_graphs(seeds, room, monkeypatch):
    runs, run, compared = [], replay.Call.run, 0
    monkeypatch.setattr(replay.Call, "run", lambda call: (runs.append(1), run(call))[1])
    for seed in seeds:
        expected, budget = gradients(seed, contextlib.nullcontext()), settled()
        found = gradients(seed, dropping_everything(budget, room, limit=0))  # so no copy can stand in
        if isinstance(expected, bool):
            assert found == expected, seed
        else:
            compared += 1
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, msg=f"seed {seed}")
    assert compared > 40 and len(runs) > 5 * compared


@contextlib.contextmanager
def keeping_nothing():
    saving = begin(settled(), Policy(recompute=math.inf), room=12_000, limit=None, limits=[Limit(2**40, 0)])
    try:
        yield saving
        assert not saving.is_growing or saving.absent > saving.total / 4
    finally:
        saving.end()


def test_random_graphs_that_grow_in_backward():
    compared = 0
    for seed in range(300, 380):
        expected, found = (gradients(seed, each, True) for each in (contextlib.nullcontext(), keeping_nothing()))
        if isinstance(expected, bool):
            assert found == expected, seed
        else:
            compared += 1
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, msg=f"seed {seed}")
    assert compared > 30


@pytest.mark.parametrize("other_use", [None, "a variable", "another node", "a recipe", "a retained graph"])
@pytest.mark.parametrize("policy", [Policy(), Policy(recompute=math.inf)])
def test_a_loss_writes_over_its_logits_only_if_nothing_else_needs_them(other_use, policy, monkeypatch):
    def run(loss_of, context):
        torch.manual_seed(0)
        x, target = torch.randn(256, 512, requires_grad=True), torch.randint(512, (256,))
        with context:
            logits = x * 2
            other = {"another node": lambda: logits.sin(), "a recipe": lambda: (logits + 1).sin()}.get(other_use)
            loss = (other().sum() if other else 0) + loss_of(logits, target)
            logits = logits if other_use == "a variable" else None
        if other_use == "a retained graph":
            loss.backward(retain_graph=True)
            assert not any(answers)
        loss.backward()
        return x.grad, logits

    answers, ask = [], forward_pass.may_overwrite
    monkeypatch.setattr(forward_pass, "may_overwrite", lambda each: answers.append(ask(each)) or answers[-1])
    expected = run(F.cross_entropy, contextlib.nullcontext())
    with contextlib.ExitStack() as stack:
        stack.callback(begin(settled(), policy).end)
        found = run(lambda *args: chunks.cross_entropy(None, args, {}), stack)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    is_read_again = other_use in ("a variable", "another node") or (other_use == "a recipe" and policy.recompute)
    assert answers[-1] == (not is_read_again)


def write_unseen(tensor):
    """As an extension's kernel does."""
    (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())[5] += 3


def through_numpy(tensor):
    tensor.detach().numpy()[...] += 1


def chain(write, place, context):
    torch.manual_seed(0)
    weight, shift = torch.randn(SIDE, SIDE, requires_grad=True), torch.randn(SIDE)
    with context:
        unsaved = weight * 2 + shift
        write(unsaved) if place == "on the way" else None
        saved = unsaved + 1
        write(saved) if place == "before it is saved" else None
        result = saved.sin()
        write(saved) if place == "after it is saved" else None
        del unsaved, saved
        loss = result.cos().sum()
    write(shift) if place == "an input, after the pass" else None
    loss.backward()
    return weight.grad


PLACES = ["on the way", "before it is saved", "after it is saved", "an input, after the pass"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("write", [write_unseen, through_numpy])
def test_a_write_that_the_dispatcher_does_not_see(write, place):
    expected, budget = chain(write, place, contextlib.nullcontext()), settled()
    assert not torch.equal(expected, chain(write, None, contextlib.nullcontext())) or "input" in place
    for _ in range(5):
        assert torch.equal(chain(write, place, dropping_everything(budget)), expected)
    assert budget.trust.failed or write is through_numpy  # whose tensors are kept


@pytest.mark.parametrize("place", PLACES)
def test_one_that_begins_late_raises_once_and_never_gives_a_wrong_gradient(place):
    budget = settled()
    for _ in range(3):
        chain(write_unseen, None, dropping_everything(budget))
    with pytest.raises(RuntimeError, match="differs from the saved one"):
        chain(write_unseen, place, dropping_everything(budget))
    expected = chain(write_unseen, place, contextlib.nullcontext())
    assert torch.equal(chain(write_unseen, place, dropping_everything(budget)), expected)


def test_kernels_are_chosen_as_they_were_the_first_time():
    def run(context):
        torch.manual_seed(0)
        weight, x = torch.randn(32, 32, 3, 3, requires_grad=True), torch.randn(2, 32, 9, 9, requires_grad=True)
        with context, torch.backends.mkldnn.flags(enabled=False):
            loss = F.conv2d(x, weight).sin().mul(2).sum()
        loss.backward()
        return x.grad

    assert torch.equal(run(dropping_everything(settled(), limit=0)), run(contextlib.nullcontext()))
    assert torch.backends.mkldnn.enabled


def test_an_update_between_forward_and_backward():
    def run(context):
        torch.manual_seed(0)
        bias, x = torch.randn(SIDE, requires_grad=True), torch.randn(SIDE, SIDE, requires_grad=True)
        optimizer, bias.grad = torch.optim.SGD([bias], 1.0), torch.ones(SIDE)
        with context:
            loss = (x + bias).sin().mul(2).sum()
        forward_pass.before_update(optimizer)
        optimizer.step()
        loss.backward()
        return x.grad

    assert torch.equal(run(dropping_everything(settled(), limit=0)), run(contextlib.nullcontext()))


def test_a_long_chain_needs_no_recursion():
    x = torch.ones(SIDE, SIDE, requires_grad=True)
    with dropping_everything(settled(), limit=0) as saving:
        y = x
        for _ in range(3000):
            y = y + 1
        y = y.sin().mul(1).sum()
    y.backward()
    assert saving.dropped and torch.equal(x.grad, (x.detach() + 3000).cos())


@pytest.mark.skipif(not torch_private.CAN_READ_SAVED_TENSOR_HOOKS, reason="the hooks end only with the model")
def test_the_rest_of_a_long_pass_is_not_recorded():
    x, budget = torch.ones(SIDE, SIDE, requires_grad=True), Budget(watched=False, profile=Profile(ops=1000))
    saving = begin(budget, Policy(recompute=2 * x.nbytes))
    y = x
    for _ in range(8):
        y = y.tanh()
    has_ended = not torch_private.active_modes() and not torch_private.saves_are_hooked()
    saving.end()
    (expected,) = torch.autograd.grad(x.tanh().tanh().tanh().tanh().tanh().tanh().tanh().tanh().sum(), x)
    assert has_ended and saving.dropped == 2 * x.nbytes and torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)


@pytest.mark.gpu
def test_a_copy_that_is_under_way_keeps_its_memory_though_its_graph_ends():
    x = torch.ones(2**26, device="cuda", requires_grad=True)
    saving = begin(settled(), Policy(offload=2.0**40), x.device, limit=None)
    before, loss = torch.cuda.memory_allocated(), (x + 1).sin().sum() + 0
    assert saving.offloaded == x.nbytes
    del loss
    assert torch.cuda.memory_allocated() >= before + x.nbytes
    saving.end()
    saved.end_abandoned_copies()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
def test_a_tensor_that_another_stream_uses_is_kept():
    x, side = torch.ones(1024, 1024, device="cuda", requires_grad=True), torch.cuda.Stream()
    saving = begin(settled(), Policy(recompute=math.inf), x.device)
    first = (x + 1).exp()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        other = (first + 1).tanh()
    torch.cuda.current_stream().wait_stream(side)
    loss = (x + 2).exp().sum() + other.sum()
    del first, other
    saving.end()
    (expected,) = torch.autograd.grad((x + 2).exp().sum() + ((x + 1).exp() + 1).tanh().sum(), x)
    assert saving.dropped == x.nbytes and torch.equal(torch.autograd.grad(loss, x)[0], expected)
