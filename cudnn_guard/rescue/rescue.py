"""The public class."""

from __future__ import annotations

import os
from collections.abc import Mapping

from cudnn_guard.rescue.hooks import RescueHooks


class Rescue:
    def __init__(
        self, directory: str | os.PathLike[str], objects: Mapping[str, object], every: int | None = None
    ) -> None:
        self._hooks = RescueHooks()

    def restore(self) -> int:
        return 0


def hooks_of(rescue: Rescue) -> RescueHooks:
    """The side of a Rescue that the guard talks to."""
    return rescue._hooks
