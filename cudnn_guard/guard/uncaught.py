"""Errors that end the main thread, another thread or a worker process."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.process
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from types import TracebackType
from typing import Any

from cudnn_guard.engine import summary

Report = Callable[[BaseException | None], None]


@contextlib.contextmanager
def watching(report: Report) -> Iterator[None]:
    """Each such error goes to `report` before it is printed, maybe twice."""

    def report_last() -> None:
        """For a program that has put its own hook in the place of ours."""
        if id(error := getattr(sys, "last_value", None)) != earlier:
            report(error)

    earlier = id(getattr(sys, "last_value", None))  # not the error itself, whose frames may hold tensors
    base: Any = multiprocessing.process.BaseProcess
    with (
        _replaced(sys, "excepthook", partial(_in_main_thread, report, sys.excepthook)),
        _replaced(threading, "excepthook", partial(_in_thread, report, threading.excepthook)),
        _replaced(base, "_bootstrap", partialmethod(_in_worker, report, base._bootstrap)),
    ):
        atexit.register(report_last)
        try:
            yield
        finally:
            atexit.unregister(report_last)


@contextlib.contextmanager
def _replaced(owner: object, name: str, ours: object) -> Iterator[None]:
    """What someone else has put on top meanwhile stays, and ours beneath it passes calls through."""
    before = vars(owner)[name]
    setattr(owner, name, ours)
    try:
        yield
    finally:
        if vars(owner).get(name) is ours:
            setattr(owner, name, before)


def _in_main_thread(
    report: Report,
    previous: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    traceback: TracebackType | None,
) -> None:
    report(error)
    previous(kind, error, traceback)


def _in_thread(report: Report, previous: Callable[..., object], arguments: threading.ExceptHookArgs) -> None:
    report(arguments.exc_value)
    previous(arguments)


def _in_worker(process: Any, report: Report, bootstrap: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """multiprocessing prints a worker's error itself and calls no hook, and `run` is for subclasses to replace."""
    run = process.run

    def watched() -> None:
        del process.run
        try:
            run()
        except BaseException as error:
            # torch.multiprocessing.spawn sends the error to its parent as text, and exits from the handler.
            report(error.__context__ if isinstance(error, SystemExit) and error.code else error)
            raise
        finally:
            summary.at_exit()  # a forked worker ends without running `atexit`

    process.run = watched
    return bootstrap(process, *args, **kwargs)
