"""Turning cuDNN off for a while. The flags belong to the process, so their users are counted."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch
from torch.nn import Module

from cudnn_guard import torch_private


class _Switch:
    """One flag that threads turn off together. `cudnn.flags()` would also reset `deterministic` and TF32."""

    def __init__(self, read: Callable[[], bool], write: Callable[[bool], None]) -> None:
        self._read, self._write = read, write
        self._lock = threading.RLock()
        self._users = 0
        self._before = True
        self.overrides_user = False  # whether the flag is off only because of the guard

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._before = self.overrides_user = bool(self._read())
            self._users += 1
            self._write(False)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self.overrides_user = False
                self._write(self._before)


layers_off = _Switch(lambda: bool(torch.backends.cudnn.enabled), torch_private.set_cudnn_enabled)
attention_off = _Switch(torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp)


@contextlib.contextmanager
def cudnn_off() -> Iterator[None]:
    """Attention has a flag of its own, and ignores the other."""
    with layers_off, attention_off:
        yield


@contextlib.contextmanager
def off_inside(module: Module) -> Iterator[None]:
    """While this thread is in the module's forward."""
    thread = threading.get_ident()
    with contextlib.ExitStack() as inside:

        def enter(*_: object) -> None:
            if threading.get_ident() == thread or torch_private.in_backward():
                inside.enter_context(cudnn_off())

        def leave(*_: object) -> None:
            if threading.get_ident() == thread or torch_private.in_backward():
                inside.close()

        with (
            module.register_forward_pre_hook(enter, prepend=True),
            module.register_forward_hook(leave, always_call=True),
        ):
            yield
