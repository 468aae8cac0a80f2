"""The inputs of a step's model calls, to tell whether a second call works on the same data."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.state import tensors
from cudnn_guard.state.checksums import corner
from cudnn_guard.state.model_call import ModelCall

_MAX_KEPT_BYTES = 64 * 2**20  # in a step, of inputs that only the guard may be holding
_MAX_COPIED_BYTES = _MAX_KEPT_BYTES // 16
_ROUNDING = 0.05  # what another model has computed may come out of other kernels the second time

_Kept = tuple[Callable[[], Tensor | None], int]  # a way to the tensor, and its version


class InputRecord:
    """The inputs of one model call."""

    __slots__ = ("_inputs", "_is_first", "_plain_values", "kept_bytes", "module", "signature")

    def __init__(self, call: ModelCall, previous: InputRecord | None) -> None:
        self.module, self.signature, self._plain_values = call.module, call.signature, _plain_values(call)
        self._is_first = previous is None
        self.kept_bytes: int = previous.kept_bytes if previous else 0
        args, kwargs = call.arguments
        direct = set(map(id, (*args, *kwargs.values())))  # and not, say, a cache that the call is about to replace
        self._inputs = [self._keep(tensor, id(tensor) in direct) for tensor in call.inputs()]

    def is_intact(self) -> bool:
        return all(_value(kept) is not None for kept in self._inputs if kept)

    def matches(self, call: ModelCall) -> bool:
        if self.signature != call.signature or self._plain_values != _plain_values(call):
            return False
        pairs = ((_value(kept), now) for kept, now in zip(self._inputs, call.inputs(), strict=True) if kept)
        return all(then is now or (then is not None and self._is_close(then, now)) for then, now in pairs)

    def _is_close(self, then: Tensor, now: Tensor) -> bool:
        now = now if then.shape == now.shape else corner(now)
        return tensors.close(then, now, 0.0 if self._is_first and not now.requires_grad else _ROUNDING)

    def _keep(self, tensor: Tensor, direct: bool) -> _Kept | None:
        if tensor.layout != torch.strided or tensor.is_nested:
            return None
        if tensor.requires_grad:  # an activation: the model may change it in place, and a large one must not stay
            if self.kept_bytes + tensor.nbytes > _MAX_COPIED_BYTES:
                return None
            with torch_private.unobserved():
                tensor = tensor.detach().clone()
        if direct and not self._is_first and self.kept_bytes + tensor.nbytes > _MAX_KEPT_BYTES:
            with torch_private.unobserved():  # it may go with the failed attempt's graph
                tensor = corner(tensor).clone()
            return lambda: tensor, tensors.version(tensor)
        self.kept_bytes += tensor.nbytes
        strongly = (direct and self._is_first) or self.kept_bytes <= _MAX_KEPT_BYTES
        return (lambda: tensor) if strongly else weakref.ref(tensor), tensors.version(tensor)


def _value(kept: _Kept) -> Tensor | None:
    """None if the tensor is gone or has been changed."""
    tensor = kept[0]()
    return tensor if tensor is not None and tensors.version(tensor) == kept[1] else None


def _plain_values(call: ModelCall) -> list[str | float]:
    """The texts anywhere in the arguments, and the arguments that are numbers."""
    args, kwargs = call.arguments
    if all(isinstance(value, Tensor) for value in args) and not kwargs:
        return []
    texts = (leaf for leaf in call.leaves() if isinstance(leaf, str))
    return [*texts, *(value for value in (*args, *kwargs.values()) if isinstance(value, (int, float)))]
