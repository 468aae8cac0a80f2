"""Real faults that raise nothing. A case gets a way to guard its step, and shows that the step is wrong without one.

As a program it runs the named cases with no guard of its own, which is for `cudnn-guard run`.
"""

import contextlib
import copy
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import device_is_healthy
from cudnn_guard.state import trees
from tests.checks.layers import Function
from tests.training import Guarding

JIT_ONLY = {"CUDNN_LIB_CONFIG": "GRAPH_JIT_ONLY"}


def distance(result, expected):
    pairs = zip(trees.tensors(result), trees.tensors(expected), strict=True)
    shares = [float((a.detach().cpu() - b.detach().cpu()).float().norm() / b.detach().float().norm()) for a, b in pairs]
    return math.inf if any(map(math.isnan, shares)) else max(shares)


def assert_cured(guarding, step, expected, unguarded=None, tolerance=0.02):
    if guarding.form is not None:
        assert distance((unguarded or step)(), expected) > 0.5
    guarded = guarding.wrap(step)
    with guarding.block():
        for _ in range(2):
            assert distance(guarded(), expected) < tolerance


def with_gradients(function, *inputs, parameters=()):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    return output, torch.autograd.grad(output.float().square().sum(), [*inputs, *parameters])


def attention_with_low_scores(guarding):
    """It strikes only after ten good steps with the same shapes."""
    query, key, value = (0.1 * torch.randn(1, 1, 704, 64) for _ in range(3))
    low_query, low_key = query.clone(), key.clone()
    low_query[..., 0], low_key[..., 0] = 1, -960
    model = Function(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, q.new_ones(704, 704).tril().bool()))

    def step(*inputs, device="cuda", dtype=torch.bfloat16):
        output, grads = with_gradients(model, *(tensor.bfloat16().to(device, dtype) for tensor in inputs))
        return output, grads[0][..., 1:], grads[1:]  # that column sums to nothing but rounding

    guarded = guarding.wrap(step)
    with guarding.block():
        for _ in range(10):
            guarded(query, key, value)
    assert not guarding.incidents
    expected = step(low_query, low_key, value, device="cpu", dtype=torch.float32)
    assert guarding.form is None or distance(step(low_query, low_key, value), expected) == math.inf
    with guarding.block():
        assert distance(guarded(low_query, low_key, value), expected) < 0.05


def gpt2_with_left_padding(guarding):
    """The same bug, through the rows that padding masks out."""
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=256, n_head=4, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    model, tokens, mask = transformers.GPT2Model(config), torch.randint(1000, (4, 192)), torch.ones(4, 192).long()
    mask[0, :50] = 0
    targets = torch.randn(4, 192, 256) * mask[..., None]

    def step(model):
        with torch.autocast("cuda", torch.bfloat16):
            output = model(tokens.to(model.device), attention_mask=mask.to(model.device), use_cache=False)[0]
        return torch.autograd.grad((output * targets.to(model.device)).sum(), model.wpe.weight)

    expected, model = step(model), model.cuda()
    assert_cured(guarding, lambda: step(model), expected, tolerance=0.05)


def ctc_with_an_impossible_item(guarding):
    scores = torch.randn(10, 3, 6)
    impossible = scores.clone()
    impossible[:, 0, 2] = -math.inf
    loss = nn.CTCLoss(zero_infinity=True)

    def step(scores):
        rest = ([1, 2, 3, 1, 3, 4, 5], [10] * 3, [3, 2, 2])
        rest = [torch.tensor(values, dtype=torch.int32, device=scores.device) for values in rest]
        return with_gradients(lambda x: loss(x.log_softmax(2), *rest), scores)

    guarded = guarding.wrap(step)
    assert guarding.form is None or distance(step(impossible.cuda()), step(impossible)) == math.inf
    with guarding.block():
        for batch in (*[scores] * 5, impossible, impossible):
            assert distance(guarded(batch.cuda()), step(batch)) < 1e-3


def ctc_with_a_shorter_item(guarding):
    """It comes after batches of full length, with its lengths on either device."""
    scores = torch.randn(64, 2, 6)

    def step(model, scores, frames, device):
        rest = [torch.tensor(values, dtype=torch.int32, device=device) for values in ([1, 2, 3], frames, [2, 1])]
        freed = [torch.ones_like(scores) for _ in range(16)]
        del freed
        return with_gradients(lambda x: model(x.log_softmax(2), *rest), scores)

    guarded = guarding.wrap(step)
    for device in ("cpu", "cuda"):
        model = Function(lambda *given: F.ctc_loss(*given, reduction="sum"))
        with guarding.block():
            for frames in (*[[64, 64]] * 5, [64, 20], [30, 64]):
                assert (
                    distance(guarded(model, scores.cuda(), frames, device), step(model, scores, frames, "cpu")) < 1e-3
                )


def attention_with_a_float32_mask(guarding, wrap=lambda model: model, dtype=torch.half):
    layer, x = nn.MultiheadAttention(256, 4), torch.randn(48, 2, 256)
    mask = nn.Transformer.generate_square_subsequent_mask(48)

    def step(model, x, mask):
        return with_gradients(lambda x: model(x, x, x, attn_mask=mask, need_weights=False)[0], x)

    expected, model, given = step(layer, x, mask), wrap(layer.to("cuda", dtype)), (x.to("cuda", dtype), mask.cuda())
    assert_cured(guarding, lambda: step(model, *given), expected)


def attention_with_a_float32_mask_in_bfloat16(guarding):
    """There the garbage is finite."""
    attention_with_a_float32_mask(guarding, dtype=torch.bfloat16)


def attention_with_a_float32_mask_and_dropout(guarding):
    x, mask = torch.randn(3, 2, 4, 48, 64).cuda().half(), nn.Transformer.generate_square_subsequent_mask(48).cuda()
    model = Function(lambda x, mask: F.scaled_dot_product_attention(*x, mask, dropout_p=0.2))

    def step(mask):
        torch.manual_seed(0)
        return with_gradients(lambda x: model(x, mask), x)

    assert_cured(guarding, lambda: step(mask), step(mask.half()))


def gradients_in_two_layouts(guarding, dropout=0.0):
    *inputs, grad = torch.randn(4, 2, 4, 128, 64, device="cuda", dtype=torch.bfloat16)
    model = Function(lambda *inputs: F.scaled_dot_product_attention(*inputs, dropout_p=dropout))

    def step(grad):
        torch.manual_seed(0)
        leaves = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(model(*leaves), leaves, grad)

    guarded = guarding.wrap(step)
    with guarding.block():
        for _ in range(3):
            expected = guarded(grad.transpose(1, 2).contiguous().transpose(1, 2))
    assert not guarding.incidents
    assert guarding.form is None or distance(step(grad), expected) > 0.5
    with guarding.block():
        for _ in range(2):
            assert distance(guarded(grad), expected) < 0.02


def gradients_in_two_layouts_with_dropout(guarding):
    gradients_in_two_layouts(guarding, dropout=0.2)


def compiled_attention(guarding):
    attention_with_a_float32_mask(guarding, torch.compile, torch.bfloat16)


def compiled_convolution(guarding, **options):
    model, x = nn.Sequential(nn.Conv2d(3, 64, 7, padding=3), nn.Tanh()), torch.randn(8, 3, 64, 64)
    expected = model(x)
    model, x = torch.compile(model.cuda().half(), options={"layout_optimization": False, **options}), x.cuda().half()
    assert_cured(guarding, torch.no_grad(lambda: model(x).clone()), expected)


def convolutions_with_few_channels(guarding):
    for layer, shape, dtype in [
        (nn.Conv2d(3, 64, 7, padding=3), (8, 3, 64, 64), torch.float16),
        (nn.Conv2d(3, 64, 7, 2, 3), (8, 3, 224, 224), torch.bfloat16),
        (nn.Conv1d(8, 16, 5), (4, 8, 100), torch.float32),
        (nn.Conv3d(4, 16, 3), (2, 4, 8, 16, 16), torch.float32),
    ]:
        x = torch.randn(shape)
        expected = with_gradients(layer, x, parameters=[layer.weight])[0]
        layer, x = layer.to("cuda", dtype), x.to("cuda", dtype)
        assert_cured(
            guarding,
            lambda layer=layer, x=x: with_gradients(layer, x, parameters=[layer.weight])[0],
            expected,
            unguarded=lambda layer=layer, x=x: layer(x),
        )


def resnet50(guarding):
    """Three steps in bfloat16 move the weights as they do in float32 without cuDNN."""
    start = pytest.importorskip("torchvision").models.resnet50().cuda()
    for name, weight in start.named_parameters():
        if name.endswith("bn3.weight"):  # or rounding alone would grow from block to block
            nn.init.constant_(weight, 0.05)
    x, y = torch.randn(32, 3, 64, 64, device="cuda"), torch.randint(1000, (32,), device="cuda")

    def train(guarding, half):
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.002)

        def step():
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=half):
                loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            return loss.detach()

        step = guarding.wrap(step)
        with guarding.block():
            losses = torch.stack([step() for _ in range(3)])
        return losses, model.conv1.weight - start.conv1.weight, model.fc.weight - start.fc.weight

    with torch.backends.cudnn.flags(enabled=False):
        expected = train(Guarding(None), half=False)
    distances = list(map(distance, train(guarding, half=True), expected))
    print("losses, first layer, last layer:", distances)
    assert distances[0] < 0.01 and distances[1] < 0.6 and distances[2] < 0.05  # garbage gives 1.4 in the first layer


def attention_with_new_lengths(guarding):
    model = Function(lambda x: F.scaled_dot_product_attention(x, x, x, x.new_ones(x.shape[2], x.shape[2]).bool()))
    step = guarding.wrap(lambda x: with_gradients(model, x))
    with guarding.block():
        for length in range(200, 296, 8):
            step(torch.randn(4, 16, length, 128, device="cuda", dtype=torch.bfloat16))
    assert torch.backends.cuda.cudnn_sdp_enabled()


def benchmark_with_new_sizes(guarding):
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 3), nn.Conv2d(64, 128, 3, 2)).cuda()
    step = guarding.wrap(lambda x: model(x).sum().backward())
    with torch.backends.cudnn.flags(enabled=True, benchmark=True), guarding.block():
        for size in range(128, 144):
            step(torch.randn(8, 3, size, size, device="cuda"))
        assert torch.backends.cudnn.benchmark


def ids_out_of_range(guarding):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Conv1d(6, 4, 3), nn.Flatten()).cuda()
    ids, labels = torch.randint(50, (2, 6), device="cuda"), torch.tensor([3, -100], device="cuda")
    step = guarding.wrap(lambda ids, labels, rows: F.cross_entropy(model(ids)[rows], labels).backward())
    rows, bad_ids = torch.tensor([0, -1], device="cuda"), ids.clone()
    bad_ids[1, 4] = 77
    with guarding.block():
        for batch, text in [
            ((ids, labels, rows), None),
            ((bad_ids, labels, rows), r"Id 77 at position \[1, 4\] .* Sequential.0 \(Embedding\).* 0 to 49"),
            ((ids, labels.abs(), rows), r"Label 100 at position \[1\] .*silent_faults.py:\d+.* 0 to 23, or -100"),
            ((ids, labels, rows + 2), r"Index 2 at position \[0\] .* -2 to 1"),
            ((ids, labels, rows), None),
        ]:
            with pytest.raises(IndexError, match=text) if text else contextlib.nullcontext():
                step(*batch)
    assert device_is_healthy()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        globals()[name](Guarding(None))
