"""The copy of a module that the probe runs, so that the model and other threads see nothing of the probe."""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cudnn_guard import torch_private
from cudnn_guard.engine.in_model import run_in_model
from cudnn_guard.state import tensors, trees
from cudnn_guard.state.module_index import is_ours
from cudnn_guard.state.trees import Arguments

_OPEN_GATE = 0.125
_MAX_CLONED_BYTES = 2**20
_DEPTH = 4


class Replica:
    """A copy of a module with attributes and small buffers of its own, and the original's weights.

    Its batch norm uses the running statistics. A gate that is still zero is opened, to show what lies behind it.
    With `meta`, its tensors have shapes only.
    """

    def __init__(self, module: Module, meta: bool = False) -> None:
        self._meta = meta
        self._copies: dict[int, Any] = {} if meta else _open_gates(module)
        self.own_tensors: list[Tensor] = []
        self.module: Module = self._copy(torch_private.uncompiled(module), _DEPTH)

    def __call__(self, arguments: Arguments) -> Any:
        return self._call(self.module, self.module, *arguments)

    def _call(self, module: Module, _: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self._copy(torch_private.uncompiled(module), _DEPTH)  # a closure may lead to the original
        return run_in_model(torch_private.call_eagerly, ((module, *args), kwargs), self._call)

    def _copy(self, value: Any, depth: int) -> Any:
        if isinstance(value, (*trees.SCALARS, torch_private.ScriptModule)) or (
            depth <= 0 and not isinstance(value, Tensor)
        ):
            return value
        if id(value) not in self._copies:
            result = self._copy_module(value) if isinstance(value, Module) else self._copy_value(value, depth - 1)
            self._copies[id(value)] = self._copies[id(result)] = result
        return self._copies[id(value)]

    def _copy_module(self, module: Module) -> Module:
        twin = self._copies[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            is_table = isinstance(value, dict) and name in torch_private.MODULE_INTERNALS
            vars(twin)[name] = type(value)(value) if is_table and "hook" in name else self._copy(value, _DEPTH)
        torch_private.remove_hooks(twin, lambda _, hook: is_ours(hook))
        if isinstance(twin, torch_private.BatchNorm):
            twin.training = False
        return twin

    def _copy_value(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            return self._copy_tensor(value) if tensors.is_plain(value) else value
        if isinstance(value, MethodType) and isinstance(value.__self__, Module):
            return MethodType(value.__func__, self._copy(value.__self__, _DEPTH))
        if type(value) is functools.partial:
            return functools.partial(self._copy(value.func, depth), *self._copy(value.args, depth), **value.keywords)
        if isinstance(value, (deque, set)):
            return copy.copy(value)
        children = trees.branches(value) if isinstance(value, (tuple, list, dict)) or trees.tensors(value) else None
        if children is None or isinstance(value, torch.Size):
            return value
        return trees.rebuild(value, {key: self._copy(child, depth) for key, child in children.items()})

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if self._meta:
            stand_in = torch.empty_like(tensor, device="meta")
            return Parameter(stand_in, requires_grad=False) if isinstance(tensor, Parameter) else stand_in
        if isinstance(tensor, Parameter) or tensor.requires_grad or tensor.nbytes > _MAX_CLONED_BYTES:
            return tensor
        self.own_tensors.append(tensor.clone())
        return self.own_tensors[-1]


def _open_gates(module: Module) -> dict[int, Any]:
    owners = (m for m in module.modules() if not isinstance(m, torch.nn.RNNBase)) if torch.is_grad_enabled() else ()
    weights = (p for owner in owners for p in torch_private.own_parameters(owner).values() if p is not None)
    learning = [p for p in weights if p.requires_grad and tensors.is_plain(p) and p.is_floating_point()]
    used = torch.stack([weight.data.any().to(learning[0].device) for weight in learning]).tolist() if learning else []
    closed = (weight for weight, is_used in zip(learning, used, strict=True) if not is_used)
    return {id(weight): Parameter(torch.full_like(weight.data, _OPEN_GATE)) for weight in closed}
