"""Every operation of torch's that has cuDNN in its name is guarded, or is left out for a reason."""

import torch

from cudnn_guard.ops import registry

# Each runs only inside the guarded operation that is named.
BENEATH = {
    "cudnn_convolution": "convolution",
    "cudnn_convolution_transpose": "convolution",
    "cudnn_batch_norm": "batch_norm",
    "_cudnn_rnn": "lstm.input",
    "_cudnn_init_dropout_state": "lstm.input",
    "_cudnn_ctc_loss": "ctc_loss.Tensor",
}
LEFT_OUT = {
    "cudnn_is_acceptable": "it only answers a question",
    "_use_cudnn_ctc_loss": "it only answers a question",
    "_use_cudnn_rnn_flatten_weight": "it only answers a question",
    "cudnn_affine_grid_generator": "`affine_grid` does not call it",
    "cudnn_affine_grid_generator_backward": "`affine_grid` does not call it",
    "cudnn_convolution_relu": "only frozen TorchScript calls it",
    "cudnn_convolution_add_relu": "only frozen TorchScript calls it",
    "_cudnn_attention_forward_no_dropout_inplace": "it is new in torch 2.15, which is not supported yet",
}


def test_no_operation_of_cudnn_is_overlooked():
    names = {schema.name.removeprefix("aten::") for schema in torch._C._jit_get_all_schemas()}
    found = {name for name in names if "cudnn" in name and "::" not in name}
    assert len(found) > 15 and found - registry.OPS.keys() - BENEATH.keys() - LEFT_OUT.keys() == set()
    assert set(BENEATH.values()) <= registry.OPS.keys() and not registry.OPS.keys() & {*BENEATH, *LEFT_OUT}
