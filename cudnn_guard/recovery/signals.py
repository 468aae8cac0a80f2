"""Telling the guard's own errors from those that a signal handler raises in the middle of its code."""

from __future__ import annotations

import signal
import traceback


def is_from_a_handler(error: BaseException) -> bool:
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = (*handlers, *(type(handler).__call__ for handler in handlers if callable(handler)))
    codes = [getattr(function, "__code__", None) for function in functions]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
