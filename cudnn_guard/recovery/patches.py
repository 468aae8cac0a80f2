"""Replacing a function of a Python module, and putting it back."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

Function = Callable[..., Any]

lock = threading.RLock()


class Patch:
    """Wraps whatever is there at the time, and never removes what someone else has put on top."""

    def __init__(self, module: ModuleType, name: str, wrap: Callable[[Function, Patch], Function]) -> None:
        self.name = name
        self.module, self._namespace, self._wrap = module, vars(module), wrap
        self._found: Any = self  # the entry of the namespace; None where the module computes the attribute
        self._applied = False
        self.original: Any = None
        self.wrapper: Any = self

    def apply(self) -> None:
        found = self._namespace.get(self.name)
        if found is not self._found and found is not self.wrapper:
            self._found, self.original = found, getattr(self.module, self.name)
            self.wrapper = self._wrap(self.original, self)
        self._namespace[self.name] = self.wrapper
        self._applied = True

    def remove(self) -> None:
        self._applied = False
        if self._namespace.get(self.name) is self.wrapper:
            if self._found is None:
                del self._namespace[self.name]
            else:
                self._namespace[self.name] = self._found

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        with lock:
            applied = self._applied
            self.remove()
            self._applied = applied
        try:
            yield
        finally:
            with lock:
                if self._applied and self._namespace.get(self.name) is self._found:
                    self.apply()
