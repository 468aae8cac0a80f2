"""All the advice that names a remedy or an option of the guard."""

from __future__ import annotations

from cudnn_guard.diagnosis.advice.steps import uncapitalised
from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.facts import Cause
from cudnn_guard.diagnosis.reporter import Action
from cudnn_guard.diagnosis.tables.signatures import NO_PAGING_FILE

# The wording of a torch before 2.4, which the guard does not support.
_OLD_TORCH = (
    "total capacity;",
    "total capacty",
    "torch.cuda.outofmemoryerror:",
    "unable to find a valid cudnn algorithm",
    "no valid convolution algorithms",
    "cuda runtime error (",
    "runtimeerror: cudnn_status_",
    "/thc/",
    "/thcunn/",
    "result = self.forward(*input",
    "result = forward_call(*input",
    "return forward_call(*input",
)
_KEYWORDS = {  # by the flag of `cudnn-guard run`
    "--check-indices": "check_indices=True",
    "--check-finite": "check_finite=True",
    "--host-memory": "host_memory",
}
_NOT_THE_GPUS_MEMORY = ("defaultcpuallocator", *NO_PAGING_FILE)
_CURES: dict[Cause, tuple[str, ...]] = {
    "out_of_memory": ("release_memory", "split_batch", "recompute", "host_memory"),
    "size_limit": ("split_batch", "disable_cudnn"),
    "cudnn_bug": ("disable_cudnn",),
}
_RNN_MODES = ("rnn backward can only be called", "_cudnn_rnn_backward", "double backwards is not supported")


def can_run(case: Case) -> bool:
    """Whether `cudnn-guard run` is news to this person, and would reach their program."""
    if case.live or case.framework != "pytorch" or case.reporter.uses_guard:
        return False
    if case.has("zluda"):  # the guard is untried there
        return False
    if not case.is_torch and not case.has(".py", "python", "non-contiguous") and case.kind != "attention":
        return False
    seems_old = case.has(*_OLD_TORCH) or (case.cuda or (12,)) < (11, 8) or (case.reporter.year or 2024) < 2024
    is_old = case.torch < (2, 4) if case.torch else seems_old
    # An embedded Python ignores PYTHONPATH, by which the guard is loaded.
    return not is_old and (case.python or (3, 10)) >= (3, 10) and case.reporter.installer != "embedded"


def run_to_cure(case: Case, cause: Cause) -> str:
    """The advice to use `cudnn-guard run`, or nothing where it would not cure the fault."""
    if cause == "bad_index" and not case.live:
        return check_indices(case)
    if not can_run(case) or case.is_fatal or case.family in ("slow", "plan_warning"):
        return ""
    if cause == "out_of_memory" and not case.has(*_NOT_THE_GPUS_MEMORY):
        return _for_memory(case)
    if cause == "size_limit":
        return f"{_start(case)}: it splits the failing call or runs it without cuDNN, with the same result."
    if case.has_failed(Action.DISABLE_CUDNN) and case.kind != "attention":
        return ""
    if cause == "cudnn_bug" and case.family == "wrong_numbers":
        return _for_wrong_results(case)
    if cause == "cudnn_bug" or (cause == "usage_error" and case.has(*_RNN_MODES)):
        return f"{_start(case)}: it runs only the failing layer without cuDNN."
    return ""


def is_best(case: Case, cause: Cause) -> bool:
    """Whether the guard comes first for someone who does not edit the program. It cannot mend their data."""
    return cause != "bad_index" and case.family != "wrong_numbers"


def run_to_decide(case: Case) -> str:
    return (
        f"To decide, {uncapitalised(_start(case, '--check-indices'))}: it tests the causes as the error happens, "
        "and gets past a lack of memory, a size limit or a fault of cuDNN."
    )


def check_indices(case: Case) -> str:
    effect = "a bad label or id then raises an IndexError that names it, before it reaches the GPU"
    if "check_indices" in case.facts.options:
        return ""
    if case.facts.form:
        return f"Run again with {_option(case, '--check-indices')}: {effect}."
    if case.reporter.uses_guard:
        return f"Give the guard `check_indices=True`, or `--check-indices` with `run`: {effect}."
    return f"{_start(case, '--check-indices')}: {effect}." if can_run(case) else ""


def allow_remedies(case: Case, cause: Cause) -> str:
    """For a guard that has given up, and was not allowed a remedy for this cause."""
    facts = case.facts
    if not facts.form or facts.cured_by or facts.transient or case.is_fatal:
        return ""
    cures = (name for name in _CURES.get(cause, ()) if name != "recompute" or facts.training)
    barred = " or ".join(f"`{name}`" for name in cures if not case.guard_allows(name))
    return barred and f"Add {barred} to `{'--remedies' if facts.form == 'run' else 'remedies='}`."


def allow_more_host_memory(case: Case) -> str:
    """For a guard that has given up at the limit that the user gave it."""
    has_failed = case.guard_allows("host_memory") and not case.facts.cured_by and case.has("cuda out of memory")
    if has_failed and "host_memory" in case.facts.options:
        return f"Give {_option(case, '--host-memory')} a larger size, if the host has the memory."
    return ""


def memory_remedy_evidence(case: Case) -> str:
    """What it shows that one of the remedies for memory has worked."""
    return {
        "recompute": "The step passed with fewer activations kept.",
        "host_memory": "The call passed with some of its data in host memory.",
    }.get(case.facts.cured_by or "", "")


def _for_memory(case: Case) -> str:
    if case.weights_do_not_fit:
        return f"{_start(case)}: the weights that do not fit then stay in host memory, which is slower."
    return f"{_start(case)}: it makes the work fit, even for one large input, exactly but more slowly."


def _for_wrong_results(case: Case) -> str:
    if case.has("nan", "non-finite", "black"):
        return f"{_start(case, '--check-finite')}: it runs a layer that gives NaN again without cuDNN."
    return f"{_start(case)}: it compares cuDNN's results with a reference, and avoids the wrong ones."


def _start(case: Case, flag: str = "") -> str:
    needs = "" if case.torch or case.has("torch.outofmemoryerror") else " (for torch 2.4 or later)"
    if case.reporter.in_notebook:
        call = f"import cudnn_guard; cudnn_guard.install({_KEYWORDS.get(flag, '')})"
        return f"Restart the notebook's kernel, and run `{call}` first{needs}"
    return f"Start the program with `{f'cudnn-guard run {flag}'.strip()}` before its usual command{needs}"


def _option(case: Case, flag: str) -> str:
    return f"`{flag if case.facts.form == 'run' else _KEYWORDS[flag]}`"
