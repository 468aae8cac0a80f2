"""The tensors that a pass saves for backward, in the care of the guard's own hooks."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.memory import pinned, replay, verification
from cudnn_guard.memory.planner import Limit, must_be_absent
from cudnn_guard.memory.replay import Layout, Value, view_of
from cudnn_guard.memory.slowdown import Meter
from cudnn_guard.memory.verification import Original, Replay, Trust

_REUSED_SHARE = 0.7  # of what backward frees, for the copies that come back; gradients need the rest

unpack: Callable[[Any], Tensor] = methodcaller("get")


class _Copy(NamedTuple):
    """One that is under way. Its memory must stay: emptying torch's cache waits for no stream but the owner's."""

    data: UntypedStorage
    done: torch.cuda.Event
    stream: torch.cuda.Stream  # the owner's


_copies: dict[weakref.ref[SavedStorage], _Copy] = {}
_abandoned: list[weakref.ref[SavedStorage]] = []  # a callback in Python could swallow Ctrl-C


def end_abandoned_copies() -> None:
    """Free the memory of those whose tensors have ended meanwhile."""
    with contextlib.suppress(IndexError):
        while _abandoned:
            if (copy := _copies.pop(_abandoned.pop(), None)) is not None:
                copy.stream.wait_event(copy.done)


class KeptTensor:
    """What autograd holds in the place of a tensor that stays as it is."""

    __slots__ = ("_saved_at", "tensor")

    def __init__(self, tensor: Tensor, may_hold_it: bool = True) -> None:
        """An output that held itself would be a cycle through its node."""
        self.tensor = tensor if may_hold_it and tensor.grad_fn is None else tensor.detach()
        self._saved_at = torch_private.version(tensor)

    def has_changed(self) -> bool:
        return torch_private.version(self.tensor) != self._saved_at

    def get(self) -> Tensor:
        if self.has_changed():  # autograd leaves this check to whoever has set the hooks
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: it is "
                f"at version {torch_private.version(self.tensor)}; expected version {self._saved_at} instead."
            )
        return self.tensor


class View(KeptTensor):
    """A saved tensor, of which only the layout stays when its storage leaves."""

    __slots__ = ("layout",)

    layout: Layout | None


class SavedTensor:
    """What autograd holds in the place of a tensor whose storage may leave the device."""

    __slots__ = ("_storage", "_value", "_view")

    def __init__(self, tensor: Tensor, value: Value) -> None:
        self._value, self._storage, self._view = value, value.saved, View(tensor, may_hold_it=False)
        self._view.layout = None
        value.saved.views.append(self._view)
        value.saved.count += 1

    def get(self) -> Tensor:
        if (layout := self._view.layout) is not None:
            return self._value.view(layout)
        self._storage.owner.note_read(self._storage)
        return self._view.get()


class SavedStorage:
    """Where a saved value is: on the device, on the host, in both places, or only in its recipe.

    It leaves the device only once the program has let go of it. So no write can follow, seen or unseen.
    """

    host: UntypedStorage | None = None
    original: Original | None = None  # once it has been dropped
    in_flight: weakref.ref[SavedStorage] | None = None  # the key of its copy
    is_waiting = True  # whether backward has yet to have it brought back
    count = 0  # how often it has been saved
    unread = absent = 0  # its parts of the owner's figures

    def __init__(self, owner: SavedTensors, place: float) -> None:
        self.owner, self.place = owner, place
        self.views: list[View] = []  # those since it was last away


class SavedTensors:
    """Those of one pass, on one device and one stream.

    A copy to the host starts at once, but the device's memory is let go as late as the limits allow. In backward,
    the copies come back as early as they allow.
    """

    has_replayed = False
    is_growing = False  # whether backward adds to the graph, and so frees nothing
    _latest_copy: torch.cuda.Event | None = None  # its end
    _refused_at = math.inf  # the unread bytes, below which the GPU is asked for room again

    def __init__(
        self, device: torch.device, meter: Meter, limits: list[Limit], trust: Trust, host_limit: fallback.Limit
    ) -> None:
        self.device, self.meter, self.limits, self._trust, self._host_limit = device, meter, limits, trust, host_limit
        self.saves = 0  # tensors
        self.total = self.dropped = self.offloaded = 0  # bytes
        self.unread = self.absent = 0  # the bytes that backward has yet to ask for, and those of them that have left
        self.lock = threading.RLock()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._side = side_streams(device)[0] if self._stream and host_limit != 0 else None  # now, while there is room
        self._is_on_own_stream = torch_private.stream_check(device)
        self._ready: Any = self._side and torch.cuda.Event()
        self._copied: deque[weakref.ref[Value]] = deque()  # in both places, the one that is needed last first
        self._away: list[weakref.ref[Value]] = []  # on the host only
        self._unchecked: list[Replay] = []
        self._checked_after: int | None = None  # the backward pass

    def is_free(self, value: Value) -> bool:
        """Whether nothing but autograd uses its memory, so that giving it up would free that."""
        ours = len(value.saved.views) + (value.replayed is not None)
        return value.data is not None and torch_private.tensors_on(value.data) <= ours

    def can_drop(self, value: Value) -> bool:
        call, trust = value.call, self._trust
        return call is not None and bool(value.saved.views) and trust.allows(call.op, value.saved.place)

    def drop(self, value: Value) -> None:
        saved, call, gain = value.saved, value.call, value.nbytes - value.cost.held
        assert call is not None
        tensor = saved.views[0].tensor
        sums = verification.sums_of(tensor)
        saved.original = Original(call.op, saved.place, tensor.dtype, call.may_round_otherwise, sums)
        if self._trust.needs_a_copy(saved.place):
            self._copy_out(value)
        self._release(value, gain)
        self.dropped += gain

    def offload(self, value: Value) -> bool:
        """Start its copy to the host, if the limit allows."""
        if value.saved.host is None and not self._copy_out(value):
            return False
        value.call = None
        self.offloaded += value.nbytes
        self._copied.append(weakref.ref(value))
        return True

    def has_copies(self) -> bool:
        return bool(self._copied)

    def release(self, amount: float) -> int:
        """Let go of about so many bytes that the host has too."""
        freed, skipped = 0, []
        while self._copied and freed < amount:
            if (value := (ref := self._copied.popleft())()) is None:
                continue
            if not self.is_free(value):
                skipped.append(ref)
                continue
            self._release(value, value.nbytes)
            self._away.append(ref)
            freed += value.nbytes
        self._copied.extendleft(reversed(skipped))
        return freed

    def note_read(self, saved: SavedStorage) -> None:
        """Backward has asked for it, so it will soon be freed."""
        self._trust.is_read = True
        self.absent, saved.absent = self.absent - saved.absent, 0
        if self.is_growing:
            return
        self.unread, saved.unread = self.unread - saved.unread, 0
        if _abandoned:
            end_abandoned_copies()
        while self._away and self.unread < self._refused_at:
            with self.lock:
                ref = self._away.pop()
                if (value := ref()) is not None and value.data is None and not self._fetch_ahead(value):
                    self._away.append(ref)
                    return
                self._copied.appendleft(ref)

    def use(self, value: Value) -> None:
        """Have it on the device, ready for the current stream."""
        saved, stream = value.saved, self._stream
        is_own_stream = self._is_on_own_stream()
        with self.lock:
            if value.data is None:
                with contextlib.nullcontext() if is_own_stream else torch.cuda.stream(stream):
                    self._restore(value)
            if saved.is_waiting or self.is_growing:
                saved.is_waiting = self.is_growing
                self.note_back(value)
            self.note_read(saved)
            self._wait(value)
        if stream is not None and not is_own_stream and value.data is not None:
            current = torch.cuda.current_stream(self.device)
            current.wait_stream(stream)
            _bytes_of(value.data).record_stream(current)

    def note_back(self, value: Value) -> None:
        """It is on the device again."""

    def _restore(self, value: Value) -> None:
        saved = value.saved
        if value.call is not None:
            self.has_replayed = True
            try:
                replay.replay(value, self._verify)
                return
            except replay.InputIsGone:
                self._trust.failed.add(saved.original.kind)
                if saved.host is None:
                    raise RuntimeError(verification.DIFFERS) from None
                value.call = None
            finally:
                if not torch_private.in_backward():
                    self._check()
                elif self._checked_after != (task := torch_private.backward_id()):
                    self._checked_after = task
                    torch_private.after_backward(self._check)
        value.data = torch.empty(value.nbytes, dtype=torch.uint8, device=self.device).untyped_storage()
        self._copy(value, outwards=False)

    def _verify(self, value: Value) -> None:
        if (saved := value.saved) is None or (old := saved.original) is None or value.data is None:
            return
        sums = verification.sums_of(_as(value, old.dtype))
        differed = None if saved.host is None else verification.restore(value.data, saved.host)
        self._unchecked.append(Replay(old, sums, differed))

    def _check(self) -> None:
        replays, self._unchecked = self._unchecked, []
        if replays and not verification.judge(replays, self._trust):
            raise RuntimeError(verification.DIFFERS)

    def _fetch_ahead(self, value: Value) -> bool:
        saved = value.saved
        if self.absent - saved.absent < must_be_absent(self.limits, self.unread, _REUSED_SHARE) > 0:
            return False
        if not torch_private.in_backward():
            return False
        if (room := self._try_to_allocate(value.nbytes)) is None:
            self._refused_at = self.unread - value.nbytes
            return False
        value.data, self.absent, saved.absent = room, self.absent - saved.absent, 0
        self._copy(value, outwards=False)
        return True

    def _try_to_allocate(self, nbytes: int) -> UntypedStorage | None:
        if self._stream is None or not self._is_on_own_stream():
            return None
        with (
            contextlib.suppress(torch.cuda.OutOfMemoryError),
            torch_private.unobserved(),  # no watch makes room
            fallback.using(fallback.Mode.GPU_ONLY),
        ):
            room = UntypedStorage(nbytes, device=self.device)
            return None if fallback.holds(room) else room
        return None

    def _copy_out(self, value: Value) -> bool:
        saved = value.saved
        saved.host = None if self._host_limit == 0 else pinned.take(value.nbytes, self.device, self._host_limit, saved)
        self._copy(value, outwards=True)
        return saved.host is not None

    def _copy(self, value: Value, outwards: bool) -> None:
        saved, side, stream = value.saved, self._side, self._stream
        if saved.host is None or value.data is None:
            return
        target, source = (saved.host, value.data) if outwards else (value.data, saved.host)
        with torch_private.unobserved():
            if side is None or stream is None:
                target.copy_(source)
                return
            self._ready.record(stream)
            self._ready.wait(side)
            is_plain = self._is_on_own_stream() and torch.cuda.current_device() == self.device.index
            with contextlib.nullcontext() if is_plain else torch.cuda.stream(stream):
                try:
                    torch.cuda.set_stream(side)  # which is much faster than its context manager
                    target.copy_(source, non_blocking=True)
                finally:
                    torch.cuda.set_stream(stream)
        end_abandoned_copies()
        saved.in_flight = weakref.ref(saved, _abandoned.append)
        self._latest_copy = side.record_event()
        _copies[saved.in_flight] = _Copy(value.data, self._latest_copy, stream)

    def _wait(self, value: Value) -> UntypedStorage | None:
        """Have our stream wait for its copy. Returns its memory, if there was one."""
        saved = value.saved
        if saved.in_flight is None or (copy := _copies.pop(saved.in_flight, None)) is None:
            return None
        start, saved.in_flight = self.meter.mark(), None
        copy.done.wait(copy.stream)
        self.meter.add_host_time(start)
        return copy.data

    def _release(self, value: Value, gain: int) -> None:
        """If the memory came from another stream, the allocator waits for ours."""
        if (data := self._wait(value)) is not None and self._stream is not None:
            with torch_private.unobserved():
                (value.saved.views[0].tensor if value.saved.views else _bytes_of(data)).record_stream(self._stream)
        saved = value.saved
        for view in saved.views:
            view.layout = replay.layout_of(view.tensor)
            del view.tensor
        saved.views, saved.absent, value.data, value.replayed = [], gain, None, None
        self.absent += gain


def _as(value: Value, dtype: torch.dtype) -> Tensor:
    assert value.data is not None and value.replayed is not None
    return value.replayed[0] if value.replayed[0].dtype == dtype else view_of(value.data, (dtype, 0, (1,), (1,)))


def _bytes_of(data: UntypedStorage) -> Tensor:
    return view_of(data, (torch.uint8, 0, (data.nbytes(),), (1,)))


@cache
def side_streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """For copies that run beside the kernels."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)
