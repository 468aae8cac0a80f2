"""Making room when an operation finds none, and trying that operation again. No code of the user's runs twice."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine.fault import drop_tensors, recognise
from cudnn_guard.engine.settings import Settings
from cudnn_guard.engine.target import Target
from cudnn_guard.levels import warmup
from cudnn_guard.levels.module import ModelTarget
from cudnn_guard.memory import forward_pass, overflow, workspace
from cudnn_guard.memory.budget import Budget
from cudnn_guard.state import device_memory, tensors, trees
from cudnn_guard.state.flat_copy import FlatCopy, flat_copies
from cudnn_guard.state.rng import RandomState
from cudnn_guard.torch_private import AtenOp

_MAX_GROWTHS = 4  # for one operation
_UNITS = ("bytes", "KiB", "MiB", "GiB")
_NEW_ZEROS = torch_private.aten("new_zeros")


def is_possible(target: Target | None) -> bool:
    """Dynamo never again compiles a function that it has met under a dispatch mode.

    So a model that is known to hold compiled code is not watched, and any other runs its compiled functions eagerly.
    """
    if not torch_private.CAN_PUSH_MODES:
        return False
    if isinstance(target, ModelTarget) and hasattr(torch.compiler, "set_stance"):
        call = target.call
        return not (call.index.compiled or warmup.of(call).compiles or isinstance(call.module, GraphModule))
    return not torch_private.compiled_frames()


def requested_bytes(message: str) -> int:
    found = re.search(rf"Tried to allocate ([\d.]+) ({'|'.join(_UNITS)})", message)
    return int(float(found[1]) * 1024 ** _UNITS.index(found[2]) * 1.01) if found else 0


class Watch(torch_private.DispatchMode):
    """A dispatch mode that answers a lack of memory. With `grow`, host memory is its last resort."""

    def __init__(self, budget: Budget, settings: Settings, grow: Callable[[int], bool] | None = None) -> None:
        super().__init__()
        self._budget, self._grow, self._thread = budget, grow, threading.get_ident()
        self._reserve = workspace.Reserve()
        self._may_chunk = settings.allows("split_batch") or grow is not None
        self._zeros: int | None = None  # the storage that the latest operation has made, if it holds only zeros

    @contextlib.contextmanager
    def watching(self, on: bool = True, reserve_on: torch.device | None = None) -> Iterator[None]:
        if not on:
            yield
            return
        try:
            self._reserve = workspace.Reserve(reserve_on if self._grow else None)
            with torch_private.eager_stance(), self.pushed():
                yield
        finally:
            self._reserve = workspace.Reserve()

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        zeros, self._zeros = self._zeros, None
        if zeros and args and type(args[0]) is Tensor and zeros in tensors.storages([args[0]]):
            op = torch_private.in_place_without_a_mode(op) or op
        undo = _undo(op, args, kwargs)
        if undo is None:
            return op(*args, **kwargs)
        if op in workspace.COMPOSITES and args[0].is_cuda:
            with self.pushed():
                if (result := torch_private.decompose(op, args, kwargs)) is not NotImplemented:
                    return result
        run: Callable[[], Any] = partial(op, *args, **kwargs)
        whole = run
        if (convolution := workspace.Convolution.of(op, args, self._reserve)) and self._needs_chunks(convolution):
            run = convolution.in_chunks
        elif overflow.pools and self._may_chunk and workspace.multiplies_rows_on_the_host(op, args):
            self._budget.chunked.add(op)
            run = partial(workspace.product_in_chunks, op, args, kwargs, self._reserve)
        result, start = self._persist(run, undo)
        if op is _NEW_ZEROS and tensors.is_plain(result):
            self._zeros = torch_private.storage_id(result)
        if run is not whole:
            self._reserve.take()
        if overflow.pools and not getattr(op, "is_view", False):
            self._note_overflow(trees.tensors((args, kwargs)), trees.tensors(result), start)
        return result

    def _persist(self, run: Callable[[], Any], undo: Callable[[], object]) -> tuple[Any, Any]:
        """The result, and the meter's mark from just before the attempt that gave it."""
        growths, flushed = 0, False
        while True:
            try:
                start = self._budget.meter.mark() if overflow.pools else None
                return run(), start
            except RuntimeError as error:
                if recognise(error) is not FaultKind.MEMORY:
                    raise
                drop_tensors(error)
                size = requested_bytes(str(error))
                if not size and not flushed:  # a library that allocates by itself
                    flushed = True
                elif not forward_pass.relieve(size, self._thread):
                    growths += 1
                    with self._budget.meter.setting_up():
                        if not (self._grow and growths <= _MAX_GROWTHS and self._grow(size)):
                            raise
                    self._budget.ran_short = True
                if not size:
                    device_memory.release(collect=False)
            undo()

    def _note_overflow(self, inputs: list[Tensor], outputs: list[Tensor], start: Any) -> None:
        given = tensors.storages(inputs)
        landed = [t for t in outputs if overflow.holds(t) and torch_private.storage_id(t) not in given]
        if landed or any(map(overflow.holds, inputs)):
            self._budget.uses_pool = True
            self._budget.meter.add_host_time(start)
        if landed and self._budget.watched and self._budget.is_eager:
            forward_pass.relieve(sum(tensor.nbytes for tensor in landed), self._thread)

    def _needs_chunks(self, convolution: workspace.Convolution) -> bool:
        """Otherwise there is now room for its workspace, if that can be had."""
        chunked = self._budget.chunked
        if self._may_chunk and overflow.pools and convolution.reads_host_memory():
            chunked.add(convolution.key)
        if convolution.key in chunked or not self._budget.watched:
            return convolution.key in chunked
        prefers_chunks, flushed = self._may_chunk and convolution.is_large(), False
        while not _fits([convolution.result, convolution.workspace], convolution.device):
            if overflow.pools and not flushed:  # the allocator turns to the pool before it flushes its cache
                flushed = True
                torch.cuda.empty_cache()
            elif not forward_pass.relieve(convolution.result, self._thread, offloading=not prefers_chunks):
                chunked.update([convolution.key] if self._may_chunk else ())
                break
        return convolution.key in chunked


def _fits(sizes: list[int], device: torch.device) -> bool:
    try:
        with torch_private.unobserved():
            return not any(map(overflow.holds, [torch.empty(n, dtype=torch.uint8, device=device) for n in sizes if n]))
    except torch.cuda.OutOfMemoryError:
        return False


def _undo(op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], object] | None:
    """What takes back a failed operation; None if nothing can. One that writes to a single tensor allocates first."""
    if not hasattr(op, "tags") or len(torch_private.written_tensors(op, args, kwargs)) > 1:
        return None
    if torch.Tag.nondeterministic_seeded in op.tags:
        generator = kwargs.get("generator")
        state = generator and generator.get_state()
        return (lambda: generator.set_state(state)) if generator else RandomState.capture(python=False).restore
    name = torch_private.op_name(op)
    if "batch_norm" in name and "backward" not in name:  # its schema hides that it writes
        named = torch_private.by_name(op, args, kwargs)
        copies = flat_copies(each for key in ("running_mean", "running_var") if (each := named.get(key)) is not None)
        return lambda: list(map(FlatCopy.restore, copies))
    return tuple
