"""The real faults that raise nothing, with no option but `check_indices`, in both forms and under `run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loguru import logger
from torch import nn

from cudnn_guard import safe_cudnn
from cudnn_guard.testing import inject
from tests.checks.layers import LAYERS, one_pass
from tests.gpu import silent_faults
from tests.gpu.faults import cap_memory
from tests.gpu.silent_faults import JIT_ONLY, distance
from tests.gpu.test_doctor import doctor
from tests.training import Guarding, both_forms

pytestmark = pytest.mark.gpu

NON_FINITE = ["attention_with_low_scores", "gpt2_with_left_padding", "ctc_with_an_impossible_item"]
GARBAGE = ["convolutions_with_few_channels", "resnet50"]
SLOW = {"attention_with_new_lengths": "enable_cudnn_sdp(False)", "benchmark_with_new_sizes": "cudnn.benchmark = False"}


def guarded(name, form, **options):
    torch.manual_seed(0)
    guarding = Guarding(form, **options)
    getattr(silent_faults, name)(guarding)
    return guarding.incidents


def cured(name, form, error):
    incidents = guarded(name, form)
    assert error in incidents[0].error and incidents[0].cause == "cudnn_bug"
    assert all(each.recovered and each.exact and not each.replayed for each in incidents)


@both_forms
@pytest.mark.parametrize("name", NON_FINITE)
def test_non_finite_values_are_cured(in_a_process, name, form):
    in_a_process(cured, name, form, "non-finite values")


@both_forms
@pytest.mark.parametrize("name", GARBAGE)
def test_garbage_is_cured(in_a_process, name, form):
    in_a_process(cured, name, form, "wrong values", variables=JIT_ONLY)


MISREAD = [
    *(f"attention_with_a_float32_mask{more}" for more in ("", "_in_bfloat16", "_and_dropout")),
    *(f"gradients_in_two_layouts{more}" for more in ("", "_with_dropout")),
    "compiled_attention",
]


@both_forms
@pytest.mark.skipif(torch.__version__ >= "2.14", reason="torch has mended these")
@pytest.mark.parametrize("name", MISREAD)
def test_attention_that_misreads_an_argument_is_cured(in_a_process, name, form):
    in_a_process(cured, name, form, " values")


@both_forms
def test_a_gradient_that_is_left_unwritten_is_cured(in_a_process, form):
    in_a_process(cured, "ctc_with_a_shorter_item", form, "shorter item")


def test_a_compiled_models_garbage_is_cured(in_a_process):
    in_a_process(cured, "compiled_convolution", "block", "wrong values", variables=JIT_ONLY)


def warned(name, form):
    lines = []
    logger.add(lines.append, level="WARNING")
    assert not guarded(name, form)
    assert len(lines) == 1 and SLOW[name] in lines[0]


@both_forms
@pytest.mark.parametrize("name", SLOW)
def test_slow_planning_is_reported_once(in_a_process, name, form):
    in_a_process(warned, name, form)


def refused(form):
    assert not guarded("ids_out_of_range", form, check_indices=True)


@both_forms
def test_a_bad_index_leaves_the_gpu_alive(in_a_process, form):
    in_a_process(refused, form)


def under_run(*arguments, variables=None):
    options, names = [a for a in arguments if a[0] == "-"], [a for a in arguments if a[0] != "-"]
    command = [sys.executable, "-m", "cudnn_guard", "run", *options, "-m", silent_faults.__name__, *names]
    place = {"cwd": Path(__file__).parents[2], "env": {**os.environ, **(variables or {})}}
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, **place)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    return result.stderr


@pytest.mark.parametrize(("names", "variables"), [(NON_FINITE, None), (GARBAGE, JIT_ONLY)], ids=["nan", "garbage"])
def test_run_cures_them_too(tmp_path, names, variables):
    under_run(f"--report-dir={tmp_path}", *names, variables=variables)
    incidents = [json.loads(path.read_text()) for path in tmp_path.glob("incident-*.json")]
    assert sum(each["cause"] == "cudnn_bug" and "cuDNN" in each["error"] for each in incidents) >= len(names)
    assert all(each["recovered"] and each["exact"] for each in incidents)


def test_run_reports_slow_planning_and_bad_indices():
    printed = under_run("--check-indices", *SLOW, "ids_out_of_range")
    assert [printed.count(line) for line in SLOW.values()] == [1, 1]


def test_doctor_finds_the_garbage():
    wrong = {(each["name"], each["phase"]) for each in doctor(JIT_ONLY)["checks"] if each["status"] == "wrong"}
    assert wrong >= {("convolution float16", "forward"), ("convolution bfloat16", "forward")}


def injected_into_every_kernel():
    """cuDNN's own operations have other arguments than those that the CPU tests reach."""
    missed = []
    for name in LAYERS:
        for dtype in (torch.bfloat16,) if "attention" in name else (None, torch.float16):
            expected = one_pass(name, "cuda", dtype)
            for phase in ("forward",) if name == "ctc" else ("forward", "backward"):
                with safe_cudnn() as guard, inject("wrong_values", phase=phase):
                    result = one_pass(name, "cuda", dtype)
                if not (guard.incidents and distance(result, expected) < 0.03):
                    missed.append((name, dtype, phase, len(guard.incidents)))
    assert not missed, missed


def test_every_kernel_has_a_reference(in_a_process):
    in_a_process(injected_into_every_kernel)


def without_room():
    model, x = nn.Conv2d(16, 16, 1).cuda().requires_grad_(False), torch.randn(64, 16, 128, 128, device="cuda")
    expected = model(x).cpu()
    cap_memory(torch.cuda.memory_reserved() + 8 * 2**20)
    with safe_cudnn() as guard:
        assert torch.equal(model(x).cpu(), expected)
    assert not guard.incidents


def test_a_check_gives_way_on_a_full_gpu(in_a_process):
    in_a_process(without_room)


def captured():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)).cuda().eval()
    ids, graph = torch.randint(9, (2, 4), device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = model(ids)
        with safe_cudnn(check_finite=True, check_indices=True) as guard, torch.cuda.graph(graph):
            output = model(ids)
    graph.replay()
    assert torch.equal(output, expected) and not guard.incidents


def test_no_check_breaks_a_capture(in_a_process):
    in_a_process(captured)
