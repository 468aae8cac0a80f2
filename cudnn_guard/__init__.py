"""Survive and understand cuDNN errors in PyTorch training and inference."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from cudnn_guard._version import __version__

if TYPE_CHECKING:
    from cudnn_guard.engine.summary import summary
    from cudnn_guard.environment.health import device_is_healthy
    from cudnn_guard.guard import cudnn_guard, install, safe_cudnn, uninstall
    from cudnn_guard.reporting.incident import Incident
    from cudnn_guard.rescue import Rescue

__all__ = [
    "Incident",
    "Rescue",
    "__version__",
    "cudnn_guard",
    "device_is_healthy",
    "install",
    "safe_cudnn",
    "summary",
    "uninstall",
]

# Imported at first use, because `explain` and `doctor` must work where torch is broken.
_HOMES = {
    "Incident": "reporting.incident",
    "Rescue": "rescue",
    "cudnn_guard": "guard",
    "device_is_healthy": "environment.health",
    "install": "guard",
    "safe_cudnn": "guard",
    "summary": "engine.summary",
    "uninstall": "guard",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)


def load_ipython_extension(shell: object) -> None:
    """`%load_ext cudnn_guard`. The options of an earlier `install` stay."""
    from cudnn_guard.guard import process

    if not process.is_installed():
        process.install()


def unload_ipython_extension(shell: object) -> None:
    """`%unload_ext cudnn_guard`"""
    from cudnn_guard.guard import process

    process.uninstall()


class _Package(ModuleType):
    """This package as the decorator, so that `@cudnn_guard` also works after a plain `import cudnn_guard`."""

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self.cudnn_guard(*args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle sends the modules that a function uses by their names, but only those of the plain type."""
        return importlib.import_module, (self.__name__,)


sys.modules[__name__].__class__ = _Package
