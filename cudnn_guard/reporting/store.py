"""Incidents as JSON files."""

from __future__ import annotations

import itertools
import json
import os
import re
import uuid
from pathlib import Path

from cudnn_guard.reporting.files import write_atomically
from cudnn_guard.reporting.incident import Incident

_numbers = itertools.count(1)


def store(incident: Incident, directory: Path) -> None:
    """Names sort by time, and differ between ranks, processes and hosts that share the directory."""
    moment = re.sub(r"[-:]|\..*", "", incident.time)
    rank = "" if incident.rank is None else f"-rank{incident.rank}"
    name = f"incident-{moment}{rank}-{os.getpid()}-{next(_numbers):06d}-{uuid.uuid4().hex[:6]}.json"
    text = json.dumps(incident.to_dict(), indent=2) + "\n"
    directory.mkdir(parents=True, exist_ok=True)
    write_atomically(directory / name, lambda file: file.write(text.encode()))
