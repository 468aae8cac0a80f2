"""Tells a Python script from a command."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence

_SCRIPTS = (".py", ".pyw", ".pyc", ".pyz")


def resolve(target: Sequence[str], is_module: bool) -> list[str]:
    """The command line for what the user named. Scripts and modules run in the launcher's own Python."""
    name, *arguments = target
    if is_module:
        return [sys.executable, "-m", *target]
    if name == "-" or (name.endswith(_SCRIPTS) and os.path.exists(name)):
        return [sys.executable, *target]
    if shutil.which(name):
        return list(target)
    beside = shutil.which(name, path=os.path.dirname(sys.executable))  # in an environment that is not activated
    if beside:
        return [beside, *arguments]
    if name.endswith(_SCRIPTS) or _holds_python(name):
        return [sys.executable, *target]
    return list(target)


def _holds_python(path: str) -> bool:
    """Whether a path that is no command is something for Python: a folder, or any file but another's script."""
    if not os.path.isfile(path):
        return os.path.exists(path)
    with open(path, "rb") as file:
        first = file.readline(200)
    return b"python" in first or not (first.startswith((b"#!", b"\x7fELF")) or path.endswith(".sh"))
