"""The line of the user's program that the guard is working for."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

_MACHINERY = {"cudnn_guard", "loguru", "tenacity", "torch", "wrapt"}
_NOBODYS = (sysconfig.get_path("stdlib"), "<frozen ", "<eval_with_key>")  # the last is code that torch.fx writes
_INSTALLED = ("site-packages", "dist-packages")


class CallSite(NamedTuple):
    """A line of a program."""

    module: str
    path: str
    function: str
    line: int

    @property
    def is_installed(self) -> bool:
        return _is_installed(self.path)


@functools.lru_cache(maxsize=16_384)
def _is_installed(path: str) -> bool:
    """Also in a package that `pip install --target` has put elsewhere."""
    if any(folder in path for folder in _INSTALLED):
        return True
    folders = (
        entry for entry in list(sys.path) if isinstance(entry, str) and os.path.dirname(path).startswith(entry + os.sep)
    )
    return any(_has_packages(folder) for folder in folders if folder)


@functools.cache
def _has_packages(folder: str) -> bool:
    return bool(glob.glob("*.dist-info", root_dir=folder))


def is_users(module: str, path: str) -> bool:
    """Whether a file is the program's own, and not a library's."""
    is_foreign = path.startswith(_NOBODYS) or _is_installed(path)
    return not is_foreign and module.partition(".")[0] not in _MACHINERY


_given: ContextVar[CallSite | None] = ContextVar("cudnn_guard.call_site", default=None)


def current() -> CallSite | None:
    site = _given.get() or _innermost(traceback.walk_stack(sys._getframe()))
    if site is None:  # this may be autograd's thread, while the user's one waits for it in `backward`
        for frame in list(sys._current_frames().values()):
            if str(frame.f_globals.get("__name__")).startswith("torch.autograd"):
                site = site or _innermost(traceback.walk_stack(frame))
        del frame  # it may be this one, and a cycle would keep the callers' tensors
    return site


def versions(error: BaseException | None) -> dict[str, str]:
    """Our own version, and those of the installed libraries in this thread's stack and in the error's traceback."""
    frames = (*traceback.walk_stack(sys._getframe(1)), *traceback.walk_tb(getattr(error, "__traceback__", None)))
    paths = {str(frame.f_globals.get("__name__")).partition(".")[0]: frame.f_code.co_filename for frame, _ in frames}
    names = [name for name, path in paths.items() if name not in _MACHINERY and _is_installed(path)]
    modules = ((name, sys.modules.get(name)) for name in ("cudnn_guard", "torch", *sorted(names)))
    found = {name: getattr(module, "__dict__", {}).get("__version__") for name, module in modules if name[:1] != "_"}
    return {name: str(version) for name, version in found.items() if isinstance(version, str)}


def of_thread(thread: int) -> CallSite | None:
    frame = sys._current_frames().get(thread)
    try:
        return None if frame is None else _innermost(traceback.walk_stack(frame))
    finally:
        del frame


def where_raised(error: BaseException) -> contextlib.AbstractContextManager[None]:
    """For an error that has left the user's code already."""
    return at(_innermost(reversed(list(traceback.walk_tb(error.__traceback__)))))


@contextlib.contextmanager
def at(site: CallSite | None) -> Iterator[None]:
    token = _given.set(site)
    try:
        yield
    finally:
        _given.reset(token)


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> CallSite | None:
    """In the program's own files, or else in a library that calls torch."""
    sites = (
        CallSite(str(frame.f_globals.get("__name__")), frame.f_code.co_filename, frame.f_code.co_name, line)
        for frame, line in frames
    )
    callers = (
        site
        for site in sites
        if site.module.partition(".")[0] not in _MACHINERY and (site.is_installed or not site.path.startswith(_NOBODYS))
    )
    return min(callers, key=lambda site: site.is_installed, default=None)
