"""Finding a private API. One that this torch lacks gets a stand-in, and costs one feature."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch

LOST: dict[str, str] = {}  # feature -> the API that is missing


def find(path: str, feature: str | None, stand_in: Any = None) -> Any:
    """`torch.<path>`. With no feature named, the API is one that only some of the supported versions have."""
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        if feature:
            LOST[feature] = f"torch.{path}"
        return stand_in


def nothing(*_: object) -> None:
    return None
