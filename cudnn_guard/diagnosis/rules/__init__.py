"""The rules. Each reads a `Case` and yields clues for or against causes, knowing nothing of the other rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from cudnn_guard.diagnosis.case import DECISIVE, FAIR, STRONG, Case, Clue
from cudnn_guard.diagnosis.rules import (
    architecture,
    bugs,
    circumstances,
    driver,
    experiments,
    hardware,
    libraries,
    memory,
    messages,
    priors,
    sizes,
    variables,
)
from cudnn_guard.diagnosis.tables.statuses import HARDWARE_XIDS

_MACHINE_RULES = (architecture, driver, libraries, variables, hardware, bugs)
_FAILURE_RULES = (sizes, experiments, circumstances)


def shows_gpu_error(case: Case, xids: Iterable[int]) -> bool:
    """Whether a log holds anything to diagnose."""
    return bool(case.symptom or HARDWARE_XIDS.keys() & xids or any(c.weight >= FAIR for c in messages.clues(case)))


def machine_clues(case: Case) -> Iterator[Clue]:
    for rule in _MACHINE_RULES:
        yield from rule.clues(case)


def failure_clues(case: Case) -> list[Clue]:
    clues = list(messages.clues(case))
    named = {clue.cause for clue in clues if clue.weight >= DECISIVE}
    if not case.live:
        clues += list(priors.runners_up(clues))
    if case.family != "other" or not any(clue.weight >= STRONG for clue in clues):
        clues += priors.clues(case)
    clues += memory.clues(case, named)
    clues += (clue for rule in _FAILURE_RULES for clue in rule.clues(case))
    # A flaw of the machine need not be this error's cause: it must not outvote a message that names another.
    clues += (clue for clue in machine_clues(case) if not named or clue.cause in named)
    if "out_of_memory" in named:
        wasters = [*bugs.memory_clues(case), *sizes.memory_clues(case)]
        clues += wasters
        if wasters and not case.live:  # whoever reports this has a GPU that would be large enough otherwise
            clues.append(Clue("out_of_memory", -STRONG - FAIR))
    return clues
