"""Taking back what a failed call did to the gradients."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from cudnn_guard.state.errors import NotApplicable, StateCorrupted
from cudnn_guard.state.grad_tracker import GradTracker, GradVersion, grad_versions

_EDITED = "it has edited gradients after a backward pass"


class GradRollback:
    """The backward passes of one step.

    A gradient that was None goes back to None. One that held earlier steps' sums cannot be taken back, so the next
    call leaves out the contributions that it has got already.
    """

    def __init__(self) -> None:
        self._trackers: list[GradTracker] = []
        self._added: dict[int, set[int]] = {}  # by the number of the backward pass in the call
        self._kept: dict[int, tuple[Tensor, GradVersion]] = {}
        self._copies: dict[int, Tensor] = {}
        self._dropped: list[tuple[Tensor, Tensor]] = []  # leaves, with the gradients that were taken from them
        self._given_back: list[Tensor] = []  # those of the leaves that have them again
        self.edited = False
        self._in_reducer = False

    def __len__(self) -> int:
        return len(self._trackers)

    def begin(self, tracker: GradTracker, copy: bool = False) -> set[int]:
        """The leaves that this backward pass must leave out. A NaN can only be taken out of a sum with a `copy`."""
        self.let_go()
        if self._trackers:
            self.edited |= self.was_edited_since()
        elif self._kept:
            self._check_the_call_so_far()
        if copy and not self._trackers:
            self._copies = {id(leaf): leaf.grad.clone() for leaf in tracker.leaves if leaf.grad is not None}
        self._trackers.append(tracker)
        return self._added.get(len(self._trackers) - 1, set())

    def next_micro_batch(self) -> None:
        self._trackers.clear()

    def was_edited_since(self) -> bool:
        return bool(self._trackers) and grad_versions(self._trackers[-1].leaves) != self._trackers[-1].after

    def roll_back(self, parameters: Iterable[Tensor], in_reducer: bool, hidden_leaves: bool) -> None:
        """Take the passes back.

        With `in_reducer`, DDP has taken each finished gradient, and will hand back the result.
        """
        if self.edited or self.was_edited_since():
            raise NotApplicable(_EDITED)
        leaves = {id(leaf): leaf for tracker in self._trackers for leaf in tracker.leaves}
        first = {key: tracker for tracker in reversed(self._trackers) for key in map(id, tracker.leaves)}
        finished = [tracker.finished() for tracker in self._trackers]
        held = [{key for key in keys if key in first[key].before and key not in self._copies} for keys in finished]
        if any(held) and hidden_leaves:
            raise NotApplicable("with reentrant checkpointing, a gradient that has been added to may not be complete")
        if in_reducer and any(any(tracker.views.values()) for tracker in self._trackers):
            raise NotApplicable("its gradients are views of DDP's buckets, which are being reduced")
        for leaf in self._given_back:
            self._dropped += [] if leaf.grad is None else [(leaf, leaf.grad)]
            leaf.grad = None
        self._given_back.clear()
        for index, keys in enumerate(finished):
            self._added.setdefault(index, set()).update(keys if in_reducer else held[index])
            for key in keys - held[index]:
                grad = leaves[key].grad
                self._dropped += [(leaves[key], grad)] if grad is not None and key not in self._copies else []
                leaves[key].grad = grad.copy_(self._copies[key]) if grad is not None and key in self._copies else None
        leaves.update((id(parameter), parameter) for parameter in parameters)
        self._kept = {key: (leaves[key], mark) for key, mark in grad_versions(leaves.values()).items()}
        self._in_reducer = in_reducer
        self._trackers.clear()

    def let_go(self) -> None:
        """Free the failed call's gradients."""
        self._dropped.clear()

    def put_back(self) -> None:
        """Give them back if they are still there, since the attempt that has failed may be the last."""
        for leaf, grad in self._dropped:
            leaf.grad = grad
            self._given_back.append(leaf)
        self.let_go()

    def _check_the_call_so_far(self) -> None:
        """Raise if the second call has edited the gradients ahead of backward, other than by zeroing them."""
        kept, self._kept = self._kept, {}
        now = grad_versions(leaf for leaf, _ in kept.values())
        for key, (leaf, mark) in kept.items():
            if now.get(key) == mark:
                continue
            if leaf.grad is not None and leaf.grad.to_dense().any():
                raise StateCorrupted("it edits the earlier gradients before backward, and has done so twice now")
            for keys in () if self._in_reducer else self._added.values():
                keys.discard(key)
