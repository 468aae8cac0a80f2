"""What a model's calls have shown, and so whether its next one is settled.

A call is *settled* if it records no graph, the model has passed one of its kind before, and the model is known to
change nothing. Such a call saves no state and plans no check. If it fails, the model is compared with its fingerprint,
and a second run may change nothing. Now and then a call goes the long way, which keeps that knowledge true.
"""

from __future__ import annotations

import math

from cudnn_guard import torch_private
from cudnn_guard.state.weak import put_bounded

Fingerprint = dict[tuple[int, str], object]  # a mark of each value, by a module's id and the attribute's name

QUIET_CALLS = 16  # that must have changed nothing, before one is settled
LOOK_EVERY = 64  # calls
_EXAMINE_EVERY = 4 * LOOK_EVERY
_MAX_CHANGES = 4  # a program may set a model up, or change a setting, now and then
_MAX_KINDS = 2**14
_RECENT_CALLS = 8


def is_due(calls: int) -> bool:
    """Whether to examine this call: often at first, and then seldom."""
    return not calls & (calls - 1) or not calls % _EXAMINE_EVERY


class ModelHistory:
    """The knowledge of one model."""

    calls = 0
    python_random = False  # whether it draws from Python's or NumPy's global generator
    thread: int | None = None  # that called it last
    is_shared = False  # whether several threads have called it
    is_stateless = False  # whether it is known to change nothing
    fingerprint: Fingerprint | None = None  # of its state at the latest look
    _is_training = False
    _hook_count = _changes = _quiet = 0

    def __init__(self) -> None:
        self._kinds: dict[int, bool] = {}  # by the hash of a kind of call: whether such a call needs nothing
        self._sizes: dict[int, float] = {}  # that the latest calls have run at once, by their ids

    def note_size(self, call: object, size: float) -> None:
        self._sizes.pop(id(call), None)
        put_bounded(self._sizes, id(call), size, _RECENT_CALLS)

    def is_outsized(self, call: object, times: int = 2) -> bool:
        """Whether other threads' calls are so much larger that they are to blame for a lack of memory."""
        largest = max(list(self._sizes.values()), default=0)
        return self.is_shared and times * self._sizes.get(id(call), math.inf) < largest

    def allows(self, kind: int) -> bool:
        """Whether the next call of a stateless model, of this kind, is settled."""
        is_turn = (self.calls + 1) % LOOK_EVERY and self._hook_count == torch_private.users_hook_count()
        return self._kinds.get(kind, False) if is_turn else False

    def note_kind(self, kind: int, needs_nothing: bool) -> None:
        put_bounded(self._kinds, kind, needs_nothing, _MAX_KINDS)

    def wants_a_look(self, records_graph: bool) -> bool:
        """Whether to take the model's fingerprint before and after this call. Training makes all that is known void."""
        was_training, self._is_training = self._is_training, records_graph
        if records_graph or was_training:
            self.is_stateless, self.fingerprint, self._quiet = False, None, 0
            return False
        is_known = self.is_stateless and self._hook_count == torch_private.users_hook_count()
        return self._changes < _MAX_CHANGES and not (is_known and self.calls % LOOK_EVERY)

    def note_look(self, before: Fingerprint, after: Fingerprint, has_other_effects: bool) -> None:
        hook_count = torch_private.users_hook_count()
        is_as_left = self.fingerprint is None or (self.fingerprint, self._hook_count) == (before, hook_count)
        is_quiet = is_as_left and before == after and not has_other_effects
        self._changes, self._quiet = (self._changes, self._quiet + 1) if is_quiet else (self._changes + 1, 0)
        self.fingerprint, self._hook_count, self.is_stateless = after, hook_count, self._quiet >= QUIET_CALLS
