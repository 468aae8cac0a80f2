"""An attempt that fails, or a probe, leaves nothing behind that would change the result of the next attempt."""

import contextlib

import pytest
import torch
from torch import nn
from torch.func import functional_call

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.testing import inject
from tests.endings import Net
from tests.training import ENGINE, SLICES, FailsInBackward, Tripwire, seed


def gradients(*modules):
    return [weight.grad for module in modules for weight in module.parameters()]


@pytest.mark.parametrize("has_earlier_sums", [False, True])
def test_a_failed_backward_pass_counts_once_where_the_second_call_fails_ahead_of_backward(has_earlier_sums):
    def run(guard, faulty):
        seed()
        in_backward, in_forward = (Tripwire(RuntimeError(ENGINE), skip, int(faulty), max_batch=0) for skip in (0, 1))
        net = Net(lambda _, hidden: FailsInBackward.apply(hidden, in_backward))
        for weight in net.parameters() if has_earlier_sums else ():
            weight.grad = torch.ones_like(weight)

        def step(x):
            output = net(x)
            in_forward(1)
            (output.sin().sum() + net.first.bias.square().sum()).backward()  # so it cannot be finished in place

        guard(step)(torch.randn(12, 8))
        assert in_backward.fired == in_forward.fired == faulty
        return gradients(net)

    torch.testing.assert_close(run(cudnn_guard, True), run(lambda step: step, False))


def test_weights_with_a_graph_keep_it_after_a_failed_attempt():
    def run(guard, times):
        seed()
        wire, maker = Tripwire(max_batch=0, times=times), nn.Linear(8, 8)
        net = Net(lambda _, hidden: (wire(1), hidden)[1])
        with guard():
            functional_call(net, {"first.weight": maker(torch.eye(8))}, torch.randn(12, 8)).sin().sum().backward()
        assert wire.fired == times
        return gradients(maker)

    torch.testing.assert_close(run(safe_cudnn, 2), run(contextlib.nullcontext, 0))


def test_the_probe_does_not_write_to_a_weight():
    def update_codebook(net, hidden):
        net.codebook.data.lerp_(hidden.detach().mean(0), 0.5)
        return hidden + net.codebook

    def run(guard, max_batch):
        seed()
        net = Net(update_codebook, codebook=nn.Parameter(torch.ones(8), requires_grad=False))
        with inject("out_of_memory", layer=net.first, max_batch=max_batch) as fault, guard:
            output = net(torch.randn(12, 8))
        assert bool(fault.fired) == (max_batch < 12)
        return output, net.codebook

    torch.testing.assert_close(run(safe_cudnn(remedies=SLICES), 6), run(contextlib.nullcontext(), 12))


class OwnCheckpoint(torch.autograd.Function):
    """As the reentrant ones of DeepSpeed, Megatron and reversible networks."""

    @staticmethod
    def forward(ctx, x, block):
        ctx.x, ctx.block = x.detach(), block
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.block(x := ctx.x.detach().requires_grad_()).backward(grad)
        return x.grad, None


@pytest.mark.parametrize("form", ["block", "decorator"])
def test_a_nested_backward_pass_does_not_add_its_gradients_twice(form):
    def run(guard, times):
        seed()
        wire = Tripwire(max_batch=0, times=times)
        net = Net(
            lambda net, hidden: OwnCheckpoint.apply(FailsInBackward.apply(hidden, wire), net.block),
            block=nn.Linear(8, 8),
        )
        guard(lambda x: net(x).sin().sum().backward())(torch.randn(12, 8))
        assert wire.fired == times
        return gradients(net)

    if form == "decorator":
        torch.testing.assert_close(run(cudnn_guard, 1), run(lambda step: step, 0))
    else:
        with pytest.raises(torch.cuda.OutOfMemoryError), safe_cudnn() as guard:
            run(lambda step: step, 1)
        assert "reentrant checkpointing" in guard.incidents[0].action


def test_the_probe_does_not_run_a_nested_backward_pass():
    def run(guard, max_batch):
        seed()
        net = Net(lambda net, hidden: OwnCheckpoint.apply(hidden, net.block), block=nn.Linear(8, 8))
        with inject("out_of_memory", layer=net.first, max_batch=max_batch) as fault, guard:
            net(torch.randn(12, 8)).sin().sum().backward()
        assert bool(fault.fired) == (max_batch < 12)
        return gradients(net)

    torch.testing.assert_close(run(safe_cudnn(remedies=SLICES), 6), run(contextlib.nullcontext(), 12))


def test_check_finite_reads_a_constant_factor_of_the_loss_in_a_second_call():
    def run(guard, times):
        seed()
        net, wire = Net(), Tripwire(max_batch=0, times=times)
        guard(lambda x: (wire(1), (net(x).sum() * 0.01).backward()))(torch.randn(12, 8))
        assert wire.fired == times
        return gradients(net)

    torch.testing.assert_close(run(cudnn_guard(check_finite=True), 1), run(lambda step: step, 0))
