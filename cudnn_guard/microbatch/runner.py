"""The plan that runs a model in micro-batches, or else as much of it as allows that."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine import report, retry
from cudnn_guard.engine.fault import Fault, drop_tensors
from cudnn_guard.engine.in_model import run_in_model
from cudnn_guard.engine.plan import Call
from cudnn_guard.engine.scope import Scope
from cudnn_guard.engine.target import Target
from cudnn_guard.levels.module import ModelTarget
from cudnn_guard.microbatch import counts, specs
from cudnn_guard.microbatch.batch_dims import Unsplittable
from cudnn_guard.microbatch.function import MicroBatchCall
from cudnn_guard.microbatch.headroom import Headroom
from cudnn_guard.microbatch.probe import SplitSpec
from cudnn_guard.state import sizes
from cudnn_guard.state.errors import NewPath, NotApplicable
from cudnn_guard.state.module_index import is_trivial, unwrapped
from cudnn_guard.state.trees import Arguments
from cudnn_guard.state.weak import WeakIdDict, put_bounded

_FIRST_USES = 2  # an optimizer allocates its state after the first step

_declined: WeakIdDict[dict[object, bool]] = WeakIdDict()  # by the model, and then by the signature of its call


class _Declined(NotApplicable):
    """Raised where an optional plan would not be exact or harmless. Nothing of the call has happened yet."""


class Tier(enum.Enum):
    """How far a plan goes."""

    WHOLE = enum.auto()  # the outermost module, exactly
    PARTS = enum.auto()  # those modules that allow it, exactly; this saves less and takes longer
    INEXACT = enum.auto()

    def cost(self, training: bool) -> float:
        return {Tier.PARTS: 12.0 if training else 1.2}.get(self, 1.35 if training else 1.05)


@dataclass
class MicroBatched(counts.Counted[Target]):
    """A model's calls in so many micro-batches."""

    per_model = True

    tier: Tier
    is_optional: bool = field(default=False, compare=False)  # host memory can carry the whole batch in its place
    headroom: Headroom = field(default_factory=Headroom, compare=False, init=False)
    next_tiers: set[Tier] = field(default_factory=set, compare=False, init=False)  # that it has found a use for
    _why_whole: list[str] = field(default_factory=list, compare=False, init=False)
    most: int | None = field(default=None, compare=False, init=False)  # micro-batches, once the batch is found
    _uses: int = field(default=0, compare=False, init=False)
    _split: tuple[int, int] | None = field(default=None, compare=False, init=False)  # the first batch and count
    _failed_in: SplitSpec | None = field(default=None, compare=False, init=False)  # whose micro-batches did not fit

    def suits(self, target: object) -> bool:
        if not isinstance(target, ModelTarget) or target.call.index.sharded:
            return False
        return not (self.is_optional and has_declined(target))

    def wrap(self, call: Call, target: Target) -> Call:
        assert isinstance(target, ModelTarget)
        model = target.call
        self._uses += target.scope.retrying is None
        if not target.scope.dry_run:
            model.index.history.note_size(model, model.size / self.count)
        run = partial(self._run, target.scope, model.module, model.run, model.eager, model.arguments)
        run = partial(self._run_if_harmless, run, target) if self.is_optional else run
        return partial(run_in_model, run, ((), {}), None, target.guards_ops, model)

    def relaxed(self, target: Target) -> Iterator[MicroBatched | None]:
        for model in target.models():
            specs.forget(model)  # weights change, and with them what a probe can see
        yield None
        if self.count > 2:
            yield MicroBatched(counts.fewer_than(self.count), self.tier, self.is_optional, caveats=self.caveats)

    def conclude(self, target: Target) -> None:
        did = "Ran" if self.is_optional else f"{target.rerun_action}, with"
        self.action = f"{did} {self._describe()}, and will until there is room for whole batches."

    def is_worth_shrinking(self, fault: Fault) -> bool:
        """More micro-batches help only where one of them has failed: they leave as much behind as fewer do."""
        if self.refused or self._failed_in is None or (fault.kind is FaultKind.CUDNN and self._why_whole):
            return False
        return self.count < self._failed_in.most(fault.settings.min_batch)

    def why_in_vain(self, min_batch: int) -> str:
        if self._split is None:
            return (
                self._why_whole[0] if self._why_whole else f"the batch cannot be split, where min_batch is {min_batch}"
            )
        return f"it failed even with {self._describe()}, where min_batch is {min_batch}"

    def _describe(self) -> str:
        how = counts.describe(*self._split) if self._split else "one piece"
        return (
            f"those parts that allow it in {how} ({self._why_whole[0]})" if self._why_whole else f"the model in {how}"
        )

    def _run_if_harmless(self, run: Call, target: ModelTarget) -> Any:
        """Nobody has tried a plan that was adopted after an overflow. If it turns out wrong, the call runs whole."""
        call, scope = target.call, target.scope
        try:
            output = run()
        except _Declined:
            if scope.dry_run:
                raise
            put_bounded(_declined.setdefault(call.module, dict), call.signature, True)
        else:
            self.conclude(target)
            report.first_use(self, scope)
            return output
        return call.run(*call.arguments[0], **call.arguments[1])

    def _run(
        self,
        scope: Scope,
        module: Module,
        run: Callable[..., Any],
        eager: Callable[..., Any],
        arguments: Arguments,
    ) -> Any:
        if torch_private.forward_ad_is_active():
            self._refuse("micro-batches would drop the tangents of forward-mode differentiation", scope)
            return run(*arguments[0], **arguments[1])
        spec = self._spec(module, arguments, scope)
        while isinstance(spec, SplitSpec):
            if (count := min(self.count, spec.most(scope.settings.min_batch))) < 2:
                if self.is_optional:
                    raise _Declined
                return run_in_model(run, arguments)
            if not self._accepts(spec, scope):
                break
            call = MicroBatchCall(module, run, spec, count, scope, self)
            self._failed_in, before, self.most = spec, self._split, spec.most(scope.settings.min_batch)
            self._split = before or (spec.batch, count)
            try:
                output = call.forward(arguments, self._uses <= _FIRST_USES)
            except (Unsplittable, NewPath) as problem:
                call.rollback.restore()
                self._failed_in, self._split = None, before
                drop_tensors(problem)
                reason = str(problem)
            else:
                self._failed_in = None
                for caveat in spec.caveats:
                    report.add_caveat(self, caveat, scope)
                return output
            del call
            spec = specs.revoke(module, arguments, reason) if reason else self._spec(module, arguments, scope, True)
        if isinstance(spec, SplitSpec):
            self.next_tiers.add(Tier.INEXACT)
        reason = spec if isinstance(spec, str) else "micro-batches of it would not be exact"
        self._why_whole = self._why_whole or [f"{type(unwrapped(module)).__name__} runs whole, since {reason}"]
        if self.tier is Tier.WHOLE:
            self.next_tiers.add(Tier.PARTS)
            self._refuse("", scope)
        return run_in_model(eager, arguments, partial(self._child, scope))

    def _spec(self, module: Module, arguments: Arguments, scope: Scope, anew: bool = False) -> SplitSpec | str:
        try:
            return specs.of(module, arguments, scope, self.count, anew)
        except NotApplicable as refusal:
            self._refuse(str(refusal), scope)
            return str(refusal)

    def _accepts(self, spec: SplitSpec, scope: Scope) -> bool:
        if not spec.caveats or (self.tier is Tier.INEXACT and not scope.settings.exact_only):
            return True
        self.next_tiers.add(Tier.INEXACT)
        self._refuse(retry.not_exact(self, spec.caveats[0]) if self.tier is Tier.INEXACT else "", scope)
        return False

    def _refuse(self, reason: str, scope: Scope) -> None:
        """End the attempt. A plan that has been remembered goes on as best it can, and may then fail as usual."""
        if self.is_optional:
            raise _Declined(reason)
        if scope.dry_run or (scope.retrying is not None and scope.retrying.current is self):
            raise NotApplicable(reason)

    def _child(
        self, scope: Scope, module: Module, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # A recomputation would not be split; and splitting these layers saves nothing, but may change the result.
        light = isinstance(module, torch_private.BatchNorm) or is_trivial(module)
        if light or torch_private.saves_are_hooked() or torch_private.is_tracing():
            return run_in_model(run, (args, kwargs))
        return self._run(scope, module, run, partial(torch_private.call_eagerly, module), (args, kwargs))


def has_declined(target: ModelTarget) -> bool:
    """Whether an optional plan has found that such calls, or smaller ones, must run whole."""
    return any(sizes.is_within(each, target.call.signature) for each in list(_declined.get(target.call.module) or ()))
