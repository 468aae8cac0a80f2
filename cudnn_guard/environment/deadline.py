"""Deadlines for calls into the driver, which may never return and cannot be interrupted."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# One call at a time for each subject, so that a stuck driver costs one thread however often it is asked.
_turns: dict[str, threading.Lock] = {}
_overdue: dict[str, threading.Thread] = {}


class Overdue(Exception):
    """The call had not returned by its deadline."""


def call(subject: str, function: Callable[[], T], timeout: float) -> T:
    """Return `function()`, which runs in a daemon thread and must not raise."""
    timeout = min(timeout, threading.TIMEOUT_MAX / 2)
    end = time.monotonic() + timeout
    turn = _turns.setdefault(subject, threading.Lock())
    if not turn.acquire(timeout=timeout):
        raise Overdue
    results: list[T] = []

    def work() -> None:
        try:
            results.append(function())
        finally:
            turn.release()

    thread = threading.Thread(target=work, name=f"cudnn_guard {subject}", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # out of threads, or the interpreter is exiting: an answer without a deadline beats none
        work()
    else:
        thread.join(max(0.0, end - time.monotonic()))
    if not results:
        _overdue[subject] = thread
        raise Overdue
    return results[0]


def is_stuck(subject: str) -> bool:
    """Whether a call that missed its deadline is still running."""
    thread = _overdue.get(subject)
    return thread is not None and thread.is_alive()


if hasattr(os, "register_at_fork"):  # a child inherits the locks, but not the threads that would release them
    os.register_at_fork(after_in_child=_turns.clear)
