"""Guards the rest of this process's life, and keeps its incidents for the launcher's summary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cudnn_guard.cli.launch.run_log import RunLog
from cudnn_guard.engine import summary
from cudnn_guard.guard.options import settings_from
from cudnn_guard.guard.process import ProcessGuard


def guard_process(
    run_log: str, remedies: Sequence[str] | None = None, rescue: str | None = None, **options: Any
) -> None:
    summary.tell_launcher = record = RunLog(run_log).add
    if remedies is not None:
        options["remedies"] = tuple(remedies)
    if rescue is not None:
        from cudnn_guard.rescue.discovery import discovering_rescue

        options["rescue"] = discovering_rescue(rescue)

    ProcessGuard(settings_from(on_incident=record, **options), "run").start()
