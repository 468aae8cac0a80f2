"""What to do when the facts do not decide."""

from __future__ import annotations

from cudnn_guard.diagnosis.advice import guard
from cudnn_guard.diagnosis.advice.installation import framework_name
from cudnn_guard.diagnosis.advice.runtime import cudnn_off
from cudnn_guard.diagnosis.advice.steps import first_step, in_order, uncapitalised
from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.facts import Cause
from cudnn_guard.diagnosis.reporter import Action

_INSTALLATION = ("arch_mismatch", "driver_mismatch", "library_conflict", "library_missing")
# The first step of these fixes is quick to try, and so is its own test.
_CURED_AT_ONCE: dict[Cause, Action] = {
    "out_of_memory": Action.SMALLER_INPUT,
    "size_limit": Action.SMALLER_INPUT,
    "cudnn_bug": Action.DISABLE_CUDNN,
}
_SILENT = ("wrong_numbers", "plan_warning")


def lead_with_a_test(case: Case, cause: Cause, fix: str, *, is_quick: bool) -> str:
    """The best guess's fix after the one test that tells it from its rivals; empty if no test is needed."""
    is_cured = case.facts.cured_by or case.facts.transient
    if is_cured or case.family in ("slow", "waste"):
        return ""  # the cure, or the fix, is that test
    raises = case.family not in _SILENT and (not case.is_fatal or cause == "bad_index")
    if guard.can_run(case) and raises and not is_quick and cause not in (*_INSTALLATION, "hardware"):
        then = "" if cause == "unknown" else f" If it is this one, {uncapitalised(first_step(fix))}"
        return guard.run_to_decide(case) + then
    is_quick = is_quick or (cause in _CURED_AT_ONCE and not case.has_failed(_CURED_AT_ONCE[cause]))
    if (is_quick or "`unset LD_LIBRARY_PATH`" in first_step(fix)) and not case.live:
        alone = " Stop other programs on the GPU for that run." * (cause == "out_of_memory" and "Stop other" in fix)
        led = f"To decide, {uncapitalised(first_step(fix))}{alone} If the error stays, the cause is another."
    else:
        led = (test := _test(case, cause)) and f"To decide, {test}. If so, {uncapitalised(fix)}"
    if case.live or case.cards or case.environment.framework_version or cause == "unknown":
        return led
    return f"{led or fix} For a surer answer, add the output of {_source_of_facts(case)}."


def narrow_down(case: Case) -> str:
    if case.live:
        return (
            f"{guard.check_indices(case) if case.is_fatal else ''} Run with `CUDA_LAUNCH_BLOCKING=1 "
            "CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr`, which shows the first failure and cuDNN's own reason, "
            "and check the machine with `cudnn-guard doctor`."
        ).strip()
    known = {
        "the GPU's model": case.cards,
        "the driver's version": case.driver,
        f"{framework_name(case)}'s version": case.environment.framework_version,
        "its CUDA version": case.cuda or case.environment.cuda_toolkit,
    }
    missing = [name for name, value in known.items() if not value]
    ask = f"Not known: {', '.join(missing)}. Add the output of {_source_of_facts(case)} and ask again."
    blocking = "Run again with `CUDA_LAUNCH_BLOCKING=1`, so that the first failure is the one reported."
    return in_order(
        case,
        (None, ask if missing else "" if case.has("cuda_launch_blocking") else blocking),
        cudnn_off(case),
        (None, "Save checkpoints often until the cause is found." if case.facts.training is not False else ""),
    )


def _source_of_facts(case: Case) -> str:
    return "`python -m torch.utils.collect_env`" if case.is_torch else "`nvidia-smi` and `pip list`"


def _test(case: Case, cause: Cause) -> str:
    is_torch = case.environment.framework == "pytorch"
    if cause in _INSTALLATION and is_torch and (case.cards or case.torch or cause != "arch_mismatch"):
        return "run `cudnn-guard doctor --python <the program's Python>`, and see whether it finds this fault"
    if cause == "cudnn_bug" and (
        case.has_failed(Action.DISABLE_CUDNN) or case.facts.cured_by or case.family in _SILENT
    ):
        return ""
    listing = "`where cudnn*`" if case.windows else "a run with `LD_DEBUG=libs`"
    tests: dict[Cause, str] = {
        "arch_mismatch": "see whether the GPU that `nvidia-smi` names is too new or too old for the build's CUDA",
        "driver_mismatch": "see whether `nvidia-smi` fails, or shows an older CUDA version than the build's",
        "library_conflict": f"see whether {listing} shows cuDNN in more than one folder",
        "library_missing": "see whether a run with `CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr` names a library",
        "out_of_memory": "watch `nvidia-smi -l 1`, and see whether the GPU is full as it fails",
        "size_limit": "see whether a much smaller input passes although the GPU had memory to spare",
        "usage_error": "run the same input on the CPU in a single process, and see whether it gives a clearer error",
        "cudnn_bug": "see whether the same input passes without cuDNN",
        "hardware": "see whether the same job passes on another GPU"
        + ("" if case.windows else ", or `sudo dmesg | grep Xid` lists faults"),
    }
    return tests.get(cause, "")  # the fix for a bad index begins with its own test
