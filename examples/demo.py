"""A cuDNN error, a wrong result and two kinds of full GPU, each first without the guard and then with it.

On a GPU the faults are real. Without one, or where cuDNN no longer has the bug, they are injected. Each result is
compared with that of an undisturbed run on the CPU.
"""

import contextlib
import itertools
import math
import sys
import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # neither the guard nor this demo needs it
    import torch
from loguru import logger
from torch import nn

from cudnn_guard import cudnn_guard
from cudnn_guard.testing import inject

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RIGHT = "the result is right"


def gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def long_sequence(device):
    """cuDNN's LSTM refuses sequences of over 65,535 steps."""
    lstm, signal = nn.LSTM(4, 8).to(device), torch.randn(66_000 if DEVICE == "cuda" else 100, 2, 4).to(device)
    lstm(signal)[0].square().mean().backward()
    return gradients(lstm)


def impossible_transcript(device):
    """cuDNN's CTC loss ignores `zero_infinity` for an item that cannot emit one of its labels, and raises nothing."""
    scores = torch.randn(10, 3, 6).to(device)
    scores[:, 0, 2] = -math.inf
    labels_and_lengths = ([1, 2, 3, 1, 3, 4, 5], [10, 10, 10], [3, 2, 2])
    rest = [torch.tensor(values, dtype=torch.int32, device=device) for values in labels_and_lengths]
    return nn.CTCLoss(zero_infinity=True, reduction="none")(scores.log_softmax(2), *rest)


def deep_network(device):
    """Its batch norm would change the result of a smaller batch, so the guard must keep the batch whole."""
    blocks = (nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Tanh()) for _ in range(24))
    model, size = nn.Sequential(*blocks).to(device), 256 if DEVICE == "cuda" else 32
    images = torch.randn(4, 16, size, size).to(device)
    for _ in range(2):  # the first step overflows into host memory, and the second recomputes instead
        model.zero_grad()
        nn.functional.mse_loss(model(images), images).backward()
    return gradients(model)


def large_model(device):
    """Its weights alone are too much, so nothing could be run again in a smaller way."""
    width = 4096 if DEVICE == "cuda" else 256
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(8))).to(device)
    with torch.no_grad():
        return model(torch.randn(1, width).to(device))


def half_the_memory(step):
    """Leave the step half of what it needs. Returns the injection that does the same without a GPU."""
    if DEVICE == "cpu":
        with inject("out_of_memory", max_bytes=2**40) as needs:
            step(DEVICE)
        return inject("out_of_memory", max_bytes=needs.peak_bytes // 2)
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.reset_peak_memory_stats()
    step(DEVICE)
    half = torch.cuda.max_memory_allocated() // 2
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(half / torch.cuda.mem_get_info()[1])
    return inject("out_of_memory", max_bytes=half)


def outcome(step, expected):
    torch.manual_seed(0)
    try:
        error = float((step(DEVICE).cpu() - expected).norm() / expected.norm())
    except RuntimeError as problem:
        return f"it dies with {type(problem).__name__}: {str(problem).partition('. ')[0]}"
    if error < 0.01:
        return RIGHT
    return f"nothing is raised, but the result is {f'off by {error:.0%}' if math.isfinite(error) else 'not finite'}"


def show(title, step, injection):
    torch.manual_seed(0)
    expected = step("cpu")
    is_real = outcome(step, expected) != RIGHT
    with contextlib.nullcontext() if is_real else injection:
        print(f"\n{title} ({'real' if is_real else 'injected'})", flush=True)
        print(f"Without the guard, {outcome(step, expected)}.", flush=True)
        print(f"With the guard, {outcome(cudnn_guard(step), expected)}.", flush=True)


def print_briefly(message):
    """A report without its description of the machine."""
    headline, *lines = message.record["message"].splitlines()
    print(headline, *itertools.takewhile(lambda line: line.startswith(" "), lines), sep="\n", file=sys.stderr)


if __name__ == "__main__":
    logger.remove()
    logger.add(print_briefly)
    torch.backends.cudnn.allow_tf32 = False  # to compare with the CPU
    torch.set_num_threads(1)  # on a busy machine, the CPU's threads would wait for each other at each step of the LSTM
    show("1. A cuDNN error", long_sequence, inject("not_supported"))
    show("2. A wrong result", impossible_transcript, inject("wrong_values"))
    show("3. Half the memory that training needs", deep_network, half_the_memory(deep_network))
    show("4. A model that is twice as large as the GPU", large_model, half_the_memory(large_model))
