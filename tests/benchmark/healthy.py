"""What the guard costs while nothing fails."""

import statistics
import tempfile
import timeit
from functools import partial

import tenacity
import torch

from cudnn_guard import Rescue, cudnn_guard
from cudnn_guard.state.history import LOOK_EVERY
from tests.benchmark import workloads
from tests.benchmark.timing import Variant, both_forms, compare, seconds

HEAVY = {
    "ResNet-50, batch 256": lambda: workloads.resnet(256),
    "GPT-2, 16 x 1024 tokens": lambda: workloads.gpt2(16),
    "LSTM, 256 steps x 2048": lambda: workloads.lstm(2048),
    "LSTM, 256 steps x 256": lambda: workloads.lstm(256),
}


def on_the_cpu(budget):
    torch.set_num_threads(1)
    yield "CPU training, 50 tiny conv + batch norm", compare(both_forms(workloads.tiny_layers(50).step), budget)
    yield "CPU inference, 50 tiny conv + batch norm", _inference(workloads.tiny_layers(50), budget)
    empty = {"tenacity": Variant(tenacity.retry(lambda: None)), "decorator": Variant(cudnn_guard(lambda: None))}
    yield "An empty call", compare(empty, budget / 4, count=200)


def python_bound(budget):
    yield "ResNet-50 training, batch 32", compare(both_forms(workloads.resnet(32).step), 2 * budget)
    yield "ResNet-50 inference, batch 1", _inference(workloads.resnet(1), 2 * budget)


def generate(budget):
    """The decorator is around `generate`, and the figures are for one token."""
    torch.set_num_threads(1)
    model, tokens = workloads.small_llama(), 32
    prompt = torch.randint(1000, (1, 16), device=model.device)
    options = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": tokens, "max_new_tokens": tokens}
    step = partial(model.generate, prompt, do_sample=False, pad_token_id=0, **options)
    result = compare(both_forms(step), 2 * budget, count=1, warm_up=3)
    yield "`generate`, each token", {**result, "bare_ms": result["bare_ms"] / tokens}


def _inference(work, budget):
    work.model.eval()
    return compare(both_forms(work.infer), budget, count=4, warm_up=LOOK_EVERY, by_totals=True)


def gpu_bound(budget, compiled=False):
    for name, make in HEAVY.items():
        work = make()
        if compiled:
            work.model = torch.compile(work.model)
        variants = both_forms(work.step)
        result = compare(variants, 2 * budget)
        result["host_busy"] = _host_seconds(work.step) * 1e3 / result["bare_ms"]
        bare, *guarded = map(_peak_memory, variants.values())
        yield f"{name}{', compiled' if compiled else ''}", {**result, "memory": max(guarded) / bare}
        del work, variants


def gpu_bound_compiled(budget):
    yield from gpu_bound(budget, compiled=True)


def rescue(budget):
    """Copies are rare, and paced by the clock. So this is the mean of one unbroken run, between two without them."""
    steps = 128  # whatever the budget: GPT-2's second copy comes then, and is the last that allocates pinned memory
    for name, make in list(HEAVY.items())[:2]:
        work = make()
        with tempfile.TemporaryDirectory() as folder:
            saved = Rescue(folder, {"model": work.model, "optimizer": work.optimizer})
            plain, rescued = cudnn_guard(work.step), cudnn_guard(work.step, rescue=saved)
            _, before = seconds(plain, 8), seconds(plain, steps // 3)
            saved.restore()
            first, later = seconds(rescued, steps + 2), seconds(rescued, 2 * steps)
            _, after = seconds(plain, 8), seconds(plain, steps // 3)
            each = (before + after) / 2
            figures = {"guard_ms": each * 1e3, "rescue": later / each, "noise": after / before}
            yield f"Rescue, {name}", {**figures, "first_copies_extra_s": (first - each) * (steps + 2)}
            del saved, plain, rescued, work


def _host_seconds(step):
    """Until the step returns, which is before the GPU has finished if the GPU is the bottleneck."""
    times = []
    for _ in range(7):
        torch.cuda.synchronize()
        times.append(timeit.timeit(step, number=1))
    return statistics.median(times)


def _peak_memory(variant):
    torch.cuda.reset_peak_memory_stats()
    with variant.block():
        seconds(variant.step, 2)
    return torch.cuda.max_memory_allocated()
