"""Chunks of convolutions and matrix products, which only a GPU's lack of memory asks for."""

import gc
import weakref

import pytest
import torch

from cudnn_guard.memory import reserve, workspace

aten = torch.ops.aten
CPU = torch.device("cpu")


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_chunks_give_the_whole_calls_results(monkeypatch, rows, transposed):
    monkeypatch.setattr(reserve, "chunk_bytes", lambda _: 2**14)
    x, weight, bias = torch.randn(rows, 4, 40, 30), torch.randn(4, 4, 3, 3), torch.randn(4)
    options = ([2, 2], [1, 1], [1, 1], transposed, [0, 0], 1)
    output = aten.convolution(x, weight, bias, *options)
    calls = {
        aten.convolution.default: (x, weight, bias, *options),
        aten.convolution_backward.default: (torch.randn_like(output), x, weight, [4], *options, [True, True, False]),
    }
    for op, args in calls.items():
        call = workspace.Convolution(op, args)
        assert call.is_large()
        torch.testing.assert_close(call.in_chunks()[:2], op(*args)[:2], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("side", [0, 1])
def test_a_product_in_chunks(monkeypatch, side):
    monkeypatch.setattr(reserve, "chunk_bytes", lambda _: 2**10)
    bias, rows, other, run = torch.randn(50), torch.randn(7, 101).T, torch.randn(7, 50), reserve.Reserve(CPU).run
    for op, args, options in ((aten.mm, (rows, other), {}), (aten.addmm, (bias, rows, other), {"alpha": 2})):
        place, out = len(args) - 2 + side, torch.empty(101, 50)
        assert workspace.product_in_chunks(op.out, args, {**options, "out": out}, place, run) is out
        for found in (out, workspace.product_in_chunks(op.default, args, options, place, run)):
            torch.testing.assert_close(found, op(*args, **options))


def test_a_convolution_is_no_reference_cycle():
    x = torch.ones(1, 1, 3, 3)
    ref = weakref.ref(x)
    gc.disable()
    try:
        args = (x, x, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
        workspace.Convolution(aten.convolution.default, args)
        del x, args
        assert ref() is None
    finally:
        gc.enable()
