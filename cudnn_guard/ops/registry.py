"""The operations that cuDNN serves, their counterparts on the CPU, and those that only have size limits."""

from __future__ import annotations

from cudnn_guard import torch_private
from cudnn_guard.ops import pairwise, planes, rnn
from cudnn_guard.ops.attention import Attention, CudnnAttention
from cudnn_guard.ops.convolution import Convolution
from cudnn_guard.ops.layers import CudnnGridSample, CudnnNormBackward, FlattenWeights, GridSample, Norm
from cudnn_guard.ops.operation import Op
from cudnn_guard.torch_private import CPU_ATTENTION, CTC, CUDNN_ATTENTION, CUDNN_RNN, AtenOp

_CONVOLUTION = Convolution("convolution", "forward")
_CONVOLUTIONS = [
    *(f"conv{dims}d{overload}" for dims in (1, 2, 3) for overload in ("", ".padding")),
    *("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"),
    *("convolution", torch_private.CONVOLUTION),  # what compiled and traced models call
]
_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RNN = rnn.Rnn("rnn", "forward")

# By the name of the ATen overload. Those of the forward pass come before autocast, so they show the layer's own weight.
OPS: dict[str, Op] = {
    **dict.fromkeys(_CONVOLUTIONS, _CONVOLUTION),
    "batch_norm": Norm("batch_norm", "forward"),
    "instance_norm": Norm("instance_norm", "forward"),
    "grid_sampler": GridSample("grid_sample", "forward"),
    "cudnn_grid_sampler": CudnnGridSample("grid_sample", "forward", "self"),  # what compiled models call
    **{f"ctc_loss.{lengths}": Op("ctc", "forward", input="log_probs") for lengths in ("IntList", "Tensor")},
    torch_private.FLATTEN_RNN_WEIGHTS: FlattenWeights("rnn", "set-up", input="weight_arr"),
    **{f"{name}.{overload}": RNN for name in _RNNS for overload in ("input", "data")},
    **dict.fromkeys((CUDNN_ATTENTION, torch_private.CUDNN_VARLEN), CudnnAttention("attention", "forward", "query")),
    CPU_ATTENTION: Attention("attention", "forward", "query"),
    "convolution_backward": Convolution("convolution", "backward", gradient="grad_output"),
    "cudnn_batch_norm_backward": CudnnNormBackward("batch_norm", "backward", gradient="grad_output"),
    "native_batch_norm_backward": Norm("batch_norm", "backward", gradient="grad_out"),
    "cudnn_grid_sampler_backward": CudnnGridSample("grid_sample", "backward", "self", gradient="grad_output"),
    **{f"grid_sampler_{dims}d_backward": GridSample("grid_sample", "backward") for dims in (2, 3)},
    f"{CUDNN_RNN}_backward": rnn.CudnnRnnBackward("rnn", "backward", gradient="grad_output"),
    **dict.fromkeys(
        (f"{CUDNN_ATTENTION}_backward", torch_private.CUDNN_VARLEN_BACKWARD),
        CudnnAttention("attention", "backward", "query", gradient="grad_out"),
    ),
    f"{CPU_ATTENTION}_backward": Attention("attention", "backward", "query", gradient="grad_out"),
    "mkldnn_rnn_layer_backward": Op("rnn", "backward"),
    f"{CTC}_backward": Op("ctc", "backward", input="log_probs"),
    **{
        f"{name}{suffix}": Attention("attention", phase, "query", uses_cudnn=False)
        for name in torch_private.OTHER_ATTENTION
        for suffix, phase in (("", "forward"), ("_backward", "backward"))
    },
    **planes.OPS,
    **pairwise.OPS,
}
# Parts of their names.
BACKWARD_NODES = ("Convolution", "BatchNorm", "GridSampler", "Rnn", "CtcLoss", "Attention", "Pad", "Pool", "Upsample")


def argument_names(name: str, aten_op: AtenOp) -> tuple[str, ...]:
    """The schema's, but that an RNN's are called as a layer's are."""
    if OPS[name] is RNN:
        return rnn.PACKED if name.endswith(".data") else rnn.PADDED
    return torch_private.argument_names(aten_op)
