"""Keeping the guard's frames out of the tracebacks that the user reads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from cudnn_guard.engine.fault import recognise
from cudnn_guard.engine.tracebacks import is_ours

F = TypeVar("F", bound=Callable[..., Any])


def is_reported(error: BaseException) -> bool:
    return any(str(note).startswith("cudnn_guard ") for note in getattr(error, "__notes__", ()))


def hide(error: BaseException) -> None:
    """Unlink our frames between the one that has caught the error and the one that raised it.

    The traceback is changed in place, since Python 3.10 raises an error again with the one that it was caught with.
    """
    if recognise(error) and not is_reported(error):  # an outer level may still read the layer from these frames
        return
    entry = error.__traceback__
    while entry is not None and (following := entry.tb_next) is not None:
        if following.tb_next is not None and is_ours(following.tb_frame):
            entry.tb_next = following.tb_next
        else:
            entry = following


def hidden(function: F) -> F:
    """Wrap a function by which the user's code enters ours, so that its errors hide our frames."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            hide(error)
            raise

    return cast(F, guarded)
