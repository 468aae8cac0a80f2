"""Whether anything grows with the number of steps."""

import itertools
import os
import queue
import random
from pathlib import Path

import torch
from loguru import logger
from torch import nn

from cudnn_guard import cudnn_guard, safe_cudnn
from tests.benchmark.timing import seconds
from tests.training import note


class Greedy(nn.Module):
    """It really asks for what it is sent. A rollback would put back an attribute, but leaves a queue alone."""

    def __init__(self):
        super().__init__()
        self.requests = queue.SimpleQueue()

    def forward(self, x):
        sizes = []
        note(sizes, lambda: 0 if self.requests.empty() else self.requests.get())
        x.new_empty(sizes[0])
        return x


def endurance(budget):
    torch.set_num_threads(1)
    device, steps = "cuda" if torch.cuda.is_available() else "cpu", int(25_000 * budget)
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), Greedy()).to(device)
    optimizer, lines, faults, shapes = torch.optim.SGD(model.parameters(), lr=1e-3), [], [0], random.Random(0)
    logger.add(lambda message: lines.append(len(message.splitlines())))

    @cudnn_guard(on_incident=lambda incident: faults.append(faults.pop() + incident.recovered))
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    def hundred():
        model[2].requests.put(2**50)
        for _ in range(100):
            step(torch.randn(shapes.randint(2, 40), 2, shapes.randint(2, 12), device=device))

    with safe_cudnn():
        tenths = [(seconds(hundred, max(1, steps // 1000)), *_memory(device)) for _ in range(10)]
    (early, host, gpu), (late, host_after, gpu_after) = tenths[1], tenths[-1]
    yield (
        f"{steps:,} steps of changing shapes on the {'GPU' if device == 'cuda' else 'CPU'}",
        {
            "faults": faults[0],
            "log_lines": sum(lines),
            "last_tenth": late / early,
            "host_growth_mib": (host_after - host) / 2**20,
            "gpu_growth_mib": (gpu_after - gpu) / 2**20,
        },
    )


class Volumes(nn.Sequential):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)[:, None])


def server(budget):
    """No shape comes twice. It runs on the CPU, since cuDNN's own cache of plans would hide the guard's tables."""
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # and so would oneDNN's
    model, calls = Volumes(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2)).eval(), min(int(25_000 * budget), 100_000)
    shapes = random.Random(0).sample(list(itertools.product(range(1, 19), repeat=4)), calls)
    answer, requests = cudnn_guard(torch.inference_mode()(model.__call__)), map(torch.ones, shapes)
    tenths = [(seconds(lambda: answer(next(requests)), calls // 10), _memory("cpu")[0] / 2**20) for _ in range(10)]
    (_, first), (early, filled), (late, last) = tenths[0], tenths[2], tenths[-1]
    figures = {
        "last_tenth": late / early,
        "growth_to_third_tenth_mib": filled - first,
        "later_growth_mib": last - filled,
    }
    yield f"A server, {calls:,} calls of ever new shapes", {"call_ms": late * 1e3, **figures}


def _memory(device):
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, torch.cuda.memory_reserved() if device == "cuda" else 0
