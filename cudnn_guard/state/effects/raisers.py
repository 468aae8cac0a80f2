"""The code that GPU errors have come from. It stands for the GPU, whose state no rollback reaches either."""

from __future__ import annotations

from types import CodeType, FrameType

from cudnn_guard.state.effects.branches import paths_in
from cudnn_guard.state.effects.bytecode import listing_of
from cudnn_guard.state.weak import WeakIdDict

_counters: WeakIdDict[frozenset[str]] = WeakIdDict()  # by a function's code
_native_calls: WeakIdDict[set[int]] = WeakIdDict()  # their offsets, by a function's code


def note(error: BaseException) -> None:
    """Remember the call of native code or the `raise` that it began with. An error that is raised anew has neither."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or error.__cause__ is not None or error.__context__ is not None:
        return
    code = last.tb_frame.f_code
    listing = listing_of(code)
    if (offset := listing.start_of(last.tb_lasti)) not in listing.raises:
        _native_calls.setdefault(code, set).add(offset)
        return
    paths: set[str] = set()
    for test, site in listing.sites.items():
        if site.kind == "test":
            sides = {offset in listing.reachable([side], loops=False) for side in listing.successors[test]}
            paths |= paths_in(site.subject, listing) if len(sides) > 1 else set()
    _counters.put(code, frozenset(paths))


def counters_of(code: CodeType) -> frozenset[str]:
    """The variables by which a function decides to raise such an error, as a test's hook does."""
    return _counters.get(code) or frozenset()


def is_at_a_failed_call(frame: FrameType) -> bool:
    """Whether the frame is about to call an extension that has raised such an error."""
    offsets = _native_calls.get(frame.f_code)
    return offsets is not None and listing_of(frame.f_code).start_of(frame.f_lasti) in offsets
