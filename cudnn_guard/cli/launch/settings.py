"""The environment variables through which the launcher reaches every Python that the program starts."""

from __future__ import annotations

import importlib.util
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cudnn_guard.cli.launch.startup.cudnn_guard_hook import RUN_LOG, SETTINGS

_STARTUP = Path(__file__).with_name("startup")
# All that the guard needs besides torch. They are pure Python, or fall back to it.
_PACKAGES = ("cudnn_guard", "loguru", "pynvml", "tenacity", "wrapt")


def environment(run_log: str, options: Mapping[str, Any]) -> dict[str, str]:
    """This process's variables, and those that ask for a guard with `options`."""
    given = {name: value for name, value in options.items() if value is not None}
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH")))),
        RUN_LOG: run_log,
        SETTINGS: json.dumps({"options": given, "packages": {name: _path_entry(name) for name in _PACKAGES}}),
    }


def _path_entry(name: str) -> str | None:
    """The entry of sys.path that would find this module."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        return None
    return str(Path(spec.origin).absolute().parents[1 if spec.submodule_search_locations else 0])
