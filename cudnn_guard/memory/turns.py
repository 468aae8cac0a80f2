"""Threads that share a model take turns with their large calls while memory is short.

The GPU runs their kernels one after another anyway. So little time is lost, and each call has all the room.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.weak import WeakIdDict

_PATIENCE = 5.0  # seconds
_NEGLIGIBLE = 12  # times smaller than the largest call; it need not wait


class _Turns:
    """Those at one model."""

    are_over = False  # a thread has waited in vain, perhaps for a call that waits for it

    def __init__(self) -> None:
        self.lock = threading.RLock()


_turns: WeakIdDict[_Turns] = WeakIdDict()


@contextlib.contextmanager
def taking_one(call: ModelCall) -> Iterator[None]:
    turns = _turns.setdefault(call.module, _Turns)
    if turns.are_over or call.index.history.is_outsized(call, _NEGLIGIBLE):
        yield
        return
    try:
        turns.are_over |= not turns.lock.acquire(timeout=_PATIENCE)
        yield
    finally:
        with contextlib.suppress(RuntimeError):  # this thread does not have it
            turns.lock.release()
