"""Plain gradient accumulation, for a function that has opted in: one call for each micro-batch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard.engine import report, retry
from cudnn_guard.engine.best_effort import log_own_failure
from cudnn_guard.engine.plan import Call
from cudnn_guard.engine.settings import MicroBatch, SplitOptions
from cudnn_guard.levels.step import StepTarget
from cudnn_guard.microbatch import counts, loss_terms, step_batches
from cudnn_guard.microbatch.loss_terms import Term
from cudnn_guard.microbatch.outcome import Outcome
from cudnn_guard.microbatch.probe import BATCH_NORM, CHANCE
from cudnn_guard.microbatch.running_stats import RunningStats
from cudnn_guard.state import ranks, tensors
from cudnn_guard.state.backward_pass import BackwardPass
from cudnn_guard.state.checksums import Checksum
from cudnn_guard.state.effects import check as effects
from cudnn_guard.state.effects.check import Restored, SideEffectCheck
from cudnn_guard.state.effects.path import Path
from cudnn_guard.state.errors import NewPath, NotApplicable, SideEffect
from cudnn_guard.state.flat_copy import FlatCopy, flat_copies
from cudnn_guard.state.model_call import ModelCall
from cudnn_guard.state.module_index import index_of, training_norms
from cudnn_guard.state.rng import RandomState
from cudnn_guard.state.rollback import Rollback
from cudnn_guard.state.threads import OtherThreads
from cudnn_guard.state.weak import put_bounded

_EDITS = "with `accumulate=`, it must leave the gradients alone after backward: clip and clear them outside"
_STATE = "the model's state would advance once for each micro-batch, and not once for the batch"
_NO_MEAN = "its loss is no single mean whose micro-batches can be weighted; `split=` can give their weights"
_MIXES = "its loss depends on which rows share a micro-batch, as a contrastive loss does"
_NO_SUM = 'its loss is no sum over the batch, as `accumulate="sum"` says'


@dataclass
class Accumulated(counts.Counted[StepTarget]):
    """A step as so many calls, whose gradients add up."""

    is_optional: bool = field(default=False, compare=False)  # host memory can carry the whole batch in its place
    path: Path | None = field(default=None, compare=False)  # that its checked calls have taken

    def suits(self, target: object) -> bool:
        return isinstance(target, StepTarget) and not self.refused and target.record.retry_blocker is None

    def wrap(self, call: Call, target: StepTarget) -> Call:
        return partial(self._run, call, target)

    def conclude(self, target: StepTarget) -> None:
        count = len(split(target, self.count))
        self.action = f"Called the function on {count} micro-batches, and will until there is room for the batch."

    def _run(self, whole: Call, step: StepTarget) -> Any:
        try:
            with effects.paused():  # its own check is stricter than that of a second call
                result = self._accumulate(step)
        except NotApplicable:
            if step.is_repeating:
                raise
            self.refused = True  # it has not been tried, or this batch does not behave as the earlier ones did
            put_bounded(step.history.unsplittable, step.shape, True)
        else:
            if self.unreported is not None:
                self.conclude(step)
                report.first_use(self, step.scope)
            return result
        finally:
            step.observer = step.record
        return whole()

    def _accumulate(self, step: StepTarget) -> Any:
        if self.path is not None:
            with contextlib.suppress(NewPath):
                return _Accumulation(self, step, split(step, self.count), follows=True).run()
        expected = self._in_other_company(step)
        return _Accumulation(self, step, split(step, self.count), follows=False).run(expected)

    def _in_other_company(self, step: StepTarget) -> Outcome | None:
        """The outcome with the rows dealt out in another way, where that must be the same."""
        options = step.history.split_options
        if options is None or options.split or not options.accumulate or may_be_inexact(step.models()):
            return None
        parts = step_batches.split_rows(step.arguments, self.count, step.scope.settings.min_batch, in_turn=True)
        return _Accumulation(self, step, parts, follows=False).rehearse() if parts[0][2] > 1 else None


def split(step: StepTarget, count: int) -> list[MicroBatch]:
    options = step.history.split_options
    if options is None or options.split is None:
        return step_batches.split_rows(step.arguments, count, step.scope.settings.min_batch)
    return step_batches.checked(options.split(*step.arguments, count))


def can_split(step: StepTarget) -> bool:
    options = step.history.split_options
    if options is None or ranks.has_peers():
        return False
    layers = (layer for model in step.models() for layer in model.modules())
    if options.split is None and any(getattr(layer, "batch_first", None) is False for layer in layers):
        return False
    try:
        return len(split(step, 2)) > 1
    except (NotApplicable, Exception) as problem:
        if options.split is not None:
            log_own_failure("calling `split`", problem)
        return False


def may_be_inexact(models: Iterable[Module]) -> bool:
    layers = [layer for model in models for layer in model.modules() if layer.training]
    rates = (value for layer in layers for name, value in vars(layer).items() if name == "p" or "drop" in name)
    return any(map(training_norms, layers)) or any(isinstance(rate, float) and rate > 0 for rate in rates)


def _shapes(layout: tuple[Any, ...]) -> list[object]:
    return [shape for shape, *_ in layout]


class _Accumulation:
    """One run through all micro-batches. If one fails, everything is taken back."""

    def __init__(self, plan: Accumulated, step: StepTarget, parts: list[MicroBatch], follows: bool) -> None:
        """It `follows` the path of earlier calls, or else it is checked for side effects."""
        self._plan, self._step, self._log, self._follows = plan, step, step.record.gradients, follows
        step.observer = self
        self._options = step.history.split_options or SplitOptions()
        self._parts, self._rounding = parts, 0.0
        self._whole_shapes = _shapes(step.record.first_layout)  # of the first model call, when it failed
        self._check: SideEffectCheck | None = None
        self._path = Path()
        self._threads = OtherThreads()
        self._first_terms: list[list[Term]] = []  # of each backward pass of the first micro-batch
        self._passes = 0  # in this micro-batch
        self._weights: list[float] = []  # that the micro-batches have in the whole batch's loss
        self._losses: list[Tensor] = []
        self._gradients: Checksum | None = None
        self._starts: dict[int, Rollback] = {}  # by the model's id
        self._statistics: list[tuple[RunningStats, list[FlatCopy]]] = []
        self._leaves: dict[int, Tensor] = {}
        self._earlier: dict[int, Tensor] = {}  # the gradients of earlier steps
        self._sums: dict[int, Tensor] = {}  # those of the finished micro-batches, out of the reach of `zero_grad`

    def rehearse(self) -> Outcome | None:
        """Run, and take everything back. There is no outcome to compare if the step draws random numbers."""
        random = RandomState.capture(python=False)
        try:
            self._run_parts()
            return None if self._has_drawn(random) else self._outcome()
        finally:
            self._take_back(random)

    def run(self, expected: Outcome | None = None) -> Any:
        random, given = RandomState.capture(python=False), [float(weight) for _, _, weight in self._parts]
        try:
            results = self._run_parts()
            if self._has_drawn(random):
                self._flag(CHANCE)
            for start in () if self._follows else self._starts.values():
                if any(start.snapshot.changes()) or start.snapshot.tensors_have_changed(statistics_too=False):
                    raise NotApplicable(_STATE)
            rounding = max(self._rounding, tensors.rounding(list(self._leaves.values())))
            if expected is not None and not expected.agrees_with(self._outcome(), rounding):
                raise NotApplicable(_MIXES)
            result = self._merge(results, given)
        except BaseException:
            self._take_back(random)
            raise
        if not self._follows:
            self._plan.path = self._plan.path or Path()
            self._plan.path.add(self._path)
        for statistics, _ in self._statistics:
            statistics.write()
        with torch.no_grad():
            for key, leaf in self._leaves.items():
                earlier, new = self._earlier.get(key), self._sums.get(key)
                if new is not None and self._weights != given:
                    new.mul_(sum(given) / sum(self._weights))
                leaf.grad = new if earlier is None else earlier if new is None else earlier.add_(new)
        return result

    def see_model(self, call: ModelCall) -> None:
        if not self._starts and self._whole_shapes and _shapes(call.layout) == self._whole_shapes:
            raise NotApplicable("splitting its arguments does not make the model's batch any smaller")
        if call.rollback is None:
            raise NotApplicable(call.retry_blocker)
        self._rounding = max(self._rounding, tensors.rounding(call.inputs()))  # it may be under autocast
        is_new = id(call.module) not in self._starts
        if is_new:
            self._starts[id(call.module)] = call.rollback if self._follows else Rollback.of(index_of(call.module, True))
        if self._check is not None:
            self._check.allow(self._starts[id(call.module)].restored(random=False))
        if not is_new:
            return
        if training_norms(call.module):
            self._flag(BATCH_NORM)
        statistics = RunningStats([call.index])
        self._statistics.append((statistics, flat_copies(statistics.buffers)))

    def before_backward(self, backward: BackwardPass) -> None:
        if not backward.accumulates:
            return
        if self._options.accumulate is None:
            raise NotApplicable("it runs backward, so `accumulate=` must say how its loss combines")
        if self._log.was_edited_since():
            raise NotApplicable(_EDITS)
        backward.left_out = self._log.begin(backward.tracker)
        for leaf in backward.tracker.leaves:
            key = id(leaf)
            if key not in self._leaves:
                self._leaves[key] = leaf
                if leaf.grad is not None:
                    self._earlier[key], leaf.grad = leaf.grad, None
            if key in self._sums:
                leaf.grad = self._sums.pop(key)
        self._weigh(backward)
        if self._options.accumulate == "mean":
            scale = self._weights[-1] / sum(weight for _, _, weight in self._parts)
            backward.grads = tuple(None if grad is None else grad * scale for grad in backward.grads)

    def backward_failed(self, backward: BackwardPass) -> None:
        """Do nothing, since `run` takes everything back by itself."""

    def after_backward(self, backward: BackwardPass) -> None:
        if not self._follows:  # not every edit shows in a version counter, but this check synchronises
            self._gradients = Checksum(leaf.grad for leaf in self._leaves.values() if leaf.grad is not None)

    def _run_parts(self) -> list[Any]:
        try:
            return [self._run_part(part) for part in self._parts]
        except SideEffect as effect:  # it rules out micro-batches, but not one more call
            raise NotApplicable(f"with `accumulate=` or `split=`, {effect}") from None

    def _has_drawn(self, random: RandomState) -> bool:
        return not random.is_current() and not self._threads.obstacle()

    def _outcome(self) -> Outcome:
        total = sum(self._weights)
        losses = [float(loss) * weight / total for loss, weight in zip(self._losses, self._weights, strict=False)]
        return Outcome.of(losses, self._sums, sum(weight for _, _, weight in self._parts) / total)

    def _run_part(self, part: MicroBatch) -> Any:
        args, kwargs, weight = part
        self._weights.append(float(weight))
        self._passes = 0
        for _, start in self._statistics:
            for copy in start:
                copy.restore()
        self._gradients = None
        result = self._call(partial(self._step.function, *args, **kwargs))
        if self._log.was_edited_since() or (self._gradients and not self._gradients.is_current()):
            raise NotApplicable(_EDITS)
        self._log.next_micro_batch()
        for key, leaf in self._leaves.items():
            if leaf.grad is not None:
                self._sums[key], leaf.grad = leaf.grad, None
        for statistics, _ in self._statistics:
            statistics.add(weight)
        return result

    def _call(self, call: Call) -> Any:
        if self._follows and self._plan.path is not None:
            return effects.follow(self._plan.path, call)
        weights = (p for start in self._starts.values() for p in start.snapshot.index.parameters())
        other = self._threads.obstacle()
        restored = Restored(why_not=other) if other else Restored({id(torch.default_generator)})
        restored.gradients = tensors.storages(weight.grad for weight in weights if weight.grad is not None)
        self._check = check = SideEffectCheck(restored, splits_batch=True)
        try:
            return check.run(call)
        finally:
            self._check = None
            self._path.add(check.path)

    def _weigh(self, backward: BackwardPass) -> None:
        """A mean has the weight of what it divides by, which may not be the number of rows."""
        roots, is_first = backward.roots, len(self._weights) == 1
        terms = [term for root in roots for term in loss_terms.terms_of(root, bool(self._starts))]
        self._first_terms += [terms] if is_first else []
        first = self._first_terms[self._passes] if self._passes < len(self._first_terms) else []
        self._passes += 1
        if self._options.accumulate == "sum":
            if not loss_terms.adds_up(terms, first):
                raise NotApplicable(_NO_SUM)
            return
        if (ratio := loss_terms.ratio(terms, first)) is None:
            if self._options.split is None or any(term.denominator == 0 for term in terms):
                raise NotApplicable(_NO_MEAN)
        elif not math.isclose(weight := self._weights[0] * ratio, self._weights[-1], rel_tol=1e-5):
            if self._passes > 1:
                raise NotApplicable(_NO_MEAN)
            self._weights[-1] = weight
        self._losses += [roots[0].detach().sum()] if self._passes == 1 and isinstance(roots[0], Tensor) else []

    def _merge(self, results: list[Any], given: list[float]) -> Any:
        options, losses = self._options, None
        if self._weights != given:
            if options.merge is not None:
                raise NotApplicable("its loss is no mean over the weights that `merge` would be given")
            losses = step_batches.Losses(list(map(float, self._losses)), self._weights)
        return (options.merge or partial(step_batches.merge_rows, accumulate=options.accumulate, losses=losses))(
            results, given
        )

    def _flag(self, caveat: str) -> None:
        if self._step.scope.settings.exact_only or self._plan.is_optional:
            raise NotApplicable(retry.not_exact(self._plan, caveat))
        report.add_caveat(self._plan, caveat, self._step.scope)

    def _take_back(self, random: RandomState) -> None:
        self._log.next_micro_batch()
        self._sums.clear()
        for key, leaf in self._leaves.items():
            leaf.grad = self._earlier.get(key)
        for start in reversed(self._starts.values()):
            start.restore(random=False)
        if not self._threads.obstacle():
            random.restore()
