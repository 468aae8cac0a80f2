"""A watched pass needs no more memory than a plain one, and gives the same gradients."""

import pytest
import torch

from cudnn_guard.memory.budget import Budget
from cudnn_guard.memory.watch import MemoryPressureMode
from cudnn_guard.testing import inject

INDEX = torch.tensor([0, 2, 2, 5])
LOOKUPS = {
    "index_select": lambda x, index: x.index_select(0, index),
    "gather": lambda x, index: x.gather(0, index[:, None].expand(-1, 8)),
    "indexing": lambda x, index: x[index],
}
each_lookup = pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)


def watching():
    return MemoryPressureMode(Budget(), may_chunk=True).watching()


def table():
    return torch.linspace(0, 1, 8000).view(1000, 8).requires_grad_()


@each_lookup
def test_the_gradient_of_a_lookup_is_allocated_once(lookup):
    x = table()
    (expected,) = torch.autograd.grad(lookup(x, INDEX).square().sum(), x)
    with inject("out_of_memory", max_bytes=2**30) as fault, watching():
        (found,) = torch.autograd.grad(lookup(x, INDEX).square().sum(), x)
    assert torch.equal(found, expected) and x.nbytes <= fault.peak_bytes < 1.1 * x.nbytes


@pytest.mark.gpu
@each_lookup
def test_on_autograds_own_thread_too(lookup):
    x = torch.ones(2**21, 8, device="cuda", requires_grad=True)
    loss = lookup(x, INDEX.cuda()).sum()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with watching():
        loss.backward()
    assert x.grad.sum() == 32 and torch.cuda.max_memory_allocated() - before < 1.1 * x.nbytes


def test_a_hook_keeps_the_zeros_that_it_has_made():
    x, kept = table(), []

    def hook(grad):
        kept.append(zeros := grad.new_zeros(x.shape))
        kept.append(zeros.index_add(0, INDEX, grad))

    rows = x.index_select(0, INDEX)
    rows.register_hook(hook)
    with watching():
        rows.sum().backward()
    assert not kept[0].any() and torch.equal(kept[1], x.grad)


@each_lookup
def test_batched_indices_do_not_share_their_zeros(lookup):
    def gradient(index):
        _, backward = torch.func.vjp(lambda x: lookup(x, index), torch.ones(1000, 8))
        with torch.no_grad():
            return backward(torch.ones(4, 8))[0]

    indices = torch.stack([INDEX, INDEX + 1])
    expected = torch.vmap(gradient)(indices)
    with watching():
        assert torch.equal(torch.vmap(gradient)(indices), expected)


@each_lookup
def test_second_derivatives(lookup):
    def penalty():
        (first,) = torch.autograd.grad(lookup(x := table(), INDEX).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    expected = penalty()
    with watching():
        assert torch.equal(penalty(), expected)
