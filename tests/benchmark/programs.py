"""Whole programs on 60% of their peak: with only `install()`, and as a user would make them fit by hand.

A time is that of the last three steps, against the same steps with no cap. `bus_limit` is the least that it could be,
were all copies to run beside the kernels: it counts the lasting tensors beyond the cap, but no activations.
"""

import contextlib
import faulthandler
import importlib
import multiprocessing
import os
import random
import statistics
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import cudnn_guard
from tests.benchmark import programs_images as images
from tests.benchmark import programs_text as text
from tests.benchmark.programs_setup import Run
from tests.benchmark.timing import seconds

SHARE = 0.6
VARIANTS = ("bare", "guard", "by hand")
_SETTLED_STEPS = 3
_ROUNDING = 0.02  # of the results' norm, after a dozen steps in half precision
_LIBRARIES = (
    *("torch._dynamo", "torch.distributed.fsdp", "torchvision", "timm", "accelerate", "transformers.trainer"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "clip", "gpt2", "llama")),
    "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
    "cudnn_guard.guard",
)


class Program(NamedTuple):
    function: object
    by_hand: str  # what it does to fit without the guard
    reads: int = 1  # how often a step uses all its lasting tensors


PROGRAMS = {
    program.function.__name__: program
    for program in (
        Program(text.sft_rare_long_batch, "accumulation for the long batch"),
        Program(text.full_finetune_adamw, "FSDP2's CPU offload"),
        Program(text.llm_weights_generate, "accelerate's device map", reads=8),
        Program(images.diffusers_pipeline, "diffusers' group offloading"),
        Program(text.trainer_with_evaluation, "eval_accumulation_steps", reads=0),
        Program(text.dpo_accelerate, "checkpointing each row"),
        Program(images.wgan_gradient_penalty, "accumulation"),
        Program(text.compiled_nanogpt, "accumulation"),
        Program(text.fsdp2_one_rank, "FSDP2's CPU offload, and checkpointing"),
        Program(images.validation_forgot_no_grad, "no_grad", reads=0),
        Program(images.leak_appended_outputs, "outputs on the CPU", reads=0),
        Program(text.threaded_server, "smaller batches"),
        Program(images.nerf_plain_tensors, "accumulation"),
        Program(images.neighbour_comes_and_goes, "save_on_cpu beside the neighbour", reads=0),
    )
}


def preload():
    """Import once what the programs need. CUDA must not have started before `measure` forks."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for name in _LIBRARIES:
        importlib.import_module(name)


def measure(name, variant, cap=None, deadline=120):
    """`run` in a forked child. One that dies, or takes longer than the deadline, gives only an "error"."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _end_after, (deadline,)) as pool:
        try:
            return pool.submit(run, name, variant, cap).result()
        except BrokenProcessPool:
            return {"error": f"the process died, or took over {deadline} s"}


def run(name, variant, cap=None):
    """One of the `VARIANTS` under a cap in bytes, in this process, which is of no use afterwards."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    current, found = Run(variant == "by hand", cap), {}
    if cap:
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    if variant == "bare":
        register_optimizer_step_post_hook(current.note_memory)
    incidents = cudnn_guard.install().incidents if variant == "guard" else []
    torch.manual_seed(0)
    random.seed(0)
    start = time.perf_counter()
    try:
        with contextlib.redirect_stdout(None):
            results = PROGRAMS[name].function(current)
        found["result"] = [value for each in results for value in torch.as_tensor(each).flatten().tolist()]
    except Exception as error:
        traceback.print_exc()
        found["error"] = f"{type(error).__name__} after {len(current.ends)} steps"
    found.update(ends=[end - start for end in current.ends], held=current.held[:-1])
    found.update(peak=torch.cuda.max_memory_allocated(), exact=all(each.exact for each in incidents))
    found["remedies"] = "+".join(dict.fromkeys(each.remedy or "none" for each in incidents))
    if variant == "bare" and current.device == "cuda":
        found["bandwidth"] = _bandwidth()
    return found


def cap_of(bare):
    return int(SHARE * bare["peak"])


def compare(bare, other):
    """The figures of a run under the cap. `settling_s` is what its earlier steps have lost beyond a settled one's."""
    if "error" in other:
        return {"error": other["error"]}
    expected, found = (torch.tensor(each["result"], dtype=torch.float64) for each in (bare, other))
    difference, earlier = float((found - expected).norm() / expected.norm()), len(bare["ends"]) - _SETTLED_STEPS
    lost = other["ends"][earlier - 1] - bare["ends"][earlier - 1] - earlier * max(0, _step(other) - _step(bare))
    figures = {"time": _step(other) / _step(bare), "settling_s": max(0.0, lost)}
    return {**figures, "equal": other["exact"] and difference <= _ROUNDING, "difference": difference}


def bus_limit(name, bare):
    """What is beyond the cap crosses whenever it is used, and what piles up crosses once."""
    before, *beyond = (max(0, held - cap_of(bare)) for held in bare["held"][-_SETTLED_STEPS - 1 :])
    crossing = PROGRAMS[name].reads * statistics.mean(beyond) + max(0, beyond[-1] - before) / _SETTLED_STEPS
    return {"crossing_MiB": crossing / 2**20, "bus_limit": max(1.0, crossing / bare["bandwidth"] / _step(bare))}


def whole_programs(names=tuple(PROGRAMS)):
    preload()
    rows = []
    for name in names:
        if "error" in (bare := measure(name, "bare")):
            raise RuntimeError(f"{name} fails with no cap: {bare['error']}")
        guarded, by_hand = (measure(name, variant, cap_of(bare)) for variant in VARIANTS[1:])
        row = {"GiB": bare["peak"] / 2**30, "bare_ms": _step(bare) * 1e3, **compare(bare, guarded)}
        row.update(remedy=guarded.get("remedies", ""), **bus_limit(name, bare), how=PROGRAMS[name].by_hand)
        figures = compare(bare, by_hand)
        row["by_hand"] = figures.get("error") or (figures["time"] if figures["equal"] else "another result")
        rows.append(row)
        yield name, row
    times = {key: [row.get(key) for row in rows] for key in ("time", "bus_limit", "by_hand")}
    complete = {key: each for key, each in times.items() if all(isinstance(value, float) for value in each)}
    yield "The geometric mean", {key: statistics.geometric_mean(each) for key, each in complete.items()}


def _end_after(deadline):
    faulthandler.dump_traceback_later(deadline, exit=True)


def _step(measured):
    return (measured["ends"][-1] - measured["ends"][-_SETTLED_STEPS - 1]) / _SETTLED_STEPS


def _bandwidth():
    """In bytes a second, from pinned host memory."""
    source = torch.empty(2**27, dtype=torch.uint8, pin_memory=True)
    return source.nbytes / min(seconds(lambda: source.to("cuda", non_blocking=True)) for _ in range(4))
