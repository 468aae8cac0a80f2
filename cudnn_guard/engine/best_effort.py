"""Running the guard's own work so that its failure never replaces the user's error or result."""

from __future__ import annotations

import signal
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from cudnn_guard import environment, torch_private
from cudnn_guard.diagnosis.errors import classify
from cudnn_guard.reporting import text
from cudnn_guard.reporting.log import log
from cudnn_guard.state.weak import put_bounded

P = ParamSpec("P")
T = TypeVar("T")

_failures: dict[str, int] = {}


def best_effort(doing: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
    """The function's result; None, and a line in the log, if it fails."""
    try:
        return function(*args, **kwargs)
    except Exception as problem:
        if is_from_a_handler(problem):
            raise
        if classify(str(problem)) is None:  # a dead or full GPU is about to get a report of its own
            log_own_failure(doing, problem)
        return None


def unseen(doing: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
    """The same, for the guard's own look at tensors, which neither a function mode nor a subclass may notice."""
    with torch_private.without_overrides():
        return best_effort(doing, function, *args, **kwargs)


def log_own_failure(doing: str, problem: BaseException) -> None:
    count = put_bounded(_failures, doing, _failures.get(doing, 0) + 1)
    if is_worth_a_line(count):
        detail = environment.redact(text.gist(f"{type(problem).__name__}: {problem}"))
        log("WARNING", f"cudnn_guard failed in {doing}, and went on without it ({count} so far): {detail}")


def is_worth_a_line(count: int) -> bool:
    return count <= 3 or str(count).rstrip("0") == "1"


def is_from_a_handler(error: BaseException) -> bool:
    """Whether a signal handler has raised it in the middle of the guard's code."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = (*handlers, *(type(handler).__call__ for handler in handlers if callable(handler)))
    codes = [getattr(function, "__code__", None) for function in functions]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
