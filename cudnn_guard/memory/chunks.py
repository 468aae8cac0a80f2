"""A cross entropy that works through its logits in chunks.

torch's own keeps their log-softmax, and makes two gradients of that size. This one keeps the logits, and makes one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.memory import forward_pass, replay, reserve, saved
from cudnn_guard.ops.call import Call
from cudnn_guard.state import tensors
from cudnn_guard.state.device_memory import MIB
from cudnn_guard.torch_private import AtenOp

_CROSS_ENTROPY = torch_private.aten("cross_entropy_loss")
_REDUCTIONS = ("none", "mean", "sum")
_CHUNK_BYTES = {"cuda": 32 * MIB, "cpu": MIB // 16}  # at least; logits of less than two chunks are left alone
_MOST_CHUNKS = 16
_ALIGNMENT = 8  # rows; the order in which a kernel sums a row depends on the row's address


def cross_entropy(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The kernel of `cross_entropy_loss`. It finds the targets' log-probabilities in chunks, and torch reduces them."""
    call = Call(function, args, kwargs, torch_private.argument_names(_CROSS_ENTROPY))
    if not _is_worth_chunks(call):
        return call()
    logits, target, weight = call["self"], call["target"], call["weight"]
    reduction = "mean" if call["reduction"] is None else _REDUCTIONS[call["reduction"]]
    ignore_index = -100 if call["ignore_index"] is None else call["ignore_index"]
    # On the CPU autocast widens the logits, and on a GPU only their log-softmax.
    dtype = _as_autocast_has_it(logits) if logits.is_cpu else logits.dtype
    watch = _WriteWatch(logits)
    picked = _LogProbabilities.apply(logits, target, ignore_index, dtype, watch)  # type: ignore[no-untyped-call]
    if picked.requires_grad and forward_pass.opened.current is not None:
        forward_pass.opened.current.add_mode(watch)
    picked, ignored = picked.to(_as_autocast_has_it(logits)), target == ignore_index

    def reduce(values: Tensor, how: str) -> Tensor:
        return F.nll_loss(values.unsqueeze(1), ignored.long(), ignore_index=1, reduction=how)

    if weight is None:
        return reduce(picked, reduction)
    weights = weight[target.masked_fill(ignored, 0)].to(picked.dtype)
    if reduction == "mean":
        return reduce(picked * weights, "sum") / reduce(-weights, "sum")
    return reduce(picked * weights, reduction)


KERNELS = {_CROSS_ENTROPY: cross_entropy}


def _is_worth_chunks(call: Call) -> bool:
    """Whatever torch would reject is left to torch."""
    logits, target, weight = call["self"], call["target"], call["weight"]
    if torch_private.is_tracing() or not all(map(tensors.is_plain, call.tensors())):
        return False
    if logits.nbytes < 2 * _CHUNK_BYTES.get(logits.device.type, logits.nbytes + 1) or call["label_smoothing"]:
        return False
    hooks = torch_private.saved_tensor_hooks()
    is_checkpointed = torch_private.saves_are_hooked() and not (hooks and hooks[1] is saved.unpack)
    if is_checkpointed or torch_private.forward_ad_is_active():  # a recomputation must save what the forward saved
        return False
    if weight is not None:  # halves would be rounded in other places than in torch's kernel
        dtype = _as_autocast_has_it(logits)
        is_usual = weight.shape == logits.shape[1:2] and _as_autocast_has_it(weight) == dtype and dtype.itemsize >= 4
        if not is_usual or weight.requires_grad:
            return False
    has_classes = target.dtype == torch.long and target.shape == logits.shape[:1] + logits.shape[2:]
    on_one_device = all(each.device == logits.device for each in call.tensors())
    return bool(has_classes and on_one_device and logits.dim() > 1 and logits.is_floating_point())


def _as_autocast_has_it(tensor: Tensor) -> torch.dtype:
    is_cast = tensor.is_floating_point() and torch.is_autocast_enabled(tensor.device.type)
    return torch.promote_types(tensor.dtype, torch.float32) if is_cast else tensor.dtype


class _WriteWatch(torch_private.DispatchMode):
    """A dispatch mode that copies the logits ahead of a write. torch's loss keeps none, so a program may make one."""

    copy: Tensor | None = None

    def __init__(self, logits: Tensor) -> None:
        super().__init__()
        self._storage, self._layout = weakref.ref(logits.untyped_storage()), replay.layout_of(logits)

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in map(torch_private.as_kernels_see, torch_private.written_tensors(op, args, kwargs)):
            if self.copy is None and tensors.is_plain(tensor) and tensor.untyped_storage() is self._storage():
                self.copy = replay.view_of(tensor.untyped_storage().clone(), self._layout)
        return op(*args, **kwargs)


class _LogProbabilities(torch.autograd.Function):
    """The log-softmax of the logits at their targets, and 0 where those are ignored."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, ignore_index: int, dtype: torch.dtype, watch: _WriteWatch
    ) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.index, ctx.dtype, ctx.watch = target.masked_fill(target == ignore_index, 0).unsqueeze(1), dtype, watch
        losses = logits.new_empty(target.shape, dtype=dtype)
        nll_loss = partial(F.nll_loss, ignore_index=ignore_index, reduction="none")
        with torch_private.without_autocast():
            for part, classes, out in _chunks(logits, target.unsqueeze(1), losses.unsqueeze(1)):
                out[:, 0] = nll_loss(_log_softmax(part, dtype), classes[:, 0])
        return -losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, grad, copy = ctx.index, grad.unsqueeze(1), ctx.watch.copy
        logits = ctx.saved_tensors[0] if copy is None or torch.is_grad_enabled() else copy
        ctx.watch.copy = copy if torch_private.keeps_graph() else None
        if torch.is_grad_enabled():  # for a second derivative
            picked = logits.log_softmax(1, ctx.dtype).gather(1, index)
            return *torch.autograd.grad(picked, logits, grad, create_graph=True), None, None, None, None
        is_spare = logits.is_contiguous() and forward_pass.may_overwrite(logits)
        result = logits.detach() if is_spare else logits.new_empty(logits.shape)
        for part, classes, part_grad, out in _chunks(logits, index, grad, result):
            output = _log_softmax(part, ctx.dtype)
            torch_private.log_softmax_backward(torch.zeros_like(output).scatter_(1, classes, part_grad), output, out)
            del output
        return result, None, None, None, None


def _log_softmax(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernel reads each row several times, which is slow in host memory."""
    return (logits.clone() if logits.is_contiguous() and reserve.is_on_host(logits) else logits).log_softmax(1, dtype)


def _chunks(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Along the batch if that is long enough, or else along the longest dimension that is not the classes'."""
    count = max(1, min(_MOST_CHUNKS, logits.nbytes // _CHUNK_BYTES[logits.device.type]))
    dim = max((0, *range(2, logits.dim())), key=lambda dim: min(logits.shape[dim], count))
    step = -(-logits.shape[dim] // count)
    step += -step % _ALIGNMENT if step > _ALIGNMENT else 0
    return zip(*(each.split(step, dim) for each in (logits, *others)), strict=True)
