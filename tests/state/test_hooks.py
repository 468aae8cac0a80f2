"""A hook that collects something runs once for each call, on the whole batch, or else the error is raised."""

import contextlib
import io
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from cudnn_guard import safe_cudnn
from cudnn_guard.testing import inject
from tests.endings import AGAIN, IN_BACKWARD, LATE, ROWS, SLICED, Net, Trial, ending, endings, plain_step
from tests.training import SLICES


def collecting(register):
    """`register(net, rows)` adds a hook, which collects in the list."""
    net, rows = Net(), []
    register(net, rows)
    return net, lambda x: (plain_step(net, x), list(rows))


def forward_hook(hook):
    return lambda net, rows: net.first.register_forward_hook(lambda layer, _, output: hook(rows, layer, output))


def sums_by_layer(net, rows):
    sums = weakref.WeakKeyDictionary()

    def hook(layer, _, output):
        sums[layer] = sums.get(layer, 0) + output.detach().sum(0)
        rows[:] = sums.values()

    net.first.register_forward_hook(hook)


def counts_in_a_buffer(net, rows):
    def hook(layer, _, output):
        layer.elements += output.numel()

    net.first.register_buffer("elements", torch.zeros(()))
    net.first.register_forward_hook(hook)


def removes_itself(net, rows):
    handle = net.first.register_forward_hook(lambda _, __, output: rows.append(output.detach()) or handle.remove())


def through_a_bound_method(net, rows):
    net.first.register_forward_hook(partial(lambda add, _, __, output: add(output.detach()), rows.append))


FORWARD = {
    "features": forward_hook(lambda rows, _, output: rows.append(output.detach())),
    "sizes": forward_hook(lambda rows, _, output: rows.append(len(output))),
    "on the model": lambda net, rows: net.register_forward_pre_hook(lambda _, args: rows.append(args[0])),
    "weak dictionary": sums_by_layer,
    "buffer": counts_in_a_buffer,
    "once": removes_itself,
    "bound method": through_a_bound_method,
    "centres": forward_hook(lambda _, __, output: output - output.mean(0)),
    "patches a row": forward_hook(lambda _, __, output: torch.cat([output[:1] * 0, output[1:]])),
}
BACKWARD = {
    "tensor": forward_hook(lambda rows, _, output: output.register_hook(rows.append) and None),
    "module": lambda net, rows: net.first.register_full_backward_hook(lambda _, __, grads: rows.append(grads[0])),
    "model": lambda net, rows: net.register_full_backward_pre_hook(lambda _, grads: rows.append(grads[0])),
    "weight": lambda net, rows: net.last.weight.register_hook(lambda grad: rows.append(grad.clone())),
    "accumulated": lambda net, rows: net.last.bias.register_post_accumulate_grad_hook(lambda p: rows.append(-p.grad)),
}
HOOKS = FORWARD | BACKWARD

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


HARMLESS = {"centres", "patches a row", "buffer", "module", "model", "weight", "accumulated"}


@pytest.mark.parametrize("case", HOOKS)
def test_after_a_fault_in_forward(case):
    trials = [trial for trial in AGAIN + SLICED if case != "once" or not trial.start]
    assert endings(partial(collecting, HOOKS[case]), trials) == {"equal" if case in HARMLESS else "refused"}


@pytest.mark.parametrize("case", sorted(HOOKS.keys() - {"weight", "once"}))
def test_after_a_fault_in_backward(case):
    expected = "equal" if case in HARMLESS & FORWARD.keys() else "refused"
    assert ending(partial(collecting, HOOKS[case]), IN_BACKWARD[0]) == expected


def test_a_global_hook():
    def job():
        net, rows = Net(), []
        hook = register_module_forward_hook(lambda layer, _, y: rows.append(y.detach()) if layer is net.first else None)
        hooks.enter_context(hook)
        return net, lambda x: (plain_step(net, x), list(rows))

    with contextlib.ExitStack() as hooks:
        assert endings(job, AGAIN + SLICED) == {"refused"}


@pytest.mark.parametrize("edit", [lambda y: y * 3, lambda y: y - y.mean(0)], ids=["steers", "centres"])
def test_a_hook_that_is_held_for_one_forward_pass(edit):
    def job():
        net, state = Net(), SimpleNamespace(calls=0)

        def step(x):
            state.calls += 1
            with contextlib.ExitStack() as stack:
                if state.calls == LATE + 1:
                    stack.enter_context(net.first.register_forward_hook(lambda _, __, output: edit(output)))
                output = net(x)
            output.sin().sum().backward()
            return output.detach()

        return net, step

    assert endings(job, [*AGAIN, *SLICED, Trial(lasting=True, start=LATE)]) == {"equal"}


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = []

    def note(self, layer, args, output):
        self.rows.append(len(output))


@pytest.mark.parametrize(
    "make", [lambda: Recorder().note, lambda: partial(lambda file, *_: print(file=file), io.StringIO())]
)
def test_what_a_hook_writes_out_of_reach_is_written_once(make):
    assert ending(partial(collecting, lambda net, _: net.first.register_forward_hook(make())), Trial()) == "refused"


def test_a_hook_on_the_models_output_acts_once():
    def doubles(model, args, output):
        output.register_hook(lambda grad: grad * 2)

    job = partial(collecting, lambda net, _: net.register_forward_hook(doubles))
    assert endings(job, [*IN_BACKWARD, Trial(phase="backward", lasting=True)]) == {"equal"}


def test_a_weights_hook_that_forward_registers_is_registered_once():
    def doubles(net, hidden):
        net.first.bias.register_hook(lambda grad: grad * 2)
        return hidden

    assert ending(lambda: Net(doubles), Trial()) == "refused"


def test_a_hook_beyond_the_fault_sees_the_whole_batch_once():
    net, batch, sizes = Net(), torch.randn(ROWS, 8), []
    net.register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    with inject("out_of_memory", layer=net.last, max_batch=6) as fault, safe_cudnn(remedies=SLICES), torch.no_grad():
        output = net(batch)
    assert fault.fired and sizes == [ROWS]
    torch.testing.assert_close(output, net(batch))
