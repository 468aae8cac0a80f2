"""Known bugs of the versions in use."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_guard.diagnosis.advice.installation import suitable_build
from cudnn_guard.diagnosis.advice.runtime import cudnn_off
from cudnn_guard.diagnosis.advice.steps import in_order
from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.evidence import FAIR, SLIGHT, STRONG, WEAK, Evidence
from cudnn_guard.diagnosis.symptoms import find_phrase
from cudnn_guard.diagnosis.tables.bugs import BUGS, Bug, Trigger
from cudnn_guard.diagnosis.tables.statuses import NON_FINITE_VALUES
from cudnn_guard.diagnosis.versions import dotted, older

_COSTLY = ("slow", "waste")  # turning cuDNN off is no cure for these
_OF_THE_MACHINE = (Trigger.SM_120, Trigger.TORCH_BEFORE_2_14_1)  # the other triggers need a failing call


def evidence(case: Case) -> Iterator[Evidence]:
    for bug, reason in _present(case):
        if not case.text:
            if bug.warn_ahead and all(_holds(case, need) for need in bug.needs if need in _OF_THE_MACHINE):
                yield Evidence("cudnn_bug", FAIR, reason, bug.fix)
        elif _applies(case, bug):
            fix = bug.fix if case.family in _COSTLY else in_order(case, (None, bug.fix), cudnn_off(case))
            if bug.silent == NON_FINITE_VALUES:  # few releases mend these
                fix = in_order(case, cudnn_off(case), (None, bug.fix))
            weight = FAIR if bug.needs or bug.component == "torch" else WEAK
            yield Evidence("cudnn_bug", weight, reason, fix, leads=True)
    if case.family == "plan_warning":
        yield Evidence(
            "cudnn_bug",
            STRONG,
            "This is a warning, known from torch 2.3.0: one of cuDNN's plans failed, and torch went on to the next.",
            "Upgrade torch to 2.3.1 or later to be rid of the warning. The job can go on meanwhile.",
        )
    # Source: pytorch/pytorch#53336, #53473 and #53896.
    broken_wheel = case.torch in ((1, 8), (1, 8, 0)) and case.cuda in (None, (10, 2))
    if broken_wheel and case.family in ("not_initialized", "cublas") and (not case.cards or (7, 5) in case.cards):
        yield Evidence(
            "arch_mismatch",
            STRONG if case.cards else WEAK,
            "The default wheel of torch 1.8.0, for CUDA 10.2, is broken on Turing GPUs such as the RTX 20 cards.",
            "Upgrade torch to 1.8.1 or later, or install the cu111 build of 1.8.0.",
        )
    # Source: pytorch/pytorch#88038.
    may_be_old = case.cuda_bounds is None or older(case.cuda_bounds[0], (11, 8))
    if case.has("cufft_internal_error") and may_be_old and (not case.cards or (8, 9) in case.cards):
        reason = "On RTX 40 cards, the cuFFT of CUDA 11.7 and earlier fails in this way."
        weight = STRONG - WEAK if case.cards or case.cuda_bounds else WEAK + SLIGHT
        yield Evidence("arch_mismatch", weight, reason, suitable_build(case, (8, 9)))


def memory_evidence(case: Case) -> Iterator[Evidence]:
    """The bugs that show as a plain lack of memory."""
    for bug, reason in _present(case):
        if bug.wastes_memory and _applies(case, bug):
            yield Evidence("cudnn_bug", STRONG + WEAK, reason, bug.fix, leads=True)


def _present(case: Case) -> Iterator[tuple[Bug, str]]:
    for bug in BUGS:
        version = case.cudnn if bug.component == "cuDNN" else case.torch
        if version and len(version) > 1 and bug.first <= (*version, 0)[:3] < bug.fixed and version not in bug.spared:
            yield bug, f"With {bug.component} {dotted(version)}, {bug.what}."


def _applies(case: Case, bug: Bug) -> bool:
    is_late = case.kind is None and Trigger.ILLEGAL_ACCESS in bug.needs  # such a fault shows in a later call
    return (is_late or bug.kind == case.kind) and all(_holds(case, need) for need in bug.needs)


def _holds(case: Case, need: Trigger) -> bool:
    operation = case.facts.operation
    if need is Trigger.HALF_PRECISION:
        return bool({"float16", "bfloat16"} & set(operation.dtypes))
    if need is Trigger.INPUT_3D:
        return case.has("conv3d", "3d conv") or any(len(shape) == 5 for shape in operation.shapes)
    if need is Trigger.LENGTH_1:
        return any(shape[2:3] == (1,) for shape in operation.shapes) or case.matches(
            r"decode|len(?:gth)?(?: of| ?=)? ?1\b"
        )
    if need is Trigger.HALF_TILE:
        return case.has("non-finite") and any(len(shape) == 4 and shape[2] % 128 == 64 for shape in operation.shapes)
    if need is Trigger.ZERO_INFINITY:
        return case.has("non-finite", "zero_infinity")
    if need is Trigger.CUDNN_BEFORE_9_15:
        return case.cudnn is None or case.cudnn < (9, 15)
    if need is Trigger.SM_120:
        return (12, 0) in case.cards
    if need is Trigger.ILLEGAL_ACCESS:
        return find_phrase(case.message, ("illegal_access",)) is not None or case.family == "execution"
    if need is Trigger.TORCH_BEFORE_2_14_1:
        return case.torch is None or case.torch < (2, 14, 1)
    if need is Trigger.BACKWARD:
        return operation.phase == "backward"
    if need is Trigger.MASK_TYPE:
        return case.family == "wrong_numbers" and {"float32"} < set(operation.dtypes) and operation.phase == "forward"
    if need is Trigger.GRADIENT_LAYOUT:
        return case.has("with the strides of the first")
    if need is Trigger.SHORT_ITEM:
        return case.has("beyond the end of a shorter item")
    if need is Trigger.MISALIGNED:
        return case.has("not aligned to 16 bytes")
    return need is Trigger.SM_10_OR_11 and any(major in (10, 11) for major, _ in case.cards)
