"""What was tried: the health check, and the remedies that did or did not help."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_guard.diagnosis.case import DECISIVE, FAIR, SLIGHT, STRONG, WEAK, Case, Clue


def clues(case: Case) -> Iterator[Clue]:
    facts = case.facts
    if facts.device_healthy:
        # A failed assertion or a bad access kills the context, and a build without code for the GPU runs nothing.
        yield Clue("bad_index", -2 * DECISIVE)
        yield Clue("arch_mismatch", -SLIGHT)
        yield Clue("hardware", -SLIGHT)
    if facts.cured_by == "release_memory":
        # The retry alone may have been the cure, if the fault was a passing one.
        yield Clue("out_of_memory", STRONG - WEAK, "The call passed once cached memory had been released.")
    elif facts.cured_by == "split_batch":
        evidence = "It works with a smaller batch or input."
        # In a report, "not supported" with no size over a limit has mostly turned out to be memory.
        limit = case.family in ("launch_limits", "illegal_access") or (case.live and case.family == "not_supported")
        yield Clue("out_of_memory", WEAK if limit else FAIR, evidence)
        yield Clue("size_limit", WEAK, evidence)
    elif facts.cured_by == "disable_cudnn":
        yield Clue("cudnn_bug", FAIR if case.live else WEAK + SLIGHT, "The same call works without cuDNN.")
        yield Clue("size_limit", WEAK if case.family == "not_supported" else 0)
        yield Clue("bad_index", -WEAK)
    if facts.cured_by:
        yield Clue("unknown", -SLIGHT)
    if "split_batch" in facts.not_cured_by:
        yield Clue("out_of_memory", -WEAK - SLIGHT)
    if "release_memory" in facts.not_cured_by:
        yield Clue("out_of_memory", -SLIGHT)
    if "disable_cudnn" in facts.not_cured_by and case.kind != "attention":
        yield Clue("cudnn_bug", -WEAK)
        yield Clue("library_conflict", -SLIGHT)
