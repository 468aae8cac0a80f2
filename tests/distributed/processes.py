"""Ranks as real processes on loopback, with a deadline."""

import datetime
import multiprocessing
import os
import time
import traceback

import torch
import torch.distributed as dist


def run_ranks(folder, function, *args, world=2, backend="gloo", deadline=200):
    """What `function(rank, *args)` returns on each rank, or the exception that it raises as text."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed", "torch._dynamo"])
    arguments = (folder, world, backend, dict(os.environ), function, args)
    processes = [context.Process(target=_main, args=(rank, *arguments)) for rank in range(world)]
    for process in processes:
        process.start()
    end = time.monotonic() + deadline
    for process in processes:
        process.join(max(0, end - time.monotonic()))
    hung = [process for process in processes if process.is_alive()]
    for process in hung:
        process.kill()
    assert not hung, "a rank hangs"
    return [torch.load(folder / f"result-{rank}", weights_only=False) for rank in range(world)]


def _main(rank, folder, world, backend, variables, function, args):
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=1000)  # longer than the deadline, which is what must catch a hang
    dist.init_process_group(backend, f"file://{folder}/meeting", timeout, world, rank)
    try:
        result = function(rank, *args)
    except BaseException:
        result = traceback.format_exc()
    torch.save(result, folder / f"result-{rank}")
    os._exit(0)  # as after an error: only a process's exit releases its peers
