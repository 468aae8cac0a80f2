"""The guard on a block of code: `with safe_cudnn():`."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import MethodType, TracebackType
from typing import TYPE_CHECKING, Any, ClassVar

from torch.compiler import is_dynamo_compiling

from cudnn_guard import torch_private
from cudnn_guard.engine import scope
from cudnn_guard.engine.scope import Scope
from cudnn_guard.guard import options
from cudnn_guard.intercept import installation
from cudnn_guard.remedies import NAMES as REMEDIES
from cudnn_guard.reporting.incident import Incident
from cudnn_guard.rescue import Rescue


class _Exit:
    """The descriptor behind `__exit__`.

    Ctrl-C can strike before the first line of a Python function, so `__exit__` may never run. But a `with` statement
    holds the bound method from before `__enter__` until it has ended, in whichever way, and the method's end closes
    the guard.
    """

    _latest = threading.local()
    _watched: ClassVar[dict[Scope, weakref.ref[MethodType]]] = {}

    def __get__(self, block: safe_cudnn | None, kind: type[safe_cudnn]) -> Any:
        if block is None:
            return kind._exit
        method = MethodType(kind._exit, block)
        if not is_dynamo_compiling():
            self._latest.lookup = weakref.ref(method), sys._getframe(1).f_code
        return method

    @classmethod
    def watch(cls, block: safe_cudnn, entered: Scope) -> None:
        ref, code = vars(cls._latest).pop("lookup", (lambda: None, None))
        if (method := ref()) is not None and method.__self__ is block and code is entered.site:
            cls._watched[entered] = weakref.ref(method, partial(cls._end, block, entered))

    @classmethod
    def _end(cls, block: safe_cudnn, entered: Scope, _: object) -> None:
        block._close(entered)

    @classmethod
    def forget(cls, left: Scope) -> None:
        """Stop watching a block that has ended. Python would ignore a Ctrl-C that struck in `_end`."""
        cls._watched.pop(left, None)


class safe_cudnn:
    """Recover from cuDNN errors and lack of memory inside a block, be it one call or a whole training loop.

    The block's body never runs twice. The failing operation does, or the model's forward or backward pass.

    Args:
        on_incident: Gets each `Incident`. Logging goes on as well.
        remedies: Which of "release_memory", "disable_cudnn", "recompute", "host_memory" and "split_batch" may be
            used. Empty: only diagnose.
        exact_only: Give up rather than use a remedy that changes the mathematics.
        min_batch: The fewest rows in a micro-batch.
        report_dir: Also write each incident there, as JSON.
        rescue: Keeps a copy of the training state, and writes it out when the guard gives up.
        host_memory: The most host memory that may stand in for a full GPU, such as "16GiB". Default: half of what
            is free.
        check_results: Compare cuDNN's result with a reference, when a call is new or known to be risky.
        check_finite: Also treat non-finite gradients or outputs as a possible cuDNN fault. This synchronises.
        check_indices: Raise `IndexError` for an id or a label out of range, before the kernel that would die of it.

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
        host_memory: int | str | None = None,
        check_results: bool = True,
        check_finite: bool = False,
        check_indices: bool = False,
    ) -> None:
        self.incidents: list[Incident] = []
        self._entered: list[Scope] = []
        if not is_dynamo_compiling():
            checks = (check_results, check_finite, check_indices)
            self._settings = options.settings_from(
                on_incident, remedies, exact_only, min_batch, report_dir, rescue, host_memory, *checks
            )

    def __enter__(self) -> safe_cudnn:
        if is_dynamo_compiling() or options.is_off() or not hasattr(self, "_settings"):
            return self
        entered = Scope(self._settings, sys._getframe(1).f_code, "block", scope.own() or installation.process_wide)
        if not any(incidents is self.incidents for incidents in entered.incident_lists):
            entered.incident_lists = (*entered.incident_lists, self.incidents)
        try:
            self._entered.append(entered)
            _Exit.watch(self, entered)
            installation.enter(entered, self._settings)
            return self
        except BaseException:  # such as Ctrl-C
            self._close(entered)
            raise

    def _exit(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if is_dynamo_compiling() or not self._entered:
            return
        own = scope.own()  # one object may be entered by several threads or tasks
        left = own if own is not None and own in self._entered else self._entered[-1]
        try:
            installation.leave(left, error)
        finally:
            self._close(left)

    def _close(self, left: Scope) -> None:
        if not left.closed:
            installation.close(left)
        if left in self._entered:
            self._entered.remove(left)
        _Exit.forget(left)

    if TYPE_CHECKING:
        __exit__ = _exit
    else:
        __exit__ = _Exit()


for _method in (safe_cudnn.__init__, safe_cudnn.__enter__, safe_cudnn._exit):
    torch_private.hide_from_dynamo(_method.__code__, callees_too=True)
