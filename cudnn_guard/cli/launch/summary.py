"""What the launcher says once the program has ended. After a run without trouble, that is nothing."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from pathlib import Path

from cudnn_guard.cli.launch.run_log import RunLog
from cudnn_guard.cli.launch.startup.cudnn_guard_hook import REACHED, UNGUARDED
from cudnn_guard.cli.launch.supervision import ProcessResult
from cudnn_guard.reporting.incident import Incident
from cudnn_guard.reporting.text import gist

_STOPPED_ON_PURPOSE = (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGTERM)


def summarise(process: ProcessResult, run_log: RunLog) -> str:
    summary, unguarded = run_log.summary(), _unguarded(run_log)
    lines = [summary.text("cudnn-guard")] if summary.incidents else []
    lines += [f"cudnn-guard: a process was not guarded: {reason}." for reason in unguarded]
    if process.status not in _STOPPED_ON_PURPOSE and (process.status != 0 or unguarded):
        lines += _explanation(process.output, summary.incidents)
    return "\n".join(lines)


def _unguarded(run_log: RunLog) -> list[str]:
    """Why processes that imported torch got no guard."""
    reasons = list(dict.fromkeys(run_log.lines(UNGUARDED)))
    if Path(run_log.folder).exists() and not Path(run_log.folder, REACHED).exists():
        reasons.append("the command started no Python 3.6 or later on this machine, or hid PYTHONPATH from it")
    return reasons


def _explanation(output: bytes, entries: Sequence[Incident]) -> list[str]:
    """The causes of an error that no guard has seen."""
    from cudnn_guard.cli.findings import format_ranking
    from cudnn_guard.diagnosis.reading import LogReader
    from cudnn_guard.environment import redact

    reader = LogReader()
    reader.feed(_after_reports(output, entries) if entries else output)
    findings = reader.findings()
    if not findings or any(entry.cause == findings[0].cause and not entry.recovered for entry in entries):
        return []
    return ["cudnn-guard: the program's output shows a GPU error.", "", redact(format_ranking(findings))]


def _after_reports(output: bytes, entries: Sequence[Incident]) -> bytes:
    """The guard's reports quote errors that have been dealt with, which must not be blamed for a later failure."""
    output = b" ".join(output.split())
    quotes = {text for entry in entries for text in (gist(entry.error), entry.fix, *_evidence(entry))}
    marks = [b" ".join(quote.encode("utf-8", "replace").split()) for quote in quotes]
    return output[max((output.rfind(mark) + len(mark) for mark in marks if mark and mark in output), default=0) :]


def _evidence(incident: Incident) -> list[str]:
    return [cause["evidence"] for cause in incident.to_dict().get("causes", ())[:1]]
