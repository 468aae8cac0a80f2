"""Whether a call matches a known bug that raises nothing. It may depend on the values, and strike at any step."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.tables.bugs import BUGS, Bug, Trigger
from cudnn_guard.diagnosis.versions import parse, parse_cudnn
from cudnn_guard.ops import attention, operation
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op
from cudnn_guard.state import tensors


def _is_half(op: Op, call: Call) -> bool:
    given = call[op.input]
    return bool(given.itemsize == 2 or (op.phase == "forward" and torch.is_autocast_enabled(given.device.type)))


def _has_half_a_tile(op: Op, call: Call) -> bool:
    return bool(op.phase == "backward" and call["key"].dim() == 4 and call["key"].shape[2] % 128 == 64)


def _is_on_blackwell(op: Op, call: Call) -> bool:
    return bool(call[op.input].is_cuda) and torch.cuda.get_device_capability(call[op.input].device)[0] in (10, 11)


TESTS: dict[Trigger, Callable[[Op, Call], bool]] = {
    Trigger.HALF_PRECISION: _is_half,
    Trigger.INPUT_3D: lambda op, call: call["weight"].dim() == 5 and call["weight"].shape[2:].numel() > 1,
    Trigger.HALF_TILE: _has_half_a_tile,
    Trigger.ZERO_INFINITY: lambda op, call: bool(call["zero_infinity"]),
    Trigger.SHORT_ITEM: lambda op, call: call["log_probs"].is_cuda and torch.is_tensor(call["input_lengths"]),
    Trigger.BACKWARD: lambda op, call: op.phase == "backward",
    Trigger.LENGTH_1: lambda op, call: (call["max_q"] or call["query"].shape[-2]) == 1,
    Trigger.SM_10_OR_11: _is_on_blackwell,
    Trigger.MASK_TYPE: lambda op, call: attention.misreads_mask(call),
    Trigger.GRADIENT_LAYOUT: lambda op, call: attention.planned_strides(call) is not None,
    Trigger.MISALIGNED: lambda op, call: call[op.input].is_cuda and bool(attention.misaligned(call)),
    Trigger.INNER_DIM: lambda op, call: call["dim"] not in (-1, call[op.input].dim() - 1),
    Trigger.ADAPTIVE: lambda op, call: "adaptive" in call.name and "2d" in call.name,
    Trigger.OVER_2_31: lambda op, call: op.size(call) > operation.MAX_INDEX,
    Trigger.OVER_2_32: lambda op, call: op.size(call) // 2 > operation.MAX_INDEX,
}


def matches(op: Op, call: Call) -> list[Bug]:
    bugs = _silent_bugs(torch.backends.cudnn.version(), torch.__version__, op.kind)
    return [bug for bug in bugs if all(TESTS[need](op, call) for need in bug.needs)]


def is_spared(bug: Bug, call: Call) -> bool:
    """For this once: the same layer may get another mask for a batch with padding."""
    if Trigger.MASK_TYPE in bug.needs:  # zeros read the same in any type
        return not call["attn_bias"].any()
    if Trigger.SHORT_ITEM in bug.needs:
        scores, lengths = call["log_probs"], call["input_lengths"]
        is_short = scores.requires_grad and torch.is_grad_enabled() and bool((lengths < len(scores)).any())
        return not (is_short and torch_private.ctc_uses_cudnn(*call.args[:4], call["blank"] or 0))
    return Trigger.HALF_TILE in bug.needs and bool(call["is_causal"]) and call["query"].shape[2] <= call["key"].shape[2]


def must_not_run(op: Op, call: Call) -> bool:
    """Whether a matching call could kill the context, or has dropout masks or unwritten memory, which never compare."""
    if op.kind != "attention":
        return op.kind == "ctc"
    return attention.stays_on_cudnn(call) or TESTS[Trigger.MISALIGNED](op, call)


def refuse_if_too_large(op: Op, call: Call) -> None:
    """Raise the size limit's error that one of torch's own kernels leaves out, so that the call runs in chunks."""
    bugs = matches(op, call) if op.kind != "attention" and tensors.is_plain(call[op.input]) else []
    if bugs and op.division(call, 2):
        raise RuntimeError(f"This tensor must fit into 32-bit index math: in torch {torch.__version__}, {bugs[0].what}")


@cache
def _silent_bugs(cudnn: int | None, release: str, kind: str) -> list[Bug]:
    versions = {"cuDNN": parse_cudnn(str(cudnn)) or (), "torch": parse(release) or ()}
    found = ((bug, versions[bug.component]) for bug in BUGS if bug.silent and bug.kind == kind)
    return [bug for bug, version in found if bug.first <= version < bug.fixed and version not in bug.spared]
