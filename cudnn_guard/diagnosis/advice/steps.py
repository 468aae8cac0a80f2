"""Put the steps of a fix in order."""

from __future__ import annotations

from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.reporter import Action
from cudnn_guard.diagnosis.text import pattern

Step = tuple[Action | None, str]  # what it comes to, and a sentence that can stand first or later

_MOST_STEPS = 3


def in_order(case: Case, *steps: Step) -> str:
    """The first few steps, led by what has helped, without the empty ones and those that have failed."""
    return " ".join(_chosen(case, steps))


def until_one_works(case: Case, *steps: Step) -> str:
    """The same for steps of which each is needed only if the one before has not helped."""
    first, *later = _chosen(case, steps) or [""]
    links = ("If the error stays,", "Failing that,")
    return " ".join([first, *(f"{link} {uncapitalised(text)}" for link, text in zip(links, later, strict=False))])


def _chosen(case: Case, steps: tuple[Step, ...]) -> list[str]:
    left = [(action, text) for action, text in steps if text and not case.has_failed(action)]
    left.sort(key=lambda step: step[0] not in case.reporter.helped)
    return [text for _, text in left[:_MOST_STEPS]]


def first_step(fix: str) -> str:
    return pattern(r"(?<=\.) (?=[A-Z])").split(fix, maxsplit=1)[0]


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."


def uncapitalised(text: str) -> str:
    """A name such as "CUDA" or "Poetry" keeps its capital."""
    return text if text[1:2].isupper() or text.startswith(("Poetry", "TensorFlow")) else text[:1].lower() + text[1:]
