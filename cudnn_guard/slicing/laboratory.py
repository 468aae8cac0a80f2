"""The conditions under which the probe runs a module: no chance, no other ranks, no bad index, and no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cudnn_guard import torch_private
from cudnn_guard.recovery import ranks, trees
from cudnn_guard.recovery.fault import Refusal
from cudnn_guard.torch_private import AtenOp

_MASKS = ("bernoulli", "bernoulli_")
_NOISE = ("normal", "normal_", "uniform", "uniform_", "exponential_", "rand", "rand_like", "randn", "randn_like")
_RATES = ("dropout", "dropout_p", "p")
_ALONG_A_DIM = ("index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy")
_REJECT_NAN = ("binary_cross_entropy", "multinomial", *_MASKS, *torch_private.ASSERTIONS)
_OPEN_GATE = 0.125


class Unsliceable(Exception):
    """No guess at the batch dimension can help. The module runs whole, and its children get their turn."""


class Laboratory(torch_private.DispatchMode):
    """A wrong guess at the batch dimension must end in an exception, not in an assertion that kills the context."""

    def __init__(self) -> None:
        super().__init__()
        self.saw_chance = False
        self.poisoned = False  # the inputs hold NaNs
        self.writable: set[int] = set()  # the storages that are new, or that will be restored

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if written := torch_private.written_arguments(op):
            named = _by_name(op, args, kwargs)
            if not storages([named.get(name) for name in written]) <= self.writable:
                raise Unsliceable("it writes to a tensor that outlives the call")
        result = self._run(op, args, kwargs)
        given = set() if "lift" in torch_private.op_name(op) else storages((*args, *kwargs.values()))
        self.writable |= storages(result) - given
        return result

    def _run(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        namespace, _, name = torch_private.op_name(op).partition("::")
        if "c10d" in namespace and ranks.has_peers():
            raise Refusal("the model's forward holds collectives, so it cannot run in slices on one rank alone")
        if kwargs.get("generator") is not None or (name == "embedding" and args[3:4] == (True,)):
            raise Unsliceable("it has a random generator of its own, or scales gradients by frequency")
        if self.poisoned and name in _REJECT_NAN:
            raise ValueError(f"{name} does not take NaN")
        for index, size in _lookups(name, args):
            if index.numel() and index.dtype != torch.bool and not -size <= index.min() <= index.max() < size:
                raise IndexError(f"{name} would be out of range")
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        if name in _MASKS or name in _NOISE:
            self.saw_chance = True
            return op(*args, **kwargs).fill_(1 if name in _MASKS else 0.5)
        named = _by_name(op, args, kwargs)
        rates = [rate for rate in _RATES if rate in torch_private.argument_names(op)]
        self.saw_chance |= not rates or (named.get("train") is not False and any(named.get(rate) for rate in rates))
        return op(**{**named, **dict.fromkeys(rates, 0.0)})


@contextlib.contextmanager
def prepared(module: Module) -> Iterator[None]:
    """Batch norm uses its running statistics. A gate that is still zero is opened, to show what lies behind it."""
    with contextlib.ExitStack() as stack:
        for norm in training_norms(module):
            norm.training = False
            stack.callback(setattr, norm, "training", True)
        learning = [p.data for p in module.parameters() if p.requires_grad] if torch.is_grad_enabled() else []
        learning = [weight for weight in learning if type(weight) is Tensor and weight.is_floating_point()]
        used = torch.stack([weight.any().to(learning[0].device) for weight in learning]).tolist() if learning else []
        for weight in (weight for weight, is_used in zip(learning, used, strict=True) if not is_used):
            stack.callback(weight.zero_)
            weight.fill_(_OPEN_GATE)
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.enter_context(torch_private.eager_stance())
        yield


def storages(value: Any) -> set[int]:
    tensors = (t for t in trees.tensors(value) if type(t) in (Tensor, Parameter) and t.layout == torch.strided)
    return {tensor.untyped_storage().data_ptr() for tensor in tensors} - {0}


def training_norms(module: Module) -> list[Module]:
    return [layer for layer in module.modules() if isinstance(layer, torch_private.BatchNorm) and layer.training]


def _by_name(op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(torch_private.argument_names(op), args, strict=False)), **kwargs}


def _lookups(name: str, args: tuple[Any, ...]) -> Iterator[tuple[Tensor, int]]:
    """Each index tensor of a call, with the size that it indexes."""
    name = name.rstrip("_")
    if name in _ALONG_A_DIM and args[0].dim():
        yield args[2], args[0].shape[args[1]]
    elif name == "embedding":
        yield args[1], len(args[0])
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        yield args[1][args[1] != args[4]], args[0].shape[min(1, args[0].dim() - 1)]
    elif name in ("index", "index_put"):
        dim = 0
        for index in args[1]:
            if index is not None and index.dtype not in (torch.bool, torch.uint8):
                yield index, args[0].shape[dim]
            dim += index.dim() if index is not None and index.dtype in (torch.bool, torch.uint8) else 1
