"""The temporary folder through which the guarded processes report to the launcher."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from cudnn_guard.reporting.incident import Incident
from cudnn_guard.reporting.stored import convert
from cudnn_guard.reporting.summary import Ending, Summary


@dataclass(frozen=True)
class RunLog:
    """An append-only log of one run's incidents, shared by all its processes."""

    folder: str

    def add(self, record: Incident | Ending) -> None:
        """One write, so that the lines of several processes do not mix. On another machine there is no folder."""
        with contextlib.suppress(OSError), Path(self.folder, type(record).__name__).open("ab", buffering=0) as file:
            file.write(f"{json.dumps(asdict(record))}\n".encode())

    def summary(self) -> Summary:
        summary = Summary()
        for kind, add in ((Incident, summary.add), (Ending, summary.endings.append)):
            for line in self.lines(kind.__name__):
                with contextlib.suppress(ValueError):  # cut short by a full disk
                    add(convert(json.loads(line), kind))
        return summary

    def lines(self, name: str) -> list[str]:
        try:
            return Path(self.folder, name).read_text("utf-8", "replace").splitlines()
        except OSError:
            return []
