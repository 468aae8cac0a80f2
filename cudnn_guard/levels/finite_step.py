"""`check_finite` in a decorated function: stopping a call whose gradients or results are not finite."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor

from cudnn_guard.checks import finite
from cudnn_guard.engine.scope import OuterStep, Scope
from cudnn_guard.state.backward_pass import BackwardPass
from cudnn_guard.state.errors import NotApplicable


def stop_if_not_finite(
    found: list[Tensor], step: OuterStep, check: finite.StepCheck, scope: Scope, backward: BackwardPass | None = None
) -> None:
    """Raise `NonFinite`, if the step can be called again to find the cause."""
    record = step.record
    if record.retry_blocker or scope.steps[-1] is not step or record.ddp or not check.fails(found, scope):
        return
    if backward is not None:
        record.backward_failed(backward)
    with contextlib.suppress(NotApplicable):
        record.check()
        raise finite.NonFinite(step)
    check.cannot_test(str(record.retry_blocker))


@contextlib.contextmanager
def diverging(check: finite.StepCheck) -> Iterator[None]:
    """Go around the last call of a step whose values no plan has cured. It ends as it would without the guard."""
    check.accept_divergence()
    try:
        with check.paused():
            yield
    except NotApplicable as refusal:
        raise RuntimeError(f"{finite.MESSAGE}, and the function could not run again: {refusal}") from None
