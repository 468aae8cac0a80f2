"""Attention as its formula has it, a few heads and query rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise, starmap
from typing import Any

import torch
from torch import Tensor

from cudnn_guard.checks.references.reference import Outputs, Pair, Reference, Rounding, tiles
from cudnn_guard.ops.call import Call
from cudnn_guard.state.errors import NotApplicable

_MAX_SCORES = 2**29  # beyond this, only some heads are compared, the first and the last among them
_MAX_SEQUENCES = 8  # about so many packed ones are compared, the first and the last among them
_MASKED = -2e4  # a row with no higher score is padding, on which the backends differ

Heads = tuple[slice, ...]  # samples, and heads of the key


class _Attention(Reference):
    """Tensors are viewed by sample, head of the key, head of the query within that, row and column."""

    def can_compare(self) -> bool:
        return not self.call["dropout_p"] and self.call["seqused_k"] is None

    def pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        call = self.call
        if call["cum_seq_q"] is None or call["query"].dim() != 3:
            yield from self._pairs(outputs, rounded)
        else:
            for rows, columns in self._sequences():
                spans = {"query": rows, "key": columns, "value": columns, "grad_out": rows, "out": rows}
                alone = {name: _unpacked(call[name], span) for name, span in spans.items() if call[name] is not None}
                parts = [_unpacked(output, span) for output, span in zip(outputs, spans.values(), strict=False)]
                yield from type(self)(self.op, call.but(**alone))._pairs(parts, rounded)

    def _pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        raise NotImplementedError

    def _sequences(self) -> list[tuple[slice, slice]]:
        """Where some of the packed sequences have their queries and their keys."""
        spans = (starmap(slice, pairwise(self.call[name].tolist())) for name in ("cum_seq_q", "cum_seq_k"))
        found = [pair for pair in zip(*spans, strict=True) if all(span.stop > span.start for span in pair)]
        return found[:1] + found[: 0 : -(len(found) // _MAX_SEQUENCES + 1)]

    def _heads(self) -> list[Heads]:
        query, key = self.call["query"], self.call["key"]
        if query.dim() != 4 or key.shape[:2] != self.call["value"].shape[:2]:
            raise NotApplicable("the formula takes as many heads of the value as of the key")
        scores = query.shape[:3].numel() * key.shape[2]
        unit = max(scores, query.numel(), key.numel()) // key.shape[:2].numel()
        found = list(tiles(key.shape[:2], 2 * unit, self.tile))
        return list(reversed([*found[: 0 : -math.ceil(scores / _MAX_SCORES)], found[0]]))

    def _view(self, tensor: Any, heads: Heads) -> Tensor:
        view: Tensor = tensor.unflatten(1, (self.call["key"].shape[1], -1))[heads]
        return view

    def _scale(self) -> float:
        return float(self.call["query"].shape[-1] ** -0.5 if self.call["scale"] is None else self.call["scale"])

    def _probabilities(
        self, heads: Heads, query: Tensor, key: Tensor, rounded: Rounding
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """For some query rows; and which of these are padding."""
        call, columns = self.call, key.shape[-2]
        bias = call["attn_mask"] if call["attn_bias"] is None else call["attn_bias"]
        for (rows,) in tiles(query.shape[3:4], 2 * query.shape[:3].numel() * columns, self.tile):
            scores = (query[..., rows, :] @ key.mT).mul_(self._scale())
            if (moved := rounded(scores)) is not scores:  # even float32 rounds the scores of a diverging run too much
                scores.lerp_(moved, 2**-12)
            if bias is not None:
                scores += self._view(bias.expand(*call["query"].shape[:3], columns), heads)[..., rows, :]
            if call["is_causal"]:
                future = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(rows.start + 1)
                scores.masked_fill_(future, -math.inf)
            padding = scores.amax(-1, keepdim=True) < _MASKED
            yield rows, scores.softmax(-1).masked_fill_(padding, 0.0), padding


def _unpacked(tensor: Any, span: slice) -> Tensor:
    """One of the packed sequences, as a batch of one."""
    view: Tensor = tensor[span].transpose(0, 1).unsqueeze(0)
    return view


class Forward(_Attention):
    """The output."""

    def outputs(self, call: Call, result: Any) -> Outputs:
        return [result[0]]

    def _pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        for heads in self._heads():
            query, key, value = (self._view(self.call[name], heads).float() for name in ("query", "key", "value"))
            for rows, probabilities, padding in self._probabilities(heads, query, key, rounded):
                yield 0, self._view(outputs[0], heads)[..., rows, :] * ~padding, rounded(probabilities) @ value


class Backward(_Attention):
    """The gradients of the query, the key and the value."""

    def outputs(self, call: Call, result: Any) -> Outputs:
        return list(result[:3])

    def _pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        names = ("query", "key", "value", "grad_out", "out")
        for heads in self._heads():
            query, key, value, grad, output = (self._view(self.call[name], heads).float() for name in names)
            query_grad, key_grad, value_grad = (self._view(each, heads) for each in outputs)
            for_key, for_value = torch.zeros_like(key), torch.zeros_like(value)
            for rows, probabilities, padding in self._probabilities(heads, query, key, rounded):
                incoming = grad[..., rows, :]
                incoming = incoming.masked_fill(padding & (incoming != 0), math.nan)  # then nothing can be expected
                mean = (incoming * rounded(output[..., rows, :])).sum(-1, keepdim=True)
                for_scores = rounded((incoming @ value.mT).sub_(mean).mul_(probabilities).mul_(self._scale()))
                for_value += (rounded(probabilities).mT @ incoming).sum(2, keepdim=True)
                for_key += (for_scores.mT @ query[..., rows, :]).sum(2, keepdim=True)
                yield 0, query_grad[..., rows, :], for_scores @ key
            yield from ((1, key_grad, for_key), (2, value_grad, for_value))
