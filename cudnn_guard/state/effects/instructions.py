"""Having each instruction of a frame reported to its trace function, as an "opcode" event.

`f_trace_opcodes` does that up to Python 3.11. With threads it crashes 3.12, and in 3.13 any other thread that runs the
same code switches it off. So there the events come from `sys.monitoring`.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from cudnn_guard import torch_private

_monitoring: Any = getattr(sys, "monitoring", None)
_TOOLS = (4, 3, 5, 2, 1, 0)  # the first two are set aside for nobody


class _Monitor:
    """The process's tool of `sys.monitoring`, for as long as any thread traces."""

    def __init__(self) -> None:
        self.lock, self.tool = threading.RLock(), 0
        self.codes: dict[int, CodeType] = {}
        self.trace_functions: list[object] = []


_monitor = _Monitor()


@contextlib.contextmanager
def available_to(trace_function: object) -> Iterator[None]:
    """For the threads whose `sys.gettrace()` is that."""
    if _monitoring is None:
        yield
        return
    with _monitor.lock:
        if not _monitor.trace_functions:
            if not (free := [tool for tool in _TOOLS if _monitoring.get_tool(tool) is None]):
                raise NotImplementedError("other tools have taken all of `sys.monitoring`")
            _monitor.tool = free[0]
            _monitoring.use_tool_id(free[0], "cudnn_guard")
            _monitoring.register_callback(free[0], _monitoring.events.INSTRUCTION, _on_instruction)
        _monitor.trace_functions.append(trace_function)
    try:
        yield
    finally:
        with _monitor.lock:
            _monitor.trace_functions.remove(trace_function)
            if not _monitor.trace_functions:
                while _monitor.codes:
                    _monitoring.set_local_events(_monitor.tool, _monitor.codes.popitem()[1], 0)
                _monitoring.register_callback(_monitor.tool, _monitoring.events.INSTRUCTION, None)
                _monitoring.free_tool_id(_monitor.tool)


def report(frame: FrameType, tracer: Any) -> None:
    """In the place of its lines."""
    frame.f_trace, frame.f_trace_lines = tracer, False
    if _monitoring is None:
        frame.f_trace_opcodes = True
    elif id(code := frame.f_code) not in _monitor.codes:
        _monitoring.set_local_events(_monitor.tool, code, _monitoring.events.INSTRUCTION)
        _monitor.codes[id(code)] = code


def _on_instruction(code: CodeType, offset: int) -> None:
    frame = sys._getframe(1)
    if frame.f_trace is not None and sys.gettrace() in _monitor.trace_functions:
        try:
            frame.f_trace(frame, "opcode", None)
        except BaseException:
            frame.f_trace = None  # as Python does
            raise


torch_private.hide_from_dynamo(_on_instruction.__code__, callees_too=True)
