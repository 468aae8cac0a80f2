"""The options of a trainer's guards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cudnn_guard.guard import cudnn_guard, safe_cudnn

_FOR_STEPS = ("state",)


class TrainerOptions:
    """The two guards of a trainer: a block around its whole run, and the decorator's options for each step."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.block = safe_cudnn(**{name: value for name, value in options.items() if name not in _FOR_STEPS})
        self.for_steps = {name: value for name, value in options.items() if name in _FOR_STEPS}
        cudnn_guard(**self.for_steps)  # checks them now
