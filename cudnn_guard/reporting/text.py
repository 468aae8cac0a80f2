"""An incident as text for a tired person."""

from __future__ import annotations

import re
from collections.abc import Sequence

from cudnn_guard.diagnosis.errors import final_message
from cudnn_guard.diagnosis.facts import Facts, Finding, Memory, Operation
from cudnn_guard.diagnosis.text import amount
from cudnn_guard.reporting import memory_text
from cudnn_guard.reporting.incident import Incident
from cudnn_guard.reporting.layout import printable, rows

_IN_WORDS = {  # by the remedy's name
    "release_memory": "freeing cached memory",
    "disable_cudnn": "running without cuDNN",
    "recompute": "recomputing activations",
    "host_memory": "using host memory",
    "split_batch": "splitting the batch or the operation",
}
_MAX_ERROR = 400
_MAX_ACTION = 240
_NOT_ALLOWED = " is not among the allowed remedies"


def headline(incident: Incident, location: str | None, operation: Operation) -> str:
    verb = "recovered from" if incident.recovered else "gave up on"
    where = f" in {printable(location)}" if location else ""
    what = ", ".join(filter(None, (operation.kind, operation.phase)))
    inexact = "" if incident.exact else ", but the result is not exact"
    return f"cudnn_guard {verb} {incident.cause}{where}{f' ({what})' if what else ''}{inexact}"


def summary(
    incident: Incident,
    location: str | None,
    facts: Facts,
    findings: Sequence[Finding],
    notes: Sequence[str],
    width: int,
) -> str:
    """What holds the memory and what to do about it come first."""
    (best, *others), operation, memory = findings, facts.operation, facts.memory
    inputs = zip(operation.dtypes, operation.shapes, strict=True)
    is_plain = memory is not None and best.cause == "out_of_memory" and best.confidence == "certain"
    table = [
        ("Fix", incident.fix),
        *(("Or", f"{fix.text} That saves {amount(fix.saving)}.") for fix in (memory.fixes[1:] if memory else ())),
        ("Did", incident.action),
        *(("Changes", caveat) for caveat in incident.caveats),
        ("Error", gist(incident.error)),
        ("Inputs", ", ".join(f"{dtype}{list(shape)}" for dtype, shape in inputs)),
        ("Where", ", ".join(filter(None, (incident.model, at_step(incident.step, incident.step))))),
        ("Cause", "" if is_plain else f"{best.cause} ({best.confidence}). {best.evidence}"),
        ("Or", ", ".join(f"{other.cause} ({other.confidence})" for other in others[:2])),
        *(("Note", note) for note in notes),
        ("Using", ", ".join(f"{name} {version}" for name, version in facts.environment.packages.items())),
    ]
    bars = memory_text.bars(memory) if memory else []
    return "\n".join((headline(incident, location, operation), *bars, *rows(table, width)))


def follow_up(memory: Memory, fix: str) -> str:
    """What the steps after a shortage have shown."""
    growth = memory_text.growth(memory)
    title = "memory keeps growing" if growth else f"a whole step has shown that it needs {amount(memory.need)}"
    return "\n".join((f"cudnn_guard: {title}", *rows([("Grows", growth), ("Fix", fix)])))


def at_step(first: int | None, last: int | None) -> str:
    if first is None or last is None or first == last:
        return "" if last is None else f"at step {last:,}"
    return f"from step {first:,} to {last:,}"


def many_layers(incident: Incident, layers: str, operation: Operation, count: int) -> str:
    """The one line for a fault that has struck several layers of a model."""
    did = f"The remedy for each is {incident.remedy}."
    if incident.remedy == "disable_cudnn":
        did = "They all run without cuDNN now, which can make the model several times slower."
    return f"{headline(incident, layers, operation)}; {count} times so far. {did}"


def why_not(tried: Sequence[str], reasons: Sequence[str], is_final: bool) -> tuple[str, list[str]]:
    """What the guard did before it gave up, with the reasons that fit in a short sentence; and the rest, as notes.

    `is_final` says that the last reason has ruled out every remedy.
    """
    barred = [reason.removesuffix(_NOT_ALLOWED) for reason in reasons if reason.endswith(_NOT_ALLOWED)]
    left = [reason for reason in reasons if not reason.endswith(_NOT_ALLOWED)]
    left = left[-1:] + left[:-1] if is_final else left
    if barred:
        left.append(f"{_listed(barred)} {'is' if len(barred) == 1 else 'are'} not among the allowed remedies")
    action = (
        f"Tried {_listed([_IN_WORDS.get(name, name) for name in tried])} in vain, and raised the error"
        if tried
        else "Raised the error as it was"
    )
    notes = []
    for place, reason in enumerate(left):
        if not place or len(action) + len(reason) < _MAX_ACTION:
            action += f"{';' if place else ':'} {reason}"
        else:
            notes.append(f"Also, {reason}.")
    return f"{action}.", notes


def gist(error: str) -> str:
    """The line that says what went wrong, without the frames or the boilerplate around it."""
    line = next(iter(final_message(error).splitlines()), "")
    line = re.sub(r"Process \d+ has [\d.]+ \w+ memory in use\. ", "", line)  # one for each user of a shared GPU
    return line if len(line) <= _MAX_ERROR else f"{line[:_MAX_ERROR]}..."


def _listed(names: Sequence[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last
