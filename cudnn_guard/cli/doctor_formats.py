"""The three outputs of `doctor`."""

from __future__ import annotations

import json
from dataclasses import asdict

from cudnn_guard._version import __version__
from cudnn_guard.cli.doctor_report import DoctorReport
from cudnn_guard.cli.findings import format_findings, printable_lines
from cudnn_guard.cli.markdown import escape, fenced, finding_lines
from cudnn_guard.diagnosis.advice.steps import sentence
from cudnn_guard.environment.checks import Check
from cudnn_guard.environment.description import Row, align, rows

FORMAT_VERSION = 1

_MOST_LINES = 8  # of one check's detail in the table; the other two formats have all of it


def as_json(report: DoctorReport) -> str:
    head = {"format_version": FORMAT_VERSION, "cudnn_guard": __version__, "summary": _summary(report)}
    return json.dumps({**head, **asdict(report)}, indent=2)


def as_table(report: DoctorReport) -> str:
    checks: list[Row] = []
    for check in report.checks:
        first, *rest = check.detail.splitlines() or [""]
        if len(rest) > _MOST_LINES:
            rest = ["...", *rest[-_MOST_LINES:]]
        checks.append(
            (_title(check), [f"{_outcome(check):<8} {first}".rstrip(), *(f"{'':<8} {line}" for line in rest)])
        )
    tables = filter(None, (align(_environment(report)), align(checks), _known_bugs(report)))
    sections = [*map(printable_lines, tables), _summary(report)]
    if report.causes:
        sections.append(format_findings(list(report.causes)))
    return "\n\n".join(sections)


def as_markdown(report: DoctorReport) -> str:
    lines = [f"### cudnn-guard {__version__} doctor", "", escape(_summary(report))]
    lines += finding_lines(report.causes)
    lines += ["", "| Check | Result | Detail |", "|---|---|---|"]
    for check in report.checks:
        detail = "see below" if check.is_problem else escape(check.detail)
        lines.append(f"| {escape(_title(check))} | {_outcome(check)} | {detail} |")
    for check in report.checks:
        if check.is_problem:
            lines += ["", f"{escape(_title(check))}:", "", fenced(check.detail)]
    lines += ["", fenced(bugs)] if (bugs := _known_bugs(report)) else []
    lines += ["", "Environment:", "", fenced(align(_environment(report)))]
    return printable_lines("\n".join(lines))


def _known_bugs(report: DoctorReport) -> str:
    """Empty where none could be tried, as on the CPU."""
    if all(bug.present is None for bug in report.known_bugs):
        return ""
    rows: list[Row] = []
    for bug in report.known_bugs:
        outcome = {True: "PRESENT", False: "absent", None: "untried"}[bug.present]
        more = [f"{'':<8} {line}" for line in (sentence(bug.what), bug.fix) if bug.present]
        rows.append((f"{bug.device} {bug.name}", [f"{outcome:<8} {bug.detail}", *more]))
    return f"Known bugs that raise no error:\n{align(rows)}"


def _summary(report: DoctorReport) -> str:
    count = len({bug.name for bug in report.known_bugs if bug.present})
    bugs = f" This machine has {count} of the known bugs that raise no error, which the guard looks for and cures."
    return _verdict(report) + (bugs if count else "")


def _verdict(report: DoctorReport) -> str:
    failed = sum(check.is_problem for check in report.checks)
    if failed:
        return f"Problems found: {failed} of {len(report.checks)} checks did not pass."
    if report.causes:
        return "Problems found: no check failed, but the environment needs attention."
    if any(check.device == "cpu" for check in report.checks):
        return "No problems found, but no GPU is visible: the checks ran on the CPU, and cuDNN was not tested."
    if report.environment.cudnn_loaded is None:
        return "No problems found, but this torch does not use cuDNN."
    return "No problems found."


def _environment(report: DoctorReport) -> list[Row]:
    table = rows(report.environment)
    for shadow in report.shadows:
        table.append(("Shadowing", [shadow.loaded, f"  came through {shadow.through}, instead of {shadow.instead_of}"]))
    return table


def _title(check: Check) -> str:
    title = check.name if check.device is None else f"{check.device} {check.name}"
    return title if check.phase is None else f"{title}, {check.phase}"


def _outcome(check: Check) -> str:
    return check.status.upper() if check.is_problem else check.status
