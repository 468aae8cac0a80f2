"""One operation that is too large for the GPU, in chunks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import cudnn_guard
from tests.memory import test_chunks as loss

pytestmark = pytest.mark.gpu
GIB = 2**30


def cap(size):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])


def leaf(*shape):
    return torch.randn(shape, device="cuda", requires_grad=True)


def assert_only_chunks(guard):
    assert {(each.remedy, each.exact) for each in guard.incidents} == {("split_batch", True)}


def losses():
    for dtype, autocast in (torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True):
        for shape in (1001, 50257), (40003, 1000):
            logits, target = loss.batch(shape, dtype, device="cuda")
            for reduction in range(3):
                loss.assert_same_bits(logits, target, None, reduction, autocast=autocast)
    logits, target = loss.batch((1001, 50257), device="cuda")
    for arguments in (logits, target, torch.rand(50257, device="cuda")), loss.batch((3, 40, 512, 512), device="cuda"):
        found, expected = (loss.with_gradient(each, *arguments) for each in (loss.in_chunks, loss.CROSS_ENTROPY))
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-12)


def logits_in_host_memory():
    source, target = loss.batch((2000, 50257), device="cuda")
    expected = [each.cpu() for each in loss.with_gradient(loss.CROSS_ENTROPY, source, target)]
    cap(1.6 * source.nbytes)
    with cudnn_guard.safe_cudnn() as guard:
        found = [each.cpu() for each in loss.with_gradient(loss.in_chunks, source * 1, target)]
    assert guard.incidents
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def grouped_attention_of_187_gib(host_memory):
    """The last rows, and their share of each gradient, are compared with a call that has only those."""
    query, key, value = leaf(1, 64, 28000, 32), leaf(1, 8, 28000, 32), leaf(1, 8, 28000, 32)
    mask = torch.ones(28000, 28000, dtype=torch.bool, device="cuda").tril_()

    def last_rows(rows):
        output = F.scaled_dot_product_attention(query[:, :, rows], key, value, mask[rows], enable_gqa=True)[:, :, -50:]
        return output.detach().clone(), *torch.autograd.grad(output.square().sum(), (query, key, value))

    expected = last_rows(slice(-50, None))
    cap(6 * GIB)
    guard = cudnn_guard.install(host_memory=host_memory)
    torch.testing.assert_close(last_rows(slice(None)), expected, rtol=1e-3, atol=1e-6)
    assert_only_chunks(guard)


class Attends(nn.Module):
    def __init__(self, is_checkpointed):
        super().__init__()
        self.layers, self.is_checkpointed = nn.ModuleList(nn.Linear(64, 64) for _ in range(3)), is_checkpointed

    def forward(self, x):
        for layer in self.layers:
            x = (
                checkpoint(self.attend, layer, x, use_reentrant=False)
                if self.is_checkpointed
                else self.attend(layer, x)
            )
        return x

    def attend(self, layer, x):
        with sdpa_kernel(SDPBackend.MATH):
            return x + F.scaled_dot_product_attention(layer(x), x, x, is_causal=True)


def a_model_under_autocast(is_checkpointed):
    model, x = Attends(is_checkpointed).cuda(), torch.randn(1, 8, 4096, 64, device="cuda")

    def step():
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            output = model(x)
        output.square().mean().backward()
        with torch.inference_mode():
            return output.detach(), model(x), model.layers[0].weight.grad

    expected = step()
    cap(0.8 * GIB)
    guard = cudnn_guard.install()
    for _ in range(3):
        for found, wanted in zip(step(), expected, strict=True):
            assert (found - wanted).norm() < 0.01 * wanted.norm()
    assert_only_chunks(guard)


def nearest_neighbours(p, host_memory, size):
    points, centres = leaf(12000, 8), leaf(10000, 8)

    def run():
        nearest = torch.cdist(points, centres, p).min(1).values
        return nearest.detach(), *torch.autograd.grad(nearest.sum(), (points, centres))

    expected = run()
    cap(size * GIB)
    guard = cudnn_guard.install(host_memory=host_memory)
    torch.testing.assert_close(run(), expected, rtol=1e-3, atol=1e-3)
    assert "split_batch" in {each.remedy for each in guard.incidents}


CASES = [
    (losses,),
    (logits_in_host_memory,),
    *((grouped_attention_of_187_gib, host_memory) for host_memory in (None, 0)),
    *((a_model_under_autocast, is_checkpointed) for is_checkpointed in (False, True)),
    (nearest_neighbours, 2, None, 0.3),
    (nearest_neighbours, 2, 0, 0.85),
    (nearest_neighbours, 1, 0, 1.0),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([case[0].__name__, *map(str, case[1:])]))
def test_in_chunks(case, in_a_process):
    in_a_process(*case)
