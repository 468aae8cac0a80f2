"""What the guard costs while nothing fails."""

import tempfile

import tenacity
import torch

from cudnn_guard import Rescue, cudnn_guard
from tests.benchmark import workloads
from tests.benchmark.timing import Variant, both_forms, compare, seconds

HEAVY = {
    "ResNet-50, batch 256": lambda: workloads.resnet(256),
    "GPT-2, 16 x 1024 tokens": lambda: workloads.gpt2(16),
    "LSTM, 256 steps x 256": lambda: workloads.lstm(256),
}


def on_the_cpu(budget):
    torch.set_num_threads(1)
    for count in (50, 500):
        yield (
            f"CPU training, {count} tiny conv + batch norm",
            compare(both_forms(workloads.tiny_layers(count).step), budget),
        )
    empty = {"tenacity": Variant(tenacity.retry(lambda: None)), "decorator": Variant(cudnn_guard(lambda: None))}
    yield "An empty call", compare(empty, budget / 4, count=200)


def python_bound(budget):
    yield "ResNet-50 training, batch 32", compare(both_forms(workloads.resnet(32).step), budget)
    work = workloads.resnet(1)
    work.model.eval()
    yield "ResNet-50 inference, batch 1", compare(both_forms(work.infer), budget, count=10)


def gpu_bound(budget, compiled=False):
    for name, make in HEAVY.items():
        work = make()
        if compiled:
            work.model = torch.compile(work.model)
        variants = both_forms(work.step)
        result = compare(variants, budget)
        bare, *guarded = map(_peak_memory, variants.values())
        yield f"{name}{', compiled' if compiled else ''}", {**result, "memory": max(guarded) / bare}
        del work, variants


def gpu_bound_compiled(budget):
    yield from gpu_bound(budget, compiled=True)


def rescue(budget):
    """Copies are rare, so a median would miss them: these are ratios of total times."""
    for name, make in list(HEAVY.items())[:2]:
        work = make()
        with tempfile.TemporaryDirectory() as folder:
            saved = Rescue(folder, {"model": work.model, "optimizer": work.optimizer})
            saved.restore()
            steps = {"guard": cudnn_guard(work.step), "rescue": cudnn_guard(work.step, rescue=saved)}
            each = min(seconds(step, 10) for step in steps.values())
            for _ in range(int(2 * budget / each)):  # past the first copies, which allocate pinned memory
                steps["rescue"]()
            totals = dict.fromkeys(("guard", "rescue", "noise"), 0.0)
            for _ in range(2):
                for key in totals:
                    totals[key] += seconds(steps.get(key, steps["guard"]), int(budget / each) + 1)
            ratios = {key: total / totals["guard"] for key, total in totals.items() if key != "guard"}
            yield f"Rescue, {name}", {"guard_ms": totals["guard"] * 500, **ratios}
            del saved, steps, work


def _peak_memory(variant):
    torch.cuda.reset_peak_memory_stats()
    with variant.block():
        seconds(variant.step, 2)
    return torch.cuda.max_memory_allocated()
