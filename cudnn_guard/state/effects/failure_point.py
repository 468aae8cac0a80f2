"""Where a run has failed. What lies beyond that point has not run yet, so a second run may do it."""

from __future__ import annotations

from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

from cudnn_guard import torch_private
from cudnn_guard.state.effects import known
from cudnn_guard.state.effects.bytecode import Listing, listing_of
from cudnn_guard.state.effects.known import Role


class _Position(NamedTuple):
    """One frame of a traceback."""

    path: str
    name: str
    line: int
    code: CodeType
    lasti: int


class FailurePoint:
    """The stack of an error, without the guard's frames. `progress` counts what the caller has seen happen before."""

    def __init__(self, error: BaseException, progress: int = 0) -> None:
        self.progress, self._stack = progress, list[_Position]()
        entry = error.__traceback__
        # Compiled code does not keep to the order of its lines.
        while entry is not None and not entry.tb_frame.f_code.co_filename.endswith(torch_private.COMPILED_CALL_PATH):
            if is_the_programs(frame := entry.tb_frame):
                code = frame.f_code
                self._stack.append(_Position(code.co_filename, code.co_name, entry.tb_lineno, code, entry.tb_lasti))
            entry = entry.tb_next

    def lies_behind(self, stack: Sequence[FrameType], progress: int) -> bool:
        """Whether a run with this stack, outermost first, is done with all that the failed one may have executed."""
        passed = progress > self.progress
        for frame, failed in zip(stack, self._stack, strict=False):
            code = frame.f_code
            if (failed.path, failed.name) != (code.co_filename, code.co_name):
                break
            listing = listing_of(code)
            here, there = listing.start_of(frame.f_lasti), _offsets(failed, code, listing)
            if known.role_of(frame) is not Role.TRUSTED and frame.f_lineno <= _end_of_finally(listing, there):
                return False
            comes_again = not there.isdisjoint(listing.reachable(listing.successors[here]))
            if here not in there:
                return passed or (bool(there) and not comes_again)
            if comes_again:  # a loop, of which nobody knows the turn
                break
        return passed


def is_the_programs(frame: FrameType) -> bool:
    home = str(frame.f_globals.get("__name__")).partition(".")[0]
    return home not in ("cudnn_guard", "tenacity", "wrapt") and frame.f_code.co_name != "_wrapped_call_impl"


def _offsets(failed: _Position, code: CodeType, listing: Listing) -> set[int]:
    """The instructions at which it may have failed. A traceback whose frames were released has only lines."""
    if failed.code is code:
        return {listing.start_of(failed.lasti)}
    return {offset for offset, line in listing.lines.items() if line == failed.line}


def _end_of_finally(listing: Listing, failed: set[int]) -> int:
    """The last line that has run as the error passed, and that runs without an error too."""
    usual = listing.reachable([0])
    handlers = (listing.handlers[offset] for offset in failed if offset in listing.handlers)
    unwinding = listing.reachable(handlers, exceptions=True) - usual
    acting = {offset for offset, site in listing.sites.items() if site.kind in ("store", "delete", "update", "call")}
    lines = {listing.lines[offset] for offset in unwinding & acting} & {listing.lines[offset] for offset in usual}
    return max(filter(None, lines), default=0)
