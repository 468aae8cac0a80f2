"""One forward pass that keeps less for backward: it drops its earliest saved tensors, and offloads the next ones.

A pass begins with a model's call and goes on through the loss, until backward or the next model begins. Its modes and
hooks lie beneath the user's, so that it need not end where a `with` block does.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.engine.scope import Scope
from cudnn_guard.memory import overflow, replay
from cudnn_guard.memory.budget import Amounts, Budget
from cudnn_guard.memory.replay import Recorder, Value
from cudnn_guard.memory.saved import KeptTensor, SavedTensor, SavedTensors, unpack

_SLACK = 0.02  # of what is saved, so that a pass fails only a few times
_MANY_OPS = 200  # fewer are not worth the risk of missing a write


class _Open(threading.local):
    """The pass that this thread is in."""

    current: ForwardPass | None = None


opened = _Open()
passes: list[weakref.ref[ForwardPass]] = []  # whose graphs live, the oldest first
_lock = threading.Lock()
_patches = contextlib.ExitStack()
_open_count = 0


class ForwardPass(SavedTensors):
    """The saved tensors of one pass, and the choice of which to give up. Its graph keeps it alive."""

    scope: Scope | None = None  # while it is open
    has_had_modes = False
    _has_hooks = False
    _has_shrunk = False

    def __init__(
        self, device: torch.device, budget: Budget, ahead: Amounts, room: float, records: bool, limit: fallback.Limit
    ) -> None:
        super().__init__(device, budget.meter, budget.way.schedule, budget.trust, limit)
        self.budget, self._ahead, self._way, self._watched = budget, ahead, budget.way, budget.watched
        self._is_largest, self.thread, self._offloads = budget.is_at_its_largest, threading.get_ident(), limit != 0
        self._recorder = Recorder(device, room, self._way.segment_share)
        self._modes: list[torch_private.DispatchMode] = []
        self._sees_ops = not math.isinf(ahead.offload)  # which is asked of a model that cannot be watched
        self._records = records and self._sees_ops and (self._watched or ahead.recompute > 0)
        self._smallest = replay.SMALLEST.get(device.type, math.inf)
        self._in_use: list[weakref.ref[Value]] = []  # by the program
        self._free: list[weakref.ref[Value]] = []  # but still on the device
        self._stack = contextlib.ExitStack()

    def begin(self, scope: Scope, watch: torch_private.DispatchMode | None) -> None:
        global _open_count
        end_open()
        with _lock:
            passes[:] = [*(ref for ref in passes if ref() not in (None, self)), weakref.ref(self)]
            _open_count += 1
            if _open_count == 1:
                _patches.enter_context(torch_private.modes_may_end_anywhere())
                if torch_private.CAN_READ_SAVED_TENSOR_HOOKS:
                    _patches.enter_context(torch_private.before_hooks_are_forbidden(_remove_open_hooks))
        opened.current, self.scope = self, scope
        self._recorder.is_recording, self._recorder.owner = self._records, self
        self._modes = [*([self._recorder] if self._sees_ops else ()), *([watch] if watch else ())]
        if self._modes:
            self.has_had_modes = True
            self._stack.enter_context(torch_private.eager_stance())
        for mode in self._modes:  # each goes beneath the one before
            mode.insert()
        self._hooks, self._has_hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, unpack), True
        self._hooks.__enter__()

    def end(self, settles: bool = True) -> None:
        global _open_count
        if opened.current is not self:
            return
        opened.current = self.scope = None
        try:
            self._remove_hooks()
            while self._modes:
                self._modes.pop().remove()
            self._stop_recording()
            if settles:
                self.settle()
        finally:
            self._stack.close()
            with _lock:
                _open_count -= 1
                if not _open_count:
                    _patches.close()

    def settle(self) -> None:
        """The model's part of the pass has ended, or all of it."""
        with self.lock:
            self.look()
            self.release_due(everything=True)
        if self._watched and self._is_largest and self.saves:
            self.budget.total, self.budget.op_count = self.total, self._recorder.count
        self.budget.overwrites |= self._recorder.has_copied

    def can_relieve(self) -> bool:
        with self.lock:
            self.look()
            return self.has_copies() or any(
                (value := ref()) and value.saved and (self._offloads or self.can_drop(value)) for ref in self._free
            )

    def relieve(self, amount: int, offloading: bool) -> bool:
        """Free about so many bytes now, and have later passes do so ahead."""
        if not self._recorder.is_on_own_stream():
            return False
        amount += int(_SLACK * self.total) + 1
        means = [self._drop_now, *([self._offload_now] if self._offloads and offloading else ())]
        with self.lock, torch_private.unobserved():
            self.look()
            freed = self.release(amount) or any(
                each(amount) for each in means[:: -1 if self._way.offloads_first else 1]
            )
        self.budget.ran_short |= bool(freed)
        return bool(freed)

    def before_write(self, weights: list[Tensor]) -> None:
        with self.lock:
            for weight in weights:
                self._recorder.before_write(weight)

    def _pack(self, tensor: Tensor) -> KeptTensor | SavedTensor:
        self.saves += 1
        if type(tensor) is Parameter or self.scope is None:
            return KeptTensor(tensor)
        plain = torch_private.as_kernels_see(tensor)
        if type(plain) is not Tensor or not replay.is_bytes_alone(plain):
            return KeptTensor(tensor)
        with torch_private.unobserved():
            if (storage := plain.untyped_storage()).nbytes() < self._smallest:
                return KeptTensor(plain)
            if plain.device != self.device or replay.is_weight(plain) or not self._recorder.is_on_own_stream():
                return KeptTensor(plain)
            value = self._recorder.hold(storage)
            if value.saved is None:
                self.note_held(value)
            if not value.saved.views:
                value.saved.place = self.saves
            saved = SavedTensor(plain, value)
            if not self._modes or self._modes[0] is not self._recorder:  # which looks at each operation
                self.look()
            self.release_due(everything=math.isinf(self._ahead.offload))  # with no watch, nothing learns a schedule
        is_done = not (self._watched or self._recorder.is_recording) and self.offloaded >= self._ahead.offload
        if is_done and self._may_stop_at(tensor):
            self._stop_early()
        return saved

    def note_held(self, value: Value) -> None:
        self.look_after(value, self.saves + 0.5)
        self._in_use.append(weakref.ref(value))

    def _newly_free(self) -> list[weakref.ref[Value]]:
        found, waiting = [], []
        for ref in self._in_use:
            if (value := ref()) is not None and value.saved is not None and value.data is not None:
                if not self.is_free(value):
                    waiting.append(ref)
                elif self._may_leave(value):
                    found.append(ref)
        self._in_use = waiting
        return found

    def _may_leave(self, value: Value) -> bool:
        """Not if autograd must raise its error for it, if another stream may read it, or if NumPy or a file has it."""
        assert value.data is not None
        elsewhere = self._recorder.on_other_streams
        is_elsewhere = elsewhere and torch_private.storage_address(value.data) in elsewhere
        return value.data.resizable() and not (is_elsewhere or any(map(KeptTensor.has_changed, value.saved.views)))

    def look(self) -> None:
        """Give up what the program has let go of, as far as earlier passes have shown a need."""
        ahead = self._ahead
        for ref in self._newly_free() if self._in_use and self._recorder.is_on_own_stream() else ():
            value = ref()
            assert value is not None
            if self.dropped < ahead.recompute and self.can_drop(value):
                self.drop(value)
            elif not (self._offloads and self.offloaded < ahead.offload and self._offload(value)):
                self._free.append(ref)
                value.call = value.call if self._watched else None
        if self._recorder.is_recording and not self._watched and self.dropped >= ahead.recompute:
            self._recorder.stop_recording()

    def _drop_now(self, amount: int) -> int:
        before = self.dropped
        for value in self._candidates():
            if self.dropped - before < amount and self.can_drop(value):
                self.drop(value)
        self._way.amounts.recompute += self.dropped - before
        if self.dropped == before and self.has_replayed and not self._has_shrunk:  # a replay needs too much at once
            self._has_shrunk = True
            self.budget.shrink_segments()
        return self.dropped - before

    def _offload_now(self, amount: int) -> int:
        before = self.offloaded
        with self.meter.setting_up():
            for value in self._candidates():
                if self.offloaded - before >= amount or not self._offload(value):
                    break
        self._way.amounts.offload += self.offloaded - before
        return self.release(self.offloaded)

    def _offload(self, value: Value) -> bool:
        is_done = self.offload(value)
        if is_done and not self.budget.has_offloaded:
            self.budget.has_offloaded = True
            overflow.note(value.nbytes, self.thread)
        return is_done

    def _candidates(self) -> Iterator[Value]:
        found = [value for ref in self._free if (value := ref()) and value.saved and value.data is not None]
        found = [value for value in found if value.saved.host is None and value.saved.original is None]
        self._free = list(map(weakref.ref, found))
        return (value for value in found if value.saved.is_waiting and self.is_free(value))

    def _may_stop_at(self, tensor: Tensor) -> bool:
        """Only when an operation saves its output: before it has run, the dispatcher counts on the mode."""
        budget, node = self.budget, tensor.grad_fn
        if budget.overwrites or self._recorder not in self._modes or budget.op_count < self._recorder.count + _MANY_OPS:
            return False
        is_output = node is not None and torch_private.node_number(node) + 1 == torch_private.next_node_number()
        return is_output and not torch_private.is_tracing() and self._recorder in torch_private.active_modes()

    def _stop_early(self) -> None:
        """The rest of the pass runs at full speed."""
        self._modes.remove(self._recorder)
        self._recorder.remove()
        if self._ahead.offload <= 0 and torch_private.CAN_READ_SAVED_TENSOR_HOOKS:
            self._remove_hooks()

    def _stop_recording(self) -> None:
        self._recorder.stop_recording()
        self._recorder.owner = None  # or the two would form a cycle

    def _remove_hooks(self) -> None:
        if self._has_hooks:
            self._has_hooks, hooks = False, vars(self).pop("_hooks")
            if torch_private.CAN_READ_SAVED_TENSOR_HOOKS:
                torch_private.remove_saved_tensor_hooks(unpack)
            else:
                hooks.__exit__()


def end_open() -> None:
    if opened.current is not None:
        opened.current.end()


def forget_ended() -> None:
    with _lock:
        passes[:] = [ref for ref in passes if ref() is not None]


def of_thread(thread: int) -> list[ForwardPass]:
    return [each for ref in list(passes) if (each := ref()) is not None and each.thread == thread]


def relieve(amount: int, thread: int, offloading: bool = True) -> bool:
    """Ask that thread's passes for room, the oldest first."""
    return any(each.relieve(amount, offloading) for each in of_thread(thread))


def before_update(optimizer: Optimizer) -> None:
    """A graph that is still to run backward needs the weights that its recipes were recorded with."""
    end_open()
    if alive := [each for ref in list(passes) if (each := ref()) is not None and each.dropped]:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for each in alive:
            each.before_write(weights)


def _remove_open_hooks() -> None:
    if opened.current is not None:
        opened.current._remove_hooks()


def _in_forked_child() -> None:
    """It cannot use CUDA, and may be a data loader's worker."""
    _lock.release()
    if opened.current is not None:
        opened.current.end(settles=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_in_forked_child)
