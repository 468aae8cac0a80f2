"""torch's own kernels that are wrong, with no error, beyond 32 bits. Here the limit is 100 elements."""

import pytest
import torch
import torch.nn.functional as F

from cudnn_guard import torch_private
from cudnn_guard.ops import operation
from cudnn_guard.state import trees
from tests.checks.layers import Function
from tests.training import Guarding, both_forms

CALLS = {
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:], x[0, 0], x[0, 1]),
    "cumsum": lambda x: x.cumsum(1),
    "softmax": lambda x: x.log_softmax(1),
    "cummax": lambda x: x.cummax(-1),
    "upsample": lambda x: F.interpolate(x[None].contiguous(memory_format=torch.channels_last), scale_factor=2.0),
}


@pytest.fixture(autouse=True)
def _small_limit(monkeypatch):
    monkeypatch.setattr(operation, "MAX_INDEX", 100)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.10.0"))


class Overflowing(torch_private.DispatchMode):
    def __init__(self, word):
        super().__init__()
        self.word = word

    def dispatch(self, op, args, kwargs):
        result = op(*args, **kwargs)
        if self.word in torch_private.op_name(op) and (first := trees.tensors(result)[0]).numel() > 200:
            first[..., -1].zero_()
        return result


def with_gradient(function, x):
    outputs = trees.tensors(function(x))
    return outputs, torch.autograd.grad(outputs[0].sin().sum(), x)


@both_forms
@pytest.mark.parametrize("shape", [(12, 5, 4), (6, 10, 4)])
@pytest.mark.parametrize("name", CALLS)
def test_such_a_call_runs_in_chunks(form, name, shape):
    model, x, guarding = Function(CALLS[name]), torch.randn(shape, requires_grad=True), Guarding(form)
    expected, step = with_gradient(model, x), guarding.wrap(with_gradient)
    with Overflowing(name):
        assert not torch.equal(with_gradient(model, x)[0][0], expected[0][0])
        with guarding.block():
            for _ in range(3):
                torch.testing.assert_close(step(model, x), expected, rtol=1e-4, atol=1e-4)
    assert {(each.cause, each.remedy, each.exact) for each in guarding.incidents} == {
        ("size_limit", "split_batch", True)
    }


def test_it_raises_where_it_may_not_be_cut():
    with pytest.raises(RuntimeError, match="layer norm is wrong beyond 2\\^32"):
        Guarding("block", remedies=())(CALLS["layer_norm"], torch.randn(12, 5, 4))


@pytest.mark.parametrize(
    ("shape", "release"), [((10, 5, 4), "2.11.0"), ((12, 5, 4), "2.13.0"), ((1, 1, 400), "2.11.0")]
)
def test_a_smaller_call_a_mended_torch_and_a_single_row_are_left_alone(monkeypatch, shape, release):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(release))
    guarding, x = Guarding("block"), torch.randn(shape)
    assert torch.equal(guarding(F.layer_norm, x, shape[-1:]), F.layer_norm(x, shape[-1:])) and not guarding.incidents
