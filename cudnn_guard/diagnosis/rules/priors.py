"""What a symptom suggests before any other fact is known."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_guard.diagnosis.case import FAIR, SLIGHT, Case, Clue
from cudnn_guard.diagnosis.facts import Cause
from cudnn_guard.diagnosis.symptoms import PRIORS

_HOW: dict[Cause, str] = {
    "arch_mismatch": "can mean that the build has no code for this GPU",
    "driver_mismatch": "can mean that the driver is too old for the build, or in a bad state",
    "library_conflict": "can mean that CUDA or cuDNN libraries of different versions are mixed",
    "library_missing": "can mean that cuDNN, or a library that it loads, was not found",
    "out_of_memory": "is often a lack of GPU memory in disguise",
    "size_limit": "can mean that a tensor is larger than a kernel can handle",
    "bad_index": "can be the echo of an index out of range in an earlier operation",
    "usage_error": "can mean that the call or its input is not valid",
    "cudnn_bug": "can be a fault of cuDNN with this particular input",
    "hardware": "can come from a failing, overheated or reset GPU",
    "unknown": "has many causes, and the facts at hand do not decide between them",
}


def clues(case: Case) -> Iterator[Clue]:
    if case.symptom is None:
        return
    for cause, weight in PRIORS[case.symptom.family].items():
        yield Clue(cause, weight, f"{case.symptom.label} {_HOW[cause]}.", background=True)
    if case.has("could not create cudnn handle") and case.has("_internal_error", "_alloc_failed"):
        yield Clue("out_of_memory", FAIR, "cuDNN could not start, as happens when the framework has taken all memory.")
    if case.kind == "rnn" and case.family == "execution":
        # RNNs usually follow an embedding, and are not where a lack of kernels or of workspace shows most.
        yield Clue("bad_index", SLIGHT // 2)
