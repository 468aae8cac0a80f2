"""The kernels beneath `F.scaled_dot_product_attention`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.errors import classify
from cudnn_guard.ops import layout
from cudnn_guard.ops.axes import MAX_GRID, Axis, Dim
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op
from cudnn_guard.state import tensors
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.weak import put_bounded

_TENSORS = ("query", "key", "value", "attn_bias", "attn_mask", "out", "grad_out", "grad_out_")
_PACKING = ("cum_seq_q", "cum_seq_k", "max_q", "max_k")
_MAX_SCORES = 2**26  # at a time
_MAX_PLANS = 2**14

_first_gradients: dict[Hashable, tuple[int, ...]] = {}  # their strides, by what torch keys cuDNN's plans with


class Attention(Op):
    """A fused attention kernel."""

    has_workspace = True

    def axes(self, call: Call) -> Sequence[Axis]:
        redraws = call["dropout_p"] and self.phase == "backward"  # the forward's masks, from one seed
        if redraws or call["return_debug_mask"] or call["query"].is_nested:
            return []
        results = ("out", "logsumexp") if self.phase == "forward" else ("query", "key", "value", "attn_bias")
        return [
            Dim(name, {**dict.fromkeys(_TENSORS, dim - 4), "logsumexp": dim}, results)  # a mask may have fewer
            for dim, name in enumerate(("the batch", "the heads"))
        ]

    def chunk_counts(self, call: Call, min_batch: int, for_memory: bool) -> Iterator[int]:
        """The little memory that chunks save is not worth other dropout masks."""
        return iter(()) if for_memory and call["dropout_p"] else super().chunk_counts(call, min_batch, for_memory)

    def caveats(self, call: Call) -> list[str]:
        return ["Attention in chunks draws other dropout masks than one call would have."] if call["dropout_p"] else []

    def caveats_without_cudnn(self, call: Call) -> list[str]:
        return (
            ["Another attention backend draws other dropout masks than cuDNN would have."] if call["dropout_p"] else []
        )


class CudnnAttention(Attention):
    """cuDNN's kernel. That of `varlen_attn` and jagged tensors takes sequences that are packed into one."""

    def axes(self, call: Call) -> Sequence[Axis]:
        return [] if _is_packed(call) else super().axes(call)

    def caveats(self, call: Call) -> list[str]:
        return [] if stays_on_cudnn(call) else super().caveats(call)

    def describe_substitute(self, call: Call) -> str:
        return "with its arguments as cuDNN expects them" if stays_on_cudnn(call) else "without cuDNN"

    def skips_cudnn(self, call: Call) -> bool:
        return not call["query"].numel() and not _is_packed(call) and tensors.is_plain(call["query"])

    def substitute(self, call: Call) -> Any:
        if stays_on_cudnn(call):
            return _corrected(call)()
        if call["dropout_p"] and call["query"].numel():
            raise NotApplicable("only cuDNN knows the dropout masks of this attention")
        call = _aligned(call, "attn_bias")
        inputs = [call[name] for name in ("query", "key", "value")]
        if self.phase == "forward":
            return _forward(call, *inputs)
        with torch_private.autograd_inside_kernel():
            inputs = [tensor.detach().requires_grad_() for tensor in inputs]
            output = _flash(call, *inputs)[0] if _is_packed(call) else _attend(call, *inputs)
            return tuple(map(_like, inputs, torch.autograd.grad(output, inputs, call["grad_out"])))


def misreads_mask(call: Call) -> bool:
    """Whether the mask has another type than the query. Some releases of torch do not tell cuDNN."""
    return call["attn_bias"] is not None and call["attn_bias"].dtype != call["query"].dtype


def planned_strides(call: Call) -> tuple[int, ...] | None:
    """Those of the first gradient that was seen with these inputs, if this call's differ. cuDNN's plan has them."""
    if call["philox_seed"] is None or _is_packed(call):
        return None
    inputs = filter(torch.is_tensor, (call[name] for name in ("query", "key", "value", "attn_bias")))
    key = (call["dropout_p"], call["is_causal"], *[(t.shape, t.stride(), t.dtype, t.device) for t in inputs])
    grad = call["grad_out"] if call["grad_out"].stride(-1) == 1 else call["out"]  # torch lays the others out anew
    first = _first_gradients.get(key) or put_bounded(_first_gradients, key, grad.stride(), _MAX_PLANS)
    return (
        first if any(size > 1 and a != b for size, a, b in zip(grad.shape, grad.stride(), first, strict=True)) else None
    )


def misaligned(call: Call, *more: str) -> list[str]:
    """The arguments that do not begin at a multiple of 16 bytes, as every fused kernel assumes."""
    names = ("query", "key", "value", "grad_out", *more)
    return [name for name in names if call[name] is not None and layout.is_misaligned(call[name])]


def stays_on_cudnn(call: Call) -> bool:
    """Whether dropout ties the call to cuDNN, which would misread an argument that can be corrected."""
    return bool(call["dropout_p"] and (misreads_mask(call) or planned_strides(call) or misaligned(call)))


def _aligned(call: Call, *more: str) -> Call:
    return call.but(**{name: call[name].clone() for name in misaligned(call, *more)})


def _corrected(call: Call) -> Call:
    call = _aligned(call)
    if misreads_mask(call):
        call = call.but(attn_bias=call["attn_bias"].to(call["query"].dtype))
    if strides := planned_strides(call):
        call = call.but(grad_out=call["out"].new_empty_strided(call["out"].shape, strides).copy_(call["grad_out"]))
    return call


def _forward(call: Call, query: Tensor, key: Tensor, value: Tensor) -> tuple[Any, ...]:
    """All that cuDNN's forward returns."""
    if _is_packed(call):
        output, log_sum_exp, *_ = _flash(call, query, key, value)
        saved = torch_private.as_cudnn_packs_it(log_sum_exp), *(call[name] for name in _PACKING)
    else:
        output, wanted = _attend(call, query, key, value), call["compute_log_sumexp"] is not False
        saved = _log_sum_exp(call) if wanted else None, None, None, query.shape[-2], key.shape[-2]
    seed, offset = (query.new_zeros((), dtype=torch.long) for _ in range(2))
    return _like(query, output), *saved, seed, offset, None


def _is_packed(call: Call) -> bool:
    return call["cum_seq_q"] is not None


def _flash(call: Call, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    flash = torch_private.aten(torch_private.FLASH_VARLEN)
    if call["attn_bias"] is not None or flash is None:
        raise NotApplicable("no other backend takes packed sequences with a bias")
    if call["is_causal"] and call["seqused_k"] is None and not torch.equal(call["cum_seq_q"], call["cum_seq_k"]):
        raise NotApplicable("flash attention puts the causal mask of unequal lengths elsewhere than cuDNN does")
    options = {name: call[name] for name in ("scale", "seqused_k", "block_table") if call[name] is not None}
    packing = (call[name] for name in _PACKING)
    return tuple(flash(query, key, value, *packing, 0.0, bool(call["is_causal"]), False, **options))


def _attend(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """On a fused backend that the user allows and that takes the call, or else by the formula. No flag is changed."""
    bias, dtype, heads = call["attn_bias"], query.dtype, query.shape[1]
    key, value = (t if t.shape[1] == heads else t.repeat_interleave(heads // t.shape[1], 1) for t in (key, value))
    if misreads_mask(call):  # the other kernels refuse such a mask, and a cast would round it
        query, key, value = (tensor.to(bias.dtype) for tensor in (query, key, value))
    backends, arguments = torch.backends.cuda, (query, key, value, bias, 0.0, bool(call["is_causal"]))
    params = backends.SDPAParams(*arguments, *([False] if torch.__version__ >= "2.5" else []))
    is_fused = backends.can_use_flash_attention(params) or backends.can_use_efficient_attention(params)
    if is_fused and query.numel() and max(query.shape[:2]) <= MAX_GRID:
        try:
            return F.scaled_dot_product_attention(*arguments, scale=call["scale"]).to(dtype)
        except RuntimeError as error:
            if classify(str(error)) is not None:  # otherwise the backend has refused its arguments
                raise
    wide, rows = torch.promote_types(dtype, torch.float32), _rows(call)
    query, key, value = (tensor.to(wide) for tensor in (query, key, value))

    def part(span: slice) -> Tensor:
        return torch_private.plain_attention(query[:, :, span], key, value, _mask(call, span), scale=call["scale"])

    if len(rows) > 1 and torch.is_grad_enabled():  # or the scores of all rows would be kept
        part = partial(checkpoint, part, use_reentrant=False, preserve_rng_state=False)
    return torch.cat(list(map(part, rows)), 2).to(dtype)


def _rows(call: Call) -> list[slice]:
    """The query's rows, in spans whose scores fit."""
    batch, heads, rows, _ = call["query"].shape
    step = max(1, _MAX_SCORES // max(1, batch * heads * call["key"].shape[2]))
    return [slice(start, min(start + step, rows)) for start in range(0, rows or 1, step)]


def _mask(call: Call, span: slice) -> Tensor:
    """What is added to the scores of these rows."""
    query, bias, columns = call["query"], call["attn_bias"], call["key"].shape[2]
    mask: Tensor = query.new_full((span.stop - span.start, columns), -math.inf if call["is_causal"] else 0.0)
    mask = mask.triu_(span.start + 1).to(torch.promote_types(query.dtype, torch.float32))
    return mask if bias is None else mask + bias.expand(*bias.shape[:-2], query.shape[2], columns)[..., span, :]


@torch.no_grad()
def _log_sum_exp(call: Call) -> Tensor:
    """What cuDNN's backward needs from the forward, and no other backend gives through a public function."""
    query, key = call["query"], call["key"]
    keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1).float().mT
    scale = query.shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
    scores = (query[:, :, span].float() @ keys * scale + _mask(call, span) for span in _rows(call))
    return torch.cat([part.logsumexp(-1, keepdim=True) for part in scores], -2)


def _like(given: Tensor, values: Tensor) -> Tensor:
    """cuDNN lays its results out as its inputs are, and compiled code insists on that."""
    return torch.empty_like(given, requires_grad=False).copy_(values) if given.shape == values.shape else values
