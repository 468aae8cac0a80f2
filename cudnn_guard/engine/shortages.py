"""When to count what holds the memory: as it runs short, and in the few steps after that, to see what grows."""

from __future__ import annotations

import re
import threading
import time
import weakref
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.diagnosis.facts import Memory
from cudnn_guard.engine import progress, tracebacks
from cudnn_guard.engine.fault import Fault, requested_bytes
from cudnn_guard.engine.scope import backward_scopes
from cudnn_guard.environment import health
from cudnn_guard.holders import program
from cudnn_guard.holders.census import Census
from cudnn_guard.holders.demand import usage_of
from cudnn_guard.holders.shortage import Shortage, Sizes
from cudnn_guard.holders.situation import Moment
from cudnn_guard.reporting.incident import Incident
from cudnn_guard.state.weak import WeakIdDict

_ALWAYS = 3  # shortages of a model get a census each; later ones as time allows
_SHARE_OF_TIME = 0.02
_SAMPLES = 4


@dataclass
class TrackedShortage:
    """A shortage that the program may have survived, and the samples that have been taken since."""

    shortage: Shortage
    memory: Memory
    device: torch.device
    site: weakref.ref[object]
    models: list[weakref.ref[Module]]
    count: int = 1
    next_census: float = 0.0
    samples: list[Sizes] = field(default_factory=list)
    counts_steps: bool = False  # or else the calls of one model
    model: weakref.ref[Module] | None = None
    told: Incident | None = None  # while it is being watched


@dataclass
class Record:
    """The shortages of this process."""

    latest: TrackedShortage | None = None
    by_owner: WeakIdDict[TrackedShortage] = field(default_factory=WeakIdDict)  # a model, or else a guard's site
    stale_peak: int = 0  # the allocator's, as an earlier shortage has left it


record = Record()


def examine(fault: Fault) -> Memory | None:
    """What holds the memory, or what did when that was last worth counting."""
    if "DefaultCPUAllocator" in fault.text or health.is_capturing():
        return None
    model, site, start = fault.model() if fault.model else None, fault.report_context.site, time.monotonic()
    known = record.by_owner.get(site if model is None else model)
    if known is not None and known.count >= _ALWAYS and start < known.next_census:
        return known.memory
    census = _census(_device(fault), tracebacks.frames_of(fault.error) if fault.error else [])
    shortage = Shortage.of(census, _moment(fault, census, model), record.stale_peak)
    models = [weakref.ref(each.named.value) for each in census.models]
    latest = record.latest
    is_same_program = latest is not None and latest.site() is site and _ids(latest.models) == _ids(models)
    if latest is None or not is_same_program or shortage.is_news_after(latest.shortage):
        latest = record.latest = TrackedShortage(shortage, shortage.memory(), census.device, weakref.ref(site), models)
        latest.model = None if model is None else weakref.ref(model)
        latest.counts_steps = shortage.trains and bool(census.program.all("torch.Optimizer"))
    latest.count = 1 + (known.count if known else 0)
    latest.next_census = start + (time.monotonic() - start) / _SHARE_OF_TIME
    return record.by_owner.put(site if model is None else model, latest).memory


def latest_memory() -> Memory | None:
    return record.latest.memory if record.latest else None


def has_optimizer() -> bool:
    return record.latest is not None and record.latest.counts_steps


def begin_watching(incident: Incident, memory: Memory) -> None:
    if (latest := record.latest) is not None and latest.memory is memory and not latest.samples and latest.told is None:
        latest.told = incident


def sample(tracked: TrackedShortage, model: Module | None, host_limit: fallback.Limit) -> Memory | None:
    """After a step, or ahead of a model's call. Returns the final account once there are enough samples."""
    tracked.counts_steps &= progress.current.step(is_training=True) is not None  # not those made outside the guard
    if model is not None and (tracked.model is None or tracked.model() is None):
        tracked.model = weakref.ref(model)
    is_due = model is None if tracked.counts_steps else model is not None and tracked.model and tracked.model() is model
    if tracked.told is None or not is_due or health.is_capturing():
        return None
    told, tracked.told = tracked.told, None  # so that another thread, or a census that fails, takes no more
    census = _census(tracked.device, [])
    usage = usage_of(tracked.device, census.sizes.total())
    if not (tracked.counts_steps and tracked.samples) and usage.peak != record.stale_peak:  # later steps have remedies
        tracked.shortage = tracked.shortage.with_peak(usage.peak)
    tracked.samples.append(tracked.shortage.sample(census, usage))
    if is_last := len(tracked.samples) == _SAMPLES:
        unit, room = "step" if tracked.counts_steps else "call", fallback.room(host_limit)
        tracked.shortage = tracked.shortage.with_growth(tracked.samples, census, unit, room)
        record.stale_peak = usage.peak
    tracked.memory, tracked.told = tracked.shortage.memory(), None if is_last else told
    return tracked.memory if is_last else None


def _ids(models: list[weakref.ref[Module]]) -> set[int]:
    return {id(ref()) for ref in models}


def _census(device: torch.device, failed: list[FrameType]) -> Census:
    return Census(program.search(failed), device, progress.current.last_update, _may_read_graphs)


def _may_read_graphs() -> bool:
    """Not while autograd frees saved tensors on another thread, which it does without Python's lock."""
    return torch_private.in_backward() or all(each.thread == threading.get_ident() for each in backward_scopes)


def _device(fault: Fault) -> torch.device:
    if not torch.cuda.is_initialized() or (fallback.simulated and not torch.cuda.memory_allocated()):
        return torch.device("cpu")
    named = re.search(r"\bGPU (\d+) has a total", fault.text)
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not named and fallback.on_host():
        return max(devices, key=fallback.on_host)
    index = int(named[1]) if named else fault.operation.device
    return devices[torch.cuda.current_device() if index is None else index]


def _moment(fault: Fault, census: Census, model: Module | None) -> Moment:
    in_backward = torch_private.in_backward() or ("torch", "backward") in census.program.functions
    in_backward |= ("torch", "grad") in census.program.functions
    return Moment(
        model=model,
        records_graph=fault.training,
        is_after_forward=in_backward,
        has_ended=fault.overflowed and fault.training is not None,
        requested=0 if "(injected by" in fault.text and not fallback.simulated else requested_bytes(fault.text),
        has_trained_in_eval_mode=progress.current.has_trained_in_eval_mode,
        earlier_peak=progress.current.earlier_peak,
    )
