"""The operations that cuDNN serves, and their counterparts on the CPU."""

from __future__ import annotations

import functools
from types import ModuleType

import torch
import torch.nn.functional as F

from cudnn_guard import torch_private
from cudnn_guard.ops import rnn
from cudnn_guard.ops.attention import Attention, CudnnAttention, CudnnAttentionBackward
from cudnn_guard.ops.layers import (
    Convolution,
    CudnnGridSampleBackward,
    CudnnNormBackward,
    FlattenWeights,
    GridSample,
    Norm,
)
from cudnn_guard.ops.operation import Op
from cudnn_guard.torch_private import CPU_ATTENTION, CTC, CUDNN_ATTENTION, CUDNN_RNN, AtenOp

_CONVOLUTION = Convolution("convolution", "forward", batched=("input",), checked=1)
_CONVOLUTIONS = [f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)]
_NORM = ("input", "weight", "bias", "running_mean", "running_var")
_NORM_TAIL = ("momentum", "eps", "cudnn_enabled")
RNN = rnn.Rnn("rnn", "forward", checked=1)

# Where each function is found, its name, and its leading parameters. These are the builtins beneath
# torch.nn.functional, whose Python functions fx and TorchScript read.
FUNCTIONS: list[tuple[ModuleType, str, Op, tuple[str, ...]]] = [
    *((module, name, _CONVOLUTION, ("input", "weight")) for module in (F, torch) for name in _CONVOLUTIONS),
    (torch, "batch_norm", Norm("batch_norm", "forward", batched=("input",)), (*_NORM, "training", *_NORM_TAIL)),
    (
        torch,
        "instance_norm",
        Norm("instance_norm", "forward", batched=("input",)),
        (*_NORM, "use_input_stats", *_NORM_TAIL),
    ),
    (
        torch,
        "grid_sampler",
        GridSample("grid_sample", "forward", batched=("input", "grid"), checked=1),
        ("input", "grid"),
    ),
    (torch, "ctc_loss", Op("ctc", "forward", input="log_probs"), ("log_probs",)),
    (torch, torch_private.FLATTEN_RNN_WEIGHTS, FlattenWeights("rnn", "set-up"), ("weights",)),
    *((torch_private.RNN_NAMESPACE, name, RNN, rnn.PADDED) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")),
]

_FORWARD_ROWS = ("query", "key", "value", "attn_bias", "attn_mask")
_BACKWARD_ROWS = (*_FORWARD_ROWS, "grad_out", "out", "logsumexp")

CONVOLUTION_KERNELS = {
    "convolution": _CONVOLUTION,
    torch_private.CONVOLUTION: _CONVOLUTION,
    "convolution_backward": Convolution(
        "convolution", "backward", batched=("input", "grad_output"), summed=(1, 2), gradient="grad_output", checked=3
    ),
}
CUDNN_ATTENTION_KERNELS = {
    CUDNN_ATTENTION: CudnnAttention("attention", "forward", "query", _FORWARD_ROWS, checked=1),
    f"{CUDNN_ATTENTION}_backward": CudnnAttentionBackward(
        "attention", "backward", "query", _BACKWARD_ROWS, gradient="grad_out", checked=3
    ),
}
CPU_ATTENTION_KERNELS = {
    CPU_ATTENTION: Attention("attention", "forward", "query", _FORWARD_ROWS, checked=1),
}

_GRID_ROWS = ("grid", "grad_output")
_SHIELDED = {
    "convolution_backward": CONVOLUTION_KERNELS["convolution_backward"],
    "cudnn_batch_norm_backward": CudnnNormBackward("batch_norm", "backward", gradient="grad_output", checked=3),
    "native_batch_norm_backward": Op("batch_norm", "backward", gradient="grad_out", checked=3),
    "cudnn_grid_sampler_backward": CudnnGridSampleBackward(
        "grid_sample", "backward", "self", ("self", *_GRID_ROWS), gradient="grad_output", checked=2
    ),
    **{
        f"grid_sampler_{dims}d_backward": GridSample("grid_sample", "backward", batched=("input", *_GRID_ROWS))
        for dims in (2, 3)
    },
    f"{CUDNN_RNN}_backward": rnn.CudnnRnnBackward("rnn", "backward", gradient="grad_output", checked=4),
    f"{CPU_ATTENTION}_backward": Attention(
        "attention", "backward", "query", _BACKWARD_ROWS, gradient="grad_out", checked=3
    ),
    "mkldnn_rnn_layer_backward": Op("rnn", "backward"),
    f"{CTC}_backward": Op("ctc", "backward", input="log_probs"),
}
SHIELDED_NODES = ("Convolution", "BatchNorm", "GridSampler", "Rnn", "CtcLoss")


@functools.cache
def shielded() -> dict[AtenOp, Op]:
    return resolve(_SHIELDED)


def resolve(table: dict[str, Op] | dict[str, Attention] | dict[str, Convolution]) -> dict[AtenOp, Op]:
    return {found: op for name, op in table.items() if (found := torch_private.aten(name)) is not None}
