"""Known bugs of the versions in use."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_guard.diagnosis.advice import without_cudnn
from cudnn_guard.diagnosis.case import FAIR, SLIGHT, STRONG, WEAK, Case, Clue
from cudnn_guard.diagnosis.tables.bugs import BUGS, Bug
from cudnn_guard.diagnosis.versions import dotted


def clues(case: Case) -> Iterator[Clue]:
    for bug in BUGS:
        version = case.cudnn if bug.component == "cuDNN" else case.torch
        if not version or len(version) < 2 or not bug.first <= (*version, 0)[:3] < bug.fixed or version in bug.spared:
            continue
        evidence = f"With {bug.component} {dotted(version)}, {bug.what}."
        if not case.text:
            if bug.warn_ahead:
                yield Clue("cudnn_bug", FAIR, evidence, bug.fix)
        elif bug.kind == case.kind and all(_holds(case, need) for need in bug.needs):
            weight = FAIR if bug.needs or bug.component == "torch" else WEAK
            yield Clue("cudnn_bug", weight, evidence, f"{bug.fix} Until then, {without_cudnn(case)}.")
    if case.has("plan failed with a cudnnexception") and not case.matches(r"runtimeerror|cudnn error:"):
        yield Clue(
            "cudnn_bug",
            STRONG,
            "This is a warning, known from torch 2.3.0: one of cuDNN's plans failed, and torch went on to the next.",
            "The results are not affected. Upgrade torch to 2.3.1 or later to be rid of the warning.",
        )
    # Source: pytorch/pytorch#53336.
    if case.torch in ((1, 8), (1, 8, 0)) and case.cuda in (None, (10, 2)) and case.family == "not_initialized":
        yield Clue(
            "arch_mismatch",
            FAIR + SLIGHT if (7, 5) in case.cards else WEAK if not case.cards else 0,
            "The default wheel of torch 1.8.0, for CUDA 10.2, is broken on Turing GPUs such as the T4 and RTX 20 cards.",
            "Upgrade torch to 1.8.1 or later, or install the cu111 build of 1.8.0.",
        )


def explains_memory(case: Case, clue: Clue) -> bool:
    """Whether a clue is the one known bug that shows as a plain lack of memory."""
    return clue.cause == "cudnn_bug" and _holds(case, "3d")


def _holds(case: Case, need: str) -> bool:
    operation = case.facts.operation
    if need == "half":
        return bool({"float16", "bfloat16"} & set(operation.dtypes))
    if need == "3d":
        return case.has("conv3d", "3d conv") or any(len(shape) == 5 for shape in operation.shapes)
    return any(major in (10, 11) for major, _ in case.cards)
