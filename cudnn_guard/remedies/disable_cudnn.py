"""Do without cuDNN, in as small a part as can be found."""

from __future__ import annotations

import contextlib
import enum
import re
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine.fault import Fault
from cudnn_guard.engine.plan import Call, Plan
from cudnn_guard.engine.target import Target
from cudnn_guard.levels.operation import OpTarget
from cudnn_guard.ops import flags
from cudnn_guard.state.model_call import rnn_dropout_caveats
from cudnn_guard.state.module_index import index_of


class Part(enum.Enum):
    """What of a model or a step does without cuDNN."""

    attention = "with another attention backend"
    rnn = "without cuDNN for its RNNs, which get several times slower"
    module = "without cuDNN in this module's forward"
    all = "without cuDNN anywhere, which can be ten times slower"


_AT_ONCE = 0.5  # a cost below that of any other plan
_SUSPECTS = {Part.attention: re.compile(r"mha_graph|SDPA|Frontend error"), Part.rnn: re.compile(r"(?i)cudnn.rnn")}


@dataclass
class OpWithoutCudnn(Plan[OpTarget]):
    """One layer's operation, in one phase, on torch's own kernels."""

    remedy = "disable_cudnn"

    kind: str
    phase: str
    above: int = -1  # calls up to this size run as usual
    for_good: bool = field(default=False, compare=False)  # the fault raises nothing, so a try would not show it
    chunk: int | None = None  # the size of a chunk, where those kernels cannot take the whole call

    def wrap(self, call: Call, target: OpTarget) -> Call:
        op, whole = target.op, target.call.through(target.op.without_cudnn)
        if self.chunk is None:
            return whole
        return whole.through(partial(op.in_chunks_of, size=self.chunk, min_batch=target.scope.settings.min_batch))

    def suits(self, target: object) -> bool:
        if not isinstance(target, OpTarget) or (target.op.kind, target.op.phase) != (self.kind, self.phase):
            return False
        return self.above < 0 or target.op.size(target.call) > self.above

    def relaxed(self, target: OpTarget) -> Iterable[None]:
        return [] if self.for_good or (self.chunk and target.is_checkpointed) else [None]

    def replaces(self, other: Plan[OpTarget]) -> bool:
        return other.lasting  # what was found for cuDNN says nothing about other kernels


@dataclass
class WithoutCudnn(Plan[Target]):
    """A model or a step without cuDNN in one part, or in all."""

    remedy = "disable_cudnn"
    covers_backward = True

    part: Part
    module: weakref.ref[Module] | None = field(default=None, compare=False)
    for_good: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return f"running {self.part.value.partition(',')[0]}"

    @contextlib.contextmanager
    def context(self, target: Target) -> Iterator[None]:
        """Operations are intercepted, so that they keep cuDNN's types and strides."""
        imposed = [OpWithoutCudnn("rnn", "forward")] if self.part is Part.rnn else []
        intercept = bool(imposed) or not (self.part is Part.attention or _is_compiled(target))
        with target.scope.changed(*imposed, guards_all_ops=intercept), self._flags():
            yield

    def _flags(self) -> contextlib.AbstractContextManager[object]:
        if self.part is Part.module and self.module and (module := self.module()) is not None:
            return flags.off_inside(module)
        if self.part is Part.all:
            return flags.cudnn_off()
        return flags.attention_off if self.part is Part.attention else contextlib.nullcontext()

    def suits(self, target: object) -> bool:
        return not isinstance(target, OpTarget)

    def relaxed(self, target: Target) -> Iterable[None]:
        return [] if self.for_good else [None]


def plans(fault: Fault, target: Target) -> Iterator[Plan[Any]]:
    if isinstance(target, OpTarget):
        yield from _for_op(fault, target)
        return
    if fault.kind is not FaultKind.CUDNN:
        return
    caveats = list(dict.fromkeys((*rnn_dropout_caveats(target.models()), *fault.caveats_without_cudnn)))
    for part, cost in ((_suspect(fault, target), 3.0), (Part.all, 10.0)):
        if part is not None:
            action = f"{target.rerun_action} {part.value}, and will from now on."
            yield WithoutCudnn(part, fault.module, fault.silent, cost=cost, action=action, caveats=list(caveats))


def _for_op(fault: Fault, target: OpTarget) -> Iterator[OpWithoutCudnn]:
    op, call = target.op, target.call
    # A recomputation must save what the forward pass saved, which only a convolution does on any backend.
    if not op.uses_cudnn or (op.kind != "convolution" and _is_recomputed(target)):
        return
    above = op.size(call) // 2 if op.chunks_needed(call) > 1 else -1
    plan = partial(OpWithoutCudnn, op.kind, op.phase, above, fault.silent, caveats=op.caveats(call))
    done = f"Ran this {op.kind} {op.phase} {op.describe_substitute(call)}"
    if fault.kind is FaultKind.CUDNN:
        yield plan(cost=3.0, action=f"{done}, and will from now on.")
    elif fault.attempts and isinstance(fault.attempts[-1], OpWithoutCudnn) and not _is_recomputed(target):
        # The fallback is what is too large, so it is cut before anything is asked of the model.
        min_batch = fault.settings.min_batch
        for count in op.chunk_counts(call, min_batch, for_memory=fault.kind is FaultKind.MEMORY):
            action = f"{done}, {op.describe_chunks(call, count, min_batch)}, and will from now on."
            yield plan(-(-op.size(call) // count), cost=_AT_ONCE, action=action)


def _is_recomputed(target: OpTarget) -> bool:
    return target.is_checkpointed and torch_private.in_backward()


def _suspect(fault: Fault, target: Target) -> Part | None:
    """The narrowest part that may do."""
    if fault.operation.kind is not None:
        return Part.__members__.get(fault.operation.kind)
    named = next((part for part, pattern in _SUSPECTS.items() if pattern.search(fault.message)), None)
    return named or (Part.module if fault.module and not _is_compiled(target) else None)


def _is_compiled(target: Target) -> bool:
    return any(index_of(model).compiled for model in target.models())
