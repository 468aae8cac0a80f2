"""Plain gradient accumulation, for a function that has opted in: one call for each piece of the batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard.recovery import finite
from cudnn_guard.recovery.copies import Copies, copies_of
from cudnn_guard.recovery.fault import Refusal, not_exact
from cudnn_guard.recovery.model_call import Arguments, ModelCall
from cudnn_guard.recovery.randomness import RandomState
from cudnn_guard.recovery.scope import Settings
from cudnn_guard.recovery.snapshot import Snapshot
from cudnn_guard.replay import batches
from cudnn_guard.replay.backward import Backward
from cudnn_guard.replay.batches import Accumulate, Merge, Piece, Split
from cudnn_guard.replay.gradients import GradientLog
from cudnn_guard.slicing.laboratory import training_norms
from cudnn_guard.slicing.probe import BATCH_NORM, CHANCE
from cudnn_guard.slicing.statistics import Statistics


@dataclass(frozen=True)
class Recipe:
    accumulate: Accumulate | None = None
    split: Split | None = None
    merge: Merge | None = None

    def pieces(self, arguments: Arguments, count: int, min_batch: int) -> list[Piece]:
        if self.split is None:
            return batches.split_rows(arguments, count, min_batch)
        return batches.checked(self.split(*arguments, count))


class Accumulation:
    """One run through all pieces. If a piece fails, everything is taken back."""

    def __init__(self, recipe: Recipe, pieces: list[Piece], log: GradientLog, settings: Settings, first: bool) -> None:
        self._recipe, self._pieces, self._log, self._settings = recipe, pieces, log, settings
        self._first = first
        self._gradients: finite.Fingerprint | None = None
        self.count = len(pieces)
        self.caveats: list[str] = []
        self._scale = 1.0
        self._calls: dict[int, tuple[Module, Snapshot]] = {}
        self._statistics: dict[int, tuple[Statistics, list[Copies]]] = {}
        self._leaves: dict[int, Tensor] = {}
        self._earlier: dict[int, Tensor] = {}  # the gradients of earlier steps
        self._sums: dict[int, Tensor] = {}  # those of the finished pieces, out of the reach of `zero_grad`
        self.whole_signature: object = None  # of the first model call, when the whole batch failed

    def run(self, function: Callable[..., Any]) -> Any:
        random, weights = RandomState.capture(), [float(weight) for _, _, weight in self._pieces]
        try:
            results = [self._run_piece(function, piece, sum(weights)) for piece in self._pieces]
            if not random.is_current():
                self._add_caveat(CHANCE)
            for _, then in self._calls.values() if self._first else ():
                if not then.agrees_with(Snapshot(then.inventory), statistics_too=False):
                    self._add_caveat("The model's buffers advance once for each piece, not once for the batch.")
            merge = self._recipe.merge
            result = merge(results, weights) if merge else batches.merge_rows(results, weights, self._recipe.accumulate)
        except BaseException:
            self._take_back(random)
            raise
        for statistics, _ in self._statistics.values():
            statistics.write()
        with torch.no_grad():
            for key, leaf in self._leaves.items():
                earlier, new = self._earlier.get(key), self._sums.get(key)
                leaf.grad = new if earlier is None else earlier if new is None else earlier.add_(new)
        return result

    def see_model(self, call: ModelCall) -> None:
        if not self._calls and call.signature == self.whole_signature:
            raise Refusal("the pieces of its arguments do not make the model's batch any smaller")
        if id(call.module) in self._calls or call.snapshot is None:
            return
        self._calls[id(call.module)] = call.module, call.snapshot
        if training_norms(call.module):
            self._add_caveat(BATCH_NORM)
        statistics = Statistics([call.inventory])
        self._statistics[id(call.module)] = statistics, copies_of(statistics.buffers)

    def before_backward(self, backward: Backward) -> None:
        request = backward.request
        if not request.accumulates:
            return
        if self._recipe.accumulate is None:
            raise Refusal("it runs backward, so `accumulate=` must say how its loss combines")
        if self._log.was_edited_since():
            raise Refusal(_EDITS)
        backward.left_out = self._log.begin(backward.ledger)
        for leaf in backward.ledger.leaves:
            key = id(leaf)
            if key not in self._leaves:
                self._leaves[key] = leaf
                if leaf.grad is not None:
                    self._earlier[key], leaf.grad = leaf.grad, None
            if key in self._sums:
                leaf.grad = self._sums.pop(key)
        if self._scale != 1:
            request.grads = tuple(None if grad is None else grad * self._scale for grad in request.grads)

    def after_backward(self) -> None:
        if self._first:  # not every edit shows in a version counter, but this check synchronises
            self._gradients = finite.Fingerprint(leaf.grad for leaf in self._leaves.values() if leaf.grad is not None)

    def _run_piece(self, function: Callable[..., Any], piece: Piece, total: float) -> Any:
        args, kwargs, weight = piece
        self._scale = weight / total if self._recipe.accumulate == "mean" else 1.0
        for _, start in self._statistics.values():
            for copies in start:
                copies.restore()
        self._gradients = None
        result = function(*args, **kwargs)
        if self._log.was_edited_since() or (self._gradients and not self._gradients.is_current()):
            raise Refusal(_EDITS)
        self._log.next_piece()
        for key, leaf in self._leaves.items():
            if leaf.grad is not None:
                self._sums[key], leaf.grad = leaf.grad, None
        for statistics, _ in self._statistics.values():
            statistics.add(weight)
        return result

    def _add_caveat(self, caveat: str) -> None:
        if self._settings.exact_only:
            raise Refusal(not_exact("split_batch", caveat))
        if caveat not in self.caveats:
            self.caveats.append(caveat)

    def _take_back(self, random: RandomState) -> None:
        self._log.next_piece()
        self._sums.clear()
        for key, leaf in self._leaves.items():
            leaf.grad = self._earlier.get(key)
        for _, snapshot in reversed(self._calls.values()):
            snapshot.restore()
        random.restore()


_EDITS = "with `accumulate=`, it must leave the gradients alone after backward: clip and clear them outside"
