"""When a function with `accumulate=`, `split=` or `merge=` is called on pieces, and on how many."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from cudnn_guard.recovery import announcement, finite, ladder, trees
from cudnn_guard.recovery.announcement import Outcome
from cudnn_guard.recovery.fault import Fault, Refusal
from cudnn_guard.recovery.ladder import Remedy
from cudnn_guard.recovery.model_call import current_modes, signature
from cudnn_guard.replay.accumulation import Accumulation
from cudnn_guard.replay.step import UPDATE_INSIDE, Step
from cudnn_guard.slicing import growth, sizing

NOT_RUN: Any = object()


class Pieces:
    def __init__(self, step: Step, function: Callable[..., Any]) -> None:
        assert step.recipe is not None
        self._step, self._recipe, self._function = step, step.recipe, function
        inputs = trees.argument_tensors(*step.arguments)
        self._key = signature(inputs, current_modes(training=True))
        self._inputs = inputs
        self._tried = 1
        self._size = sizing.allowed(step.scope.site, self._key, step.scope.settings)

    def by_plan(self) -> Any:
        """The result on as many pieces as worked before; NOT_RUN where the whole batch should be tried."""
        size, step = self._size, self._step
        if size is None or size.outcome is None or step.obstacle or size.may_grow(sizing.device_for(self._inputs)):
            return NOT_RUN
        announcement.remind(size.outcome, step.scope)
        self._tried = size.count
        try:
            return self._run(self._accumulation(size.count))
        except Refusal:
            size.count = self._tried = 1
            return NOT_RUN

    def after_whole(self, result: Any) -> Any:
        if self._recipe.accumulate and self._step.journal.has_updated():  # hand-written SGD fires no hook
            raise RuntimeError(UPDATE_INSIDE)
        if self._size is not None and self._size.count > 1:
            growth.announce(getattr(self._function, "__name__", "the function"), self._size.count, 1)
            self._size.relax(1, sizing.device_for(self._inputs))
        return result

    def recover(self, fault: Fault) -> Any:
        """The result, or NOT_RUN if no number of pieces gives one."""
        if finite.MESSAGE in fault.text or not self._step.accumulates():
            return NOT_RUN
        for attempt in ladder.climb(fault, self._step.scope, self._remedies(fault)):
            with attempt:
                return attempt.run()
        return NOT_RUN

    def _remedies(self, fault: Fault) -> Iterator[Remedy[Any]]:
        step, count, used = self._step, self._tried, self._tried
        if fault.kind == "cudnn":
            return
        whole = step.journal.sightings[0].signature if step.journal.sightings else None
        models = step.journal.models()
        step.roll_back(fault)
        if self._size is not None and count < self._size.count:  # growing back has failed
            count = sizing.fewer_than(sizing.fewer_than(self._size.count))
        while not fault.stuck and fault.kind != "cudnn":
            count = sizing.more_than(count)
            accumulation = self._accumulation(count)
            accumulation.whole_signature = whole
            if accumulation.count <= used:
                fault.refuse(f"it failed even in {used} pieces, where min_batch is {step.scope.settings.min_batch}")
                fault.notes.append(sizing.memory_holders(models))
                fault.exhausted.add("slices")
                return
            used = accumulation.count
            action = f"Called the function on {used} pieces of the batch, and will until there is room for it whole."
            outcome = Outcome("split_batch", action, accumulation.caveats)
            remember = partial(
                sizing.sizing_for(step.scope.site, self._key).settle, count, outcome, sizing.device_for(self._inputs)
            )
            yield Remedy(outcome, partial(self._run, accumulation), remember)

    def _accumulation(self, count: int) -> Accumulation:
        step, settings = self._step, self._step.scope.settings
        pieces = self._recipe.pieces(step.arguments, count, settings.min_batch)
        return Accumulation(self._recipe, pieces, step.journal.gradients, settings, first=step.is_repeating)

    def _run(self, accumulation: Accumulation) -> Any:
        step = self._step
        step.accumulation = accumulation
        try:
            with step.first():
                return accumulation.run(self._function)
        except BaseException:
            step.journal.restore_state()
            raise
        finally:
            step.accumulation = None
