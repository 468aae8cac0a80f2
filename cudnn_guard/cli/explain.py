"""`cudnn-guard explain`: name the cause of the error in a log, a pasted report or an incident report."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence

from cudnn_guard.cli import markdown
from cudnn_guard.cli.explain_files import NOT_TEXT, InputError, looks_binary
from cudnn_guard.cli.explain_inputs import Input, display_name, read_inputs, redact
from cudnn_guard.cli.findings import format_findings, format_ranking, printable_lines, rivals
from cudnn_guard.diagnosis import diagnose
from cudnn_guard.diagnosis.facts import Facts, Finding
from cudnn_guard.diagnosis.reading import diagnose_log
from cudnn_guard.diagnosis.versions import dotted
from cudnn_guard.reporting import memory_text
from cudnn_guard.reporting.layout import printable

FORMAT_VERSION = 1
FOUND, NO_GPU_ERROR, BAD_INPUT = 0, 1, 2

_NOTHING_FOUND = (
    "No GPU error was found in the text. Include the whole traceback and the lines above it; "
    "errors go to standard error, so capture them with `2>&1`."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        metavar="FILE",
        nargs="+",
        help="a log, an issue thread, a notebook, an incident report or a folder of logs; - for standard input",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the result as JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown to paste in a reply")
    parser.add_argument("--all", action="store_true", help="print the evidence and the fix of the other causes too")
    parser.epilog = "Exit status: 0 if causes were found, 1 if the text shows no GPU error, 2 for bad input."


def main(args: argparse.Namespace) -> int:
    try:
        given = read_inputs(args.files)
        facts, findings = _explain(given, args.files[0])
    except InputError as error:
        print(f"cudnn-guard explain: {printable(str(error))}.", file=sys.stderr)
        return BAD_INPUT
    setup = {name: printable(value) for name, value in _setup(facts) if value}
    first_failure = given.first_failure and printable(redact(display_name(given.first_failure)))
    read = ", ".join(f"{name.replace('_', ' ')}: {value}" for name, value in setup.items())
    head = [f"The first to fail: {first_failure}"] if first_failure else []
    head.append(f"Read from the text: {read or 'no versions and no GPU model'}" if findings else _NOTHING_FOUND)
    if args.json:
        result = {"setup": setup, "first_failure": first_failure, "causes": list(map(dataclasses.asdict, findings))}
        summary = given.summary and {key: value for key, value in given.summary.to_dict().items() if key != "incidents"}
        _show(json.dumps({"format_version": FORMAT_VERSION, **result, "summary": summary}, indent=2))
    else:
        parts = [given.summary.text("The guard's reports")] if given.summary else []
        morning = "\n".join([*parts, *(memory_text.bars(facts.memory) if facts.memory else ())])
        morning = morning and f"{markdown.fenced(morning) if args.markdown else morning}\n\n"
        _show(morning + (_as_markdown if args.markdown else _as_text)(head, findings, args.all))
    return FOUND if findings else NO_GPU_ERROR


def _explain(given: Input, name: str) -> tuple[Facts, list[Finding]]:
    if given.incident:
        return given.incident.facts, diagnose(given.incident.incident.error, given.incident.facts)
    facts, findings = diagnose_log(given.text)
    # A log with stray bytes is still a log, so only a file that gave nothing is judged by its looks.
    if not findings and looks_binary(given.text):
        raise InputError(f"{display_name(name)}: {NOT_TEXT}")
    return facts, findings


def _as_text(head: Sequence[str], findings: Sequence[Finding], shows_all: bool) -> str:
    causes = format_findings(findings) if shows_all else format_ranking(findings)
    more = "`--all` prints the fixes of the other causes." if len(findings) > 1 and not shows_all else ""
    return "\n\n".join(filter(None, ("\n".join(head), causes, more)))


def _as_markdown(head: Sequence[str], findings: Sequence[Finding], shows_all: bool) -> str:
    lines = ["\n\n".join(map(markdown.escape, head)), *markdown.finding_lines(findings if shows_all else findings[:1])]
    if not shows_all and (others := rivals(findings)):
        lines += ["", f"Or: {', '.join(f'`{finding.cause}`' for finding in others)}."]
    return printable_lines("\n".join(lines))


def _show(output: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(output.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # as with `| head`; Python would try to flush once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _setup(facts: Facts) -> Iterator[tuple[str, str | None]]:
    """What the diagnosis took for the set-up, so that the reader can see whether it was read correctly."""
    environment = facts.environment
    yield "framework", " ".join(filter(None, (environment.framework, environment.framework_version)))
    yield "cuda", environment.cuda_build or environment.cuda_toolkit
    yield "cudnn", environment.cudnn_loaded
    yield "driver", environment.driver
    cards = (gpu.name or (gpu.capability and f"capability {dotted(gpu.capability)}") for gpu in environment.gpus)
    yield "gpu", " and ".join(dict.fromkeys(filter(None, cards)))
    yield "operation", facts.operation.kind
