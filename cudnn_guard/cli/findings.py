"""Findings as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from cudnn_guard.diagnosis.facts import Finding
from cudnn_guard.reporting.layout import paragraph, printable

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
_MOST_RIVALS = 3


def format_findings(findings: Iterable[Finding]) -> str:
    """Return a numbered list, with no final line break; empty if there are no findings."""
    return "\n\n".join(
        f"{number}. {title(finding)} ({printable(finding.cause)}, "
        f"{printable(finding.confidence)})\n{_paragraph('Why', finding.evidence)}\n{_paragraph('Fix', finding.fix)}"
        for number, finding in enumerate(findings, 1)
    )


def format_ranking(findings: Sequence[Finding]) -> str:
    """Rival causes of one error: the first in full, and only the names of the others."""
    others = "; ".join(f"{title(finding)} ({printable(finding.cause)})" for finding in rivals(findings))
    return format_findings(findings[:1]) + (f"\n{_paragraph('Or', others + '.')}" if others else "")


def rivals(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings[1:] if finding.cause != "unknown"][:_MOST_RIVALS]


def title(finding: Finding) -> str:
    return TITLES.get(finding.cause, "Another cause")


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _paragraph(label: str, text: str) -> str:
    return paragraph(f"   {label + ':':<5}", text)
