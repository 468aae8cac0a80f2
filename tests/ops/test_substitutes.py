"""The substitutes for cuDNN's own kernels, against autograd. Only a GPU calls them, but they compute anywhere."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cudnn_guard import safe_cudnn, torch_private
from cudnn_guard.ops import attention, convolution, im2col, registry, rnn
from cudnn_guard.ops.call import Call
from cudnn_guard.state import trees
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.testing import inject
from cudnn_guard.torch_private import CUDNN_ATTENTION, CUDNN_RNN


def without_cudnn(name, **arguments):
    op = registry.OPS[name]
    with torch.no_grad():
        return op.without_cudnn(Call(None, (), arguments, ()))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True}, {"batch_first": True, "bias": False}])
def test_an_rnn_in_chunks_along_time(kind, options):
    layer = kind(2, 3, num_layers=2, **options)
    x = torch.randn(7, 7, 2)
    hx = torch.randn(4 if layer.bidirectional else 2, 7, 3)
    hx = (hx, hx.cos()) if kind is nn.LSTM else hx
    function = {nn.RNN: torch.rnn_tanh, nn.GRU: torch.gru, nn.LSTM: torch.lstm}[kind]
    weights = list(layer.parameters())
    call = Call(
        function, (x, hx, weights, layer.bias, 2, 0.0, True, layer.bidirectional, layer.batch_first), {}, rnn.PADDED
    )
    chunks, whole = rnn.TIME.in_chunks(call, 3, Call.__call__), trees.tensors(layer(x, hx))
    torch.testing.assert_close(list(chunks), whole)
    torch.testing.assert_close(*(torch.autograd.grad(result[0].sum(), weights) for result in (chunks, whole)))


@pytest.mark.parametrize("projection", [0, 2])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_lstms_backward(projection, bias):
    layer = nn.LSTM(2, 3, bias=bias, proj_size=projection)
    x, hx, cx = (torch.randn(*shape, requires_grad=True) for shape in ((5, 4, 2), (1, 4, projection or 3), (1, 4, 3)))
    output, weights = layer(x, (hx, cx))[0], list(layer.parameters())
    grad = torch.randn_like(output)
    shape = {"num_layers": 1, "batch_first": False, "bidirectional": False, "weight_stride0": len(weights), "mode": 2}
    found = without_cudnn(f"{CUDNN_RNN}_backward", input=x, weight=weights, hx=hx, cx=cx, grad_output=grad, **shape)
    torch.testing.assert_close(trees.tensors(found), list(torch.autograd.grad(output, [x, hx, cx, *weights], grad)))


def test_batch_norms_backward():
    x, weight, bias = (torch.randn(*shape, requires_grad=True) for shape in ((4, 3, 5), (3,), (3,)))
    output, mean, inverse = torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
    grad = torch.randn_like(output)
    saved = {"save_mean": mean, "save_var": inverse, "epsilon": 1e-5}
    found = without_cudnn("cudnn_batch_norm_backward", input=x, grad_output=grad, weight=weight, **saved)
    torch.testing.assert_close(found, torch.autograd.grad(output, [x, weight, bias], grad))


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_bias": torch.randn(5, 5), "scale": 0.3}])
def test_attention(options):
    inputs = {name: torch.randn(2, 3, 5, 8, requires_grad=True) for name in ("query", "key", "value")}
    query, key, value = inputs.values()
    bias = torch.full((5, 5), -torch.inf).triu(1) if "is_causal" in options else options.get("attn_bias", 0)
    scores = query @ key.transpose(-1, -2) * options.get("scale", 8**-0.5) + bias
    expected = F.softmax(scores, -1) @ value
    output, log_sum_exp, *_ = without_cudnn(CUDNN_ATTENTION, **inputs, **options)
    torch.testing.assert_close((output, log_sum_exp), (expected, scores.logsumexp(-1, keepdim=True)))
    grad = torch.randn_like(output)
    found = without_cudnn(f"{CUDNN_ATTENTION}_backward", grad_out=grad, **inputs, **options)
    torch.testing.assert_close(found, torch.autograd.grad(expected, [query, key, value], grad))


@pytest.mark.parametrize("scores", [2**26, 100], ids=["whole", "by rows"])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("mask", [(7, 9), (2, 1, 1, 9)])
def test_attention_takes_what_only_cudnn_does(monkeypatch, scores, is_causal, mask):
    """A float32 mask, also beside `is_causal`; three numbers of heads; and no other backend allowed."""
    monkeypatch.setattr(attention, "_MAX_SCORES", scores)
    shapes = {"query": (2, 4, 7, 8), "key": (2, 2, 9, 8), "value": (2, 1, 9, 16)}
    inputs, bias = {name: torch.randn(shape).half() for name, shape in shapes.items()}, 1e5 + torch.randn(mask)
    query, key, value = leaves = [each.double().requires_grad_() for each in inputs.values()]
    future = torch.full((7, 9), -torch.inf if is_causal else 0.0).triu(1)
    expected = (query @ key.repeat_interleave(2, 1).mT * 8**-0.5 + bias + future).softmax(-1) @ value
    options, grad = {**inputs, "attn_bias": bias, "is_causal": is_causal}, torch.randn(expected.shape).half()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        found = [without_cudnn(CUDNN_ATTENTION, **options)[0]]
        found += without_cudnn(f"{CUDNN_ATTENTION}_backward", grad_out=grad, **options)
    wanted = [expected, *torch.autograd.grad(expected, leaves, grad)]
    torch.testing.assert_close(found, [each.half() for each in wanted], rtol=0.02, atol=0.02)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="the operation takes no mask")
def test_attention_of_an_empty_batch_never_reaches_cudnn():
    """Its kernel returns None, and does not exist on the CPU."""
    x = torch.ones(0, 2, 5, 8, requires_grad=True)
    with safe_cudnn() as guard:
        output = torch_private.aten(CUDNN_ATTENTION)(x, x, x, torch.zeros(5, 5), True, 0.1)[0]
    assert output.shape == torch.autograd.grad(output.sum(), x)[0].shape == x.shape and not guard.incidents


def test_attention_with_dropout_stays_on_cudnn_with_corrected_arguments():
    def backward(grad, bias):
        inputs = dict.fromkeys(("query", "key", "value", "out"), torch.ones(2, 3, 5, 8).half())
        arguments = {**inputs, "grad_out": grad, "attn_bias": bias, "dropout_p": 0.1, "philox_seed": 0}
        return registry.OPS[f"{CUDNN_ATTENTION}_backward"].without_cudnn(Call(dict, (), arguments, ()))

    grad, bias = torch.randn(2, 5, 3, 8).half().transpose(1, 2), torch.randn(5, 5).half()
    assert backward(grad, bias.float())["attn_bias"].dtype == torch.half
    with pytest.raises(NotApplicable, match="dropout"):
        backward(grad, bias)
    odd = torch.zeros(2, 5, 3, 16).half().transpose(1, 2)[..., 1:9].copy_(grad)
    assert backward(odd, bias)["grad_out"].storage_offset() == 0
    torch.testing.assert_close(backward(grad.contiguous(), bias)["grad_out"], grad, check_stride=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1, "bias": False},
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (3, 2), "stride": (2, 3), "padding": (2, 0), "dilation": (2, 1)},
        {"kernel_size": 3, "padding": "same", "dilation": 2},
    ],
)
def test_a_convolution_as_matrix_products(layout, options, monkeypatch):
    monkeypatch.setattr(im2col, "_MAX_PATCH_BYTES", 20_000)
    monkeypatch.setattr(im2col, "MIN_BATCH", 7)
    conv, x = nn.Conv2d(3, 4, **options), torch.randn(7, 3, 9, 8).contiguous(memory_format=layout).requires_grad_()

    def run():
        output = conv(x).relu_()
        return output, output.stride(), torch.autograd.grad(output.sin().sum(), [x, *conv.parameters()])

    expected = run()
    with inject("size_limit") as real_kernel, convolution.FallbackMode().pushed():
        torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-4)
    assert not real_kernel.fired
