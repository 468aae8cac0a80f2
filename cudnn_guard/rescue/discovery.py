"""A Rescue for a script that names nothing."""

from __future__ import annotations

import os

from cudnn_guard.rescue.rescue import Rescue


def discovering_rescue(directory: str | os.PathLike[str]) -> Rescue:
    return Rescue(directory, {})
