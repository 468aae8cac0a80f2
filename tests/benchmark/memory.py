"""Ordinary jobs under a real cap, which leaves the weights, gradients and optimizer and a share of the rest."""

import collections
import contextlib
import copy
import gc
import re
import statistics
import time
from functools import partial
from unittest import mock

import torch
from torch.utils.checkpoint import checkpoint

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.memory import budget
from tests.benchmark.memory_workloads import JOBS
from tests.benchmark.timing import seconds

SETTLING_STEPS = 20
LOWEST_AIM = 1.3  # of a training job


class Run:
    """One job, which can start again from its first weights."""

    def __init__(self, name, autocast=False):
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.job = JOBS[name]()
        self.model, self.autocast = self.job.model, autocast
        self._start = copy.deepcopy({key: value.cpu() for key, value in self.model.state_dict().items()})
        self.optimizer = torch.optim.SGD([p for p in self.model.parameters() if p.requires_grad], 1e-6, momentum=0.9)

    def step(self, *batch):
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, self.autocast), torch.set_grad_enabled(self.job.trains):
            result = self.job.run(*batch)
        if self.job.trains:
            result.backward()
            self.optimizer.step()
        return result.detach()

    def from_the_start(self, step):
        """What one step gives: its result, the gradients, the buffers and the random state."""
        self.model.load_state_dict(self._start)
        torch.manual_seed(1)
        found = [step(), *(p.grad for p in self.model.parameters() if p.grad is not None), *self.model.buffers()]
        return [*(tensor.cpu() for tensor in found), torch.cuda.get_rng_state()]

    def measure(self):
        """The bytes that stay between steps, and the peak."""
        self.step()
        kept = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return kept, torch.cuda.max_memory_allocated()


def difference(first, second):
    """Relative to the whole, since some gradients are nothing but rounding."""
    assert len(first) == len(second) and torch.equal(first[-1], second[-1]), "the random state differs"
    gaps = [(a.float() - b.float()).norm() for a, b in zip(first[:-1], second[:-1], strict=True)]
    norms = [a.float().norm() for a in first[:-1]]
    rest = torch.stack(gaps[1:]).norm() / torch.stack(norms[1:]).norm().clamp(min=1e-30) if gaps[1:] else 0.0
    return max(float(gaps[0] / norms[0]), float(rest))


@contextlib.contextmanager
def capped(size):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextlib.contextmanager
def counting_calls(model):
    """Of each module's forward, where the model trains."""
    calls = collections.Counter()
    modules = model.modules() if model.training else ()
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: calls.update([module])))
        yield calls


def median_seconds(step, duration=0.8):
    times, end = [], time.perf_counter() + duration
    while len(times) < 2 or (time.perf_counter() < end and len(times) < 15):
        times.append(seconds(step))
    return statistics.median(times)


def busy_milliseconds(step):
    """The GPU's, in one step. Copies overlap with kernels, and for the rest of the step it waits for the host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        seconds(step)
    found = {"kernels_ms": 0.0, "copies_ms": 0.0}
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            crosses = event.name.startswith(("Memcpy HtoD", "Memcpy DtoH"))
            found["copies_ms" if crosses else "kernels_ms"] += event.device_time / 1e3
    return found


def survive(run, form, share, timed=True):
    """The figures of one job under the guard."""
    kept, peak = run.measure()
    with counting_calls(run.model) as clean_calls:
        before, incidents = run.from_the_start(run.step), []
    figures = {"GiB": (peak - kept) / 2**30}
    bare = median_seconds(run.step) if timed else None
    step = run.step if form == "block" else cudnn_guard(run.step, on_incident=incidents.append)
    if form == "merge=":
        joining = cudnn_guard(run.step, merge=lambda results, _: torch.cat(results), on_incident=incidents.append)
        step = partial(joining, run.job.batch)
    block = safe_cudnn(on_incident=incidents.append) if form == "block" else contextlib.nullcontext()
    run.optimizer.zero_grad()
    with capped(kept + share * (peak - kept)), block:
        start = time.perf_counter()
        with counting_calls(run.model) as calls:
            first = run.from_the_start(step)
            seconds(step)
        for _ in range(SETTLING_STEPS if timed else 3 if run.job.trains else 1):
            seconds(step)
            if all(each.is_settled for each in budget.all_of(run.model)):
                break
        figures["settling_s"] = time.perf_counter() - start
        if timed:
            figures.update(bare_ms=bare * 1e3, time=median_seconds(step) / bare)
        if timed and figures["time"] > LOWEST_AIM:
            figures.update(busy_milliseconds(step))
        last = run.from_the_start(step)
    # Short of room for a workspace, torch itself changes cuDNN's engine for good. So there are two clean steps.
    after = run.from_the_start(run.step)
    figures["first_step"] = min(difference(before, first), difference(after, first))
    figures.update(difference=difference(after, last), engines=difference(before, after))
    if run.job.trains:
        figures["calls_a_step"] = max(count / 2 / clean_calls[module] for module, count in calls.items())
    remedies = "+".join(dict.fromkeys(each.remedy or "none" for each in incidents))
    if counts := [found[1] for each in incidents if (found := re.search(r"(\d+) micro-batches", each.action))]:
        figures["micro_batches"] = int(counts[-1])
    return {"remedy": remedies, "exact": all(each.exact for each in incidents), **figures}


def by_hand(run):
    """With no cap: the time, and the share of the memory that is needed."""
    kept, peak = run.measure()
    bare, figures = median_seconds(run.step), {}

    def offloaded():
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            run.step()

    def measure(name, step):
        torch.cuda.reset_peak_memory_stats()
        step()
        figures[name] = median_seconds(step) / bare
        figures[f"{name}_memory"] = (torch.cuda.max_memory_allocated() - kept) / (peak - kept)

    measure("save_on_cpu", offloaded)
    with contextlib.ExitStack() as edits:
        if hasattr(config := getattr(run.model, "config", None), "use_cache"):
            edits.enter_context(mock.patch.object(config, "use_cache", False))
        for block in run.job.blocks():
            checkpointed = partial(checkpoint, block.forward, use_reentrant=False)
            edits.enter_context(mock.patch.object(block, "forward", checkpointed))
        if run.job.blocks():
            measure("checkpoint", run.step)
    return figures


def half_the_memory(name, form, autocast):
    yield f"{_title(name, autocast)}, {form}", survive(Run(name, autocast), form, 0.5)


def written_by_hand(name):
    """Both precisions share a process, since pinning memory takes longer than the steps do."""
    run = Run(name)
    for autocast in (False, True) if run.job.trains else ():
        run.autocast = autocast
        yield _title(name, autocast), by_hand(run)


def _title(name, autocast):
    return f"{name}, bfloat16" if autocast else name
