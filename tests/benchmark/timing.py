"""Ratios within one run. The variants take turns, so that a drift of the machine reaches them all."""

import contextlib
import statistics
import time
from dataclasses import dataclass

import torch

from cudnn_guard import cudnn_guard, safe_cudnn


@dataclass
class Variant:
    step: object
    block: object = contextlib.nullcontext


def seconds(step, count=1):
    """Without a GPU it is the process's CPU time, which other programs disturb less."""
    has_gpu = torch.cuda.is_initialized()
    wait, clock = (torch.cuda.synchronize, time.perf_counter) if has_gpu else (lambda: None, time.process_time)
    wait()
    start = clock()
    for _ in range(count):
        step()
    wait()
    return (clock() - start) / count


def compare(variants, budget, count=3, warm_up=3, by_totals=False):
    """Each variant's median ratio to the first, which also runs again as "noise". Totals count rare costs too."""
    first, *_ = variants
    variants = {**variants, "noise": variants[first]}
    times = {name: [] for name in variants}
    for variant in variants.values():
        with variant.block():
            seconds(variant.step, warm_up)
    order, end = list(variants), time.perf_counter() + budget
    while len(times[first]) < 3 or time.perf_counter() < end:
        for name in order:
            with variants[name].block():
                times[name].append(seconds(variants[name].step, count))
        order = [*order[1:], order[0]]
    ratios = {name: statistics.median(map(float.__truediv__, each, times[first])) for name, each in times.items()}
    ratios = {name: sum(each) / sum(times[first]) for name, each in times.items()} if by_totals else ratios
    return {f"{first}_ms": statistics.median(times[first]) * 1e3, **{n: r for n, r in ratios.items() if n != first}}


def both_forms(step):
    return {"bare": Variant(step), "decorator": Variant(cudnn_guard(step)), "block": Variant(step, safe_cudnn)}
