"""`with safe_cudnn():`"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from types import TracebackType

from torch.compiler import is_dynamo_compiling

from cudnn_guard import torch_private
from cudnn_guard.guard import installation, options
from cudnn_guard.recovery import scope
from cudnn_guard.recovery.fault import Fault
from cudnn_guard.recovery.scope import Scope, position
from cudnn_guard.reporting.incident import REMEDIES, Incident
from cudnn_guard.rescue import Rescue


class safe_cudnn:
    """Recover from cuDNN errors and lack of memory inside a block, be it one call or a whole training loop.

    The block's body never runs twice. The failing operation does, or the model's forward or backward pass.

    Args:
        on_incident: Gets each `Incident`. Logging goes on as well.
        remedies: Which of "release_memory", "disable_cudnn" and "split_batch" may be used. Empty: only diagnose.
        exact_only: Give up rather than use a remedy that changes the mathematics.
        min_batch: The fewest rows in a slice.
        report_dir: Also write each incident there, as JSON.
        rescue: Keeps a copy of the training state, and writes it out when the guard gives up.

    Attributes:
        incidents: What happened inside; beyond 1,000, the first 500 and the latest 500.
    """

    def __init__(
        self,
        *,
        on_incident: Callable[[Incident], object] | None = None,
        remedies: Iterable[str] = REMEDIES,
        exact_only: bool = False,
        min_batch: int = 1,
        report_dir: str | os.PathLike[str] | None = None,
        rescue: Rescue | None = None,
    ) -> None:
        self.incidents: list[Incident] = []
        self._entered: list[Scope] = []
        if not is_dynamo_compiling():
            self._settings = options.settings_from(on_incident, remedies, exact_only, min_batch, report_dir, rescue)

    def __enter__(self) -> safe_cudnn:
        if is_dynamo_compiling() or options.is_off() or not hasattr(self, "_settings"):
            return self
        entered = installation.enter(self._settings, sys._getframe(1).f_code, decorated=False)
        if not any(incidents is self.incidents for incidents in entered.heard_by):
            entered.heard_by = (*entered.heard_by, self.incidents)
        self._entered.append(entered)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if is_dynamo_compiling() or not self._entered:
            return
        own = scope.own()  # one object may be entered by several threads or tasks
        left = own if own is not None and own in self._entered else self._entered[-1]
        self._entered.remove(left)
        try:
            if isinstance(error, Exception) and (fault := Fault.of(error, left)) is not None:
                if not (fault.tried or fault.reasons or position.in_model or left.steps):
                    fault.refuse(
                        "the error came from outside any model or guarded operation, and a block cannot run again"
                    )
                fault.escalate()
        finally:
            installation.leave(left, self._settings, decorated=False, completed=error is None)


for _method in (safe_cudnn.__init__, safe_cudnn.__enter__, safe_cudnn.__exit__):
    torch_private.hide_from_dynamo(_method.__code__, callees_too=True)
