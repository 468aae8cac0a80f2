"""Incidents as JSON files."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from cudnn_guard.reporting.files import write_atomically
from cudnn_guard.reporting.incident import Incident

_numbers = itertools.count(1)


def store(incident: Incident, directory: Path) -> Path:
    """Names sort by time, and differ between ranks, processes and hosts that share the directory."""
    moment = re.sub(r"[-:]|\..*", "", incident.time)
    rank = "" if incident.rank is None else f"-rank{incident.rank}"
    name = f"incident-{moment}{rank}-{os.getpid()}-{next(_numbers):06d}-{uuid.uuid4().hex[:6]}.json"
    directory.mkdir(parents=True, exist_ok=True)
    _write(directory / name, incident.to_dict())
    return directory / name


def add_ending(path: Path, ending: dict[str, Any]) -> None:
    """A process's last report also gets what is known only at its end."""
    with contextlib.suppress(FileNotFoundError):
        _write(path, {**json.loads(path.read_bytes()), "ending": ending})


def _write(path: Path, report: dict[str, Any]) -> None:
    write_atomically(path, lambda file: file.write(f"{json.dumps(report, indent=2)}\n".encode()))
