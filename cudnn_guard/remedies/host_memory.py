"""Keep in host memory what does not fit on the GPU.

The allocator does that by itself. These plans choose better what goes there, or serve where it cannot.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from cudnn_guard.allocator import fallback
from cudnn_guard.diagnosis.errors import FaultKind, may_hide_memory
from cudnn_guard.engine.fault import Fault, requested_bytes
from cudnn_guard.engine.handlers import shrinks_its_batch
from cudnn_guard.engine.plan import Plan
from cudnn_guard.engine.target import Target
from cudnn_guard.memory import budget as budgets
from cudnn_guard.memory import placement
from cudnn_guard.memory.plan import MemoryPlan, how_slow
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.model_call import rnn_dropout_caveats

_IN_PLACE = 10.0  # the cost of kernels that work in host memory


@dataclass
class Offload(MemoryPlan):
    """Saved tensors wait in host memory for backward. Convolutions and products of overflowed tensors run in chunks."""

    remedy = "host_memory"
    recomputes = False

    def __str__(self) -> str:
        return "using host memory"

    def conclude(self, target: Target) -> None:
        found = [budget for model in target.models() for budget in budgets.all_of(model)]
        self.action = f"{target.rerun_action} {how_slow((found or [budgets.Budget()])[-1], as_ratio=False)}"
        for budget in found:
            budget.has_offloaded = True


@dataclass
class MakeRoom(Plan[Target]):
    """The same call again, with cold data moved out. Kernels and library handles are not allocated through torch."""

    remedy = "host_memory"
    lasting = False

    def context(self, target: Target) -> contextlib.AbstractContextManager[object]:
        if not placement.make_room_for_kernels(_gpu()):
            raise NotApplicable("")
        return contextlib.nullcontext()


def plans(fault: Fault, target: Target) -> Iterator[Plan[Any]]:
    is_short = fault.kind is FaultKind.MEMORY
    if fault.settings.host_memory == 0 or not (is_short or may_hide_memory(fault.latest_text)):
        return
    if shrinks_its_batch() or fallback.why_pointless(target.gpu()):
        return
    caveats = [] if fault.overflowed else rnn_dropout_caveats(target.models())
    is_a_librarys = not (fault.overflowed or requested_bytes(fault.latest_text)) and fallback.library is not None
    if is_a_librarys and torch.cuda.mem_get_info(_gpu())[0] < fallback.RESERVE:
        action = f"{target.rerun_action}, with some tensors moved to host memory to make room for kernels."
        yield MakeRoom(cost=1.05, action=action, caveats=list(caveats))
    plan = Offload(cost=1.5 if fault.training else _IN_PLACE, caveats=caveats)
    offloads_alone = fault.training and not fault.settings.allows("recompute")
    if (offloads_alone or (fault.overflowed and not fault.training)) and plan.is_worth_trying(fault, target):
        yield plan


def _gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())
