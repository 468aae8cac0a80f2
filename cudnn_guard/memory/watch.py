"""Making room when an operation finds none, and trying that operation again. No code of the user's runs twice."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.allocator.fallback import Mode
from cudnn_guard.diagnosis.errors import FaultKind, may_hide_memory
from cudnn_guard.engine import scope
from cudnn_guard.engine.fault import drop_tensors, recognise, requested_bytes
from cudnn_guard.engine.target import Target
from cudnn_guard.environment import health
from cudnn_guard.levels import warmup
from cudnn_guard.levels.module import ModelTarget
from cudnn_guard.memory import forward_pass, placement, reclaim, reserve, undo, workspace
from cudnn_guard.memory.budget import Budget
from cudnn_guard.state import device_memory, tensors, trees
from cudnn_guard.torch_private import AtenOp, interception, patches

Kernel = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_NOTICEABLE = {True: device_memory.MIB, False: 0}  # bytes, on a real GPU and on a simulated one
_chunking: weakref.WeakSet[Budget] = weakref.WeakSet()
_HELPED = frozenset(map(id, (*workspace.READ_MANY_TIMES, *workspace.COMPOSITES)))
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


def for_convolution(op: AtenOp, kernel: Kernel) -> Kernel:
    """The guard's kernel of a convolution, under a watch of its own while the GPU overflows."""

    def watched(*args: Any, **kwargs: Any) -> Any:
        with MemoryPressureMode(Budget(), may_chunk=True).pushed():
            return op(*args, **kwargs)

    def choosing(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_short = _is_overflowing() and args[0].is_cuda
        if is_short and not (is_active() or torch_private.is_tracing() or health.is_capturing()):
            function = watched if _needs_a_watch(op, args) else function
        return kernel(function, args, kwargs)

    return choosing


def _needs_a_watch(op: AtenOp, args: tuple[Any, ...]) -> bool:
    """Not if it has room to spare, and kernels.py copies what it needs; nor if its pass has planned for it."""
    if (convolution := workspace.Convolution.at_most(op, args)) is None:
        return True
    is_served = not torch.is_grad_enabled() and interception.indices_are_intercepted()
    if not is_served and convolution.has_an_operand_on_the_host():
        return True
    return not ((forward_pass.passes and not reclaim.has_strays()) or _has_room(convolution, workspaces=2))


def _has_room(convolution: workspace.Convolution, workspaces: int) -> bool:
    """For its result and a chunk too, where no cached host memory could be handed out."""
    need, device = convolution.result + workspaces * convolution.workspace, convolution.device
    return not reclaim.has_strays() and reserve.has_room(need, device, fallback.on_host(device))


def _is_overflowing() -> bool:
    return fallback.library is not None and fallback.on_host() > 0


def is_chunked(op: AtenOp, args: tuple[Any, ...]) -> bool:
    """Whether it is a convolution that needs chunks, as far as that is known without a trial."""
    may_be = reclaim.is_dirty() or (_chunking and has_chunked_convolutions())
    return bool(may_be) and (convolution := workspace.Convolution.of(op, args)) is not None and _is_chunked(convolution)


def has_chunked_convolutions() -> bool:
    return any(each.chunked for each in _chunking)


def _is_chunked(convolution: workspace.Convolution) -> bool:
    """A large workspace could get host memory from torch's cache. Chunks begin by emptying that."""
    is_at_risk = reclaim.is_dirty() and not forward_pass.passes and convolution.is_large() and _is_overflowing()
    return is_at_risk or any(convolution.key in each.chunked for each in _chunking)


def is_active() -> bool:
    return any(isinstance(mode, MemoryPressureMode) for mode in torch_private.active_modes())


class MemoryPressureMode(torch_private.DispatchMode):
    """A dispatch mode that answers a lack of memory. Saved tensors give way first, and host memory comes last."""

    def __init__(self, budget: Budget, may_chunk: bool) -> None:
        super().__init__()
        self._budget, self._may_chunk, self._thread = budget, may_chunk, threading.get_ident()
        if torch_private.in_backward():
            self._thread = next((each.thread for each in scope.backward_scopes[-1:]), self._thread)
        self._sees_all = budget.needs_mode  # otherwise it is there for a few operations
        self._zeros: int | None = None  # the storage that the latest operation has made, if it holds only zeros
        self._harmless = 0 if reclaim.may_hold_operands() else fallback.on_host()  # bytes there, which no pass uses
        self._has_run_dry = False  # whether saved tensors have once had no more to give

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with patches.eager_stance(), self.inserted():
            yield

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._sees_all and id(op) not in _HELPED:
            return op(*args, **kwargs)
        zeros, self._zeros = self._zeros, None
        if zeros and args and type(args[0]) is Tensor and zeros in tensors.storages([args[0]]):
            op = torch_private.in_place_without_a_mode(op) or op
        if (take_back := undo.prepare(op, args, kwargs)) is None:
            return op(*args, **kwargs)
        run: Callable[[], Any] = partial(op, *args, **kwargs)
        room = convolution = None
        if id(op) in _HELPED:
            if op in workspace.COMPOSITES and args[0].is_cuda:
                with self.pushed():
                    if (result := torch_private.decompose(op, args, kwargs)) is not NotImplemented:
                        return result
            args = self._with_copies(op, args) if _is_overflowing() else args
            convolution = workspace.Convolution.of(op, args)
            run, room = self._way_to_run(op, args, kwargs, convolution)
        result, start = self._persist(run, take_back, convolution is not None)
        if op is _NEW_ZEROS and tensors.is_plain(result):
            self._zeros = torch_private.storage_id(result)
        if room is not None:
            room.take()
        if self._sees_all and self._may_use_the_host():
            self._note_use_of_the_host(op, (args, kwargs), result, start)
        return result

    def _way_to_run(
        self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any], convolution: workspace.Convolution | None
    ) -> tuple[Callable[[], Any], reserve.Reserve | None]:
        """How a convolution, a product or attention is to run, and the reserve if it needs that."""
        if convolution and self._needs_chunks(convolution):
            reads_the_host = convolution.reads_host_memory()
            is_managed = forward_pass.of_thread(self._thread) and not reads_the_host
            if is_managed and self._budget.watched:
                self._find_room(convolution, reserve.chunk_bytes(convolution.device), offloading=True)
            is_cramped = reads_the_host or not (is_managed or _has_room(convolution, workspaces=0))
            room = self._reserve(convolution.device) if is_cramped and fallback.library is not None else None
            return partial(convolution.in_chunks, room.run if room else None), room
        if self._may_chunk and _is_overflowing() and (place := workspace.factor_to_cut(op, args)) is not None:
            room = self._reserve(args[0].device)
            return partial(workspace.product_in_chunks, op, args, kwargs, place, room.run), room
        return partial(op, *args, **kwargs), None

    def _may_use_the_host(self) -> bool:
        return fallback.on_host() > self._harmless

    def _note_use_of_the_host(self, op: AtenOp, given: Any, result: Any, start: Any) -> None:
        if any(map(_slows_down, trees.tensors((given, result)))):
            self._budget.is_slowed = True
            self._budget.overflows |= any(map(_slows_down, _made(op, result)))
            self._budget.meter.add_host_time(start)

    def _with_copies(self, op: AtenOp, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """On the GPU, of what the operation would read many times in host memory, as far as there is room."""
        found = list(args)
        for place in workspace.read_many_times(op, args):
            if _slows_down(args[place]):
                self._budget.reads_the_host = True
            with self._budget.meter.on_host():
                found[place] = reserve.copy_on_the_gpu(args[place])
        return tuple(found)

    def _reserve(self, device: torch.device) -> reserve.Reserve:
        def make_room(size: int) -> bool:
            return forward_pass.relieve(size, self._thread) or placement.make_room(device, size)

        self._budget.has_used_the_reserve = True
        reserve.of(device).begin(make_room)
        return reserve.of(device)

    def _persist(self, run: Callable[[], Any], take_back: undo.Undo, is_convolution: bool) -> tuple[Any, Any]:
        """The result, and the meter's mark from just before the attempt that gave it."""
        mode = Mode.GPU_ONLY if self._may_relieve() else Mode.USUAL
        for_libraries = [_flush, _make_room]  # which allocate by themselves
        while True:
            try:
                start = self._budget.meter.mark() if self._may_use_the_host() else None
                with fallback.using(mode):
                    return run(), start
            except RuntimeError as error:
                lacks_workspace = is_convolution and mode is not Mode.WORKSPACES_TOO and may_hide_memory(str(error))
                if recognise(error) is not FaultKind.MEMORY and not lacks_workspace:
                    raise
                drop_tensors(error)
                size = requested_bytes(str(error))
                if not size and len(for_libraries) == 2:
                    for_libraries.pop(0)()
                elif recognise(error) is FaultKind.MEMORY and forward_pass.relieve(size, self._thread):
                    if not size:
                        _flush()
                elif mode is Mode.GPU_ONLY:
                    mode, self._has_run_dry = Mode.USUAL, True
                elif is_convolution and mode is Mode.USUAL:
                    mode = Mode.WORKSPACES_TOO
                elif size or not (for_libraries and for_libraries.pop()()):
                    raise
            take_back()

    def _may_relieve(self) -> bool:
        """Looking takes longer than most operations do, and an attempt in vain much longer still."""
        if not (self._has_run_dry or self._may_use_the_host()):
            return bool(forward_pass.passes)
        return any(each.can_relieve() for each in forward_pass.of_thread(self._thread))

    def _needs_chunks(self, convolution: workspace.Convolution) -> bool:
        """Whether the convolution must run in chunks. This may free saved tensors, to fit its workspace."""
        chunked = self._budget.chunked
        if self._may_chunk and convolution.reads_host_memory():
            return True
        if convolution.key in chunked or not self._budget.watched:
            return _is_chunked(convolution)
        need, device = convolution.result + convolution.workspace, convolution.device
        if fallback.on_host() and not forward_pass.of_thread(self._thread) and reserve.was_refused(need, device):
            return self._may_chunk
        prefers_chunks = self._may_chunk and convolution.is_large()
        if not self._find_room(convolution, convolution.workspace, offloading=not prefers_chunks):
            chunked.update([convolution.key] if self._may_chunk else ())
            _chunking.add(self._budget)
        return convolution.key in chunked

    def _find_room(self, convolution: workspace.Convolution, size: int, offloading: bool) -> bool:
        """For its result and so many bytes more, at the cost of saved tensors."""
        while not reserve.on_the_gpu([convolution.result, size], convolution.device):
            if not forward_pass.relieve(convolution.result, self._thread, offloading):
                return False
        return True


def _slows_down(tensor: Tensor) -> bool:
    """A small one may only have got a gap in a host segment."""
    return reserve.is_on_host(tensor) and tensor.untyped_storage().nbytes() >= _NOTICEABLE[tensor.is_cuda]


def _made(op: AtenOp, result: Any) -> list[Tensor]:
    return [] if torch_private.written_arguments(op) else trees.tensors(result)


def _flush() -> bool:
    device_memory.release(collect=False)
    return True


def _make_room() -> bool:
    device = device_memory.gpu_for(())
    return device is not None and fallback.library is not None and placement.make_room_for_kernels(device)
