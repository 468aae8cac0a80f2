"""Last writes: on SIGTERM, and when the interpreter exits."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from cudnn_guard.reporting.log import log
from cudnn_guard.rescue.writer import AsyncWriter
from cudnn_guard.state.weak import WeakIdDict

_watched: WeakIdDict[bool] = WeakIdDict()  # by writer
_wakeup: tuple[int, int, int] | None = None  # the pipe's two ends, and the descriptor that Python woke before
_forking = threading.local()


class _SigtermHandler:
    """A signal handler that writes the checkpoints, and then calls the handler that it replaced."""

    def __init__(self, previous: Callable[[int, FrameType | None], Any] | int) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            _on_sigterm()
        finally:
            if callable(self.previous):
                self.previous(number, frame)


def watch(writer: AsyncWriter) -> None:
    """Have this writer flushed before the process ends. Only the main thread can take over SIGTERM."""
    _watched.put(writer, True)
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        return
    previous = signal.getsignal(signal.SIGTERM)
    if previous in (None, signal.SIG_IGN):  # a handler in C cannot be called from here
        return
    if not isinstance(previous, _SigtermHandler):
        signal.signal(signal.SIGTERM, _SigtermHandler(previous))
    global _wakeup
    if _wakeup is None:
        # Python runs handlers in the main thread, which may be blocked for good in a collective with a dead rank.
        # But it writes to this descriptor at once.
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        _wakeup = read_end, write_end, signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        threading.Thread(target=_listen, args=(read_end, _wakeup[2]), name="cudnn_guard SIGTERM", daemon=True).start()


def _listen(read_end: int, earlier_listener: int) -> None:
    while numbers := os.read(read_end, 64):
        if earlier_listener != -1:
            with contextlib.suppress(OSError):
                os.write(earlier_listener, numbers)
        if signal.SIGTERM in numbers:
            _on_sigterm()


def _on_sigterm() -> None:
    # In the main thread another handler may interrupt this, as a DataLoader's does when its workers get the same
    # SIGTERM. The process must then live until the listener has written.
    _write_all("WARNING", "SIGTERM: ")
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, _SigtermHandler) and handler.previous == signal.SIG_DFL:
        ctypes.pythonapi.PyOS_setsig(signal.SIGTERM, None)  # `signal.signal` is for the main thread alone
        os.kill(os.getpid(), signal.SIGTERM)


def _write_all(level: str = "INFO", prefix: str = "") -> None:
    for writer in _watched.owners():
        if sentences := writer.flush_unwritten():
            log(level, prefix + " ".join(sentences))


def _before_fork() -> None:
    # Until the child has let go of the pipe, a SIGTERM for it would look like one for the parent.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    global _wakeup
    for writer in _watched.owners():
        writer.never_free()
    _watched.entries.clear()
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, _SigtermHandler):
        signal.signal(signal.SIGTERM, handler.previous)
    if _wakeup is not None:
        read_end, write_end, earlier = _wakeup
        current = signal.set_wakeup_fd(-1)
        with contextlib.suppress(OSError, ValueError):
            signal.set_wakeup_fd(earlier if current == write_end else current)
        os.close(read_end)
        os.close(write_end)
        _wakeup = None
    _after_fork()


atexit.register(_write_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
