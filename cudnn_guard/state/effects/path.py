"""The instructions that have been seen to be harmless, and keeping later runs to them at little cost."""

from __future__ import annotations

from functools import partial
from types import CodeType, FrameType
from typing import Any

from cudnn_guard.state.effects import instructions
from cudnn_guard.state.effects.bytecode import listing_of
from cudnn_guard.state.effects.known import Role
from cudnn_guard.state.effects.tracer import FrameTracer, Tracer, hide_from_dynamo
from cudnn_guard.state.errors import NewPath


class Path:
    """The Python code that some checked runs have executed."""

    has_compiled_code = False  # which runs eagerly in a checked run, and cannot be traced in any other

    def __init__(self) -> None:
        self._steps: dict[int, tuple[CodeType, set[int]]] = {}  # the offsets, by the id of a function's code
        self.own_code: dict[int, tuple[CodeType, dict[str, Any]]] = {}  # the program's, with its globals

    def steps_of(self, frame: FrameType, role: Role) -> set[int]:
        code = frame.f_code
        if id(code) not in self._steps:
            self._steps[id(code)] = code, set()
            if role is Role.OWN:
                self.own_code[id(code)] = code, frame.f_globals
        return self._steps[id(code)][1]

    def add(self, other: Path) -> None:
        for key, (code, steps) in other._steps.items():
            self._steps.setdefault(key, (code, set()))[1].update(steps)
        self.own_code |= other.own_code
        self.has_compiled_code |= other.has_compiled_code

    def includes(self, other: Path) -> bool:
        return all(key in self._steps and steps <= self._steps[key][1] for key, (_, steps) in other._steps.items())


class PathFollower(Tracer):
    """Raises `NewPath` ahead of the first line that is not on a path. In the program's own code, instructions count."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._steps, self._tracers = path._steps, dict[int, FrameTracer]()
        self.has_left = self._is_unwinding = False

    def trace_frame(self, frame: FrameType, role: Role) -> FrameTracer | None:
        key = id(frame.f_code)
        if key not in self._steps:
            self._leave()
            return None
        if key not in self._tracers:
            code, steps = self._steps[key]
            lines = listing_of(code).lines
            known: set[Any] = steps if role is Role.OWN else {lines.get(offset) for offset in steps}
            self._tracers[key] = partial(self._on_opcode if role is Role.OWN else self._on_line, known)
        if role is Role.OWN:
            instructions.report(frame, self._tracers[key])
        return self._tracers[key]

    def _on_line(self, lines: set[int], frame: FrameType, event: str, value: Any) -> None:
        if event == "line" and frame.f_lineno not in lines:
            self._leave()
        elif event == "exception":
            self._see_error(value)

    def _on_opcode(self, offsets: set[int], frame: FrameType, event: str, value: Any) -> None:
        if event == "opcode" and frame.f_lasti not in offsets:
            self._leave()
        elif event == "exception":
            self._see_error(value)

    def _see_error(self, raised: tuple[type, BaseException, Any]) -> None:
        """A GPU error takes the code through its handlers, and must stay the error that it is."""
        self._is_unwinding |= isinstance(raised[1], (RuntimeError, KeyboardInterrupt, SystemExit))

    def _leave(self) -> None:
        if not self._is_unwinding:
            self.has_left = True
            raise NewPath


hide_from_dynamo(PathFollower._on_line, PathFollower._on_opcode)
