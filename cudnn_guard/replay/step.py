"""One call of a decorated function, with its second calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.nn import Module

from cudnn_guard.environment import health
from cudnn_guard.ops import reruns
from cudnn_guard.ops.reruns import Avoidance, Way
from cudnn_guard.recovery import announcement, finite, ladder, ranks, trees
from cudnn_guard.recovery.fault import Fault, Refusal, Spoilt
from cudnn_guard.recovery.ladder import Remedy
from cudnn_guard.recovery.model_call import Arguments, ModelCall, rnn_dropout_caveats
from cudnn_guard.recovery.scope import Scope
from cudnn_guard.replay.accumulation import Accumulation, Recipe
from cudnn_guard.replay.backward import Backward, scaled_loss
from cudnn_guard.replay.journal import Journal, Stateful
from cudnn_guard.replay.surroundings import Bystanders, reads_batches
from cudnn_guard.slicing import search
from cudnn_guard.slicing.slicer import Slicer

Call = contextlib.AbstractContextManager[Arguments]

UPDATE_INSIDE = (
    "A function with `accumulate=` may be called once for each piece of a batch, so it must not update weights. "
    "Move the optimizer's step out of it, or leave `accumulate=` out."
)


class NonFinite(BaseException):
    """Stops a call before its update. It must get past the user's `except Exception`."""


@dataclass
class Habits:
    """What is known of a decorated function from its earlier calls."""

    goes_on: bool = True  # it runs a model or a backward pass after its first backward pass
    bystanders: Bystanders = field(default_factory=Bystanders)
    avoidance: Avoidance | None = None
    diverged: bool = False  # its non-finite values are not cuDNN's; look again once they have been finite


class Step:
    accumulation: Accumulation | None = None  # while the function runs on pieces
    _checks = True  # for non-finite values, where that is asked for
    _checks_gradients = False
    _attempt: ladder.Attempt[Call] | None = None

    def __init__(
        self,
        scope: Scope,
        function: object,
        instance: object,
        arguments: Arguments,
        habits: Habits,
        state: Sequence[Stateful],
        recipe: Recipe | None,
    ) -> None:
        self.scope, self.arguments, self.habits, self.recipe = scope, arguments, habits, recipe
        self._function, self._roots = function, (instance, *arguments[0], *arguments[1].values())
        self.journal = Journal(arguments, state, habits.goes_on, habits.bystanders.find(function, self._roots))
        self._outer = scope.steps
        if any(outer.is_repeating for outer in self._outer):
            self.journal.block("an outer guarded function is being called again")
        self.is_repeating = False
        scope.steps = (*self._outer, self)

    @property
    def obstacle(self) -> str | None:
        return self.journal.obstacle

    @property
    def looks_back(self) -> bool:
        """Whether it may have to take back a backward pass that has ended."""
        return self.habits.goes_on or self.recipe is not None or self.scope.settings.check_finite

    def accumulates(self) -> bool:
        if self.accumulation is not None:
            return True
        if self.recipe is None or self.obstacle or self.is_repeating or ranks.has_peers():
            return False
        if self.recipe.split is None and any(map(_is_sequence_first, self.journal.models())):
            return False
        try:
            return len(self.recipe.pieces(self.arguments, 2, self.scope.settings.min_batch)) > 1
        except (Refusal, Exception) as problem:
            if self.recipe.split is not None:
                announcement.own_failure("calling `split`", problem)
            return False

    # What the guard sees inside the call

    def see_model(self, call: ModelCall) -> None:
        self.habits.bystanders.note(call.inventory.modules[0])
        (self.accumulation or self.journal).see_model(call)

    def see_update(self) -> None:
        if self.recipe is not None and self.recipe.accumulate:
            raise RuntimeError(UPDATE_INSIDE)
        self.journal.block("it has made an update")
        if self._attempt is not None:  # the function may be a whole epoch, which must not count as one long retry
            self._attempt.succeed()
            self.scope.slicer, self.scope.careful, self.scope.checks_all = None, False, False
            self._attempt, self.is_repeating = None, False

    def before_backward(self, backward: Backward) -> None:
        if self.accumulation is not None:
            self.accumulation.before_backward(backward)
            return
        # A GradScaler skips the update, and overflows as a matter of course.
        self._checks_gradients = self.scope.settings.check_finite and not scaled_loss(backward.request)
        self.journal.before_backward(backward, copy=self._checks_gradients)

    def backward_failed(self, backward: Backward) -> None:
        if self.accumulation is None:
            self.journal.backward_failed(backward)

    def after_backward(self, backward: Backward) -> None:
        if self.accumulation is None:
            if self._checks_gradients:
                self._check_finite([leaf.grad for leaf in backward.ledger.leaves if leaf.grad is not None], backward)
            self.journal.after_backward()
        else:
            self.accumulation.after_backward()

    def finish(self, result: Any) -> Any:
        if self.scope.settings.check_finite and not self.journal.gradients:
            self._check_finite(trees.tensors(result), None)
        self.habits.goes_on = self.journal.went_on
        return result

    # Calling it

    def first(self) -> contextlib.AbstractContextManager[object]:
        avoidance = self.habits.avoidance
        if avoidance is None or not avoidance.outcome.is_allowed(self.scope.settings):
            return contextlib.nullcontext()
        announcement.remind(avoidance.outcome, self.scope)
        return reruns.taking(Way(off=avoidance.off), self.scope)

    def examine(self, error: BaseException) -> Fault | None:
        if isinstance(error, NonFinite):
            if error.args[0] is not self:
                return None
            error = RuntimeError(finite.MESSAGE).with_traceback(error.__traceback__)
        tensors = trees.argument_tensors(*self.arguments)
        fault = Fault.of(error, self.scope, tensors)
        if fault is not None and fault.owner is None and (models := self.journal.models()):
            fault.blame(models[-1], models[-1])
        return fault

    def attempts(self, fault: Fault) -> Iterator[ladder.Attempt[Call]]:
        try:
            for attempt in ladder.climb(fault, self.scope, self._remedies(fault)):
                attempt.passes_on = lambda: self.journal.has_caught_up
                self._attempt = attempt
                yield attempt
        finally:  # the attempt leads back to this step, and so to the batch
            self._attempt = None

    def last_call(self, fault: Fault) -> Call:
        """Raise the user's error. But non-finite values that no remedy cures are the user's own, and that call ends as
        it would without the guard."""
        if finite.MESSAGE in fault.text and not (fault.hopeless or fault.stuck):
            self._checks, self.habits.diverged = False, True
            with contextlib.suppress(Refusal):
                self.journal.check()
                announcement.log_divergence()
                return self._again(None, Way())
        self.scope.steps = self._outer
        raise fault.escalate()

    def _remedies(self, fault: Fault) -> Iterator[Remedy[Call]]:
        journal = self.journal
        self._check()
        models, sightings = journal.models(), list(journal.furthest())
        for _, snapshot in journal.snapshots.values():
            snapshot.note_counters(fault)
        compiled = any(snapshot.inventory.compiled for _, snapshot in journal.snapshots.values())
        did, avoid = "Called the function again", partial(setattr, self.habits, "avoidance")
        again: Callable[..., Call] = partial(self._again, fault)
        yield from reruns.remedies(fault, did, again, rnn_dropout_caveats(models), compiled, avoid)
        if finite.MESSAGE in fault.text or fault.stuck:
            return
        if not sightings:
            raise Refusal("the fault came before any model was called, so there is nothing to slice")
        if "slices" not in fault.exhausted or len(sightings) > 1:
            yield from search.remedies(fault, self.scope, sightings, f"{did}, running", partial(again, Way()))

    @contextlib.contextmanager
    def _again(self, fault: Fault | None, way: Way, slicer: Slicer | None = None) -> Iterator[Arguments]:
        scope = self.scope
        self.roll_back(fault)
        arguments = trees.with_versions(self.arguments)
        marks = trees.Marks(trees.tensors(arguments))
        before = scope.slicer, scope.checks_all
        scope.slicer = slicer or scope.slicer
        scope.checks_all = way.careful and fault is not None and finite.MESSAGE in fault.text
        try:
            with self.first(), reruns.taking(way, scope):
                yield arguments
        except NonFinite:
            raise RuntimeError(finite.MESSAGE) from None
        except Refusal as refusal:
            if fault is None:
                raise RuntimeError(f"{finite.MESSAGE}, and the function could not run again: {refusal}") from None
            raise
        finally:
            scope.slicer, scope.checks_all = before
        if arguments is not self.arguments and not marks.are_among(trees.tensors(arguments)):
            raise Spoilt("it changes its arguments in place, so the failed call may have changed them")

    def roll_back(self, fault: Fault | None) -> None:
        self._check()
        self.journal.roll_back()
        self.is_repeating = True
        for outer in self._outer:
            outer.journal.block("a guarded function inside it has been called again")
        if fault is not None:
            fault.replayed = True

    def _check(self) -> None:
        if reads_batches(self._function, self._roots):
            self.journal.block("it takes a batch from an iterator, and a second call would get other inputs")
        self.journal.check()

    def _check_finite(self, tensors: list[Any], backward: Backward | None) -> None:
        if not self._checks or self.obstacle or health.is_capturing() or self.scope.steps[-1] is not self:
            return
        if finite.are_finite(tensors):
            self.habits.diverged = False
        elif not self.habits.diverged and "disable_cudnn" in self.scope.settings.remedies and self.journal.ddp is None:
            if backward is not None:
                self.journal.backward_failed(backward)
            with contextlib.suppress(Refusal):
                self._check()
                raise NonFinite(self)
            self.habits.diverged = True
            announcement.warn_non_finite(str(self.obstacle))


def _is_sequence_first(model: Module) -> bool:
    return any(getattr(layer, "batch_first", None) is False for layer in model.modules())
