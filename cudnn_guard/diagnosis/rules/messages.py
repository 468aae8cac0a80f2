"""Messages that name their cause."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_guard.diagnosis.case import DECISIVE, STRONG, Case, Clue
from cudnn_guard.diagnosis.facts import Cause
from cudnn_guard.diagnosis.rules import loader
from cudnn_guard.diagnosis.symptoms import find_status, quote
from cudnn_guard.diagnosis.tables.signatures import SIGNATURES


def clues(case: Case) -> Iterator[Clue]:
    yield from loader.clues(case)
    status = find_status(case.text)
    text = f"{case.text} cudnn_status_{status.lower()}" if status else case.text  # it may be there only as a number
    seen: set[Cause] = set()
    for signature in SIGNATURES:
        phrase = next((phrase for phrase in signature.phrases if phrase in text), None)
        if phrase is None or signature.cause in seen:
            continue
        seen.add(signature.cause)
        weight = signature.weight
        if (
            signature.cause == "out_of_memory"
            and weight == DECISIVE
            and _another_error_follows(case, signature.phrases)
        ):
            weight = STRONG - 1
        yield Clue(signature.cause, weight, f'"{quote(phrase)}": {signature.meaning}.', signature.fix)


def named_causes(case: Case) -> set[Cause]:
    return {clue.cause for clue in clues(case) if clue.weight >= DECISIVE}


def _another_error_follows(case: Case, phrases: tuple[str, ...]) -> bool:
    """Programs catch a lack of memory and go on, so it is not surely what ended them."""
    rest = case.text[max(case.text.rfind(phrase) for phrase in phrases) :]
    return not case.live and any(error in rest[20:] for error in ("cudnn error:", "cuda error:", "unable to find"))
