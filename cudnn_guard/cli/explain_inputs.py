"""From the files and folders that `explain` is given to the one text that it diagnoses."""

from __future__ import annotations

import itertools
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cudnn_guard.cli.explain_files import InputError, looks_binary, read_text
from cudnn_guard.diagnosis.reading import LogReader, has_gpu_error
from cudnn_guard.diagnosis.reading.first_failure import LogSummary, first_to_fail, summarise_log
from cudnn_guard.diagnosis.reading.formats import unwrap_json
from cudnn_guard.reporting.incident import Incident
from cudnn_guard.reporting.stored import IncidentError, IncidentReport, read_incident
from cudnn_guard.reporting.summary import Summary

MOST_FILES = 1024

_MOST_ENTRIES = 100_000  # of a folder, logs or not
_LOG_NAME = re.compile(
    r"(?i)[^.]*|.*\.(?:log|out|err|stdout|stderr|txt|jsonl?|ndjson|ipynb|html?|[oe]?\d+)(?:\.\w+z2?)?"
)
_NOT_LOGS = ("events.out.tfevents", "requirements", "core.", ".")


@dataclass(frozen=True)
class Input:
    """The text or the incident to diagnose."""

    text: str = ""
    incident: IncidentReport | None = None
    first_failure: str | None = None  # the file that was chosen from among several that failed
    summary: Summary | None = None  # of the incident reports


@dataclass(frozen=True)
class _Log:
    """One of several files. Its text stays packed until it is chosen, so that a thousand fit in little memory."""

    name: str
    packed: bytes
    summary: LogSummary


def read_inputs(names: Sequence[str]) -> Input:
    """Raises InputError, whose text begins with the name of the input at fault."""
    logs: list[_Log] = []
    incidents: list[tuple[IncidentReport, str]] = []
    files = list(_files(names))
    for name, was_named in files:
        try:
            text = read_text(name)
            incident = read_incident(text, redact)
        except (InputError, IncidentError) as error:
            if len(files) > 1 and (not was_named or _is_empty(name)):  # a healthy rank may have written nothing
                continue
            raise InputError(f"{display_name(name)}: {error}") from None
        if len(files) == 1:
            return Input(text, incident, summary=_summary([incident] if incident else []))
        if incident:
            incidents.append((incident, name))
        elif (has_error := has_gpu_error(text)) or not looks_binary(text):
            logs.append(_Log(name, zlib.compress(text.encode(), 1), summarise_log(Path(name), text, has_error)))
    if not logs and not incidents:
        raise InputError(f"{display_name(names[0])}: it holds no log that can be read")
    summary = _summary([report for report, _ in incidents])
    if incidents:
        report, name = min(incidents, key=lambda each: _gravity(each[0].incident))
        if not report.incident.recovered or not any(log.summary.failed for log in logs):
            return Input(incident=report, first_failure=name, summary=summary)
    return replace(_joined(logs), summary=summary)


def _gravity(incident: Incident) -> tuple[bool, bool, str]:
    return incident.recovered, incident.exact, incident.time


def _summary(reports: Sequence[IncidentReport]) -> Summary | None:
    summary = Summary(endings=[report.ending for report in reports if report.ending])
    for report in sorted(reports, key=lambda report: report.incident.time):
        summary.add(report.incident)
    return summary if reports else None


def display_name(name: str) -> str:
    return "standard input" if name == "-" else name


def redact(value: str) -> str:
    """Only a file's name and an incident's values are repeated as they are. Of a log, just known words are."""
    from cudnn_guard.environment import redaction  # slow to import, and most runs do not need it

    return redaction.redact(value)


def _joined(logs: Sequence[_Log]) -> Input:
    """The logs of the process that failed first, then the files that belong to no rank, such as `collect_env`'s."""
    first = first_to_fail([log.summary for log in logs])
    chosen = [log for log in logs if log.summary.process in first]
    others = [log for log in logs if log.summary.process not in first]
    shared = [log for log in others if not log.summary.failed and (log.summary.rank is None or not chosen)]
    reader = LogReader()
    for log in chosen + shared:
        reader.feed(f"{unwrap_json(zlib.decompress(log.packed).decode())}\n\n".encode(errors="replace"))
    is_choice = len(first) == 1 and len(shared) < len(others)
    return Input(
        reader.text(), first_failure=next(log.name for log in chosen if log.summary.failed) if is_choice else None
    )


def _files(names: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Each file, and whether it was named itself."""
    count = itertools.count(1)
    for name in dict.fromkeys(names):
        is_folder = name != "-" and os.path.isdir(name)
        for file in _logs_in(name) if is_folder else [name]:
            if not os.path.basename(file).startswith("incident-") and next(count) > MOST_FILES:
                raise InputError(f"{name}: there are more than {MOST_FILES:,} logs. Name those of the run that failed")
            yield file, not is_folder


def _logs_in(folder: str) -> Iterator[str]:
    entries = found = 0
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "site-packages")))
        if (entries := entries + len(folders) + len(files)) > _MOST_ENTRIES:
            raise InputError(f"{folder}: it holds more than {_MOST_ENTRIES:,} files. Name the folder of the logs")
        for name in sorted(files):
            path = os.path.join(parent, name)
            if _LOG_NAME.fullmatch(name) and not name.startswith(_NOT_LOGS) and os.path.isfile(path):
                found += 1
                yield path
    if not found:
        raise InputError(f"{folder}: cannot read it: the folder holds no logs")


def _is_empty(name: str) -> bool:
    return os.path.isfile(name) and not os.path.getsize(name)
