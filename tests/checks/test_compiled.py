"""A compiled model's operations are compared like any other's, and it is not compiled again for that."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from cudnn_guard import safe_cudnn
from cudnn_guard.torch_private import interception
from tests.checks.test_references import Spoiling
from tests.checks.test_results import compared  # noqa: F401
from tests.training import Guarding, both_forms

pytestmark = pytest.mark.filterwarnings("ignore")


class Speech(nn.Module):
    """Dynamo leaves the RNN out of its graphs."""

    def __init__(self):
        super().__init__()
        self.first, self.rnn, self.last = nn.Conv1d(2, 4, 3), nn.GRU(4, 4), nn.Conv1d(4, 2, 1)

    def forward(self, x):
        return self.last(self.rnn(self.first(x).mT)[0].mT).tanh()


def compiled(model, graphs, faulty=None):
    """Dynamo runs nothing compiled under a dispatch mode, so the fault is switched on inside the graphs."""

    def compiler(graph, _):
        def run(arguments):
            with Spoiling(faulty, torch.Tensor.neg_):
                return graph(*arguments)

        graphs.append(graph)
        run._boxed_call = True
        return run

    return torch.compile(model, backend=aot_autograd(fw_compiler=compiler))


def gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()), materialize_grads=True)


def whole():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Conv1d(4, 2, 1))


class Broken(Speech):
    """Two graphs, in which no layer is left."""

    def forward(self, x):
        x = F.conv1d(x, self.first.weight)
        torch._dynamo.graph_break()
        return F.conv1d(x.tanh(), self.last.weight)


@pytest.mark.parametrize("build", [whole, Broken, Speech])
@pytest.mark.parametrize("is_compiled_first", [False, True])
def test_it_is_compared_and_not_compiled_again(compared, build, is_compiled_first):  # noqa: F811
    graphs, x, dynamo = [], torch.randn(3, 2, 7), sys.modules["torch._dynamo.eval_frame"]
    model, switch, results = compiled(build(), graphs), dynamo.set_eval_frame, []
    for is_guarded in (not is_compiled_first, True, False, True):
        with safe_cudnn() if is_guarded else contextlib.nullcontext():
            results.append((gradients(model, x), len(graphs)))
        torch.testing.assert_close(results[-1], results[0], rtol=0, atol=0)
    assert [compared.count(("convolution", phase)) for phase in ("forward", "backward")] == [2, 2]
    assert graphs or (build is Speech and ("rnn", "forward") in compared)
    assert dynamo.set_eval_frame is switch and not interception.ops_are_intercepted()


@both_forms
@pytest.mark.parametrize("name", ["convolution", "convolution_backward"])
def test_its_wrong_values_are_cured(form, name):
    model, x = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh()), torch.randn(3, 2, 7, requires_grad=True)
    guarding, faulty = Guarding(form), compiled(model, [], name)

    def step(model):
        output = model(x)
        return output, torch.autograd.grad(output.square().sum(), x)

    guarded = guarding.wrap(step)
    with guarding.block():
        for _ in range(3):
            torch.testing.assert_close(guarded(faulty), step(model))
    assert [(each.cause, each.replayed) for each in guarding.incidents] == [("cudnn_bug", False)]
    assert not all(map(torch.allclose, (step(faulty)[0], *step(faulty)[1]), (step(model)[0], *step(model)[1])))
