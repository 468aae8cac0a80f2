"""The diagnosis of real faults, given the facts that the guard measures in the failing process."""

from dataclasses import replace

import pytest

from cudnn_guard.diagnosis import diagnose
from cudnn_guard.diagnosis.facts import Environment, Facts, Operation, Process
from tests.diagnosis import samples
from tests.diagnosis.samples import GIB, H100, HEALTHY, MIB, machine

CONV = Operation("convolution", "forward", ((8, 3, 32, 32), (16, 3, 3, 3)), ("float32",) * 2, device=0)
LSTM = Operation("rnn", "forward", ((70000, 2, 4),), ("float32",), sequence_length=70000)
GRID = Operation("grid_sample", shapes=((64, 512, 32, 32), (64, 272, 272, 2)), output_elements=64 * 512 * 272 * 272)
WIDE_ATTENTION = Operation("attention", "backward", ((70000, 2, 8, 64),) * 3, ("bfloat16",) * 3)
ATTENTION = Operation("attention", "backward", ((1, 1, 704, 64),) * 3, ("bfloat16",) * 3)
MANY_HEADS = replace(WIDE_ATTENTION, shapes=((1, 70000, 8, 64),) * 3)
PACKED = replace(WIDE_ATTENTION, shapes=((70000, 8, 64),) * 3)
ERRATA = machine(variables={"CUDNN_ERRATA_JSON_FILE": "errata.json"})
JIT_ONLY = machine(variables={"CUDNN_LIB_CONFIG": "GRAPH_JIT_ONLY"})
FULL_CACHE = machine(gpus=(replace(H100, memory_free=2 * MIB, memory_reserved=79 * GIB),))
CAPPED = machine(gpus=(replace(H100, memory_limit=1500 * MIB, memory_reserved=1100 * MIB),))
SHARED = machine(gpus=(replace(H100, memory_free=50 * MIB, other_processes=(Process(4242, 78 * GIB),)),))
CPU_ONLY = Environment(framework="pytorch", framework_version="2.13.0+cpu", unreadable=("NVML: not found",))
NO_SUBLIBRARY = "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE"
EVAL_MODE = "cudnn RNN backward can only be called in training mode"
SECOND_DERIVATIVE = "the derivative for '_cudnn_rnn_backward' is not implemented"
NON_FINITE = "cuDNN produced non-finite values"

# message, machine, operation, the remedy that cures it, cause, words that the finding must have
SURVIVABLE = [
    (samples.NOT_SUPPORTED, HEALTHY, LSTM, "disable_cudnn", "size_limit", "70,000 steps"),
    (samples.NOT_SUPPORTED, HEALTHY, GRID, "split_batch", "size_limit", "2^31"),
    (samples.NOT_SUPPORTED, HEALTHY, GRID, "disable_cudnn", "size_limit", "2^31"),
    (samples.ATTENTION_FAILED, HEALTHY, WIDE_ATTENTION, "split_batch", "size_limit", "65,535"),
    (samples.ATTENTION_FAILED, HEALTHY, MANY_HEADS, "split_batch", "size_limit", "70,000 heads"),
    (samples.ATTENTION_FAILED, HEALTHY, PACKED, "disable_cudnn", "cudnn_bug", "varlen_attn"),
    (EVAL_MODE, HEALTHY, Operation(), "disable_cudnn", "usage_error", ".train()"),
    (SECOND_DERIVATIVE, HEALTHY, Operation(), "disable_cudnn", "usage_error", "second derivative"),
    (samples.NO_ENGINE, ERRATA, CONV, "disable_cudnn", "cudnn_bug", "CUDNN_ERRATA_JSON_FILE"),
    (samples.NO_ENGINE, ERRATA, Operation(), "disable_cudnn", "cudnn_bug", "CUDNN_ERRATA_JSON_FILE"),
    (NO_SUBLIBRARY, JIT_ONLY, Operation("batch_norm"), "disable_cudnn", "library_missing", "CUDNN_LIB_CONFIG"),
    (samples.INTERNAL_ERROR, FULL_CACHE, CONV, "release_memory", "out_of_memory", "empty_cache"),
    ("CUDA error: out of memory", FULL_CACHE, CONV, "release_memory", "out_of_memory", "cache"),
    (samples.OUT_OF_MEMORY, CAPPED, CONV, "split_batch", "out_of_memory", "set_per_process_memory_fraction"),
    (samples.NO_ENGINE, SHARED, CONV, "split_batch", "out_of_memory", "pid 4242"),
    (NON_FINITE, HEALTHY, ATTENTION, "disable_cudnn", "cudnn_bug", "enable_cudnn_sdp(False)"),
    ("cuDNN gave wrong values: off by 140%", FULL_CACHE, GRID, "disable_cudnn", "cudnn_bug", "reference"),
    ("CUDA error: invalid argument", HEALTHY, WIDE_ATTENTION, "split_batch", "size_limit", "65,535"),
    ("RuntimeError: integer out of range", HEALTHY, Operation(), "split_batch", "size_limit", "2^31"),
    ("Triton Error [CUDA]: out of memory", FULL_CACHE, Operation(), "release_memory", "out_of_memory", "cache"),
    ("cuFFT error: CUFFT_INTERNAL_ERROR", FULL_CACHE, Operation(), "release_memory", "out_of_memory", "cache"),
    (samples.OUT_OF_MEMORY, CPU_ONLY, CONV, "split_batch", "out_of_memory", "smaller batch"),
]


@pytest.mark.parametrize("cured", [False, True], ids=["before any remedy", "after the cure"])
@pytest.mark.parametrize(("message", "environment", "operation", "remedy", "cause", "words"), SURVIVABLE)
def test_a_fault_that_the_device_survives(message, environment, operation, remedy, cause, words, cured):
    facts = Facts(environment, operation, device_healthy=True, cured_by=remedy if cured else None)
    best = diagnose(message, facts)[0]
    assert best.cause == cause
    assert words in f"{best.evidence} {best.fix}"
    assert "contiguous" not in f"{best.evidence} {best.fix}"


@pytest.mark.parametrize("environment", [HEALTHY, CPU_ONLY])
@pytest.mark.parametrize("message", [samples.NO_ENGINE, samples.EXECUTION_FAILED, samples.NOT_SUPPORTED])
def test_a_small_call_that_only_works_without_cudnn_is_cudnns_fault(message, environment):
    facts = Facts(environment, CONV, True, cured_by="disable_cudnn", not_cured_by=("release_memory",))
    causes = [finding.cause for finding in diagnose(message, facts)]
    assert causes[0] == "cudnn_bug"
    assert not {"driver_mismatch", "bad_index"} & set(causes)


def test_the_advice_does_not_repeat_what_the_guard_has_done():
    fix = diagnose(samples.NO_ENGINE, Facts(HEALTHY, CONV, True, cured_by="disable_cudnn", form="block"))[0].fix
    assert "Go on under the guard" in fix
    assert "To confirm" not in fix
    assert "cudnn.enabled" not in fix


def test_the_cure_names_memory_although_the_gpu_has_room_again():
    facts = Facts(HEALTHY, CONV, device_healthy=True, cured_by="release_memory")
    assert diagnose(samples.INTERNAL_ERROR, facts)[0].cause == "out_of_memory"


@pytest.mark.parametrize("status", ["EXECUTION_FAILED_CUDART", "INTERNAL_ERROR_HOST_ALLOCATION_FAILED"])
def test_the_status_of_a_dead_context_is_no_evidence(status):
    facts = Facts(FULL_CACHE, LSTM, device_healthy=False, device_error=samples.DEVICE_ASSERT)
    causes = [finding.cause for finding in diagnose(f"cuDNN error: CUDNN_STATUS_{status}", facts)]
    assert causes == ["bad_index", "usage_error"]


def test_cudas_own_error_counts_when_the_health_check_has_none():
    assert diagnose(samples.DEVICE_ASSERT, Facts(HEALTHY, device_healthy=False))[0].cause == "bad_index"


def test_a_device_that_runs_no_kernel_names_the_variable_that_causes_it():
    environment = machine(variables={"CUDA_FORCE_PTX_JIT": "1"})
    best = diagnose(samples.NO_ENGINE, Facts(environment, CONV, False, samples.NO_KERNEL_IMAGE))[0]
    assert (best.cause, best.confidence) == ("arch_mismatch", "certain")
    assert "Unset CUDA_FORCE_PTX_JIT" in best.fix


def test_a_device_that_does_not_answer_is_only_a_guess_at_hardware():
    best = diagnose(samples.EXECUTION_FAILED, Facts(HEALTHY, CONV, False, "timed out after 5 s"))[0]
    assert (best.cause, best.confidence) == ("hardware", "possible")


def test_a_source_line_in_a_wrapped_message_is_no_evidence():
    message = (
        "Caught RuntimeError in replica 0 on device 0.\nOriginal Traceback (most recent call last):\n"
        f"    run()  # CUDA out of memory\nRuntimeError: {samples.NOT_SUPPORTED}"
    )
    assert diagnose(message, Facts(HEALTHY, LSTM, True))[0].cause == "size_limit"


@pytest.mark.parametrize("message", ["", "something else entirely"])
def test_there_is_always_a_finding(message):
    assert [finding.cause for finding in diagnose(message, Facts())] == ["unknown"]


FULL = machine(gpus=(replace(H100, memory_free=50 * MIB, memory_allocated=78 * GIB, memory_reserved=79 * GIB),))


def fix_for(message, environment=FULL, healthy=True, **facts):
    return diagnose(message, Facts(environment, CONV, healthy, **facts))[0].fix


@pytest.mark.parametrize("environment", [FULL, FULL_CACHE, CPU_ONLY])
@pytest.mark.parametrize("cure", [None, "split_batch", "recompute", "host_memory"])
@pytest.mark.parametrize("form", ["decorator", "block", "run"])
def test_the_fix_for_memory_fits_what_the_guard_saw(environment, cure, form):
    inference, training = (
        fix_for(samples.OUT_OF_MEMORY, environment, cured_by=cure, form=form, training=mode) for mode in (False, True)
    )
    assert not [word for word in ("loss", "gradient", "checkpoint", "no_grad") if word in inference]
    assert "gradient accumulation" in training
    assert not [word for word in ("other pro", "cudnn-guard run") if word in inference + training]


@pytest.mark.parametrize(
    ("form", "memory", "indices"),
    [("run", "`--host-memory`", "`--check-indices`"), ("block", "`host_memory`", "`check_indices=True`")],
)
def test_an_option_is_named_as_this_form_takes_it(form, memory, indices):
    assert memory in fix_for(samples.OUT_OF_MEMORY, form=form, not_cured_by=("recompute",), options=("host_memory",))
    assert indices in fix_for(samples.DEVICE_ASSERT, healthy=False, form=form)


@pytest.mark.parametrize("cure", ["recompute", "host_memory"])
def test_a_remedy_for_memory_names_memory(cure):
    assert diagnose(samples.NO_ENGINE, Facts(HEALTHY, CONV, True, cured_by=cure))[0].cause == "out_of_memory"


def test_little_free_memory_proves_nothing_where_the_gpu_shares_the_hosts():
    spark = machine(gpus=(replace(H100, name="NVIDIA GB10", capability=(12, 1), memory_free=100 * MIB),))
    assert diagnose(samples.NO_ENGINE, Facts(spark, CONV, True, cured_by="disable_cudnn"))[0].cause == "cudnn_bug"


def test_an_illegal_access_in_a_huge_call_is_a_size_limit():
    assert (
        diagnose(samples.ILLEGAL_ACCESS, Facts(HEALTHY, GRID, False, samples.ILLEGAL_ACCESS))[0].cause == "size_limit"
    )


@pytest.mark.parametrize(("torch", "is_known"), [("2.13.0", True), ("2.14.1", False)])
def test_the_engines_that_fault_on_sm_120_are_known(torch, is_known):
    card = replace(H100, name="RTX 5090", capability=(12, 0))
    environment = machine(framework_version=torch, cudnn_built="9.23.0", cudnn_loaded="9.23.0", gpus=(card,))
    best = diagnose(samples.ILLEGAL_ACCESS, Facts(environment, CONV, False, samples.ILLEGAL_ACCESS))[0]
    assert ("2.14.1" in best.fix) is is_known


def test_no_fix_advises_the_context_manager_that_raises():
    assert "cudnn.flags" not in fix_for(EVAL_MODE) + fix_for(SECOND_DERIVATIVE)


def test_what_the_guard_already_has_or_has_tried_is_not_advised():
    given = {"form": "block", "options": ("host_memory", "check_indices"), "training": True}
    memory = fix_for(samples.OUT_OF_MEMORY, not_cured_by=("recompute", "host_memory"), **given)
    assert memory.startswith("Give `host_memory` a larger size")
    assert "checkpoint" not in memory
    assert "check_indices" not in fix_for(samples.DEVICE_ASSERT, healthy=False, **given)


def test_no_other_program_is_blamed_where_none_is_listed():
    held = machine(gpus=(replace(H100, memory_free=50 * MIB),))
    best = diagnose(samples.OUT_OF_MEMORY, Facts(held, CONV, True, form="block"))[0]
    assert "outside this process's torch" in best.evidence
    assert "Stop" not in best.fix


def test_under_run_the_fix_begins_with_what_needs_no_edit():
    def fix(message, operation):
        return diagnose(message, Facts(HEALTHY, operation, True, cured_by="disable_cudnn", form="run"))[0].fix

    assert fix(samples.NOT_SUPPORTED, LSTM).startswith("Give it a smaller or shorter input")
    assert fix(NON_FINITE, ATTENTION).startswith("Go on with `cudnn-guard run`")


def test_one_sample_is_no_batch_to_shrink():
    image = Operation("convolution", shapes=((1, 514, 2048, 2048),))
    assert "batch" not in diagnose(samples.NOT_SUPPORTED, Facts(HEALTHY, image, True, form="block"))[0].fix


def test_a_command_is_for_the_package_manager_that_installed_torch():
    environment = machine(installer="uv", architectures=("sm_75",))
    assert "`uv pip install" in fix_for(samples.NO_KERNEL_IMAGE, environment, healthy=None, form="block")
