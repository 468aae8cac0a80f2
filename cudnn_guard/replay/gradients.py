"""Taking back what a failed call did to the gradients."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from cudnn_guard.recovery.fault import Refusal, Spoilt
from cudnn_guard.replay.ledger import Ledger, Mark, marks_of

_EDITED = "it has edited gradients after a backward pass"


class GradientLog:
    """A gradient that was None goes back to None. One that held earlier steps' sums cannot be taken back, so the next
    call leaves out the contributions that it has got already."""

    def __init__(self) -> None:
        self._ledgers: list[Ledger] = []
        self._added: dict[int, set[int]] = {}  # by the number of the backward pass in the call
        self._kept: dict[int, tuple[Tensor, Mark]] = {}
        self._copies: dict[int, Tensor] = {}
        self.edited = False
        self._in_reducer = False

    def __len__(self) -> int:
        return len(self._ledgers)

    def begin(self, ledger: Ledger, copy: bool = False) -> set[int]:
        """The leaves that this backward pass must leave out. A NaN can only be taken out of a sum with a `copy`."""
        if self._ledgers:
            self.edited |= self.was_edited_since()
        elif self._kept:
            self._check_the_call_so_far()
        if copy and not self._ledgers:
            self._copies = {id(leaf): leaf.grad.clone() for leaf in ledger.leaves if leaf.grad is not None}
        self._ledgers.append(ledger)
        return self._added.get(len(self._ledgers) - 1, set())

    def next_piece(self) -> None:
        self._ledgers.clear()

    def was_edited_since(self) -> bool:
        return bool(self._ledgers) and marks_of(self._ledgers[-1].leaves) != self._ledgers[-1].after

    def roll_back(self, parameters: Iterable[Tensor], in_reducer: bool, hidden_leaves: bool) -> None:
        """With `in_reducer`, DDP has taken each finished gradient, and will hand back the result."""
        if self.edited or self.was_edited_since():
            raise Refusal(_EDITED)
        leaves = {id(leaf): leaf for ledger in self._ledgers for leaf in ledger.leaves}
        first = {key: ledger for ledger in reversed(self._ledgers) for key in map(id, ledger.leaves)}
        finished = [ledger.finished() for ledger in self._ledgers]
        held = [{key for key in keys if key in first[key].before and key not in self._copies} for keys in finished]
        if any(held) and hidden_leaves:
            raise Refusal("with reentrant checkpointing, a gradient that has been added to may not be complete")
        if in_reducer and any(any(ledger.views.values()) for ledger in self._ledgers):
            raise Refusal("its gradients are views of DDP's buckets, which are being reduced")
        for index, keys in enumerate(finished):
            self._added.setdefault(index, set()).update(keys if in_reducer else held[index])
            for key in keys - held[index]:
                grad = leaves[key].grad
                leaves[key].grad = grad.copy_(self._copies[key]) if grad is not None and key in self._copies else None
        leaves.update((id(parameter), parameter) for parameter in parameters)
        self._kept = {key: (leaves[key], mark) for key, mark in marks_of(leaves.values()).items()}
        self._in_reducer = in_reducer
        self._ledgers.clear()

    def _check_the_call_so_far(self) -> None:
        """`zero_grad` before backward wipes what the failed call has added; any other edit would count twice."""
        kept, self._kept = self._kept, {}
        now = marks_of(leaf for leaf, _ in kept.values())
        for key, (leaf, mark) in kept.items():
            if now.get(key) == mark:
                continue
            if leaf.grad is not None and leaf.grad.to_dense().any():
                raise Spoilt("it edits the earlier gradients before backward, and has done so twice now")
            for keys in () if self._in_reducer else self._added.values():
                keys.discard(key)
