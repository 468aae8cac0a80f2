"""A recognised error, on its way from the innermost place that can recover to the outermost."""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import FrameType

from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.errors import classify, final_message
from cudnn_guard.diagnosis.facts import Environment, Operation
from cudnn_guard.environment import health
from cudnn_guard.recovery import announcement, finite, trees
from cudnn_guard.recovery.scope import Scope, position

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Refusal(BaseException):
    """A remedy would be wrong here, for the reason given. It must get past the user's `except Exception`."""


class Spoilt(Refusal):
    """The failed attempt has changed what nothing can restore, so no outer place may try either."""


class Fault:
    def __init__(self, error: BaseException, kind: str, scope: Scope) -> None:
        self.error: BaseException | None = error  # dropped at the end, with the frames that it holds
        self.text = f"{type(error).__name__}: {error}"
        self.kind = kind  # "cudnn", "memory", "size" or "device"; it follows the latest attempt
        self.scope = scope
        self.operation = Operation()
        self.owner: weakref.ref[object] | None = None
        self.layer: str | None = None
        self.module: weakref.ref[Module] | None = None  # the one whose own forward raised, inside a model
        self.tried: list[str] = []
        self.exhausted: set[object] = set()  # the ways of running a whole model again that did not help
        self.reasons: list[str] = []  # why remedies were refused
        self.notes: list[str] = []
        self.replayed = False
        self.stuck = False  # the latest attempt was refused, or failed in a way that no remedy is for
        self.in_compiled_code = "TorchScript" in self.text or any(
            path in frame.f_code.co_filename.replace("\\", "/")
            for frame, _ in traceback.walk_tb(error.__traceback__)
            for path in torch_private.COMPILED_CODE_PATHS
        )
        self.attempted: announcement.Outcome | None = None  # by the attempt that is running
        self.cure: announcement.Outcome | None = None  # by an inner place, during an attempt
        self.health: health.Health | None = None
        self.hopeless = False
        self.environment = Environment()

    @classmethod
    def of(cls, error: BaseException, scope: Scope, tensors: Sequence[Tensor] = ()) -> Fault | None:
        """The fault that an error stands for; None if it is unrelated, or has been given up on already."""
        for fault in scope.pending:
            if fault.error is error:
                scope.pending.remove(fault)
                return fault
        kind = recognise(error)
        if scope.probing and kind != "cudnn":
            return None
        if kind is None or (scope.settled == id(error) and hasattr(error, "__notes__")):
            return None
        try:
            fault = cls(error, kind, scope)
            fault.describe(tensors)
            fault._find_layer(error)
            fault.check_device()
            if scope.retrying is None:  # now, because a remedy changes what holds the memory
                fault.environment = announcement.environment_for(fault)
        except Exception as problem:
            announcement.own_failure("examining an error", problem)
            return None
        # An error that was wrapped or raised anew on its way out is still the same fault.
        scope.pending[:] = [other for other in scope.pending if other.message not in fault.text]
        return fault

    @property
    def message(self) -> str:
        return final_message(self.text).partition("\n")[0].partition(": ")[2]

    def describe(self, tensors: Sequence[Tensor]) -> None:
        self.operation = Operation(
            shapes=tuple(trees.shape(tensor) for tensor in tensors[:4]),
            dtypes=tuple(str(tensor.dtype).removeprefix("torch.") for tensor in tensors[:4]),
            device=next((tensor.device.index for tensor in tensors if tensor.is_cuda), None),
        )

    def check_device(self) -> None:
        if health.is_capturing():
            self.abandon("a CUDA graph is being captured, so nothing may be run again")
            return
        self.health = health.check_device(self.operation.device)
        if not self.health.healthy:
            self.abandon("the GPU no longer runs even a small kernel, so no retry can help")
        elif self.kind == "device":
            self.abandon("no remedy fits this error")
        elif not self.scope.settings.remedies:
            self.abandon("no remedies are allowed")

    def abandon(self, reason: str) -> None:
        """Rule out every further attempt, at any place."""
        self.hopeless = True
        self.refuse(reason)

    def refuse(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)

    def escalate(self) -> BaseException:
        """The user's error, to be raised again. It is reported now, unless an outer place may still recover."""
        error, scope = self.error, self.scope
        assert error is not None
        if scope.probing:
            return error
        outer_place = position.in_model or scope.backward or any(step.obstacle is None for step in scope.steps)
        if scope.retrying is not None or (outer_place and not self.hopeless):
            scope.pending.append(self)
        else:
            self.give_up()
        return error

    def give_up(self) -> None:
        error, self.error = self.error, None
        if error is None:
            return
        for step in self.scope.steps:
            if step.obstacle and not self.hopeless:
                self.refuse(f"the function cannot be called again: {step.obstacle}")
        for scope in self.scope.lineage():
            scope.settled = id(error)
        note = announcement.announce(self, None)
        with contextlib.suppress(Exception):  # `add_note` needs Python 3.11; tools read the attribute on 3.10 too
            error.__notes__ = [*getattr(error, "__notes__", ()), note]  # type: ignore[attr-defined,unused-ignore]

    def _find_layer(self, error: BaseException) -> None:
        above = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]  # this frame would hold itself
        below = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        modules = list(_modules_in([*reversed(above), *below]))
        if modules:
            self.blame(modules[0], modules[-1])
            self.module = weakref.ref(modules[-1]) if len(modules) > 1 else None

    def locate(self, phase: str, model: Module | None) -> None:
        """Fill in what no inner place knew."""
        self.operation = replace(self.operation, phase=self.operation.phase or phase)
        if model is not None and self.owner is None:
            self.blame(model, model)

    def blame(self, model: Module, culprit: Module | Tensor) -> None:
        """Name the layer, which is given as itself or by its weight."""
        while isinstance(getattr(model, "module", None), Module) and "Parallel" in type(model).__name__:
            model = model.module  # type: ignore[assignment]
        model = torch_private.uncompiled(model)
        for name, module in model.named_modules():
            if module is culprit or any(own is culprit for own in torch_private.own_parameters(module).values()):
                self.layer = name or type(module).__name__
                break
        else:
            self.layer = self.layer or type(culprit if isinstance(culprit, Module) else model).__name__
        self.owner = weakref.ref(model)


def not_exact(remedy: str, caveat: str) -> str:
    """The reason for refusing a remedy under `exact_only`."""
    return f"exact_only rules out {remedy}: {caveat.rstrip('.')}"


def recognise(error: BaseException) -> str | None:
    # A user's ValueError may quote a status. torch's own errors are RuntimeErrors, but for a few of its wrappers.
    if not isinstance(error, RuntimeError) and not type(error).__module__.startswith("torch"):
        return None
    try:
        if type(error).__name__ == "OutOfMemoryError":
            return "memory"
        return "cudnn" if str(error) == finite.MESSAGE else classify(str(error))
    except Exception:  # a broken __str__
        return None


def settle(scope: Scope) -> None:
    """Report the faults that never reached an outer place, because the user's code caught them."""
    while scope.pending and scope.retrying is None:
        scope.pending.pop(0).give_up()


def drop_tensors(error: BaseException | None) -> None:
    """Free what the frames of a failed attempt hold, and keep the traceback."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_flags & _RESUMABLE:  # clearing would close it
                continue
            with contextlib.suppress(RuntimeError):  # still running
                frame.clear()
                frame.f_locals  # noqa: B018 - before Python 3.13 this is a copy, which reading empties
        error = error.__cause__ or error.__context__
        error = error if error is not None and recognise(error) else None  # an earlier one is the user's


def _modules_in(frames: list[FrameType]) -> Iterator[Module]:
    for frame in frames:
        if frame.f_code is torch_private.MODULE_CALL_CODE and (module := frame.f_locals.get("self")) is not None:
            yield module
