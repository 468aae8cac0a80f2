"""A recognised error, and all that has been found out and tried since."""

from __future__ import annotations

import re
import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.errors import FaultKind, classify, final_message
from cudnn_guard.diagnosis.facts import Environment, Memory, Operation
from cudnn_guard.engine import handlers, tracebacks
from cudnn_guard.engine.plan import Plan
from cudnn_guard.engine.settings import ReportContext
from cudnn_guard.environment import health
from cudnn_guard.state import tensors
from cudnn_guard.state.effects import raisers
from cudnn_guard.state.module_index import unwrapped
from cudnn_guard.torch_private import module_calls

PlanT = TypeVar("PlanT", bound=Plan[Any])
_UNITS = ("bytes", "KiB", "MiB", "GiB")


class WrongValues(RuntimeError):
    """The error that a check makes of a fault that raised none."""


class Fault:
    """One error, on its way from the innermost level that can recover to the outermost."""

    cudnn_faults = 0  # in this process; after each, the checks trust no earlier result
    layer: str | None = None  # as in `named_modules()`
    location: str | None = None  # the same for a person: with the model's class and the layer's
    _blamed: weakref.ref[Module] | None = None  # that layer itself
    model: weakref.ref[Module] | None = None
    module: weakref.ref[Module] | None = None  # the one whose own forward raised, inside a model
    training: bool | None = None  # whether a graph was being recorded
    replayed = False
    deferred = False  # an operation has a plan left, which was too costly to try before the outer levels' plans
    unrecoverable = False
    overflowed = False  # nothing was raised, since the allocator has turned to host memory
    missing = 0  # the bytes that it took there
    health: health.Health | None = None
    memory: Memory | None = None  # what held it, if it ran short
    began: float | None = None  # for an error, unless it has struck in the recovery from another
    current: Plan[Any] | None = None  # the plan that is being tried
    cure: tuple[Fault, Plan[Any]] | None = None  # what an inner level did about it meanwhile

    def __init__(
        self, error: BaseException, kind: FaultKind, report_context: ReportContext, inputs: Sequence[Tensor]
    ) -> None:
        self.error: BaseException | None = error  # dropped at the end
        self.silent = isinstance(error, WrongValues)
        self.text = self.latest_text = f"{'RuntimeError' if self.silent else type(error).__name__}: {error}"
        self.kind = kind  # it follows the latest attempt
        Fault.cudnn_faults += kind is FaultKind.CUDNN
        self.report_context, self.settings = report_context, report_context.settings
        self.operation = Operation(
            shapes=tuple(tensors.shape(tensor) for tensor in inputs[:4]),
            dtypes=tuple(str(tensor.dtype).removeprefix("torch.") for tensor in inputs[:4]),
            device=next((tensor.device.index for tensor in inputs if tensor.is_cuda), None),
        )
        self.environment = Environment()
        self.attempts: list[Plan[Any]] = []  # that have failed, at this level or at an equal inner one
        self.wasted: defaultdict[type, float] = defaultdict(float)  # their seconds, by the kind of plan
        self.tried: list[str] = []  # the remedies that have failed
        self.reasons: list[str] = []  # why plans were refused
        self.notes: list[str] = []
        self.caveats_without_cudnn: list[str] = []
        self._read_frames(error)

    @property
    def message(self) -> str:
        return final_message(self.text).partition("\n")[0].partition(": ")[2]

    def last(self, kind: type[PlanT]) -> PlanT | None:
        """The latest failed plan of a class."""
        return next((plan for plan in reversed(self.attempts) if type(plan) is kind), None)

    def check_device(self) -> None:
        if health.is_capturing():
            self.abandon("a CUDA graph is being captured, so nothing may be run again")
            return
        self.health = health.check_device(self.operation.device)
        if not self.health.healthy:
            self.abandon("the GPU no longer runs even a small kernel, so no retry can help")
        elif self.kind is FaultKind.DEVICE:
            self.abandon("no remedy fits this error")
        elif self.kind is FaultKind.MEMORY and (reason := handlers.why_it_needs_the_error()):
            self.abandon(reason)
        elif self.settings.remedies == frozenset():
            self.abandon("no remedies are allowed")

    def abandon(self, reason: str) -> None:
        """Rule out every further attempt, at any level."""
        self.unrecoverable = True
        self.refuse(reason)

    def refuse(self, reason: str) -> None:
        if not any(reason.endswith(known) for known in self.reasons):
            self.reasons.append(reason)

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def locate(self, phase: str, model: Module | None, training: bool) -> None:
        """Fill in what no inner level knew."""
        self.operation, self.training = replace(self.operation, phase=self.operation.phase or phase), training
        if model is not None and self.model is None:
            self.blame(model, model)
        elif model is not None:
            self.find_layer_in([model])

    def find_layer_in(self, models: Iterable[Module], weight: Tensor | None = None) -> None:
        """Name the layer by its path in the model. In backward and in a second run, the stack begins below that."""
        known, culprit = (self.model(), self._blamed()) if self.model and self._blamed else (weight, weight)
        if culprit is None:
            return
        for model in map(unwrapped, models):
            if model is not known and any(each is known for each in chain(model.modules(), model.parameters())):
                self.blame(model, culprit)
                return

    def blame(self, model: Module, culprit: Module | Tensor) -> None:
        """Name the layer, which is given as itself or by its weight."""
        culprit, model = unwrapped(model) if culprit is model else culprit, unwrapped(model)
        self.model, kind = weakref.ref(model), type(model).__name__
        for name, module in model.named_modules():
            if module is culprit or any(own is culprit for own in torch_private.own_parameters(module).values()):
                self.layer, self.location = name or kind, f"{kind}.{name}, a {type(module).__name__}" if name else kind
                self._blamed = weakref.ref(module)
                return
        self.layer = self.layer or type(culprit if isinstance(culprit, Module) else model).__name__
        self.location = self.location or self.layer

    def _read_frames(self, error: BaseException) -> None:
        below = tracebacks.frames_of(error)
        paths = (frame.f_code.co_filename.replace("\\", "/") for frame in below)
        self.in_compiled_code = "TorchScript" in self.text or any(
            part in path for path in paths for part in torch_private.COMPILED_CODE_PATHS
        )
        above = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
        calls = (frame for frame in (*reversed(above), *below) if frame.f_code is module_calls.MODULE_CALL_CODE)
        if modules := [module for frame in calls if (module := frame.f_locals.get("self")) is not None]:
            self.blame(modules[0], modules[-1])
            self.module = weakref.ref(modules[-1]) if len(modules) > 1 else None
        raisers.note(error)


def recognise(error: BaseException, operation_kind: str | None = None) -> FaultKind | None:
    # A user's ValueError may quote a status. torch's own errors are RuntimeErrors, but for a few of its wrappers.
    if not isinstance(error, RuntimeError) and not type(error).__module__.startswith("torch"):
        return None
    try:
        torch_private.restore_text(error)
        return FaultKind.MEMORY if type(error).__name__ == "OutOfMemoryError" else classify(str(error), operation_kind)
    except Exception:  # a broken __str__
        return None


def requested_bytes(message: str) -> int:
    """The size of the allocation that torch's allocator has refused; 0 for any other error."""
    found = re.search(rf"(?:Tried to allocate|Requested size:) ([\d.]+) ({'|'.join(_UNITS)})", message)
    return int(float(found[1]) * 1024 ** _UNITS.index(found[2]) * 1.01) if found else 0


def drop_tensors(error: BaseException | None) -> None:
    """Free what the frames of a failed attempt hold."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        tracebacks.release_frames(error)
        error = error.__cause__ or error.__context__
        error = error if error is not None and recognise(error) else None  # an earlier one is the user's
