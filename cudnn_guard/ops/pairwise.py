"""Operations that make a value for each pair of rows: attention on the math backend, and distance matrices.

That may be far more than any memory holds. In chunks they keep only their inputs, and backward makes each chunk again.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.ops.axes import Axis, Dim
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op
from cudnn_guard.state import device_memory, tensors
from cudnn_guard.state.device_memory import MIB
from cudnn_guard.torch_private import interception

Formula = Callable[..., Tensor]  # takes the operands by name

_LEAST_BYTES = {"cuda": 64 * MIB, "cpu": MIB // 16}  # that a chunk needs
_MOST_BYTES = 1024 * MIB
_SHARE_OF_THE_ROOM = 0.125
_FEW_ROWS = 25  # up to so many, `cdist` uses no product by default


class Pairwise(Op):
    """It is intercepted above autocast, and before torch has chosen a backend."""

    operands: ClassVar[tuple[str, ...]]  # the first has the rows, and the second the columns
    by_row: ClassVar[tuple[str, ...]]

    def formula(self, call: Call) -> Formula:
        raise NotImplementedError

    def bytes_per_pair(self, call: Call) -> int:
        """The least that the plain call holds at once, in forward or in backward."""
        raise NotImplementedError

    def autocast_dtype(self, device: str) -> torch.dtype:
        return torch.float32

    def can_be_cut(self, call: Call) -> bool:
        """Whether chunks give the same result, and the call is large enough for two of them."""
        given, first = call.tensors(), call[self.input]
        if not all(tensors.is_plain(each) and each.dim() > 1 for each in given) or torch_private.forward_ad_is_active():
            return False
        return first.shape[-2] > 1 and self.memory(call) >= 2 * _LEAST_BYTES.get(first.device.type, math.inf)

    def size(self, call: Call) -> int:
        rows, columns = (call[name].shape for name in self.operands[:2])
        batch = map(max, zip_longest(rows[-3::-1], columns[-3::-1], fillvalue=1))
        return int(math.prod(batch) * rows[-2] * columns[-2])

    def memory(self, call: Call) -> int:
        return self.size(call) * self.bytes_per_pair(call)

    def on_the_gpu_alone(self, call: Call) -> Any:
        """The plain call. Chunks are faster than host memory, and what backward would lack must fail now."""
        device, needed = call[self.input].device, self.memory(call)
        with fallback.using(fallback.Mode.GPU_ONLY):
            if needed > _room(device):
                self._validate(call)
                with contextlib.nullcontext() if fallback.simulated else torch_private.unobserved():
                    torch.empty(needed, dtype=torch.uint8, device=device)
            return call()

    def axes(self, call: Call) -> Sequence[Axis]:
        results = ("out",) if call["grad_out"] is None else self.operands
        outer = ("the batch", "the heads") if call[self.input].dim() > 3 else ("the batch",)
        return [
            *(
                Dim(name, dict.fromkeys((*self.operands, "out", "grad_out"), place - len(outer) - 2), results)
                for place, name in enumerate(outer)
            ),
            Dim("the rows", dict.fromkeys((*self.by_row, "out", "grad_out"), -2), results),
        ]

    def chunks_needed(self, call: Call) -> int:
        return 1

    def chunk_counts(self, call: Call, min_batch: int, for_memory: bool) -> Iterator[int]:
        device = call[self.input].device
        chunk = max(_LEAST_BYTES[device.type], min(_MOST_BYTES, _SHARE_OF_THE_ROOM * _room(device)))
        count = max(2, math.ceil(self.memory(call) / chunk))
        return iter((count, 4 * count))

    def in_chunks(self, call: Call, count: int, min_batch: int = 1) -> Any:
        self._validate(call)
        run, apply = partial(self._run, count, min_batch), cast("Any", _Recomputed).apply
        return apply(run, self.formula(call), self.operands, *self._cast(call))

    @torch.no_grad()
    def _validate(self, call: Call) -> None:
        """Have torch check a corner of the arguments, since chunks of one would be broadcast where it raises."""
        given = (name for name in self.operands if call[name] is not None)
        call.but(**{name: call[name][..., :1, : 1 if name == "attn_mask" else None] for name in given})()

    def _cast(self, call: Call) -> list[Tensor | None]:
        """The operands, as autocast passes them on."""
        found, device = [call[name] for name in self.operands], call[self.input].device.type
        if not torch.is_autocast_enabled(device):
            return found
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        return [t.to(self.autocast_dtype(device)) if t is not None and t.dtype in dtypes else t for t in found]

    def _run(self, count: int, min_batch: int, function: Callable[..., Any], operands: dict[str, Any]) -> Any:
        rows = operands[self.input]
        positions = torch.arange(rows.shape[-2], device=rows.device)[:, None]
        with torch_private.without_autocast(), interception.intercepting_ops(False):
            return super().in_chunks(Call(function, (), {**operands, "positions": positions}, ()), count, min_batch)


class MathAttention(Pairwise):
    """`scaled_dot_product_attention` on the math backend."""

    operands = ("query", "key", "value", "attn_mask")
    by_row = ("query", "attn_mask", "positions")

    def formula(self, call: Call) -> Formula:
        return partial(_attend, is_causal=bool(call["is_causal"]), options=call.kwargs)

    def bytes_per_pair(self, call: Call) -> int:
        """The scores and their softmax; in backward, the softmax and two gradients. Halves are widened."""
        return int(max(4, call["query"].itemsize)) * (3 if _has_backward(call) else 2)

    def autocast_dtype(self, device: str) -> torch.dtype:
        return torch.get_autocast_dtype(device)

    def can_be_cut(self, call: Call) -> bool:
        if call["dropout_p"] or not super().can_be_cut(call):
            return False
        with torch_private.unobserved():
            return torch_private.attends_by_formula(*self._cast(call), 0.0, bool(call["is_causal"]), **call.kwargs)


class Distances(Pairwise):
    """`cdist`."""

    operands = ("x1", "x2")
    by_row = ("x1", "positions")

    def axes(self, call: Call) -> Sequence[Axis]:
        """Only the longest, since each further one would join its chunks in another large tensor."""
        return [max(super().axes(call), key=lambda axis: axis.most(call, 1))]

    def formula(self, call: Call) -> Formula:
        p, mode = 2.0 if call["p"] is None else call["p"], 1 if _is_a_product(call) else 2
        return lambda x1, x2, positions: torch.ops.aten.cdist(x1, x2, p, mode)

    def bytes_per_pair(self, call: Call) -> int:
        """Without a product, the GPU's backward has a gradient for each coordinate of each pair."""
        rows = call["x1"]
        in_backward = rows.shape[-1] if rows.is_cuda and not _is_a_product(call) else 1
        return int(max(4, rows.itemsize) * (1 + in_backward * _has_backward(call)))


class _Recomputed(torch.autograd.Function):
    """A formula in chunks. Backward makes each chunk again, and takes its gradients."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], formula: Formula, names: tuple[str, ...], *operands: Any) -> Any:
        ctx.run, ctx.formula, ctx.names = run, formula, names
        ctx.save_for_backward(*operands)
        return run(formula, dict(zip(names, operands, strict=True)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [name for name, is_wanted in zip(ctx.names, ctx.needs_input_grad[3:], strict=True) if is_wanted]
        names, formula, create_graph = ctx.names, ctx.formula, torch.is_grad_enabled()

        @torch.enable_grad()
        def gradients(grad_out: Tensor, **chunk: Any) -> list[Tensor | None]:
            for name in wanted:  # each by itself, since one tensor may be several operands
                chunk[name] = chunk[name][...] if create_graph else chunk[name].detach().requires_grad_()
            inputs = [chunk[name] for name in wanted]
            found = iter(torch.autograd.grad(formula(**chunk), inputs, grad_out, create_graph=create_graph))
            return [next(found) if name in wanted else None for name in names]

        operands = dict(zip(names, ctx.saved_tensors, strict=True))
        return None, None, None, *ctx.run(gradients, {**operands, "grad_out": grad})


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, positions: Tensor, is_causal: bool, options: Any
) -> Tensor:
    mask = positions >= torch.arange(key.shape[-2], device=key.device) if is_causal else attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, query.new_full((), -math.inf))
    return torch_private.plain_attention(query, key, value, mask, **options)


def _has_backward(call: Call) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in call.tensors())


def _is_a_product(call: Call) -> bool:
    has_many_rows = max(call["x1"].shape[-2], call["x2"].shape[-2]) > _FEW_ROWS
    return call["p"] in (None, 2) and (call["compute_mode"] == 1 or (not call["compute_mode"] and has_many_rows))


def _room(device: torch.device) -> float:
    real = device_memory.room_on(device) if device.type == "cuda" else None
    return min((gpu.room() for gpu in fallback.simulated), default=math.inf if real is None else real)


OPS = {
    "scaled_dot_product_attention": MathAttention("math attention", "forward", "query", uses_cudnn=False),
    "cdist": Distances("distance matrix", "forward", "x1", uses_cudnn=False),
}
