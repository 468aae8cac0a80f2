"""How fast training goes on after a fault."""

import contextlib
import copy
import os
import tempfile
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from cudnn_guard import cudnn_guard
from cudnn_guard.engine import cache
from cudnn_guard.ops import flags
from cudnn_guard.testing import inject
from tests.benchmark import profile, workloads
from tests.benchmark.timing import Variant, compare, seconds
from tests.gpu.faults import cap_memory, errata


def one_layer(budget):
    """No real fault strikes one layer alone, so this one is injected, until the guard has learnt of it."""
    healthy, failing = workloads.resnet(128), workloads.resnet(128)
    step, layer = cudnn_guard(failing.step), failing.model.layer2[1].conv2
    with inject("no_engine", layer=layer), inject("no_engine", layer=layer, phase="backward"):
        step()
    with mock.patch.object(cache._Entry, "is_due", lambda *_: False):  # or the layer would soon be back on cuDNN
        result = compare({"healthy": Variant(healthy.step), "decorator": Variant(step)}, budget)
    with flags.layers_off:
        healthy.step()
        result["cudnn_off"] = seconds(healthy.step, 2) * 1e3 / result["healthy_ms"]
    yield "ResNet-50, batch 128, one 3x3 layer without cuDNN", result


def every_layer(budget):
    """A real fault in every convolution, forward and backward."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(errata(folder, "ConvFwd", "ConvBwdFilter"))
        work = workloads.resnet(128)
        off = Variant(work.step, flags.cudnn_off)
        result = compare({"decorator": Variant(cudnn_guard(work.step)), "cudnn_off": off}, budget, count=1, warm_up=2)
    yield "ResNet-50, batch 128, no engine for any convolution", result


def long_sequences(budget):
    """Without cuDNN one call takes seconds, so that is timed once."""
    x = torch.randn(66000, 2, 4, device="cuda")
    for name, options, training in (
        ("2 layers, forward", {"num_layers": 2}, False),
        ("training", {}, True),
        ("2 layers both ways, forward", {"num_layers": 2, "bidirectional": True}, False),
        ("both ways, training", {"bidirectional": True}, True),
    ):
        rnn = nn.LSTM(4, 8, **options).cuda()

        def run(rnn=rnn, training=training):
            with torch.set_grad_enabled(training):
                output = rnn(x)[0]
            return output.sum().backward() if training else output

        result = compare({"decorator": Variant(cudnn_guard(run))}, budget / 8, count=1, warm_up=1)
        with flags.layers_off:
            yield (
                f"LSTM over 66,000 steps, {name}",
                {**result, "cudnn_off": seconds(run) * 1e3 / result["decorator_ms"]},
            )


def size_limits(budget):
    x = torch.randn(64, 512, 32, 32, device="cuda", dtype=torch.half)
    grid = torch.rand(64, 272, 272, 2, device="cuda", dtype=torch.half) * 2 - 1
    sample = partial(F.grid_sample, align_corners=True)
    by_hand = Variant(lambda: torch.cat([sample(*part) for part in zip(x.chunk(2), grid.chunk(2), strict=True)]))
    guarded = Variant(cudnn_guard(lambda: sample(x, grid)))
    yield "grid_sample over 2^31 elements", compare({"by_hand": by_hand, "decorator": guarded}, budget / 2, count=1)

    inputs = [torch.randn(70000, 2, 8, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]

    def attend(count):
        parts = zip(*(tensor.chunk(count) for tensor in inputs), strict=True) if count > 1 else [inputs]
        outputs = [F.scaled_dot_product_attention(*part) for part in parts]
        torch.autograd.grad((torch.cat(outputs) if count > 1 else outputs[0]).sum(), inputs)

    variants = {"by_hand": Variant(partial(attend, 2)), "decorator": Variant(cudnn_guard(partial(attend, 1)))}
    yield "Attention over 70,000 rows, with backward", compare(variants, budget / 2)


def slices(budget):
    for name, work, share, options in (
        ("ResNet-50, batch 512, model in slices", workloads.resnet(512), 0.7, None),
        ("GPT-2, 32 x 1024 tokens, accumulate=", workloads.gpt2(32), 0.75, {"accumulate": "mean"}),
    ):
        torch.cuda.reset_peak_memory_stats()
        work.step()
        incidents = []
        guard = partial(cudnn_guard, on_incident=incidents.append, remedies=("release_memory", "split_batch"))
        step = partial(work.step, guard(work.backward, **options)) if options else guard(work.step)
        with _capped(torch.cuda.max_memory_allocated() * share):
            seconds(work.by_hand(2))  # cuDNN's planning for the slices' shapes is the retry's own work
            with profile.clocked(profile.AFTER_A_FAULT, torch.cuda.synchronize) as parts:
                first = seconds(step)
            count = int(next(word for word in incidents[-1].action.split() if word.isdigit()))
            variants = {"by_hand": Variant(work.by_hand(count)), "decorator": Variant(step)}
            if not options:
                variants["by_hand_with_forward_twice"] = Variant(work.by_hand(count, forward_twice=True))
            result = compare(variants, budget, count=2)
        settled = result["by_hand_ms"] * result["decorator"] / 1e3
        yield f"{name} ({count})", {**result, "first_step_extra_s": first - settled, **parts}


def recovery_time(budget):
    """The first report of a process, with the environment read in full, on a real fault."""
    rnn, x = nn.LSTM(4, 8).cuda(), torch.randn(66000, 2, 4, device="cuda")
    with torch.no_grad():
        for piece in x.chunk(2):
            copy.deepcopy(rnn).cuda()(piece)
        step = cudnn_guard(lambda: rnn(x))
        first = seconds(step)
        yield "From a fault to the next good step", {"first_step_extra_s": first - seconds(step, 3)}


@contextlib.contextmanager
def _capped(size):
    cap_memory(size)
    try:
        yield
    finally:
        cap_memory()
