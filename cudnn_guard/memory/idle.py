"""Finding the tensors of a running call that are idle, and whose address nothing can hold."""

from __future__ import annotations

import contextlib
import dis
import math
import sys
import threading
import weakref
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from cudnn_guard import torch_private
from cudnn_guard.engine.best_effort import unseen
from cudnn_guard.holders.program import locals_of
from cudnn_guard.memory.eviction import Eviction
from cudnn_guard.state import tensors
from cudnn_guard.state.weak import WeakIdDict, put_bounded
from cudnn_guard.torch_private import AtenOp, patches

_DOING = "moving idle tensors to host memory"
_MOST_RESULTS = 2048

_modes: list[IdleTensorMode] = []  # of all threads


class _Made(NamedTuple):
    """A storage that an operation of the call has computed."""

    storage: weakref.ref[UntypedStorage]
    users: list[weakref.ref[Tensor]]


class IdleTensorMode(torch_private.DispatchMode):
    """A dispatch mode that makes room for each result, at the cost of the tensors that have gone unused for longest.

    Only what ATen has computed in this call may move, so the mode has seen its whole life. It stays once its address
    has been asked for, or an extension or another stream has had it, and while native code holds it.
    """

    def __init__(self, eviction: Eviction) -> None:
        super().__init__()
        self._eviction = eviction
        self._made: dict[int, _Made] = {}  # by the storage's id, in the order of their latest uses

    @contextlib.contextmanager
    def evicting(self) -> Iterator[None]:
        with patches.eager_stance(), _seeing_addresses, self.inserted():
            try:
                _modes.append(self)
                yield
            finally:
                _modes.remove(self)

    def keep(self, storage: UntypedStorage) -> None:
        self._made.pop(id(storage), None)

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        eviction, given = self._eviction, _storages_among((*args, *kwargs.values()))
        is_foreign, computes = _kind_of(op)
        eviction.tally.ops += 1
        if is_foreign or not eviction.is_on_own_stream():
            list(map(self.keep, given))
            return op(*args, **kwargs)
        for storage in given:
            if (made := self._made.pop(id(storage), None)) is not None:
                self._made[id(storage)] = made
        if is_view := getattr(op, "is_view", False):
            result = op(*args, **kwargs)
        else:
            sizes = list(map(UntypedStorage.nbytes, given))
            key = id(op), *map(int.bit_length, sizes)
            if (expected := eviction.history.results.get(key, max(sizes, default=0))) >= eviction.smallest:
                unseen(_DOING, eviction.make_room, expected, partial(self._idle, given))
            result = op(*args, **kwargs)
        size = 0
        for tensor in _plain_among(result if isinstance(result, (tuple, list)) else (result,)):
            storage = tensor.untyped_storage()
            if (made := self._made.get(id(storage))) is not None and made.storage() is storage:
                made.users[:] = [*(ref for ref in made.users if ref() is not None), weakref.ref(tensor)]
            elif storage not in given:
                size += storage.nbytes()
                if eviction.note(storage) and computes and given:
                    self._made[id(storage)] = _Made(weakref.ref(storage), [weakref.ref(tensor)])
        if not is_view:
            put_bounded(eviction.history.results, key, size, _MOST_RESULTS)
        return result

    def _idle(self, busy: list[UntypedStorage]) -> Iterator[UntypedStorage]:
        for key, made in list(self._made.items()):
            if (storage := made.storage()) is None:
                self._made.pop(key, None)
            elif storage not in busy and _is_pythons_alone(storage, made.users):
                yield storage


@cache
def _kind_of(op: AtenOp) -> tuple[bool, bool]:
    """Whether it may hand memory to others, and whether it computes. A buffer that it only makes may be a library's."""
    name = torch_private.op_name(op)
    is_foreign = not name.startswith("aten::") or any(word in name for word in ("record_stream", "set_", "resize"))
    return is_foreign, not any(word in name for word in ("::new_", "_like"))


def _plain_among(values: Any) -> list[Tensor]:
    found = []
    for each in values:
        if isinstance(each, Tensor):
            if tensors.is_plain(each):
                found.append(each)
        elif type(each) is list and each and type(each[0]) is not int:
            found += _plain_among(each)
    return found


def _storages_among(values: Any) -> list[UntypedStorage]:
    return [each.untyped_storage() for each in _plain_among(values)]


def _is_pythons_alone(storage: UntypedStorage, users: list[weakref.ref[Tensor]]) -> bool:
    """An extension that is running, or the taker of a DLPack capsule, holds a tensor from C++. So does a view."""
    alive = {id(each): each for ref in users if (each := torch_private.revive(ref)) is not None}
    views = Counter(id(torch_private.view_base(each)) for each in alive.values())
    is_held = any(torch_private.owners(each) > 1 + views[key] for key, each in alive.items())
    return not is_held and torch_private.tensors_on(storage) == len(alive)


def _note_address(of: Tensor | UntypedStorage, caller: FrameType) -> None:
    if not str(caller.f_globals.get("__name__")).startswith("cudnn_guard."):
        with contextlib.suppress(RuntimeError), torch_private.without_overrides():  # it has no storage
            storage = of.untyped_storage() if isinstance(of, Tensor) else of
            for mode in list(_modes):
                mode.keep(storage)


_seeing_addresses = patches.SharedPatch(partial(patches.before_addresses_are_taken, _note_address))


class GeneratedCode:
    """Makes room for each buffer that Inductor's code allocates, at the cost of those that it reads last.

    Only the buffers of the function that is running may move, which none of the program's code has seen yet.
    """

    def __init__(self, eviction: Eviction) -> None:
        self._eviction, self._thread = eviction, threading.get_ident()
        self._made: WeakIdDict[bool] = WeakIdDict()  # by storage
        self._place: tuple[CodeType | None, int] = None, 0  # of the latest allocation

    def evicting(self) -> contextlib.AbstractContextManager[None]:
        return patches.around_generated_allocations(self._eviction.device.type, self._allocate)

    def _allocate(
        self, allocate: Callable[..., Tensor], shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        eviction, frame, size = self._eviction, sys._getframe(1), math.prod(shape) * dtype.itemsize
        if threading.get_ident() != self._thread:
            return allocate(shape, strides, dtype)
        if frame.f_code is not self._place[0] or frame.f_lasti <= self._place[1]:
            self._made = WeakIdDict()
        self._place = frame.f_code, frame.f_lasti
        if size < eviction.smallest or not eviction.is_on_own_stream():
            return allocate(shape, strides, dtype)
        unseen(_DOING, eviction.make_room, size, partial(self._idle, frame))
        tensor = allocate(shape, strides, dtype)
        if eviction.note(storage := tensor.untyped_storage()):
            self._made.put(storage, True)
        return tensor

    def _idle(self, frame: FrameType) -> list[UntypedStorage]:
        if any("c10d" in name for name in frame.f_code.co_names):  # a collective may be at work in a thread of its own
            return []
        (reads, calls), next_reads = _places_in(frame.f_code), dict[UntypedStorage, float]()
        for name, value in locals_of(frame).items():
            for storage in filter(self._made.get, _storages_among([value])):
                next_reads[storage] = min(next_reads.get(storage, math.inf), _next(reads[name], frame))
        idle = (each for each, place in next_reads.items() if place > _next(calls, frame))
        return sorted(idle, key=next_reads.__getitem__, reverse=True)


@lru_cache(64)
def _places_in(code: CodeType) -> tuple[dict[str, list[int]], list[int]]:
    """Those at which each variable is read, and those at which the call of a kernel ends."""
    reads, calls = defaultdict(list), []
    for each in dis.get_instructions(code):
        if each.opname == "POP_TOP":
            calls.append(each.offset)
        elif "LOAD_FAST" in each.opname:
            for name in each.argval if type(each.argval) is tuple else (each.argval,):
                reads[name].append(each.offset)
    return reads, calls


def _next(places: list[int], frame: FrameType) -> float:
    return next(iter(places[bisect_right(places, frame.f_lasti) :]), math.inf)
