"""Slicing a model, or else as much of it as can be sliced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.recovery import trees
from cudnn_guard.recovery.fault import Refusal, not_exact
from cudnn_guard.recovery.inventory import is_builtin
from cudnn_guard.recovery.memory import ByOwner, put_bounded
from cudnn_guard.recovery.model_call import Arguments, ModelCall, Signature, current_modes, signature
from cudnn_guard.recovery.scope import Scope, Settings, inside_model, is_quiet
from cudnn_guard.slicing import sizing
from cudnn_guard.slicing.probe import Layout, probe
from cudnn_guard.slicing.sliced import SlicedCall

_layouts: ByOwner[dict[object, Layout | str]] = ByOwner()


@dataclass
class Slicer:
    """One try at a number of slices, which may cover several model calls."""

    count: int
    scope: Scope
    settings: Settings
    rehearse: bool = True
    only_exact: bool = False
    seen: dict[object, tuple[Module, Signature, torch.device | None]] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)
    whole: list[str] = field(default_factory=list)  # why modules ran whole
    batch: int = 0  # of the first module that was sliced
    used: int = 0  # its number of slices
    parts_only: bool = False
    can_shrink: bool = False

    def run(self, call: ModelCall, arguments: Arguments) -> Any:
        self.seen[id(call.module), call.signature] = call.module, call.signature, sizing.device_for(call.inputs())
        self._size = sizing.sizing_for(call.module, call.signature)
        return self._run(call.module, call.run, call.eager, arguments, outermost=True)

    def describe(self) -> str:
        what = "those parts of the model that allow it" if self.parts_only else "the model"
        why = f" ({self.whole[0]})" if self.parts_only and self.whole else ""
        return f"{what}{why} in {sizing.describe(self.batch, self.used)}"

    def _run(
        self, module: Module, run: Callable[..., Any], eager: Callable[..., Any], arguments: Arguments, outermost: bool
    ) -> Any:
        layout = _layout(module, eager, arguments, self.scope)
        if isinstance(layout, str):
            self.whole.append(f"{type(torch_private.uncompiled(module)).__name__} runs whole, since {layout}")
            with inside_model(is_quiet(), self._child):
                return eager(*arguments[0], **arguments[1])
        if layout.caveats and self.settings.exact_only:
            raise Refusal(not_exact("split_batch", layout.caveats[0]))
        if layout.caveats and self.only_exact:
            raise Refusal("slices would not give the output that the loss has seen")
        most = layout.most_slices(self.settings.min_batch)
        count = min(self.count, most)
        self.can_shrink |= count < most
        if count < 2:
            with inside_model(is_quiet()):
                return run(*arguments[0], **arguments[1])
        if not self.used:
            self.batch, self.used, self.parts_only = layout.batch, count, not outermost
        self.caveats += [caveat for caveat in layout.caveats if caveat not in self.caveats]
        sliced = SlicedCall(module, run, layout, count, self.scope, self._size)
        return sliced.forward(arguments, self.rehearse and torch.is_grad_enabled())

    def _child(self, module: Module, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A recomputation would not be sliced; and slicing these layers saves nothing, but may change the result.
        light = isinstance(module, torch_private.BatchNorm) or is_trivial(module)
        if light or torch_private.saves_are_hooked() or torch_private.is_tracing():
            with inside_model(is_quiet()):
                return run(*args, **kwargs)
        return self._run(module, run, partial(torch_private.call_eagerly, module), (args, kwargs), outermost=False)


def is_trivial(module: Module) -> bool:
    """One of torch's own activations, losses and the like."""
    return is_builtin(module) and torch_private.is_bare(module)


def forget_layouts(model: Module) -> None:
    """Weights change, and with them what a probe can see."""
    for module in model.modules():
        if known := _layouts.get(module):
            known.clear()


def _layout(module: Module, run: Callable[..., Any], arguments: Arguments, scope: Scope) -> Layout | str:
    known = _layouts.setdefault(module, dict)
    options = tuple(leaf if isinstance(leaf, (bool, type(None))) else type(leaf) for leaf in trees.leaves(arguments))
    modes = tuple(layer.training for layer in module.modules())
    key = (signature(trees.tensors(arguments), current_modes(module.training)), options, tuple(arguments[1]), modes)
    return known.get(key) or put_bounded(known, key, probe(module, run, arguments, scope), limit=64)
