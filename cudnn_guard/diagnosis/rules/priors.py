"""What a symptom suggests before any other fact is known."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_guard.diagnosis.case import SLIGHT, Case, Clue
from cudnn_guard.diagnosis.facts import Cause
from cudnn_guard.diagnosis.symptoms import PRIORS, find_phrase

_HOW: dict[Cause, str] = {
    "arch_mismatch": "can mean that the build has no code for this GPU",
    "driver_mismatch": "can mean that the driver is too old for the build, or in a bad state",
    "library_conflict": "can mean that CUDA or cuDNN libraries of different versions are mixed",
    "library_missing": "can mean that cuDNN, or a library that it loads, was not found",
    "out_of_memory": "can be a lack of GPU memory in disguise",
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
    # cuDNN's status is only the echo of a kernel that crashed, if there was one.
    crash = find_phrase(case.message, ("illegal_access", "launch_failure"))
    if crash and crash.family != case.family:
        for cause, weight in PRIORS[crash.family].items():
            yield Clue(cause, weight // 2, f"{crash.label} {_HOW[cause]}.", background=True)
        yield Clue("out_of_memory", -SLIGHT)
    if case.framework != "pytorch" and case.family in ("execution", "internal", "not_initialized"):
        yield Clue("bad_index", -SLIGHT)  # the echo comes from torch's assertions on the GPU
    if case.kind == "rnn" and case.family in ("execution", "internal", "mapping"):
        yield Clue("bad_index", SLIGHT // 2, "An RNN often follows an embedding, whose bad id shows only in the RNN.")
