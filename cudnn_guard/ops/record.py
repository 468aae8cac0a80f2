"""A failing call without its values, as `reporting/repro.py` takes it.

A backward call is recorded as the forward call that leads to it, with the layout of the incoming gradients.
"""

from __future__ import annotations

import json
import os
from typing import Any

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.ops import attention, layout, precision, rnn
from cudnn_guard.ops.axes import Dim
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op
from cudnn_guard.ops.pairwise import Pairwise
from cudnn_guard.reporting.repro import VARIABLES
from cudnn_guard.state import tensors, trees

Forward = tuple[str, dict[str, Any]]  # an ATen overload, and its positional arguments by name

_FILLS = {
    **dict.fromkeys(("running_var", "random_samples"), "positive"),
    **{name: name for name in ("attn_mask", "grid", "log_probs")},
}
_NO_GRADIENT = ("attn_mask", "running_mean", "running_var", "random_samples")
_BACKENDS = {
    "cudnn": ["CUDNN_ATTENTION"],
    "for_cpu": ["FLASH_ATTENTION", "CUDNN_ATTENTION"],  # it stands for cuDNN's kernel
    "flash": ["FLASH_ATTENTION"],
    "efficient": ["EFFICIENT_ATTENTION"],
}


def describe(op: Op, call: Call) -> str | None:
    """JSON text; None for a call that cannot be made without its values, as one on packed or jagged tensors."""
    is_plain = all(map(tensors.is_plain, call.tensors()))
    if not is_plain or isinstance(op, Pairwise) or (forward := _forward(op, call)) is None:  # those only lack memory
        return None
    (function, arguments), device = forward, call.tensors()[0].device.type
    learns = op.phase != "forward" or bool(call["compute_log_sumexp"])

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [plain(name, each) for each in value]
        if not isinstance(value, Tensor):
            return {"dtype": _name(value)} if isinstance(value, torch.dtype) else value
        is_skipped = name in _NO_GRADIENT or (function == "convolution" and _is_not_asked_for(name, call))
        needs_grad = learns or (value.requires_grad and torch.is_grad_enabled())
        return {
            "shape": list(value.shape),
            "strides": list(value.stride()),
            "dtype": _name(value.dtype),
            "device": device if value.is_meta else value.device.type,
            "offset": value.storage_offset() % 16,
            "fill": "small" if (op.kind, name) == ("rnn", "weight") else _FILLS.get(name, "normal"),
            "grad": value.is_floating_point() and needs_grad and not is_skipped,
        }

    incoming = [call[name] for name in ("grad_output", "grad_out", "grad_out_") if name in call.names]
    incoming += [call["grad_hy"], call["grad_cy"]] if op.kind == "rnn" else []
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    kernel = call.name if op.kind == "attention" else ""
    record = {
        "function": function,
        "arguments": {name: plain(name, value) for name, value in arguments.items()},
        "options": {name: plain(name, value) for name, value in _options(op, call).items()},
        "gradients": plain("", incoming) if op.phase == "backward" or op.kind in ("ctc", "softmax") else None,
        "earlier_strides": attention.planned_strides(call) if op.uses_cudnn else None,
        "backends": next((names for word, names in _BACKENDS.items() if word in kernel), None),
        "cut": None if op.uses_cudnn or op.kind == "attention" else _longest_cut(op, call),
        "autocast": _name(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None,
        "flags": {
            "cudnn.benchmark": cudnn.benchmark,
            "cudnn.deterministic": cudnn.deterministic,
            "cudnn.allow_tf32": precision.allows_tf32(
                getattr(cudnn, "rnn" if op.kind == "rnn" else "conv", None), cudnn
            ),
            "cuda.matmul.allow_tf32": precision.allows_tf32(matmul, matmul),
        },
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
        "errata": "CUDNN_ERRATA_JSON_FILE" in os.environ,
    }
    return json.dumps(record, separators=(",", ":"))


def _forward(op: Op, call: Call) -> Forward | None:
    if op.kind == "attention":
        mask = call["attn_mask"] if call["attn_bias"] is None else call["attn_bias"]
        options = {"attn_mask": mask, "dropout_p": call["dropout_p"] or 0.0, "is_causal": bool(call["is_causal"])}
        inputs = {name: call[name] for name in ("query", "key", "value")}
        return ("scaled_dot_product_attention", {**inputs, **options}) if call["query"].dim() == 4 else None
    if op.kind == "ctc":
        return _ctc(call)
    if op.kind == "rnn":
        return _rnn(op, call)
    if op.phase == "forward":
        return call.name, dict(zip(call.names, call.args, strict=False))
    name = {"batch_norm": "batch_norm", "grid_sample": "grid_sampler"}.get(op.kind, call.name.removesuffix("_backward"))
    # What a backward kernel is not given, or takes under another name. cuDNN's grid sampling has no options.
    missing = {
        "input": call["self"],
        "self": call["input_size"] and torch.empty(call["input_size"], dtype=call[op.input].dtype, device="meta"),
        "bias": call["weight"] if op.kind == "batch_norm" else None,
        "training": call["train"] is not False,
        "eps": call["epsilon"],
        "momentum": 0.1,
        "cudnn_enabled": True,
        "interpolation_mode": 0,
        "padding_mode": 0,
        "align_corners": True,
    }
    if call["input_size"] and call["grad_output"].dim() > 3:
        missing["self"] = missing["self"].contiguous(memory_format=layout.suggested_format(call["grad_output"]))
    names = torch_private.argument_names(torch_private.aten(name))
    return name, {each: call[each] if each in call.names else missing.get(each) for each in names}


def _options(op: Op, call: Call) -> dict[str, Any]:
    if op.kind != "attention":
        return call.kwargs if op.phase == "forward" else {}
    return {"scale": call["scale"], **({"enable_gqa": True} if call["key"].shape[1] != call["query"].shape[1] else {})}


def _ctc(call: Call) -> Forward:
    """The labels and the lengths are data, so even ones take their place."""
    log_probs, targets = call["log_probs"], call["targets"]
    steps, batch = len(log_probs), log_probs.shape[1:-1].numel()
    labels = _spread(targets.numel(), batch) if targets.dim() < 2 else [[min(targets.shape[1], steps // 2), batch]]
    lengths: dict[str, Any] = {"input_lengths": {"runs": [[steps, batch]]}, "target_lengths": {"runs": labels}}
    for name, each in lengths.items():
        if isinstance(call[name], Tensor):
            each.update(dtype=_name(call[name].dtype), device=call[name].device.type)
    options = {"blank": call["blank"] or 0, "reduction": 1 if call["reduction"] is None else call["reduction"]}
    overload = "Tensor" if isinstance(call["input_lengths"], Tensor) else "IntList"
    arguments = {"log_probs": log_probs, "targets": targets, **lengths, **options}
    return f"ctc_loss.{overload}", {**arguments, "zero_infinity": bool(call["zero_infinity"])}


def _rnn(op: Op, call: Call) -> Forward | None:
    if op.phase == "set-up":  # which a call of one step also needs
        weights, runs = call["weight_arr"], call["num_layers"] * (1 + call["bidirectional"])
        shapes = ((1, 1, call["input_size"]), *[(runs, 1, call[n] or call["hidden_size"]) for n in ("proj_size", "")])
        given, hx, cx = (torch.empty(shape, dtype=weights[0].dtype, device="meta") for shape in shapes)
        call = call.but(input=given, hx=hx, cx=cx, weight=weights, dropout=0.0, train=True)
    if op.phase == "forward":
        name = call.name.partition(".")[0]
    elif "weight_stride0" in call.names:
        name = rnn.MODES[call["mode"]]
        state = [call["hx"], call["cx"]] if name == "lstm" else call["hx"]
        call = call.but(weight=rnn.in_their_shapes(call), hx=state, has_biases=call["weight_stride0"] >= 4)
    else:
        return None
    if call["input"].dim() == 3:
        return f"{name}.input", {each: call[each] for each in rnn.PADDED}
    batch, rows = trees.tensors(call["hx"])[0].shape[1], len(call["input"])
    sizes = {"runs": [[batch, 1], *_spread(rows - batch, len(call["batch_sizes"]) - 1)], "dtype": "int64"}
    return f"{name}.data", {each: sizes if each == "batch_sizes" else call[each] for each in rnn.PACKED}


def _spread(total: int, count: int) -> list[list[int]]:
    """`count` falling numbers with this sum, as pairs of a number and how often it comes."""
    each, more = divmod(total, max(count, 1))
    return [[each + 1, more], [each, count - more]]


def _is_not_asked_for(name: str, call: Call) -> bool:
    return call["output_mask"] is not None and not call["output_mask"][name == "weight"]


def _longest_cut(op: Op, call: Call) -> int | None:
    """The dimension along which the last part of the input can run alone."""
    dims = [axis.dims[op.input] for axis in op.axes(call) if isinstance(axis, Dim) and axis.most(call, 1) > 1]
    return None if "random_samples" in call.names else max(dims, key=call[op.input].size, default=None)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
