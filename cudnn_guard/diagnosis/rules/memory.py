"""How full the GPU is, and what holds its memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from cudnn_guard.diagnosis.advice.memory import EMPTY_CACHE, defragment, less_memory
from cudnn_guard.diagnosis.advice.steps import in_order
from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.evidence import FAIR, SLIGHT, STRONG, WEAK, Evidence
from cudnn_guard.diagnosis.facts import Cause, Gpu
from cudnn_guard.diagnosis.reporter import Action
from cudnn_guard.diagnosis.tables.gpus import UNIFIED_MEMORY, capability_of
from cudnn_guard.diagnosis.text import amount, pattern

MIB = 2**20
GIB = 2**30
# cuDNN loads kernels and creates handles outside the framework's allocator, which takes several hundred MiB.
_NEARLY_FULL = 512 * MIB
_CONTEXT = 1536 * MIB  # about the most that a process takes outside torch


def evidence(case: Case, named: set[Cause]) -> Iterator[Evidence]:
    """`named` holds the causes that the message itself names."""
    gpus = [gpu for gpu in map(trusted, case.gpus) if _room(gpu) is not None]
    if named - {"out_of_memory"} or (case.facts.device_healthy is False and not named):
        return
    yield from (Evidence("out_of_memory", 1, row.evidence) for row in case.shortages[:1])
    if not gpus:
        if _only_small_tensors(case) and not named:
            yield Evidence("out_of_memory", -SLIGHT)
        totals = [gpu.memory_total for gpu in case.gpus if gpu.memory_total]
        if totals and max(totals) <= 6 * GIB and case.symptom:
            yield Evidence("out_of_memory", SLIGHT, f"The GPU has only {amount(max(totals))} of memory.")
        return
    gpu = min(gpus, key=lambda gpu: _room(gpu) or 0)
    room = _room(gpu) or 0
    if named or room < _NEARLY_FULL:
        # In a pasted table the full card may be another job's, and TensorFlow fills a card as a matter of course.
        weight = STRONG if case.live or len(gpus) == 1 else WEAK
        yield _holder(case, gpu, weight)
    elif case.live and room > 2 * GIB:
        yield Evidence("out_of_memory", -WEAK)
    elif case.has("bytes free") and room > GIB:  # XLA measures at the failure; a pasted table is from another time
        yield Evidence("out_of_memory", -FAIR)
    elif room < (gpu.memory_total or 0) // 10:
        yield _holder(case, gpu, FAIR if case.live else WEAK)


def requested(text: str) -> int:
    match = pattern(r"tried to allocate (\d{1,9}(?:\.\d{1,9})?) ?([kmg])ib").search(text)
    return int(float(match[1]) * 1024 ** ("kmg".index(match[2]) + 1)) if match else 0


def _only_small_tensors(case: Case) -> bool:
    """Whether a report gives whole shapes, none of which would trouble any GPU."""
    sizes = [math.prod(shape) for shape in case.facts.operation.shapes if len(shape) > 2]
    return bool(sizes) and not case.live and max(sizes) < 8 * MIB


def trusted(gpu: Gpu) -> Gpu:
    """Where the GPU shares the host's memory, a low figure for the free part proves nothing."""
    capability = gpu.capability or capability_of(gpu.name or "")
    return replace(gpu, memory_free=None) if capability in UNIFIED_MEMORY else gpu


def _room(gpu: Gpu) -> int | None:
    if gpu.memory_limit is None or gpu.memory_reserved is None:
        return gpu.memory_free
    below_limit = max(0, gpu.memory_limit - gpu.memory_reserved)
    return below_limit if gpu.memory_free is None else min(below_limit, gpu.memory_free)


def _holder(case: Case, gpu: Gpu, weight: int) -> Evidence:
    """Name whatever holds the most, with the fix for that."""
    total, free, live = gpu.memory_total or 0, gpu.memory_free or 0, gpu.memory_allocated or 0
    if gpu.memory_limit is not None and _room(gpu) != gpu.memory_free:
        reason = f"This process is limited to {amount(gpu.memory_limit)}, and its live tensors hold {amount(live)}."
        step = None, "Raise the limit set by `torch.cuda.set_per_process_memory_fraction`, if you can."
        return Evidence("out_of_memory", weight, reason, less_memory(case, step))
    state = f"{amount(free)} of the GPU's {amount(total)} are free" if total else f"{amount(free)} are free"
    cached = max(0, (gpu.memory_reserved or 0) - live)
    listed = sum(process.memory or 0 for process in gpu.other_processes)
    # In a container other processes cannot be listed, and torch's message does not always name them.
    unexplained = 0 if gpu.memory_reserved is None else total - free - gpu.memory_reserved
    asked = requested(case.text)
    if total and asked > total and not case.live:
        reason = f"One allocation asked for {amount(asked)}, and the GPU has {amount(total)}."
        scores = "So large a tensor is often attention's scores, which flash attention or xformers never makes."
        fix = less_memory(case) + ("" if case.has_failed(Action.LEANER_ATTENTION) else f" {scores}")
        return Evidence("out_of_memory", weight, reason, fix, leads=asked > 2 * total)
    foreign = listed or unexplained - (2 * GIB if case.live else _CONTEXT)
    if foreign > max(live, cached) or (not case.live and foreign > max(0.3 * total, asked - free, GIB)):
        pids = ", ".join(str(process.pid) for process in gpu.other_processes[:5])
        holder = f"other processes (pid {pids}) hold {amount(listed)}"
        if not listed:
            holder = f"{amount(unexplained)} are held outside this process's torch"
        stop = "Stop the other processes on this GPU (see `nvidia-smi`), or pick another with `CUDA_VISIBLE_DEVICES`."
        if case.live and not listed:
            stop = "Find what holds it: another library in this process or, in a container, a job on the host."
        return Evidence("out_of_memory", weight, f"{state}; {holder}.", stop, action=Action.STOP_OTHERS, leads=True)
    if asked and free > 2 * asked + _NEARLY_FULL and not case.live:
        reason = f"{amount(asked)} were refused although {state}, so the limit lies elsewhere."
        cap = "Raise the cap that the program sets with `torch.cuda.set_per_process_memory_fraction`."
        host = "On Windows and WSL, the host's memory may be what is short: close programs, or enlarge the paging file."
        fix = cap if case.matches(r"[gm]ib allowed") else in_order(case, defragment(case), (None, host))
        return Evidence("out_of_memory", weight, reason, fix, leads=True)
    # torch empties its cache before it gives up, so after its own error a large cache is the failed step's tensors.
    would_fit = asked <= free + cached and not (case.live and case.has("cuda out of memory"))
    if would_fit and cached > (live if case.live else max(live // 4, GIB)):
        reason = f"{state}; torch's cache holds {amount(cached)} that no tensor uses."
        release = Action.RELEASE_MEMORY, EMPTY_CACHE
        can_release = case.live and case.edits_code
        return Evidence(
            "out_of_memory",
            weight,
            reason,
            less_memory(case, release if can_release else defragment(case)),
            leads=not case.live,
        )
    state = f"{amount(asked)} were asked for, and {state}" if asked and not case.live else state
    held = f"; this process's live tensors hold {amount(live)}" if live else ""
    return Evidence("out_of_memory", weight, f"{state}{held}.")
