"""fallback.c as Python sees it: loading it, attaching it to torch's allocator, and hearing from it."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from cudnn_guard import torch_private
from cudnn_guard.environment import host_memory

PATH = Path(__file__).with_name("libfallback.so")
DEVICES = 64
HALF_OF_FREE, NO_OWN_LIMIT = -1, -2  # in the place of a limit
AUTOGRAD_THREADS = 0  # in the place of a thread's id

_Callback = ctypes.CFUNCTYPE(None)
_SIGNATURES = {
    "attach": (c_char_p, [c_char_p]),
    "add_gauge": (None, [c_char_p, c_char_p, c_int64, c_int64]),
    "listen_to_overflows": (None, [c_void_p, c_void_p, ctypes.py_object, _Callback, c_size_t]),
    "stop_listening": (None, []),
    "note_segment": (None, [c_size_t, c_int64, c_int]),
    "set_mode": (None, [c_int]),
    "set_thread_limit": (None, [c_size_t, c_int64]),
    "bytes_on_host": (c_int64, [c_size_t, c_int64]),
    "next_overflow": (c_int64, [POINTER(c_size_t)]),
    "pin_memory": (c_void_p, [c_int64]),
    "unpin_memory": (None, [c_void_p, c_int64]),
    "give_spare_away": (c_void_p, [POINTER(c_int64)]),
    "drop_spare": (None, []),
}
_BRIEF = ("set_mode", "bytes_on_host")  # and called at each operation, where another thread would get the GIL for long


class Unavailable(Exception):
    """Raised with the reason why this process has no fallback."""


class State(ctypes.Structure):
    """`struct state`, which the C file explains."""

    _fields_ = (
        *((name, c_int64) for name in ("limit", "ranks", "reserve", "buffers", "pinned")),
        *((name, c_int64) for name in ("short_gpus", "cramped", "pages_missed")),
        *((name, c_int64 * DEVICES) for name in ("cap", "on_device", "on_host", "peak")),
    )


class _PendingCall:
    """A function in the form that `Py_AddPendingCall` takes, through `PyObject_IsTrue`.

    A ctypes callback would swallow what the function raises, Ctrl-C included.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __bool__(self) -> bool:
        self._function()
        return False


torch_private.hide_from_dynamo(_PendingCall.__bool__.__code__, callees_too=True)


class Library:
    """The compiled C file, attached to the library that holds torch's allocator."""

    def __init__(self, path: Path = PATH, allocator: str = "libc10_cuda.so") -> None:
        if sys.platform != "linux":
            raise Unavailable("it needs Linux")
        if not path.exists():
            raise Unavailable(f"this installation has no {path.name}, which `pip install` builds")
        try:
            self.c, holding_the_gil = ctypes.CDLL(str(path)), ctypes.PyDLL(str(path))
        except OSError as error:
            raise Unavailable(f"{path.name} cannot be loaded ({error})") from None
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(holding_the_gil if name in _BRIEF else self.c, name)
            function.restype, function.argtypes = result, arguments
            setattr(self.c, name, function)
        self.state = State.in_dll(self.c, "state")
        self.state.ranks = host_memory.local_ranks()
        for gauge in host_memory.gauges():
            self.c.add_gauge(os.fsencode(gauge.path), " ".join(gauge.fields).encode(), gauge.base, gauge.scale)
        if unexpected := self.c.attach(os.fsencode(allocator)):
            raise Unavailable(f"this torch's allocator is not as expected (at {os.fsdecode(unexpected)})")

    def listen(self, on_main_thread: Callable[[], None], on_new_thread: Callable[[], None]) -> None:
        """The first runs soon after any overflow, as a signal handler does. The second runs after another thread's."""
        self._listeners = _PendingCall(on_main_thread), _Callback(on_new_thread)
        python = (ctypes.pythonapi.Py_AddPendingCall, ctypes.pythonapi.PyObject_IsTrue)
        addresses = [ctypes.cast(function, c_void_p) for function in python]
        self.c.listen_to_overflows(*addresses, *self._listeners, threading.main_thread().ident)
        atexit.register(self.c.stop_listening)

    def overflows(self) -> Iterator[tuple[int, int]]:
        """Each thread that has got host memory since the last call, with the bytes."""
        thread = c_size_t()
        while size := self.c.next_overflow(thread):
            yield thread.value, size
