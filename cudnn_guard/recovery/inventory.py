"""What a model consists of. Walking its modules costs too much to do at every step, so the result is kept."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin

from cudnn_guard import torch_private
from cudnn_guard.recovery.memory import ByOwner

_REFRESH_EVERY = 256
_MAY_COLLECT = (list, dict, Tensor, type(None))
_SAME_IN_BOTH_MODES = frozenset((nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.LayerNorm, nn.ReLU, nn.Sequential))

Variable = tuple[dict[str, Any], str] | CellType  # an attribute or a global; or a closure's variable


class Inventory:
    """Holds weak references only, since a model that the user drops must go."""

    def __init__(self, modules: list[Module]) -> None:
        self.modules = _refs(modules)
        self.modal = _refs(m for m in modules if type(m) not in _SAME_IN_BOTH_MODES)
        self.weighted = _refs(m for m in modules if torch_private.own_parameters(m))
        self.norms = _refs(m for m in modules if _is_plain_norm(m) and m.running_mean is not None)
        self.buffered = _refs(m for m in modules if not _is_plain_norm(m) and torch_private.own_buffers(m))
        self.hooked = _refs(m for m in modules if torch_private.hooks(m))
        # A module of torch's own keeps nothing between calls, unless a hook makes it.
        self.stateful = [
            (weakref.ref(m), _state_names(m)) for m in modules if not is_builtin(m) or torch_private.hooks(m)
        ]
        forwards = dict.fromkeys(vars(type(m)).get("forward") for m in modules if not is_builtin(m))
        self.variables = [found for forward in forwards if forward for found in _function_variables(forward)]
        self.sharded = any(map(_is_sharded, modules))
        self.compiled = any(isinstance(m, torch.jit.ScriptModule) or torch_private.is_compiled(m) for m in modules)
        self.lazy = any(isinstance(m, LazyModuleMixin) and m.has_uninitialized_params() for m in modules)
        self.uses = 0

    def parameters(self) -> list[Tensor]:
        tables = map(torch_private.own_parameters, alive(self.weighted))
        return [p for table in tables for p in table.values() if p is not None and p.requires_grad and p.is_leaf]

    def modes(self) -> list[bool]:
        return [module.training for module in alive(self.modal)]

    def hook_variables(self, backward_too: bool = False) -> Iterator[Variable]:
        """The places outside the model where its hooks may leave tensors."""
        for module in alive(self.hooked):
            for hook in torch_private.hooks(module, backward_too):
                yield from _hook_variables(hook)


_inventories: ByOwner[Inventory] = ByOwner()


def inventory_of(model: Module, fresh: bool = False) -> Inventory:
    """A model seldom changes, and a snapshot checks at a fault that it was taken with a true inventory."""
    known = _inventories.get(model)
    uses = 1 if known is None else known.uses + 1
    if known is None or fresh or is_due(uses):
        known = _inventories.put(model, Inventory(list(model.modules())))
    known.uses = uses
    return known


def is_due(uses: int) -> bool:
    """Often at first, and then seldom."""
    return not uses & (uses - 1) or not uses % _REFRESH_EVERY


def alive(refs: list[weakref.ref[Module]]) -> list[Module]:
    return [module for ref in refs if (module := ref()) is not None]


def is_builtin(module: Module) -> bool:
    return type(module).__module__.startswith(torch_private.HOMES_OF_MODULES)


def read(variable: Variable) -> Any:
    if isinstance(variable, tuple):
        return variable[0].get(variable[1])
    try:
        return variable.cell_contents
    except ValueError:  # not assigned yet
        return None


def _refs(modules: Iterable[Module]) -> list[weakref.ref[Module]]:
    return [weakref.ref(module) for module in modules]


def _is_plain_norm(module: Module) -> bool:
    return isinstance(module, torch_private.Norm) and len(torch_private.own_buffers(module)) == 3


def _state_names(module: Module) -> tuple[str, ...]:
    internal = torch_private.MODULE_INTERNALS
    return tuple(k for k, v in vars(module).items() if isinstance(v, _MAY_COLLECT) and k not in internal)


def _is_sharded(module: Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrappers = tuple(getattr(fsdp, name) for name in ("FullyShardedDataParallel", "FSDPModule") if hasattr(fsdp, name))
    parameters = torch_private.own_parameters(module).values()
    wrappers += (torch.nn.parallel.DistributedDataParallel,)  # inside a model, where the guard does not see it
    return isinstance(module, wrappers) or any(type(parameter).__name__ == "DTensor" for parameter in parameters)


def _function_variables(function: Callable[..., Any], closure: bool = False) -> Iterator[Variable]:
    # A closure may lead back to the model, so cells are looked up at each call and never kept.
    if isinstance(function, FunctionType):
        namespace = function.__globals__
        names = (name for name in function.__code__.co_names if name in namespace)
        yield from ((namespace, name) for name in names if isinstance(namespace[name], _MAY_COLLECT))
        if closure:
            yield from function.__closure__ or ()
            yield from (CellType(default) for default in function.__defaults__ or ())


def _hook_variables(hook: Any) -> Iterator[Variable]:
    while isinstance(hook, functools.partial):
        yield from (CellType(value) for value in (*hook.args, *hook.keywords.values()))
        hook = hook.func
    owner = hook.__self__ if isinstance(hook, MethodType) else hook
    if not isinstance(owner, FunctionType) and hasattr(owner, "__dict__"):
        yield from ((vars(owner), name) for name in list(vars(owner)) if name not in torch_private.MODULE_INTERNALS)
    yield from _function_variables(getattr(hook, "__func__", hook), closure=True)
