"""Read a log, a pasted report or an incident report, and diagnose what it shows."""

from __future__ import annotations

from cudnn_guard.diagnosis import diagnose
from cudnn_guard.diagnosis.errors import classify
from cudnn_guard.diagnosis.facts import Facts, Finding


class LogReader:
    def __init__(self) -> None:
        self._tail = b""

    def feed(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk)[-65536:]

    def findings(self) -> list[Finding]:
        text = self._tail.decode(errors="replace")
        return diagnose(text, Facts()) if classify(text) else []
