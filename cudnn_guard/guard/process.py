"""The guard on a whole process: `install()` and `uninstall()`."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterable

from cudnn_guard.engine import escalation, scope
from cudnn_guard.engine.best_effort import best_effort
from cudnn_guard.engine.scope import Scope
from cudnn_guard.engine.settings import Form, Settings
from cudnn_guard.guard import notebook, options, uncaught
from cudnn_guard.intercept import frames, installation
from cudnn_guard.remedies import NAMES as REMEDIES
from cudnn_guard.reporting import call_site
from cudnn_guard.reporting.incident import Incident
from cudnn_guard.rescue import Rescue


class ProcessGuard:
    """A guard on every thread of this process, which lasts until it is stopped.

    Attributes:
        incidents: What has happened since it was started.
    """

    def __init__(self, settings: Settings, form: Form) -> None:
        self.incidents: list[Incident] = []
        self._settings, self._form = settings, form
        self._undo = contextlib.ExitStack()
        self._scope: Scope | None = None

    def __repr__(self) -> str:
        return f"<cudnn_guard is {'off' if self._scope is None else 'on'}; incidents so far: {len(self.incidents)}>"

    def start(self) -> None:
        # Its parent is the guard of `cudnn-guard run`, if any. A block around this call ends sooner, and is none.
        around = scope.own()
        self._scope = entered = Scope(self._settings, self, self._form, installation.process_wide)
        entered.incident_lists = (*entered.incident_lists, self.incidents)
        try:
            self._undo.callback(installation.leave, entered)
            installation.enter(entered, self._settings)
            installation.extend_to_process(entered)
            if around is not None and around is not entered.parent:
                scope.innermost.set(around)
            self._undo.enter_context(uncaught.watching(self._report))
            self._undo.enter_context(notebook.watching(self._report))
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._scope = None
        self._undo.close()

    def _report(self, error: BaseException | None) -> None:
        """Do for an error that nobody has caught what a block does for one that leaves it."""
        if self._scope is not None and isinstance(error, Exception) and not frames.is_reported(error):
            best_effort("reporting an error", self._give_up, error, self._scope)

    def _give_up(self, error: Exception, process: Scope) -> None:
        current = Scope(process.settings, self, self._form, process)
        if (fault := escalation.examine(error, current)) is not None:
            if not (fault.attempts or fault.reasons):
                fault.refuse("the error came from outside any model or guarded operation, so nothing can run again")
            with call_site.where_raised(error):
                escalation.give_up(fault, current)
            frames.hide(error)


_lock = threading.RLock()
_installed: ProcessGuard | None = None


def install(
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
) -> ProcessGuard:
    """Guard the whole process from now on, as `with safe_cudnn():` around the rest of the program would.

    It takes the options of `safe_cudnn`, and a second call replaces those of the first. The result has `incidents`.
    """
    global _installed
    checks = (check_results, check_finite, check_indices)
    settings = options.settings_from(
        on_incident, remedies, exact_only, min_batch, report_dir, rescue, host_memory, *checks
    )
    guard = ProcessGuard(settings, "block")
    with _lock:
        uninstall()
        if not options.is_off():
            _installed = guard
            guard.start()
    return guard


def uninstall() -> None:
    """End what `install` has begun. Blocks and decorated functions stay guarded."""
    global _installed
    with _lock:
        guard, _installed = _installed, None
        if guard is not None:
            guard.stop()


def is_installed() -> bool:
    return _installed is not None
