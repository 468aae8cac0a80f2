"""`cudnn-guard run`: guard a script, a module or a command without editing it."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path

from cudnn_guard.cli.launch import settings
from cudnn_guard.cli.launch.command import resolve
from cudnn_guard.cli.launch.run_log import RunLog
from cudnn_guard.cli.launch.startup.cudnn_guard_hook import is_off
from cudnn_guard.cli.launch.summary import summarise
from cudnn_guard.cli.launch.supervision import exec_command, propagate_exit, supervise
from cudnn_guard.environment.host_memory import parse_size
from cudnn_guard.remedies import NAMES as REMEDIES

USAGE, CANNOT_START, NOT_FOUND = 2, 126, 127  # as in a shell
_CHECKS = ("check_results", "check_finite", "check_indices")
_OPTIONS = ("remedies", "exact_only", "min_batch", "report_dir", "rescue", "host_memory", *_CHECKS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] SCRIPT | -m MODULE | COMMAND [ARGUMENTS]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "--remedies",
        metavar="LIST",
        type=_remedies,
        help=f"which of {','.join(REMEDIES)} may be used (default: all); `none` only diagnoses",
    )
    parser.add_argument(
        "--exact-only", action="store_true", help="give up rather than use a remedy that changes the mathematics"
    )
    parser.add_argument("--min-batch", metavar="N", type=_count, help="the smallest slice of a batch (default 1)")
    parser.add_argument("--report-dir", metavar="DIR", type=_folder, help="also write each incident there as JSON")
    parser.add_argument(
        "--rescue", metavar="DIR", type=_folder, help="on a fatal error, save the models and optimizers there"
    )
    parser.add_argument(
        "--host-memory", metavar="SIZE", type=_size, help="the most host memory to use, such as 16GiB, or 0"
    )
    parser.add_argument(
        "--no-check-results", dest="check_results", action="store_false", help="do not compare cuDNN with a reference"
    )
    parser.add_argument("--check-finite", action="store_true", help="treat NaN and infinity as a possible cuDNN fault")
    parser.add_argument("--check-indices", action="store_true", help="check ids and labels before they kill the GPU")
    parser.add_argument("target", nargs=argparse.REMAINDER, help="what to run; all that follows its name is its own")
    parser.epilog = "The exit status is the program's. CUDNN_GUARD=0 runs the program as it is."


def main(args: argparse.Namespace) -> int:
    target = args.target[1:] if args.target[:1] == ["--"] else args.target
    if not target:
        _say("cudnn-guard run: name a script, a module (-m) or a command, as in `cudnn-guard run train.py`")
        return USAGE
    command = resolve(target, args.is_module)
    options = {name: getattr(args, name) for name in _OPTIONS}
    with tempfile.TemporaryDirectory(prefix="cudnn-guard-", ignore_cleanup_errors=True) as folder:
        try:
            if is_off():
                Path(folder).rmdir()
                exec_command(command)
            result = supervise(command, settings.environment(folder, options))
        except OSError as error:
            _say(f"cudnn-guard run: cannot start {command[0]!r}: {error.strerror}")
            return NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_START
        summary = summarise(result, RunLog(folder))
    if summary:
        _say(f"\n{summary}")
    return propagate_exit(result.status)


def _say(text: str) -> None:
    """Unbuffered, so that a reader who has gone away changes nothing about how this process ends."""
    with contextlib.suppress(OSError, AttributeError):
        os.write(2, f"{text}\n".encode(sys.stderr.encoding, "backslashreplace"))


def _remedies(text: str) -> list[str]:
    names = [] if text == "none" else [name.strip() for name in text.split(",") if name.strip()]
    if not set(names) <= set(REMEDIES):
        raise argparse.ArgumentTypeError(f"must be `none` or a list from {','.join(REMEDIES)}, not {text!r}")
    return names


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as problem:
        raise argparse.ArgumentTypeError(str(problem)) from None


def _folder(text: str) -> str:
    """Absolute, since the program may change its directory, and checked now rather than at the crash."""
    path = Path(os.path.abspath(os.path.expanduser(text)))
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not text or not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        raise argparse.ArgumentTypeError(f"must be a folder that can be written to, not {text!r}")
    return str(path)
