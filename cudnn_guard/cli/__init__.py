"""The `cudnn-guard` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from cudnn_guard._version import __version__

COMMANDS = {
    "run": "guard a script, a module or a command without editing it",
    "doctor": "check this machine before a long run",
    "explain": "name the cause of the error in a log, a traceback or an incident report",
    "repro": "write a script that needs only torch and repeats the fault of an incident report",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="cudnn-guard", description="Survive and understand cuDNN errors.")
    parser.add_argument("--version", action="version", version=f"cudnn-guard {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if arguments[:1] == [name]:  # load only the command that was asked for, so that each starts quickly
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(handler=module.main)
    parsed = parser.parse_args(arguments)
    status: int = parsed.handler(parsed)
    return status
