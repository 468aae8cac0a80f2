"""Each reference agrees with torch's own kernels, and sees a fault in any part of a result."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from cudnn_guard import safe_cudnn, torch_private
from cudnn_guard.checks import comparison
from cudnn_guard.checks.references import reference, rnn
from cudnn_guard.state import trees
from cudnn_guard.testing import inject
from tests.checks.layers import LAYERS, Function, one_pass

# On the CPU, torch has no one kernel for a GRU, and none of cuDNN's kind for the backward pass of these.
INJECTABLE = [
    (name, phase)
    for name in LAYERS
    for phase in ("forward", "backward")
    if not ("lstm" in name or name in ("gru", "ctc")) or (phase == "forward" and name in ("lstm", "ctc"))
]


@pytest.fixture(params=[reference.TILE, 64], ids=["whole", "in tiles"])
def differences(request, monkeypatch):
    """Those that the comparisons find, as shares."""
    monkeypatch.setattr(reference, "TILE", request.param)
    monkeypatch.setattr(rnn, "TILE", max(request.param, 400))
    found, gaps = [], comparison._gaps

    def noting(pairs):
        result = gaps(pairs)
        found.extend(gap.difference / (gap.scale or 1) for gap in result.values())
        return result

    monkeypatch.setattr(comparison, "_gaps", noting)
    return found


class Spoiling(torch_private.DispatchMode):
    """Changes a part of what one operation gives while cuDNN is on."""

    def __init__(self, name, spoil, output=0):
        super().__init__()
        self.name, self.spoil, self.output = name, spoil, output

    def dispatch(self, op, args, kwargs):
        result = op(*args, **kwargs)
        if torch_private.op_name(op) == f"aten::{self.name}" and torch.backends.cudnn.enabled:
            self.spoil(trees.tensors(result)[self.output])
        return result


@pytest.mark.parametrize("name", LAYERS)
def test_a_sound_kernel_matches(name, differences, logs):
    with safe_cudnn():
        result = one_pass(name)
    assert differences and max(differences) < 1e-4 and not logs
    torch.testing.assert_close(result, one_pass(name), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions_of_any_geometry_match(differences, logs):
    draw = random.Random(0)
    for _ in range(60):
        dims, groups, transposed = draw.randint(1, 3), draw.randint(1, 3), draw.random() < 0.4
        kernel, stride, dilation = ([draw.randint(1, 3) for _ in range(dims)] for _ in range(3))
        options = {"stride": stride, "dilation": dilation, "padding": draw.randint(0, 2), "groups": groups}
        if transposed:
            options["output_padding"] = [draw.randrange(each) for each in stride]
        elif draw.random() < 0.3:
            options.update(stride=1, padding=draw.choice(["same", "valid"]))
        weight = torch.randn(groups * draw.randint(1, 2), draw.randint(1, 3), *kernel, requires_grad=True)
        ins, outs = (len(weight), weight.shape[1] * groups)[:: 1 if transposed else -1]
        x = torch.randn(draw.randint(1, 2), ins, *(draw.randint(7, 9) for _ in range(dims)), requires_grad=True)
        before = len(differences)
        with safe_cudnn():
            convolve = partial(getattr(F, f"conv{'_transpose' * transposed}{dims}d"), **options)
            output = Function(convolve)(x, weight, torch.randn(outs))
            output.backward(torch.randn_like(output))
        assert len(differences) > before
    assert max(differences) < 1e-4 and not logs


@pytest.mark.parametrize(("name", "phase"), INJECTABLE)
def test_garbage_is_replaced(name, phase, differences):
    with safe_cudnn() as guard, inject("wrong_values", phase=phase) as fault:
        result = one_pass(name)
    assert fault.fired
    torch.testing.assert_close(result, one_pass(name))  # the running statistics have advanced once
    assert [(each.cause, each.remedy, each.exact) for each in guard.incidents] == [("cudnn_bug", "disable_cudnn", True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "output"), [("convolution", 0), ("convolution_backward", 0), ("convolution_backward", 1)]
)
@pytest.mark.parametrize(
    "spoil",
    [lambda t: t[-1].zero_(), lambda t: t[-1, :, -1].zero_(), lambda t: t[-1, -1].neg_(), lambda t: t.mul_(1.2)],
    ids=["last sample", "last row", "last channel", "all a little"],
)
def test_an_error_in_a_small_part_is_found(dtype, name, output, spoil):
    torch.manual_seed(0)
    layer, x = torch.nn.Conv2d(32, 64, 3).to(dtype), torch.randn(16, 32, 10, 10, dtype=dtype, requires_grad=True)

    def step():
        result = layer(x)
        return result, torch.autograd.grad(result.square().sum(), [x, layer.weight])

    with safe_cudnn() as guard, Spoiling(name, spoil, output):
        result = step()
    assert len(guard.incidents) == 1
    torch.testing.assert_close(result, step())


def test_wrong_running_statistics_are_taken_back():
    layer, clean, x = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4), torch.randn(6, 4)
    with safe_cudnn() as guard, Spoiling("native_batch_norm", lambda _: layer.running_var.data.add_(5)):
        layer(x)
    clean(x)
    assert len(guard.incidents) == 1
    torch.testing.assert_close(layer.state_dict(), clean.state_dict())


def test_rounding_that_a_cancellation_magnifies_is_no_fault():
    """As TF32 would give for an edge filter on values with a large offset."""
    weight, x = torch.tensor([[[1.0, -1.0]]]), 1000 + torch.randn(2, 1, 500)
    rounded = F.conv1d(x.half().float(), weight)
    assert (rounded - F.conv1d(x, weight)).abs().max() > 0.05 * rounded.abs().max()
    with safe_cudnn() as guard, Spoiling("convolution", lambda result: result.copy_(rounded)):
        assert torch.equal(F.conv1d(x, weight), rounded)
    assert not guard.incidents


def test_rows_of_padding_and_unnormalised_scores_are_no_fault(logs):
    query = torch.randn(1, 2, 8, 8, requires_grad=True)
    mask = torch.zeros(8, 8).index_fill(0, torch.tensor([0, 1]), torch.finfo(torch.float32).min)
    with safe_cudnn():
        F.scaled_dot_product_attention(query, query, query, mask).sum().backward()
        F.ctc_loss(query[0].transpose(0, 1), torch.tensor([1, 2]), [8, 8], [1, 1]).backward()
    assert not logs


def test_an_rnn_is_compared_under_a_dispatch_mode_in_inference_mode(differences, logs):
    layer, x = torch.nn.LSTM(4, 8), torch.randn(5, 3, 4)
    with torch.inference_mode(), Spoiling("nothing", None).pushed(), safe_cudnn():
        layer(x)
    assert differences and max(differences) < 1e-4 and not logs
