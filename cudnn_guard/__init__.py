"""Survive and understand cuDNN errors in PyTorch training and inference."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from cudnn_guard._version import __version__

if TYPE_CHECKING:
    from cudnn_guard.environment.health import device_is_healthy
    from cudnn_guard.guard import cudnn_guard, safe_cudnn
    from cudnn_guard.reporting.incident import Incident
    from cudnn_guard.rescue import Rescue

__all__ = ["Incident", "Rescue", "__version__", "cudnn_guard", "device_is_healthy", "safe_cudnn"]

# Imported at first use, because `explain` and `doctor` must work where torch is broken.
_HOMES = {
    "Incident": "reporting.incident",
    "Rescue": "rescue",
    "cudnn_guard": "guard",
    "device_is_healthy": "environment.health",
    "safe_cudnn": "guard",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
