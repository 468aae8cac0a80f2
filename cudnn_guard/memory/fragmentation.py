"""torch's expandable segments, for as long as a model is short of memory.

Otherwise one gradient of a megabyte can hold a freed activation's whole segment, and dropping tensors makes no room.
"""

from __future__ import annotations

import sys
import weakref

import torch

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback

_OPTION = "expandable_segments"
_ON, _OFF = (f"{_OPTION} : {value}" for value in (True, False))  # by their spaces, ours are told from the user's

holders: dict[int, weakref.ref[object]] = {}


def avoid(holder: object, device: torch.device | None) -> None:
    """Until the last holder is gone."""
    if device is not None and device.type == "cuda" and id(holder) not in holders:
        holders[id(holder)] = weakref.ref(holder)
        usable = sys.platform == "linux" and not torch.version.hip and torch.cuda.get_allocator_backend() == "native"
        if usable and not (fallback.library is not None and fallback.library.state.pages_missed):
            _switch(_ON)


def allow_if_unneeded() -> None:
    for key in [key for key, ref in list(holders.items()) if ref() is None]:
        if len(holders) == 1:
            allow()
        holders.pop(key, None)


def allow() -> None:
    if holders:
        holders.clear()
        _switch(_OFF)


def _switch(ours: str) -> None:
    """The user's latest settings are written with it, since setting one option resets the others."""
    if (settings := torch_private.allocator_settings()) is not None:
        users = [part for part in settings.split(",") if part and part not in (_ON, _OFF)]
        if not any(_OPTION in part for part in users):
            torch_private.set_allocator_settings(",".join((*users, ours)))
