"""Replacing some of torch's functions and tables, most of them for a while."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.optim import Optimizer

from cudnn_guard.torch_private import (
    DispatchMode,
    active_modes,
    get_fraction,
    restack,
)
from cudnn_guard.torch_private.lookup import LOST, find, nothing


class SharedPatch:
    """A context manager for a change that threads share. The first to enter makes it, and the last to leave ends it."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._make, self._made, self._users, self._lock = make, contextlib.ExitStack(), 0, threading.RLock()
        if hasattr(os, "register_at_fork"):  # the child must not inherit the lock from a thread that it does not have
            release = self._lock.release
            os.register_at_fork(before=self._lock.acquire, after_in_parent=release, after_in_child=release)

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._made.enter_context(self._make())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._made.close()


_force_eager = SharedPatch(lambda: torch.compiler.set_stance("force_eager"))


def eager_stance() -> contextlib.AbstractContextManager[None]:
    """Run compiled functions eagerly, where torch can and any may exist."""
    is_needed = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return _force_eager if is_needed else contextlib.nullcontext()


@contextlib.contextmanager
def around_extern_kernels(context: Callable[[], contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    """Enter that around each product and convolution that Inductor's code leaves to a library."""
    table = vars(getattr(sys.modules.get("torch._inductor.select_algorithm"), "extern_kernels", nothing))
    names = ("mm", "addmm", "bmm", "baddbmm", "convolution")
    originals = {name: table[name] for name in names if name in table and not isinstance(table[name], partial)}

    def call(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with context():
            return kernel(*args, **kwargs)

    table.update({name: partial(call, kernel) for name, kernel in originals.items()})
    try:
        yield
    finally:
        table.update(originals)


@contextlib.contextmanager
def around_generated_allocations(device_type: str, wrapper: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Inductor's code calls `wrapper(allocate, shape, strides, dtype)` for each of its buffers."""
    is_expected = "torch._inductor.codecache" in sys.modules and torch.__version__ >= "2.6"
    modules = find("_inductor.codecache.PyCodeCache.modules", "making room in compiled code", ()) if is_expected else ()
    tables: list[Any] = list(map(vars, modules))
    name = f"empty_strided_{device_type}"
    originals = [(table, table[name]) for table in tables if name in table and not isinstance(table[name], partial)]
    try:
        for table, allocate in originals:
            table[name] = partial(wrapper, allocate)
        yield
    finally:
        for table, allocate in originals:
            table[name] = allocate


@contextlib.contextmanager
def before_addresses_are_taken(callback: Callable[[Any, FrameType], None]) -> Iterator[None]:
    """It gets the tensor or the storage, and the frame that asks."""

    def announced(original: Callable[[Any], int]) -> Callable[[Any], int]:
        def address(self: Any) -> int:
            callback(self, sys._getframe(1))
            return original(self)

        return address

    with contextlib.ExitStack() as stack:
        for owner, name in product((torch.Tensor, torch.UntypedStorage), ("data_ptr", "const_data_ptr")):
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, announced(getattr(owner, name))))
        yield


def intercept_memory_fraction(
    setter: Callable[[float, int], None], getter: Callable[[int], float]
) -> Callable[[float, int], None]:
    """Send `torch.cuda.set_per_process_memory_fraction` and its getter to these, for good. Returns torch's setter."""
    functions = vars(torch._C)
    original = functions["_cuda_setMemoryFraction"]

    def set_in_torch(fraction: float, device: int) -> None:
        with torch.cuda.device(device) if torch.__version__ < "2.11" else contextlib.nullcontext():
            original(fraction, device)

    functions.update(
        {"_cuda_setMemoryFraction": setter}, **({"_cuda_getMemoryFraction": getter} if get_fraction else {})
    )
    return set_in_torch


@contextlib.contextmanager
def before_hooks_are_forbidden(callback: Callable[[], None]) -> Iterator[None]:
    """`torch.func.grad` and its kin raise an error under saved-tensor hooks."""
    functions, name = vars(torch._C._autograd), "_saved_tensors_hooks_disable"
    original = functions[name]

    def forbid(*args: Any, **kwargs: Any) -> Any:
        callback()
        return original(*args, **kwargs)

    functions[name] = forbid
    try:
        yield
    finally:
        functions[name] = original


@SharedPatch
@contextlib.contextmanager
def modes_may_end_anywhere() -> Iterator[None]:
    """Leaving `inference_mode` restores the dispatcher's keys, and torch fails if a mode has ended meanwhile."""
    original = torch.inference_mode.__exit__

    def leave(self: Any, *error: Any) -> None:
        original(self, *error)
        modes, spare = active_modes(), DispatchMode()  # torch 2.4 crashes if it pops the last reference to a mode
        spare.push()
        restack(modes)

    torch.inference_mode.__exit__ = leave  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.inference_mode.__exit__ = original  # type: ignore[method-assign]


# Optimizers

_optimizers = vars(sys.modules[Optimizer.__module__])
_STEP_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
SEES_OPTIMIZERS = all(name in _optimizers for name in _STEP_HOOKS)
if not SEES_OPTIMIZERS:
    LOST["seeing optimizer steps, and so calling a step again"] = "torch.optim.optimizer._global_optimizer_pre_hooks"


class _StepHooks(ChainMap[object, Any]):
    """torch's table of hooks, followed by ours. What is registered or removed goes to torch's."""

    def values(self) -> Any:
        return [*self.maps[0].values(), *self.maps[1].values()]


def step_hook_switch(*hooks: Callable[..., None]) -> tuple[Callable[[], None], Callable[[], None]]:
    """Two functions that add and remove a hook before and one after each optimizer step.

    They exchange the tables whole, because a step in another thread may be looping over them.
    """
    own = {name: _optimizers[name] for name in _STEP_HOOKS if SEES_OPTIMIZERS}
    ours = {name: _StepHooks(table, {0: hook}) for (name, table), hook in zip(own.items(), hooks, strict=False)}
    return partial(_optimizers.update, ours), partial(_optimizers.update, own)


_GROUP = "_group_tensors_by_device_and_dtype"
_group_tensors = find(f"optim.Optimizer.{_GROUP}", "updating weights in chunks")


@contextlib.contextmanager
def regrouping_optimizer_tensors(regroup: Callable[[Any], Any]) -> Iterator[None]:
    """torch's `foreach` and fused steps loop once over groups of tensors. They get `regroup` of those."""

    def group(*args: Any, **kwargs: Any) -> Any:
        groups = _group_tensors(*args, **kwargs)
        if torch.compiler.is_compiling():
            return groups
        caller = sys._getframe(1)
        is_torchs = str(caller.f_globals.get("__name__")).startswith("torch.optim.")
        return regroup(groups) if is_torchs and caller.f_code.co_name.startswith(("_multi_", "_fused_")) else groups

    with mock.patch.object(Optimizer, _GROUP, staticmethod(group)) if _group_tensors else contextlib.nullcontext():
        yield
