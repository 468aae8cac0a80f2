"""What a model consists of. Walking its modules costs too much to do at every step, so the result is kept."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin

from cudnn_guard import torch_private
from cudnn_guard.state import trees
from cudnn_guard.state.effects import forecast
from cudnn_guard.state.history import ModelHistory
from cudnn_guard.state.history import is_due as is_due
from cudnn_guard.state.weak import WeakIdDict

_DEREFERENCE, _LEARNS, _IS_LEAF = weakref.ref.__call__, attrgetter("requires_grad"), attrgetter("is_leaf")
# These hooks are part of how the model is defined, as weight norm's is.
_DEFINING_HOOKS = ("torch.nn.utils.", "torch.ao.", "transformers.utils.", "accelerate.", "cudnn_guard.")
_MAY_HOLD_STATE = (list, dict, deque, set, tuple, Tensor, type(None))
_SAME_IN_BOTH_MODES = frozenset((nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.LayerNorm, nn.ReLU, nn.Sequential))


class ModuleIndex:
    """A model's modules, by what a snapshot needs of them. The references are weak, so that a dropped model goes."""

    def __init__(self, modules: list[Module], history: ModelHistory | None = None) -> None:
        self.history = history or ModelHistory()
        self.modules = _refs(modules)
        self.modal = _refs(m for m in modules if type(m) not in _SAME_IN_BOTH_MODES)
        self.weighted = _refs(m for m in modules if torch_private.own_parameters(m))
        self.norms = _refs(m for m in modules if is_plain_norm(m) and m.running_mean is not None)
        self.buffered = _refs(m for m in modules if not is_plain_norm(m) and torch_private.own_buffers(m))
        # A module of torch's own keeps nothing between calls, unless a hook or its parent makes it.
        self.stateful = [
            (weakref.ref(m), [name for name in own_attributes(m) if _may_hold_state(vars(m)[name])])
            for m in modules
            if not is_builtin(m) or torch_private.hooks(m)
        ]
        self.stateless = _refs(m for m in modules if is_builtin(m) and not torch_private.hooks(m))
        self.sharded = any(map(_is_sharded, modules))
        self.compiled = any(isinstance(m, torch_private.ScriptModule) or torch_private.is_compiled(m) for m in modules)
        self.lazy = any(isinstance(m, LazyModuleMixin) and m.has_uninitialized_params() for m in modules)
        self._hooked: list[weakref.ref[Module]] = []
        self._hook_count, self._hook_ids = -1, list[int]()
        self.has_users_hooks = False  # that may have a side effect, as of the latest `hooked_modules`

    def hooked_modules(self, fresh: bool = False) -> list[weakref.ref[Module]]:
        if (count := torch_private.users_hook_count()) != self._hook_count or fresh:
            hooked = list(filter(torch_private.has_hooks, alive(self.modules)))
            hooks = [hook for module in (None, *hooked) for hook in torch_private.hooks(module)]
            if (ids := [id(getattr(hook, "__code__", hook)) for hook in hooks]) != self._hook_ids:
                self.has_users_hooks = not all(is_defining(hook) or forecast.is_pure_hook(hook) for hook in hooks)
            self._hooked, self._hook_count, self._hook_ids = _refs(hooked), count, ids
        return self._hooked

    def forget_hooks(self) -> None:
        """A rollback may put some back, which no counter shows."""
        self._hook_count = -1

    def parameters(self) -> list[Tensor]:
        """The weights that learn."""
        return list(filter(_IS_LEAF, filter(_LEARNS, self.weights())))

    def weights(self) -> list[Tensor]:
        tables = map(torch_private.own_parameters, alive(self.weighted))
        return [weight for table in tables for weight in table.values() if weight is not None]


indexes: WeakIdDict[ModuleIndex] = WeakIdDict()


def index_of(model: Module, fresh: bool = False) -> ModuleIndex:
    """The model's index. A model seldom changes, and a second run may not change what a stale index has missed."""
    index = indexes.get(model)
    if index is None or fresh:
        index = indexes.put(model, ModuleIndex(list(model.modules()), index.history if index else None))
    return index


def alive(refs: list[weakref.ref[Module]]) -> list[Module]:
    found: list[Any] = list(map(_DEREFERENCE, refs))  # this runs several times in every step
    return [module for module in found if module is not None] if None in found else found


def is_builtin(module: Module) -> bool:
    return type(module).__module__.startswith(torch_private.HOMES_OF_MODULES)


def is_ours(hook: Any) -> bool:
    return home_of(hook).startswith("cudnn_guard.")


def is_defining(hook: Any) -> bool:
    return home_of(hook).startswith(_DEFINING_HOOKS)


def home_of(hook: Any) -> str:
    return str(getattr(hook.func if isinstance(hook, partial) else hook, "__module__", ""))


def is_trivial(module: Module) -> bool:
    """One of torch's own activations, losses and the like."""
    return torch_private.is_bare(module) and is_builtin(module)


def own_attributes(module: Module) -> list[str]:
    return [name for name in vars(module) if name not in torch_private.MODULE_INTERNALS]


def training_norms(module: Module) -> list[Module]:
    return [layer for layer in module.modules() if isinstance(layer, torch_private.BatchNorm) and layer.training]


def unwrapped(model: Module) -> Module:
    """The model inside torch.compile, DDP and DataParallel."""
    model = torch_private.uncompiled(model)
    inner = getattr(model, "module", None) if "Parallel" in type(model).__name__ else None
    return unwrapped(inner) if isinstance(inner, Module) else model


def _may_hold_state(value: Any) -> bool:
    return isinstance(value, _MAY_HOLD_STATE) and not (isinstance(value, tuple) and trees.is_constant(value))


def _refs(modules: Iterable[Module]) -> list[weakref.ref[Module]]:
    return [weakref.ref(module) for module in modules]


def is_plain_norm(module: Module) -> bool:
    return isinstance(module, torch_private.Norm) and len(torch_private.own_buffers(module)) == 3


def _is_sharded(module: Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrappers = tuple(getattr(fsdp, name) for name in ("FullyShardedDataParallel", "FSDPModule") if hasattr(fsdp, name))
    parameters = torch_private.own_parameters(module).values()
    wrappers += (torch.nn.parallel.DistributedDataParallel,)  # inside a model, where the guard does not see it
    return isinstance(module, wrappers) or any(type(parameter).__name__ == "DTensor" for parameter in parameters)
