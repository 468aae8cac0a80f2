"""What the checks cost."""

import itertools
import time
from unittest import mock

import torch

from cudnn_guard import cudnn_guard, safe_cudnn
from cudnn_guard.checks.operation import OpCheck
from tests.benchmark import workloads
from tests.benchmark.timing import Variant, compare, seconds


def first_step(budget):
    """The first check in a process also loads the kernels that it uses."""
    for name, rows in (("the first in its process", 256), ("a later one", 32)):
        step, found = workloads.resnet(rows).step, []
        for check_results in (False, False, True):
            torch.cuda.reset_peak_memory_stats()
            with safe_cudnn(check_results=check_results):
                found.append((seconds(step), torch.cuda.max_memory_allocated()))
        _, (without, least), (checked, most) = found
        yield f"ResNet-50's checked step, batch {rows}, {name}", {"extra_s": checked - without, "memory": most / least}
        del step


def changing_shapes(budget):
    yield "ResNet-50 training, batch 32, 16 sizes in turn", share_of_the_checks(32, range(224, 160, -4), budget)
    yield "ResNet-50 training, batch 256, one size", share_of_the_checks(256, [224], budget)


def share_of_the_checks(rows, lengths, budget):
    """The checks are few and far between, so they are timed themselves, with their waits for the GPU.

    cuDNN has planned for each size already, which leaves the checks the largest share.
    """
    work, spent, verdict = workloads.resnet(rows), [], OpCheck._verdict
    x, y = work.batch
    sizes = [(x[:, :, :size, :size].contiguous(memory_format=torch.channels_last), y) for size in lengths]
    for batch in sizes:
        work.backward(*batch)
    batches = itertools.cycle(sizes)
    step = cudnn_guard(lambda: work.step(lambda *_: work.backward(*next(batches))))
    seconds(step)

    def timed(*arguments):
        start = time.perf_counter()
        result = verdict(*arguments)
        spent.append(time.perf_counter() - start)
        return result

    total = 0.0
    with mock.patch.object(OpCheck, "_verdict", timed):
        while total < 15 * budget:
            total += seconds(step)
    return {"run_s": total, "checks": len(spent), "checks_s": sum(spent), "share": sum(spent) / total}


def options(budget):
    yield "ResNet-50, batch 256", each_option(workloads.resnet(256), budget)
    yield "GPT-2, 8 x 1024 tokens", each_option(workloads.gpt2(8), budget)


def each_option(work, budget):
    def backward(*batch):
        """With new ids and labels, as a loader gives them: those that have passed are not checked again."""
        work.backward(*(each if each.is_floating_point() else each.clone() for each in batch))

    def step():
        work.step(backward)

    variants = {
        "bare": Variant(step),
        "check_indices": Variant(step, lambda: safe_cudnn(check_indices=True)),
        "check_finite_block": Variant(step, lambda: safe_cudnn(check_finite=True)),
        "check_finite_decorator": Variant(cudnn_guard(step, check_finite=True)),
    }
    return compare(variants, budget, count=2, warm_up=2)
