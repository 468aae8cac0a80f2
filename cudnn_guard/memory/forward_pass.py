"""One forward pass that keeps less for backward: it drops some saved tensors and offloads others, as planned.

A pass begins with a model's call and goes on through the loss, until backward or the next model begins. Its modes and
hooks lie beneath the user's, so that it need not end where a `with` block does.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.engine.scope import Scope
from cudnn_guard.memory import overflow, planner, replay
from cudnn_guard.memory.budget import Budget, Need
from cudnn_guard.memory.planner import Candidate, Limit, Policy, Profile
from cudnn_guard.memory.rates import Rates
from cudnn_guard.memory.recorder import Recorder
from cudnn_guard.memory.replay import Value
from cudnn_guard.memory.saved import KeptTensor, SavedStorage, SavedTensor, SavedTensors, unpack
from cudnn_guard.torch_private import patches

_SLACK = 0.04  # of what is saved, so that a pass fails only a few times
_RECENT = 12  # saved tensors; the program lets go of most soon, so the others are looked at less often
_LEAD = 1.5  # saved bytes for each that is offloaded; while backward reads them, the copies come back
_MANY_OPS = 40  # fewer are not worth the risk of missing a write


class Setting(NamedTuple):
    """What a pass finds when it begins."""

    size: int  # of its input
    room: float  # the bytes that are free on the GPU
    grads: int  # the bytes that gradients will take of those
    recomputes: bool
    host_limit: fallback.Limit
    rates: Rates


class _Open(threading.local):
    """The pass that this thread is in."""

    current: ForwardPass | None = None


opened = _Open()
passes: list[weakref.ref[ForwardPass]] = []  # whose graphs live, the oldest first
_lock = threading.Lock()


class ForwardPass(SavedTensors):
    """The saved tensors of one pass, which it gives up as the policy says, and beyond that if it must.

    Its graph keeps it alive.
    """

    scope: Scope | None = None  # while it is open
    has_had_modes = False
    is_behind = False  # whether more should have left by now
    _has_hooks = False
    _has_shrunk = False
    _looked_at = 0  # the save at which it last looked everywhere
    _offloaded_at = 0  # the bytes that had been saved when the latest copy began
    _squares = 0  # of the sizes of the saved tensors
    _dearest = 0  # the bytes that were dropped at nearly the policy's price

    def __init__(
        self, device: torch.device, budget: Budget, policy: Policy, limits: list[Limit], setting: Setting
    ) -> None:
        super().__init__(device, budget.meter, limits, budget.trust, setting.host_limit)
        self.budget, self._policy, self._setting, self._watched = budget, policy, setting, budget.watched
        self.thread, self._offloads = threading.get_ident(), setting.host_limit != 0
        room = max(setting.room - setting.grads, setting.room / 4)
        self._recorder = Recorder(device, room, budget.segment_share, policy, setting.rates, self._watched)
        self._modes: list[torch_private.DispatchMode] = []
        self._sees_ops = not math.isinf(policy.offload)  # which is asked of a model that cannot be watched
        self._records = setting.recomputes and self._sees_ops and (self._watched or policy.recompute > 0)
        self._smallest = replay.SMALLEST.get(device.type, math.inf)
        self._worth_copying = planner.least_worth_copying(setting.rates)
        self._least_resident = min((each.resident for each in limits), default=math.inf)
        self._profile = Profile(setting.size)
        self._in_use: list[weakref.ref[Value]] = []  # by the program
        self._seldom: list[weakref.ref[Value]] = []  # perhaps too, but not worth a look at each save
        self._free: list[weakref.ref[Value]] = []  # but still on the device
        self._stack = contextlib.ExitStack()

    def begin(
        self,
        scope: Scope,
        watch: torch_private.DispatchMode | None,
        around: contextlib.AbstractContextManager[None] | None = None,
    ) -> None:
        end_open()
        with _lock:
            passes[:] = [*(ref for ref in passes if ref() not in (None, self)), weakref.ref(self)]
        self._stack.enter_context(patches.modes_may_end_anywhere)
        if torch_private.CAN_READ_SAVED_TENSOR_HOOKS:
            self._stack.enter_context(_giving_way_to_transforms)
        opened.current, self.scope = self, scope
        self._recorder.is_recording, self._recorder.owner = self._records, self
        self._modes = [*([self._recorder] if self._sees_ops else ()), *([watch] if watch else ())]
        if self._modes:
            self.has_had_modes = True
            self._stack.enter_context(patches.eager_stance())
        if around is not None:
            self._stack.enter_context(around)
        for mode in self._modes:  # each goes beneath the one before
            mode.insert()
        self._hooks, self._has_hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, unpack), True
        self._hooks.__enter__()

    def add_mode(self, mode: torch_private.DispatchMode) -> None:
        """For the rest of the pass."""
        self._stack.enter_context(patches.eager_stance())
        self._modes.append(mode)
        mode.insert()

    def end(self, settles: bool = True) -> None:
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
            self.is_growing = False
            self._stack.close()
            if not self.saves:  # it has no graph, but a plan may keep it to begin it again
                with _lock:
                    passes[:] = [ref for ref in passes if ref() is not self]

    def settle(self) -> None:
        """The model's part of the pass has ended, or all of it."""
        with self.lock, torch_private.unobserved():
            self.look()
        if self._watched and self.total and not self.is_growing:
            profile, recorder = self._profile, self._recorder
            profile.total, profile.ops, profile.milliseconds = self.total, recorder.count, recorder.milliseconds
            profile.typical = self._squares / self.total
            self.budget.note_profile(profile)
        self.budget.overwrites |= self._recorder.has_copied
        self.budget.has_recomputed |= self.dropped > 0

    def go_through_backward(self) -> None:
        """That pass makes a graph too, whose tensors join these. What it reads is kept, and may leave again."""
        self.settle()
        self.is_growing = self.budget.grows = True
        self._recorder.stop_recording()

    def note_back(self, value: Value) -> None:
        self._recorder.note_back(value)
        if self.is_growing:
            self._seldom.append(weakref.ref(value))

    def is_last_user(self, tensor: Tensor) -> bool:
        """Whether nothing else will read the memory of a tensor that backward has just got."""
        value = self._recorder.find(tensor.untyped_storage())
        if value is None or value.saved is None or value.saved.count != 1 or value.readers or value.data is None:
            return False
        self._wait(value)
        return torch_private.tensors_on(value.data) == len(value.saved.views) + (value.replayed is not None) + 1

    def can_relieve(self) -> bool:
        with self.lock:
            self.look()
            found = (value for ref in self._free if (value := ref()) and value.saved and value.data is not None)
            return self.has_copies() or any(self._offloads or self.can_drop(value) for value in found)

    def relieve(self, amount: int, offloading: bool) -> bool:
        """Free about so many bytes now, and have later passes do so ahead."""
        if not self._recorder.is_on_own_stream():
            return False
        with self.lock, torch_private.unobserved():
            self.look()
            if self.has_replayed and not (self._has_shrunk or any(map(self.can_drop, self._candidates()))):
                self._has_shrunk = True  # a replay needs too much at once
                self.budget.shrink_segments()
            if not self._give_up(amount + _SLACK * self.total + 1, offloading):
                return False
            self.budget.has_recomputed |= self.dropped > 0
            limit, setting = Limit(self.unread, self.unread - self.absent), self._setting
            self.limits, self._least_resident = [limit, *self.limits], min(self._least_resident, limit.resident)
            self.budget.note_need(Need(limit.saved / max(setting.size, 1), setting.room - limit.resident))
        return True

    def before_write(self, weights: list[Tensor]) -> None:
        with self.lock:
            for weight in weights:
                self._recorder.before_write(weight)

    def _pack(self, tensor: Tensor) -> KeptTensor | SavedTensor:
        self.saves += 1
        if type(tensor) is Parameter or self.scope is None:
            return KeptTensor(tensor)
        plain = tensor if type(tensor) is Tensor else torch_private.as_kernels_see(tensor)
        if type(plain) is not Tensor or not replay.is_bytes_alone(plain):
            return KeptTensor(tensor)
        with torch_private.unobserved():
            if (storage := plain.untyped_storage()).nbytes() < self._smallest:
                return KeptTensor(plain)
            if replay.is_weight(plain) or plain.device != self.device or not self._recorder.is_on_own_stream():
                return KeptTensor(plain)
            value = self._recorder.hold(storage)
            if value.saved is None:
                self.note_held(value)
            is_new, saved = not value.saved.count, SavedTensor(plain, value)
            if not is_new:
                return saved
            value.saved.place, value.saved.unread = self.saves, value.nbytes
            self._squares += value.nbytes**2
            self.total, self.unread = self.total + value.nbytes, self.unread + value.nbytes
            if self._in_use or self.unread > self._least_resident:
                self.look(everywhere=False)
        if not (self._watched or self._recorder.is_recording or self.is_growing) and self._may_stop_at(tensor):
            self._stop_early()
        return saved

    def note_held(self, value: Value) -> None:
        value.saved = SavedStorage(self, self.saves + 0.5)
        is_for_the_host = self.offloaded < self._policy.offload and value.nbytes >= self._worth_copying
        is_wanted = self._watched or is_for_the_host or value.call is not None
        (self._in_use if is_wanted else self._seldom).append(weakref.ref(value))

    def _newly_free(self, everywhere: bool) -> list[Value]:
        found, waiting = [], list[weakref.ref[Value]]()
        if everywhere:
            self._in_use, self._seldom = self._seldom + self._in_use, []
        for ref in self._in_use:
            if (value := ref()) is not None and value.saved is not None and value.data is not None:
                if not self.is_free(value):
                    (waiting if self.saves < value.saved.place + _RECENT else self._seldom).append(ref)
                elif self._may_leave(value):
                    found.append(value)
        self._in_use = waiting
        return found

    def _may_leave(self, value: Value) -> bool:
        """Not if autograd must raise its error for it, if another stream may read it, or if NumPy or a file has it."""
        assert value.data is not None
        elsewhere = self._recorder.on_other_streams
        is_elsewhere = elsewhere and torch_private.storage_address(value.data) in elsewhere
        return value.data.resizable() and not (is_elsewhere or any(map(KeptTensor.has_changed, value.saved.views)))

    def look(self, everywhere: bool = True) -> None:
        """Give up what the program has let go of, as far as the policy and the limits ask."""
        if not self._recorder.is_on_own_stream():
            return
        may_miss = self.unread - self.absent > self._least_resident
        missing = planner.must_be_absent(self.limits, self.unread) if may_miss else 0.0
        if missing > self.absent and self.has_copies() and self.scope is not None:
            self.release(missing - self.absent)
        if self.saves > self._looked_at + 4 * _RECENT and (self._watched or self._recorder.is_recording):
            everywhere, self._looked_at = True, self.saves
        for value in self._newly_free(everywhere or missing > self.absent):
            self._follow_policy(value)
        if missing > self.absent and self.scope is not None:
            self._give_up(missing - self.absent, offloading=True)
        self.is_behind = missing > self.absent
        if self._recorder.is_recording and not self._watched and self.dropped >= self._policy.recompute:
            self._recorder.stop_recording()

    def _follow_policy(self, value: Value) -> None:
        policy, price = self._policy, self._recorder.price_of(value)
        if price < math.inf and not self.can_drop(value):
            price = math.inf
        if price < math.inf and self._watched:
            self._profile.candidates.append(Candidate(self.total, value.nbytes, value.cost))
        is_dearest = policy.is_near_the_price(price)
        is_wanted = self.dropped < policy.recompute and not (is_dearest and self._dearest >= policy.dearest)
        if is_wanted and price <= policy.price and price < math.inf:
            self._dearest += (value.nbytes - value.cost.held) * is_dearest
            self.drop(value)
        elif not (self.offloaded < policy.offload and value.nbytes >= self._worth_copying and self._offload(value)):
            self._free.append(weakref.ref(value))

    def _give_up(self, amount: float, offloading: bool) -> bool:
        """What the host has already, then the cheapest to recompute, then the earliest. Returns whether any went."""
        before, goal, may_offload = self.absent, self.absent + amount, self._offloads and offloading
        self.release(amount)
        found = self._candidates() if self.absent < goal and self._free else []
        most = planner.price_of_offloading(self._setting.rates) if self._offloads else math.inf
        for value in sorted(filter(self.can_drop, found), key=self._recorder.price_of):
            if self.absent < goal and self._recorder.price_of(value) <= most:
                self.drop(value)
        for value in found:
            if self.absent < goal and value.data is not None and may_offload and self._offload(value):
                self.release(value.nbytes)
        for value in found:
            if self.absent < goal and value.data is not None and self.can_drop(value):
                self.drop(value)
        return self.absent > before

    def _offload(self, value: Value) -> bool:
        is_done, self._offloaded_at = self._offloads and self.offload(value), self.total
        if is_done and not self.budget.has_offloaded:
            self.budget.has_offloaded = True
            overflow.note(value.nbytes, self.thread, is_planned=True)
        return is_done

    def _candidates(self) -> list[Value]:
        found = [value for ref in self._free if (value := ref()) and value.saved and value.data is not None]
        leaving = {id(ref()) for ref in self._copied}
        found = list({id(value): value for value in found if id(value) not in leaving}.values())
        self._free = list(map(weakref.ref, found))
        return [value for value in found if value.saved.is_waiting and self.is_free(value)]

    def _may_stop_at(self, tensor: Tensor) -> bool:
        """Only when an operation saves its output: before it has run, the dispatcher counts on the mode."""
        budget, recorder = self.budget, self._recorder
        if not self._modes or self._modes[0] is not recorder:
            return self._may_remove_hooks()
        if budget.overwrites or budget.profile.ops < recorder.count + _MANY_OPS or (node := tensor.grad_fn) is None:
            return False
        is_output = torch_private.node_number(node) + 1 == torch_private.next_node_number()
        return is_output and not torch_private.is_tracing() and recorder in torch_private.active_modes()

    def _may_remove_hooks(self) -> bool:
        """The copies must have ended. And only a tensor with hooks, as backward reads it, has them brought back."""
        if self.is_behind or self.budget.grows or self.budget.has_large_ops:
            return False
        if self.offloaded < self._policy.offload or self.total < self._offloaded_at + _LEAD * self.offloaded:
            return False
        return torch_private.CAN_READ_SAVED_TENSOR_HOOKS and (self._latest_copy is None or self._latest_copy.query())

    def _stop_early(self) -> None:
        """The rest of the pass runs at full speed."""
        if self._recorder in self._modes:
            self._modes.remove(self._recorder)
            self._recorder.remove()
        if self._may_remove_hooks():
            with torch_private.unobserved():
                self.release(math.inf)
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


def may_overwrite(tensor: Tensor) -> bool:
    """Whether a derivative may put its result into a tensor that it has saved."""
    alive = (each for ref in list(passes) if (each := ref()) is not None)
    return not torch_private.keeps_graph() and any(each.is_last_user(tensor) for each in alive)


def relieve(amount: int, thread: int, offloading: bool = True) -> bool:
    """Ask that thread's passes for room, the newest first: it has begun with the least."""
    return any(each.relieve(amount, offloading) for each in reversed(of_thread(thread)))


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


_giving_way_to_transforms = patches.SharedPatch(partial(patches.before_hooks_are_forbidden, _remove_open_hooks))


def _in_forked_child() -> None:
    """It cannot use CUDA, and may be a data loader's worker."""
    _lock.release()
    if opened.current is not None:
        opened.current.end(settles=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_in_forked_child)
