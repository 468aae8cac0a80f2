"""Trying one remedy after another."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from tenacity import AttemptManager, Retrying, retry_if_exception_type, stop_after_attempt

from cudnn_guard.recovery import announcement
from cudnn_guard.recovery.announcement import Outcome
from cudnn_guard.recovery.fault import Fault, Refusal, Spoilt, drop_tensors, not_exact, recognise
from cudnn_guard.recovery.scope import Scope
from cudnn_guard.reporting.text import gist

T = TypeVar("T")

_MAX_ATTEMPTS = 64
_NEARLY_FULL = 2**30  # cuDNN allocates handles and kernels outside torch's allocator
_MAY_HIDE_MEMORY = ("CUDNN_STATUS_INTERNAL_ERROR", "CUDNN_STATUS_NOT_INITIALIZED")
_SHARE_FOR_COLLECTING = 0.2  # of the time, at most, where faults come thick and fast
_next_collection = 0.0

dispensable: WeakKeyDictionary[object, Any] = WeakKeyDictionary()  # held only to save time, and so released first


@dataclass
class Remedy(Generic[T]):
    outcome: Outcome  # if it works; `run` may still add to it
    run: Callable[[], T]
    remember: Callable[[], object] | None = None
    also_finds: bool = False  # it lets an inner place find the operation, whichever remedy that then uses


class _Failed(Exception):
    """Stands in for an attempt's error, whose frames tenacity would keep alive."""


class Attempt(Generic[T]):
    """`with attempt:` swallows a failure and reports a success."""

    def __init__(self, fault: Fault, scope: Scope, remedy: Remedy[T], manager: AttemptManager) -> None:
        self.run = remedy.run
        self.passes_on: Callable[[], bool] = lambda: False  # whether an unrelated error is the user's own
        self._fault, self._scope, self._remedy, self._manager = fault, scope, remedy, manager
        self._outer = scope.retrying

    def __enter__(self) -> None:
        self._fault.cure, self._fault.stuck, self._fault.attempted = None, False, self._remedy.outcome
        self._scope.retrying = self._fault

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        fault, scope = self._fault, self._scope
        if fault.error is None:  # declared a success earlier on
            return False
        scope.retrying = self._outer
        inner = [other for other in scope.pending if other.error is error]
        scope.pending[:] = [other for other in scope.pending if other not in inner]
        if error is None:
            self.succeed()
            return False
        if isinstance(error, Refusal):
            fault.refuse(str(error))
            fault.stuck, fault.hopeless = True, isinstance(error, Spoilt)
        elif not isinstance(error, Exception) or (recognise(error) is None and self.passes_on()):
            fault.refuse(f"the next attempt ended in {type(error).__name__}")
            fault.give_up()
            return False
        else:
            self._fail(error, inner)
        drop_tensors(error)
        self._manager.__exit__(_Failed, _Failed(), None)
        return True

    def _fail(self, error: Exception, inner: list[Fault]) -> None:
        fault, kind = self._fault, recognise(error)
        fault.tried.append(self._remedy.outcome.remedy)
        for other in inner:
            other.error = None
            for reason in other.reasons:
                fault.refuse(reason)
        if kind is None or kind == "device":
            fault.stuck = True
            fault.refuse(
                f"with {self._remedy.outcome.remedy} it failed with {gist(f'{type(error).__name__}: {error}')}"
            )
        if kind is not None:
            fault.kind = kind
        fault.check_device()

    def succeed(self) -> None:
        fault, outcome, outer = self._fault, self._remedy.outcome, self._outer
        fault.error, self._scope.retrying = None, outer
        if self._remedy.remember:
            announcement.contained("remembering a remedy", self._remedy.remember)
        if fault.cure is not None and outcome.remedy == "release_memory":
            # The attempt changed nothing itself, and let an inner place find the operation.
            fault.cure.action = f"{outcome.action} {fault.cure.action}"
            fault.cure.caveats += outcome.caveats
            outcome = fault.cure
        elif fault.cure is not None:
            outcome.action = f"{outcome.action} {fault.cure.action}"
            outcome.caveats += [caveat for caveat in fault.cure.caveats if caveat not in outcome.caveats]
        if outer is not None and outer.cure is None and outer.message == fault.message and not outcome.caveats:
            outer.cure, outer.operation, outer.layer = outcome, fault.operation, fault.layer or outer.layer
        else:
            announcement.announce(fault, outcome)


def climb(fault: Fault, scope: Scope, remedies: Iterable[Remedy[T]]) -> Iterator[Attempt[T]]:
    """Yield an attempt for each remedy that is allowed. `remedies` is lazy, and sees what the last attempt showed."""
    retrying = Retrying(
        retry=retry_if_exception_type(_Failed),
        stop=stop_after_attempt(_MAX_ATTEMPTS),
        retry_error_callback=lambda _: None,
        sleep=lambda _: None,
    )
    allowed = _allowed(fault, remedies)
    for manager, remedy in zip(retrying, allowed, strict=False):
        yield Attempt(fault, scope, remedy, manager)


def recover(fault: Fault, scope: Scope, remedies: Iterable[Remedy[T]]) -> T:
    """The result of the first remedy that works; otherwise the user's error is raised again."""
    for attempt in climb(fault, scope, remedies):
        with attempt:
            return attempt.run()
    raise fault.escalate()


def wants_memory(fault: Fault) -> bool:
    """Whether releasing memory may help. cuDNN often reports a full card under another name."""
    if "release_memory" in fault.tried:
        return False
    if fault.kind == "memory" or any(status in fault.text for status in _MAY_HIDE_MEMORY):
        return True
    return fault.scope.settings.remedies == {"release_memory"} or is_short_of_memory(fault)


def is_short_of_memory(fault: Fault) -> bool:
    return fault.kind == "memory" or any(
        gpu.memory_reserved and gpu.memory_free is not None and gpu.memory_free < _NEARLY_FULL
        for gpu in fault.environment.gpus
    )


def release_memory(fault: Fault) -> None:
    """Only a collection frees the tensors in reference cycles, but it takes too long to do before every attempt."""
    dispensable.clear()
    if "release_memory" in fault.scope.settings.remedies:
        if not fault.tried and fault.kind == "memory" and fault.scope.retrying in (None, fault):
            _collect_garbage()
        with contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()


def _collect_garbage() -> None:
    global _next_collection
    if (start := time.monotonic()) >= _next_collection:
        gc.collect()
        _next_collection = start + (time.monotonic() - start) / _SHARE_FOR_COLLECTING


def _allowed(fault: Fault, remedies: Iterable[Remedy[T]]) -> Iterator[Remedy[T]]:
    if fault.hopeless:
        return
    drop_tensors(fault.error)
    fault.stuck = False
    settings = fault.scope.settings  # of the innermost guard, which are the strictest
    try:
        for remedy in remedies:
            outcome = remedy.outcome
            if outcome.remedy not in settings.remedies and not remedy.also_finds:
                fault.refuse(f"{outcome.remedy} is not among the allowed remedies")
            elif outcome.caveats and settings.exact_only:
                fault.refuse(not_exact(outcome.remedy, outcome.caveats[0]))
            else:
                if outcome.remedy == "release_memory" or fault.kind == "memory":
                    release_memory(fault)
                yield remedy
            if fault.hopeless:
                return
    except Refusal as refusal:
        fault.refuse(str(refusal))
    except Exception as problem:
        announcement.own_failure("choosing a remedy", problem)
