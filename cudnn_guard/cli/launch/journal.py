"""The folder in which the guarded processes leave word for the launcher."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from cudnn_guard.cli.launch.startup.cudnn_guard_hook import REACHED, UNGUARDED, append

_INCIDENTS = "incidents"


@dataclass(frozen=True)
class Entry:
    """What the summary needs of an incident."""

    cause: str
    layer: str | None
    error: str
    fix: str
    remedy: str | None
    recovered: bool
    caveats: tuple[str, ...]
    rank: int | None


@dataclass(frozen=True)
class Journal:
    folder: str

    def add(self, entry: Entry) -> None:
        append(self.folder, _INCIDENTS, json.dumps(asdict(entry)) + "\n")

    def entries(self) -> list[Entry]:
        entries = []
        for line in self._lines(_INCIDENTS):
            with contextlib.suppress(ValueError):  # cut short by a full disk
                values = json.loads(line)
                entries.append(Entry(**{**values, "caveats": tuple(values["caveats"])}))
        return entries

    def unguarded(self) -> list[str]:
        """Why processes that imported torch got no guard."""
        reasons = list(dict.fromkeys(self._lines(UNGUARDED)))
        if Path(self.folder).exists() and not Path(self.folder, REACHED).exists():
            reasons.append("the command started no Python 3.6 or later on this machine, or hid PYTHONPATH from it")
        return reasons

    def _lines(self, name: str) -> list[str]:
        try:
            return Path(self.folder, name).read_text("utf-8", "replace").splitlines()
        except OSError:
            return []
