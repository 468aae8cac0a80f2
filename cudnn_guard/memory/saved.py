"""The tensors that a pass saves for backward, in the care of the guard's own hooks."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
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

    saved: weakref.ref[SavedStorage]
    data: UntypedStorage
    done: torch.cuda.Event
    stream: torch.cuda.Stream  # the owner's


_copies: dict[int, _Copy] = {}


def end_abandoned_copies() -> None:
    """Free the memory of those whose tensors have ended meanwhile."""
    for key, copy in list(_copies.items()):
        if copy.saved() is None:
            copy.stream.wait_event(copy.done)
            _copies.pop(key, None)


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


class SavedTensor:
    """What autograd holds in the place of a tensor whose storage may leave the device."""

    __slots__ = ("_index", "_storage", "_value")

    def __init__(self, tensor: Tensor, value: Value) -> None:
        self._value, self._storage, self._index = value, value.saved, len(value.saved.views)
        value.saved.views.append(KeptTensor(tensor, may_hold_it=False))

    def get(self) -> Tensor:
        saved = self._storage
        if saved.views:
            saved.owner.note_read(saved)
            return saved.views[self._index].get()  # type: ignore[no-any-return]
        return self._value.view(saved.layouts[self._index])


class SavedStorage:
    """Where a saved value is: on the device, on the host, in both places, or only in its recipe.

    It leaves the device only once the program has let go of it. So no write can follow, seen or unseen.
    """

    host: Tensor | None = None
    original: Original | None = None  # once it has been dropped
    in_flight: torch.cuda.Event | None = None
    is_waiting = True  # whether backward has yet to have it brought back
    layouts: Sequence[Layout] = ()  # of its views, once it has left
    unread = absent = 0  # its parts of the owner's figures

    def __init__(self, owner: SavedTensors, place: float) -> None:
        self.owner, self.place = owner, place
        self.views: list[KeptTensor] = []  # until it first leaves


class SavedTensors:
    """Those of one pass, on one device and one stream.

    A copy to the host starts at once, but the device's memory is let go as late as the limits allow. In backward,
    the copies come back as early as they allow.
    """

    has_replayed = False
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
        self._copied: deque[weakref.ref[Value]] = deque()  # in both places, the one that is needed last first
        self._away: list[weakref.ref[Value]] = []  # on the host only
        self._unchecked: list[Replay] = []
        self._checked_after: int | None = None  # the backward pass

    def is_free(self, value: Value) -> bool:
        """Whether nothing but autograd uses its memory, so that giving it up would free that."""
        return value.data is not None and torch_private.tensors_on(value.data) <= len(value.saved.views)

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
        if not self._copy_out(value):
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
        self.unread, self.absent = self.unread - saved.unread, self.absent - saved.absent
        saved.unread = saved.absent = 0
        if _copies:
            end_abandoned_copies()
        while self._away:
            with self.lock:
                ref = self._away.pop()
                if (value := ref()) is not None and value.data is None and not self._fetch_ahead(value):
                    self._away.append(ref)
                    return
                self._copied.appendleft(ref)

    def use(self, value: Value) -> None:
        """Have it on the device, ready for the current stream."""
        saved, stream = value.saved, self._stream
        is_own_stream = stream is None or torch_private.raw_stream(self.device.index) == stream.cuda_stream
        with self.lock:
            if value.data is None:
                with contextlib.nullcontext() if is_own_stream else torch.cuda.stream(stream):
                    self._restore(value)
            saved.is_waiting = False
            self.note_read(saved)
            self._wait(value)
        if stream is not None and not is_own_stream and value.data is not None:
            current = torch.cuda.current_stream(self.device)
            current.wait_stream(stream)
            _bytes_of(value.data).record_stream(current)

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
        if self.unread >= self._refused_at or not torch_private.in_backward():
            return False
        if (room := self._try_to_allocate(value.nbytes)) is None:
            self._refused_at = self.unread - value.nbytes
            return False
        value.data, self.absent, saved.absent = room, self.absent - saved.absent, 0
        self._copy(value, outwards=False)
        return True

    def _try_to_allocate(self, nbytes: int) -> UntypedStorage | None:
        if self._stream is None:
            return None
        with (
            contextlib.suppress(torch.cuda.OutOfMemoryError),
            torch_private.unobserved(),  # no watch makes room
            fallback.using(fallback.Mode.GPU_ONLY),
            torch.cuda.stream(self._stream),
        ):
            room = torch.empty(nbytes, dtype=torch.uint8, device=self.device).untyped_storage()
            return None if fallback.holds(room) else room
        return None

    def _copy_out(self, value: Value) -> bool:
        saved = value.saved
        saved.host = None if self._host_limit == 0 else pinned.take(value.nbytes, self.device, self._host_limit, saved)
        self._copy(value, outwards=True)
        return saved.host is not None

    def _copy(self, value: Value, outwards: bool) -> None:
        saved = value.saved
        if saved.host is None or value.data is None:
            return
        side = self._side
        if side and self._stream:
            side.wait_stream(self._stream)
        with torch_private.unobserved(), torch.cuda.stream(side) if side else contextlib.nullcontext():
            here = _bytes_of(value.data)
            target, source = (saved.host, here) if outwards else (here, saved.host)
            target.copy_(source, non_blocking=True)
        if side and self._stream:
            end_abandoned_copies()
            saved.in_flight = side.record_event()
            _copies[id(saved)] = _Copy(weakref.ref(saved), value.data, saved.in_flight, self._stream)

    def _wait(self, value: Value) -> None:
        saved = value.saved
        if saved.in_flight is not None and self._stream is not None:
            with self.meter.on_host():
                self._stream.wait_event(saved.in_flight)
            saved.in_flight = None
            _copies.pop(id(saved), None)

    def _release(self, value: Value, gain: int) -> None:
        """Our stream waits for the copy. If the memory came from another stream, the allocator waits for ours."""
        if value.saved.in_flight is not None and self._stream is not None and value.data is not None:
            self._wait(value)
            with torch_private.unobserved():
                _bytes_of(value.data).record_stream(self._stream)
        saved = value.saved
        saved.layouts = saved.layouts or [replay.layout_of(each.tensor) for each in saved.views]
        saved.views, saved.absent, value.data = [], gain, None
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
