"""The check that makes a second run of the user's code safe: it stops that run ahead of its first side effect.

1. What a run has made itself, it may change. So it may what has been restored since the failed run.
2. Any other write, and any call of native code that is not known to be pure, is a side effect. The failed run has had
   it already, so the second is stopped before it has it again.
3. Beyond the point of the failure nothing has run yet, and the check ends.
4. Ahead of that point, a value may be overwritten that the run has not read, since both runs then write the same.

Micro-batches run all of the code several times. They have no such point, so only the first two rules hold for them.
"""

from __future__ import annotations

import contextlib
import linecache
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from types import FrameType, coroutine
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.state import tensors
from cudnn_guard.state.effects import calls, known, operands, raisers
from cudnn_guard.state.effects.calls import OUTSIDE, Effect
from cudnn_guard.state.effects.failure_point import FailurePoint, is_the_programs
from cudnn_guard.state.effects.known import Role
from cudnn_guard.state.effects.new_objects import NewObjects
from cudnn_guard.state.effects.operands import FROM_TENSOR, MISSING
from cudnn_guard.state.effects.path import Path, PathFollower
from cudnn_guard.state.effects.python_effects import CLOSURES, PythonEffects
from cudnn_guard.state.effects.tensor_effects import NOISE, TensorEffects
from cudnn_guard.state.errors import NewPath, Rehearsed, SideEffect
from cudnn_guard.torch_private import patches

T = TypeVar("T")


@dataclass
class Restored:
    """What has been put back before a second run: objects by their ids, and the values of tensors."""

    objects: set[int] = field(default_factory=set)
    tensors: list[Tensor] = field(default_factory=list)
    lost: set[tuple[int, Any]] = field(default_factory=set)  # but for these attributes and items, which were not kept
    gradients: set[int] = field(default_factory=set)  # storages that may be zeroed
    modules: list[Module] = field(default_factory=list)  # that the run will call
    why_not: str | None = None  # why some of it has been left alone

    def add(self, other: Restored) -> None:
        self.objects |= other.objects
        self.tensors += other.tensors
        self.lost |= other.lost
        self.why_not = self.why_not or other.why_not


class _Running(threading.local):
    """The checks that are running in one thread."""

    checks: tuple[SideEffectCheck, ...] = ()  # outermost first


_running = _Running()


class SideEffectCheck:
    """One run under these rules. It raises `SideEffect`, also if the check itself could not be made.

    Compiled code cannot be traced, so it runs eagerly. Such a run ends in `Rehearsed` where the check does, if it is
    one that has failed before. It has then been shown to be harmless, and can be made once more without the check.
    """

    is_active = False
    open_contexts = 0  # of the program's own, whose `__exit__` the failed run has called too
    progress = 0  # counted by the caller, as in the failure points
    has_ended = False  # whether the run has gone on beyond the failure

    def __init__(self, restored: Restored, failures: Sequence[FailurePoint] = (), splits_batch: bool = False) -> None:
        self._splits_batch = splits_batch
        self.path = Path()
        self._restored, self._failures, self._new = restored, failures, NewObjects()
        self._reads: set[tuple[int | None, Any]] = set()
        self._overwritten: set[tuple[int, Any]] = set()  # what it reads there is its own
        self._storages: set[int] = set()  # of the restored tensors
        self._called: set[int] = set()  # modules, which torch's own code may have read
        self._refusal: BaseException | None = None
        self._outer: tuple[SideEffectCheck, ...] = ()
        self._bottom: FrameType | None = None
        self._judge = _Judges(self)
        self._python, self._tensors = PythonEffects(self._judge, self.path), TensorEffects(self)
        self._surroundings = contextlib.ExitStack()

    def run(self, call: Callable[[], T]) -> T:
        with self._checking():
            return self._traced(call)

    async def run_async(self, awaitable: Awaitable[T]) -> T:
        """Await it under the check. Other tasks run between its steps, and are not traced."""
        with self._checking():
            result: T = await self._drive(awaitable.__await__())
            return result

    def allow(self, restored: Restored) -> None:
        self._restored.add(restored)
        self._called |= set(map(id, restored.modules))
        for module in restored.modules:
            for effect in calls.of_script(module) if isinstance(module, torch_private.SCRIPTED) else ():
                self.see_effect(effect, sys._getframe(), set())

    def advance(self) -> None:
        """Count one step of the caller's, and end the check if that is more than the failed runs have made."""
        self.progress += 1
        if self.is_active and self._is_past_failures(sys._getframe()):
            self._end()

    def is_in_compiled_code(self) -> bool:
        """Whether the run is inside compiled code, where it sees module calls that the failed run has not shown."""
        frames = takewhile(
            lambda frame: frame is not self._bottom, (f for f, _ in traceback.walk_stack(sys._getframe()))
        )
        return self._bottom is not None and any(map(torch_private.calls_compiled_code, frames))

    def release(self, what: str) -> None:
        """End the check, ahead of something that no failed run has done and that cannot be undone."""
        self.progress += 1
        self.see_effect(Effect(what), sys._getframe(), set())
        if not torch_private.in_backward() and torch_private.active_modes()[-1:] == [self._tensors]:
            self._surroundings.close()

    # What the tracer and the dispatch mode report

    def see_effect(self, effect: Effect, frame: FrameType, origin: set[str]) -> None:
        target = effect.target
        if self._splits_batch and effect.what == NOISE and target is torch.default_generator:
            self._refuse(_describe(frame, f"{NOISE}, and would draw others for a part of the batch"))
        if id(_holder_of(effect)) in self._restored.objects:
            self._restored.lost -= {(id(target), effect.key)} if operands.is_plain_key(effect.key) else set()
            return
        if not self.is_active or self._is_new(target, origin):
            return
        if target is OUTSIDE and raisers.is_at_a_failed_call(frame):
            return
        if (self._failures or _sets_a_mode(effect)) and self._overwrites(effect, frame):
            self._overwritten.add((id(target), effect.key))
            return
        if not self._is_past_failures(frame):
            self._refuse(f"{_describe(frame, effect.what)}{self._why_not()}")
        self._end()

    def see_write(self, tensor: Tensor, zeroes: bool, frame: FrameType) -> None:
        storages = tensors.storages([torch_private.as_kernels_see(tensor)])
        if not storages & self._storages:  # a rollback may have given a tensor a new one
            self._storages = tensors.storages(self._restored.tensors)
        if not storages & self._storages and not (zeroes and storages & self._restored.gradients):
            self.see_effect(Effect("changes a tensor in place", FROM_TENSOR), frame, set())

    def see_read(self, holder: Any, key: Any, frame: FrameType) -> None:
        """Note a read of an attribute or an item; with the key `MISSING`, of any item."""
        unknown, key = holder is MISSING or holder is FROM_TENSOR, key if operands.is_plain_key(key) else MISSING
        self._reads.add(read := (None if unknown else id(holder), key))
        any_item = key is MISSING and isinstance(holder, known.CONTAINERS)
        if any(lost == read or (any_item and lost[0] == id(holder)) for lost in self._restored.lost):
            self._refuse(_describe(frame, "reads a tensor that the failed run has replaced"))

    # The rules

    def _is_new(self, target: Any, origin: set[str]) -> bool:
        if target is MISSING:
            return origin == {"display"}
        if target is FROM_TENSOR or target is CLOSURES or target is OUTSIDE:
            return False
        if calls.is_array(target) and target.base is not None:  # a view, or a tensor's memory
            return calls.is_array(target.base) and self._new.holds(target.base, set())
        return self._new.holds(target, origin)

    def _overwrites(self, effect: Effect, frame: FrameType) -> bool:
        """Whether it replaces a value that is there, and that this run has not read."""
        target, key = effect.target, effect.key
        if target is MISSING or target is FROM_TENSOR or not operands.is_plain_key(key):
            return False
        if isinstance(target, Tensor):
            return bool(key == "grad" or (key == "requires_grad" and not self._called))
        if id(target) in self._called:
            return False
        if (id(target), key) in self._overwritten:
            return True
        whole = [(id(target), MISSING)] if isinstance(target, known.CONTAINERS) else []
        if not self._reads.isdisjoint([(id(target), key), (None, key), (id(target), "__dict__"), *whole]):
            return False
        if target is CLOSURES:
            return key in frame.f_locals
        found = operands.item(target, key) if whole or not isinstance(key, str) else operands.attribute(target, key)
        return found is not MISSING

    def _is_past_failures(self, frame: FrameType) -> bool:
        if not self._failures or self.open_contexts > 0:
            return False
        stack: list[FrameType] = []
        for each, _ in traceback.walk_stack(frame):
            if each is self._bottom:
                stack.reverse()
                return all(failure.lies_behind(stack, self.progress) for failure in self._failures)
            stack += [each] if is_the_programs(each) else []
        return False  # in another thread

    def _why_not(self) -> str:
        return f" ({self._restored.why_not})" if self._restored.why_not else ""

    def _refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or SideEffect(reason)
        raise self._refusal

    def fail(self, problem: Exception) -> NoReturn:
        self._refuse(f"its side effects could not be checked ({type(problem).__name__}: {problem})")

    def _end(self) -> None:
        self.has_ended = self._refusal is None
        if self._refusal is not None or self._python.met_compiled_code:
            self._refusal = self._refusal or Rehearsed()
            raise self._refusal
        self.is_active = False
        self._new.close()

    # Running

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            try:
                self._new.open()
            except NotImplementedError as problem:
                self.fail(problem)
            self.is_active = True
            self.allow(Restored(modules=self._restored.modules))
            yield
            if self._failures and self.is_active:
                self._end()
        except BaseException as error:
            # The user's code may have caught the refusal, or a library may have wrapped it.
            if self._refusal is None or self._refusal is error or isinstance(error, (KeyboardInterrupt, SystemExit)):
                raise
        finally:
            self.is_active, refusal, self._refusal = False, self._refusal, None
            self.path.has_compiled_code = self._python.met_compiled_code
            self._new.close()
            del self._python, self._tensors, self._judge
        if refusal is not None:
            raise type(refusal)(*refusal.args)

    def _traced(self, call: Callable[[], T]) -> T:
        self._outer, self._bottom = _running.checks, sys._getframe()
        try:
            _running.checks = (*self._outer, self)
            with self._surroundings as stack:
                stack.enter_context(patches.eager_stance())
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # or hooks would not be traced
                try:
                    stack.enter_context(self._tensors.pushed())
                    stack.enter_context(self._python.running())
                except (NotImplementedError, TypeError) as problem:
                    self.fail(problem)
                result = call()
                if self.is_active and not self._python.is_running():
                    self._refuse("its side effects could not be checked, since another tool has taken over tracing")
                return result
        finally:
            _running.checks, self._bottom = self._outer, None

    @coroutine
    def _drive(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        resume, value = steps.send, None
        while True:
            try:
                request = self._traced(lambda: resume(value)) if self.is_active else resume(value)  # noqa: B023
            except StopIteration as end:
                return end.value
            try:
                resume, value = steps.send, (yield request)
            except BaseException as error:
                resume, value = steps.throw, error


class _Judges:
    """The checks of one thread. Only the innermost one's tracer runs, and reports to all."""

    def __init__(self, innermost: SideEffectCheck) -> None:
        self._innermost = innermost

    def _active(self) -> Iterable[SideEffectCheck]:
        return [check for check in (self._innermost, *self._innermost._outer) if check.is_active]

    @property
    def is_active(self) -> bool:
        return self._innermost.is_active or bool(self._active())

    @property
    def wants_reads(self) -> bool:
        return any(check._failures or check._restored.lost for check in self._active())

    @property
    def open_contexts(self) -> int:
        return self._innermost.open_contexts

    @open_contexts.setter
    def open_contexts(self, count: int) -> None:
        self._innermost.open_contexts = count

    def see_effect(self, effect: Effect, frame: FrameType, origin: set[str]) -> None:
        for check in self._active():
            check.see_effect(effect, frame, origin)

    def see_read(self, holder: Any, key: Any, frame: FrameType) -> None:
        for check in self._active():
            check.see_read(holder, key, frame)

    def see_display(self, value: Any) -> None:
        for check in self._active():
            check._new.holds(value, {"display"})

    def see_own_failure(self, problem: Exception) -> None:
        self._innermost.fail(problem)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Pause all checks, around code that has a check of its own or is known to be harmless."""
    checks, trace, profile = _running.checks, sys.gettrace(), sys.getprofile()
    active = [check for check in checks if check.is_active]
    try:
        _running.checks = ()
        for check in active:
            check.is_active = False
        if active:
            sys.settrace(None)
            sys.setprofile(None)
        yield
    finally:
        _running.checks = checks
        for check in active:
            check.is_active = True
        if active:
            sys.setprofile(profile)
            sys.settrace(trace)


def can_follow() -> bool:
    """Whether a call may just keep to a path. Inside a check it may not, since that has to see everything."""
    return not any(check.is_active for check in _running.checks)


def follow(path: Path, call: Callable[[], T]) -> T:
    """Make a call that has to keep to a path which checked runs have taken. It raises `NewPath` where it would not."""
    if path.has_compiled_code:
        return call()
    follower = PathFollower(path)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(follower.running())
        except NotImplementedError:
            raise NewPath from None
        result = call()
    if follower.has_left:  # the user's code has caught the error
        raise NewPath
    return result


def _holder_of(effect: Effect) -> Any:
    """A module keeps its weights, its buffers and its children in tables of their own."""
    target, key = effect.target, effect.key
    tables = torch_private.member_tables(target) if isinstance(target, Module) and isinstance(key, str) else ()
    return next((table for table in tables if key in table), target)


def _sets_a_mode(effect: Effect) -> bool:
    """Whether it sets a module's mode or clears a gradient, which each micro-batch may do anew."""
    return isinstance(effect.target, (Module, Tensor)) and effect.key in known.MODES


def _describe(frame: FrameType, what: str) -> str:
    """Names the innermost line of the program's own code, or else of a package's."""
    frames = [each for each, _ in traceback.walk_stack(frame) if is_the_programs(each)]
    traced = [each for each in frames if each.f_trace is not None and known.role_of(each) is not Role.STANDARD]
    chosen = (
        next((each for each in traced if known.role_of(each) is Role.OWN), None) or (traced or frames or [frame])[0]
    )
    path, line = chosen.f_code.co_filename, chosen.f_lineno
    source = linecache.getline(path, line).strip()
    return f"a second run would repeat {path}:{line}{f' (`{source[:120]}`)' if source else ''}, which {what}"
