"""Following a thread's Python code, instruction by instruction. An error that a subclass raises stops that code."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from cudnn_guard import torch_private
from cudnn_guard.state.effects import instructions, known
from cudnn_guard.state.effects.known import Role
from cudnn_guard.state.weak import when_gone

T = TypeVar("T")
FrameTracer = Callable[[FrameType, str, Any], Any]


class Tracer:
    """The base of the trace functions. It takes the place of a debugger or a profiler while it is on."""

    def __init__(self) -> None:
        self.met_compiled_code = self._has_heard = False
        self._ignored = threading.local()  # `frame`: the one beneath which nothing is traced
        handlers = (signal.getsignal(number) for number in range(1, signal.NSIG) if number in _SIGNALS)
        self._handlers = {id(getattr(handler, "__code__", None)) for handler in handlers}

    def trace_frame(self, frame: FrameType, role: Role) -> FrameTracer | None:
        """The trace function of a frame that starts or resumes."""
        raise NotImplementedError

    profile: FrameTracer | None = None  # gets the calls of built-in functions, and every return

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        trace, profile = sys.gettrace(), sys.getprofile()
        resume = getattr(profile, "enable", None)  # cProfile's
        if self.profile and not (profile is None or callable(profile) or resume):
            raise NotImplementedError("a profiler is running")
        with instructions.available_to(self._on_call):
            try:
                if self.profile:
                    sys.setprofile(self.profile)
                sys.settrace(self._on_call)
                if not self.is_running():
                    raise NotImplementedError("Python does not trace here")
                yield
            finally:
                sys.settrace(trace)
                if self.profile:
                    sys.setprofile(None if resume else profile)
                    (resume or bool)()
                self._ignored.frame = None

    def stay_on(self, frame: FrameType, tracer: FrameTracer | None) -> None:
        """Keep tracing through an error from a trace function, at which Python drops the frame's function.

        The `finally` blocks that the error passes must be traced too, so that very drop starts it again.
        """
        frame.f_trace = doomed = partial(self._until_return)
        when_gone(doomed, partial(sys.settrace, self._on_call))
        when_gone(doomed, partial(setattr, frame, "f_trace", tracer))

    def is_running(self) -> bool:
        """Whether it still traces. Another tool may have taken over, and nothing is traced at a debugger's prompt."""
        self._has_heard = False
        _ping()  # beneath this frame, which is ignored
        return self._has_heard

    def _on_call(self, frame: FrameType, event: str, _: Any) -> FrameTracer | None:
        if getattr(self._ignored, "frame", None) is not None:
            self._has_heard = True
            return None
        role = known.role_of(frame)
        if role is Role.TRUSTED:
            self.met_compiled_code |= torch_private.calls_compiled_code(frame)
            return None
        if role is Role.IGNORED or id(frame.f_code) in self._handlers or _is_the_guards_own(frame):
            self._ignored.frame, frame.f_trace_lines = frame, False
            return self._until_return
        if role is Role.STANDARD and (frame.f_back is None or frame.f_back.f_trace is None):
            return None
        return self.trace_frame(frame, role)

    def _until_return(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "return":
            self._ignored.frame = None


def untraced(call: Callable[[], T]) -> T:
    """Make a call in which no frame matters. From Python 3.11, it then runs several times faster."""
    if _suspend is None or _resume is None:
        return call()
    thread = _thread_state()
    _suspend(thread)
    try:
        return call()
    finally:
        _resume(thread)


def _is_the_guards_own(frame: FrameType) -> bool:
    """Whether the guard itself is registering or removing a hook, or starting a thread."""
    name, caller = frame.f_code.co_name, frame.f_back
    if not ("hook" in name or name in ("remove", "start")) or known.role_of(frame) is Role.OWN:
        return False
    while caller is not None and caller.f_globals.get("__name__") in ("contextlib", "torch.utils.hooks"):
        caller = caller.f_back
    return caller is not None and str(caller.f_globals.get("__name__")).startswith("cudnn_guard.")


def _ping() -> None:
    pass


def _c_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi)) if hasattr(ctypes.pythonapi, name) else None


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    for function in functions:
        torch_private.hide_from_dynamo(function.__code__, callees_too=True)


_thread_state = _c_function("PyThreadState_Get", ctypes.c_void_p)
_suspend, _resume = (_c_function(f"PyThreadState_{verb}Tracing", None, ctypes.c_void_p) for verb in ("Enter", "Leave"))
_SIGNALS = frozenset(map(int, signal.valid_signals()))
hide_from_dynamo(Tracer._on_call, Tracer._until_return)
