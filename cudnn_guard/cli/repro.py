"""`cudnn-guard repro`: write the script that repeats the fault of an incident report."""

from __future__ import annotations

import argparse
import sys

from cudnn_guard.cli.explain_files import InputError, read_text
from cudnn_guard.cli.explain_inputs import display_name, redact
from cudnn_guard.cli.findings import printable_lines
from cudnn_guard.reporting import repro
from cudnn_guard.reporting.stored import read_incident

WRITTEN, NO_OPERATION, USAGE = 0, 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("report", help='an incident\'s JSON file, as `report_dir` stores it; "-" is standard input')
    parser.epilog = (
        "The script goes to standard output. Exit status: 0 if it was written, 1 if the report names no operation that "
        "a script could repeat, 2 for wrong usage."
    )


def main(args: argparse.Namespace) -> int:
    try:
        incident = read_incident(read_text(args.report), redact)
        if incident is None:
            raise InputError("it is not an incident report. The guard writes those to its `report_dir`")
        if (call := incident.facts.operation.call) is None:
            reason = (
                "it names no operation that a script could repeat. The fault lay in no single one, or its call took "
                "packed sequences or tensor subclasses, or an earlier cudnn-guard wrote the report"
            )
            return _refuse(args.report, reason, NO_OPERATION)
        print(repro.script(call, redact(incident.error)), end="")
    except (InputError, ValueError) as error:
        return _refuse(args.report, str(error), USAGE)
    return WRITTEN


def _refuse(name: str, reason: str, status: int) -> int:
    print(printable_lines(f"cudnn-guard repro: {display_name(name)}: {reason}."), file=sys.stderr)
    return status
