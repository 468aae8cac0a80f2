"""Other tools, on the same real faults.

The batch-size tools all get the function that suits them best: one that takes `batch_size`, clears the gradients and
accumulates over chunks of that size. The guard gets the same function with the whole batch.
"""

import gc
import importlib
import os
import tempfile
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cudnn_guard import cudnn_guard
from cudnn_guard.ops import flags
from tests.benchmark.timing import seconds
from tests.gpu.faults import cap_memory, errata, fill_the_cache


@dataclass
class Task:
    model: object
    inputs: tuple
    training: bool = True
    provoke: object = lambda: None

    @property
    def rows(self):
        return len(self.inputs[0])

    def work(self, batch_size):
        """A few numbers that depend on every row."""
        total = 0
        for part in zip(*(tensor.split(batch_size) for tensor in self.inputs), strict=True):
            with torch.set_grad_enabled(self.training):
                learns = list(self.model.parameters()) if isinstance(self.model, nn.Module) else None
                part = part if learns or not self.training else [tensor.detach().requires_grad_() for tensor in part]
                output = self.model(*part)
                output = output[0] if isinstance(output, tuple) else output
            if not self.training:
                total = total + output[:, :2].abs().sum(dtype=torch.float32)
            elif learns:
                total = total + torch.autograd.grad(output.sum(), learns)[0].flatten()
            else:
                total = total + torch.autograd.grad(output.sum(), part)[0].abs().sum(dtype=torch.float32)
        return total


def _random(*shape, dtype=torch.float32):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def _convolution(**options):
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()).cuda()
    return Task(model, (_random(128, 64, 128, 128),), **options)


TASKS = {
    "LSTM over 66,000 steps": lambda: Task(nn.LSTM(4, 8, batch_first=True).cuda(), (_random(2, 66000, 4),), False),
    "grid_sample over 2^31 elements": lambda: Task(
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
        (_random(64, 512, 32, 32, dtype=torch.half), _random(64, 272, 272, 2, dtype=torch.half).tanh()),
        training=False,
    ),
    "No engine in forward": _convolution,
    "No engine in backward": _convolution,
    "Attention over 70,000 rows": lambda: Task(
        F.scaled_dot_product_attention, tuple(_random(3, 70000, 2, 8, 64, dtype=torch.bfloat16))
    ),
    "The cache holds the whole card": lambda: Task(
        nn.Conv2d(8, 16, 3).cuda(), (_random(4, 8, 16, 16),), provoke=fill_the_cache
    ),
    "A memory cap": lambda: _convolution(provoke=lambda: cap_memory(1500 * 2**20)),
}
ERRATA = {"No engine in forward": "ConvFwd", "No engine in backward": "ConvBwdFilter"}


def _searching(decorate):
    """These search once for a whole loop, so what is timed afterwards is the function at the size that they found."""

    def start(task):
        found = []
        result = decorate(lambda batch_size: found.append(batch_size) or task.work(batch_size), task.rows)()
        return result, lambda: task.work(found[-1])

    return start


def _accelerate(function, rows):
    return importlib.import_module("accelerate.utils").find_executable_batch_size(function, starting_batch_size=rows)


def _toma(function, rows):
    return importlib.import_module("toma").toma.batch(initial_batchsize=rows)(function)


def _max_mem(function, rows):
    maximised = importlib.import_module("torch_max_mem").maximize_memory_utilization()(function)
    return lambda: maximised(batch_size=rows)


def _lightning(function, rows):
    pl = importlib.import_module("lightning.pytorch")

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.batch_size, self.weight = rows, nn.Parameter(torch.zeros(()))

        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(8 * rows), batch_size=self.batch_size)

        def training_step(self, batch):
            function(min(len(batch), rows))
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run():
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
            tuner = importlib.import_module("lightning.pytorch.tuner").Tuner(
                pl.Trainer(default_root_dir=folder, devices=1, **quiet)
            )
            return function(min(rows, tuner.scale_batch_size(Module(), steps_per_trial=2)))

    return run


def _guard(task):
    step = cudnn_guard(lambda: task.work(task.rows))
    return step(), step


def _cudnn_off(task):
    def step():
        with flags.layers_off:
            return task.work(task.rows)

    return step(), step


TOOLS = {
    "cudnn_guard": _guard,
    "accelerate": _searching(_accelerate),
    "toma": _searching(_toma),
    "torch-max-mem": _searching(_max_mem),
    "Lightning": _searching(_lightning),
    "cudnn.enabled=False": _cudnn_off,
}


def one_fault(name, tools):
    """Each tool's time for a step afterwards, in ms; or what went wrong."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(errata(folder, ERRATA[name]) if name in ERRATA else {})
        torch.manual_seed(0)
        task, results, row = TASKS[name](), {}, {}
        for tool in tools:
            gc.collect()  # what the last tool's failures still hold
            task.provoke()
            try:
                result, step = TOOLS[tool](task)
                results[tool], once = result.cpu(), seconds(step)
                row[tool] = (once if once > 1 else min(seconds(step, 3) for _ in range(3))) * 1e3
            except ImportError:
                row[tool] = "not installed"
            except Exception:
                row[tool] = "fails"
        cap_memory()
        with flags.layers_off, sdpa_kernel(SDPBackend.MATH):
            expected = task.work(max(2, task.rows // 8)).cpu()
        for tool, result in results.items():
            if (result - expected).abs().max() > 0.02 * expected.abs().max():
                row[tool] = "wrong"
    yield name, row
