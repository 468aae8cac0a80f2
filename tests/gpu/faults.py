"""Ways to provoke real faults on a GPU."""

import json
import time
from pathlib import Path

import torch

SLICES = ("release_memory", "disable_cudnn", "split_batch")  # `remedies=` for the tests that are about slices
BUSY_SECONDS = 6


def errata(directory, *operations):
    """Environment variables that block every cuDNN engine for "ConvFwd", "ConvBwdFilter" or "ConvBwdData"."""
    rules = [
        {"rule_id": "x", "operation": operation, "engine": engine, "cudnn_version_start": 8000, "cudnn_version_end": -1}
        for operation in operations
        for engine in range(100)
    ]
    path = Path(directory) / f"errata-{'-'.join(operations)}.json"
    path.write_text(json.dumps({"version": 1, "rules": rules}))
    return {"CUDNN_ERRATA_JSON_FILE": str(path)}


def cap_memory(size=None):
    """Limit this process to so many bytes, or lift the limit."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.0 if size is None else size / torch.cuda.mem_get_info()[1])


def fill_the_cache():
    """Leave all but about 2 MiB of the card in torch's cache, where cuDNN cannot reach it."""
    held, size = [], 2**30
    while size >= 2**20:
        try:
            held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.cuda.OutOfMemoryError:
            size //= 2


def assert_on_the_device():
    """An index out of range kills the context, which shows in whatever runs next."""
    torch.nn.functional.embedding(torch.tensor([99], device="cuda"), torch.ones(4, 4, device="cuda"))
    time.sleep(0.5)


def occupy(where, seconds=BUSY_SECONDS):
    """Keep a stream busy with one small kernel, as NCCL does while it waits for a peer."""
    stream = torch.cuda.current_stream() if where == "default" else torch.cuda.Stream(priority=-(where == "urgent"))
    with torch.cuda.stream(stream):
        torch.cuda._sleep(int(seconds * 2e9))
    return stream
