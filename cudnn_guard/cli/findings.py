"""Findings as text for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from cudnn_guard.diagnosis.facts import Finding

TITLES = {
    "arch_mismatch": "The build does not support this GPU",
    "driver_mismatch": "The driver does not suit the build",
    "library_conflict": "Libraries of different versions are mixed",
    "library_missing": "A library is missing",
    "out_of_memory": "The GPU ran out of memory",
    "size_limit": "An input is beyond a size limit",
    "bad_index": "A label or index is out of range",
    "usage_error": "The call is not valid",
    "cudnn_bug": "A fault in cuDNN",
    "hardware": "A fault of the GPU or the machine",
    "unknown": "Not decided",
}
_WIDTH = 100
_GLUE = "\0"  # stands for a space inside a command, which must stay on one line to be copied


def format_findings(findings: Iterable[Finding]) -> str:
    """Return a numbered list, with no final line break; empty if there are no findings."""
    return "\n\n".join(
        f"{number}. {TITLES.get(finding.cause, 'Another cause')} ({printable(finding.cause)}, "
        f"{printable(finding.confidence)})\n{_paragraph('Why', finding.evidence)}\n{_paragraph('Fix', finding.fix)}"
        for number, finding in enumerate(findings, 1)
    )


def printable(text: str) -> str:
    """Replace control characters, so that text from a log or a path cannot steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _paragraph(label: str, text: str) -> str:
    parts = printable(text).split("`")
    parts[1::2] = [command.replace(" ", _GLUE) for command in parts[1::2]]
    wrapped = textwrap.fill(
        "`".join(parts),
        _WIDTH,
        initial_indent=f"   {label}: ",
        subsequent_indent=" " * 8,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapped.replace(_GLUE, " ")
