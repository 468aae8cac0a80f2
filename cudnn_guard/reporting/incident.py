"""The record of one fault."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from cudnn_guard.reporting import repro

FORMAT = "cudnn_guard.incident"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Incident:
    """One fault and what the guard did about it, in plain values."""

    cause: str
    """The likeliest of arch_mismatch, driver_mismatch, library_conflict, library_missing, out_of_memory, size_limit,
    bad_index, usage_error, cudnn_bug, hardware and unknown."""
    remedy: str | None
    """One of the names that `remedies=` takes; None if nothing worked."""
    recovered: bool
    exact: bool
    """False where the remedy changed the mathematics beyond rounding."""
    caveats: tuple[str, ...]
    """Why `exact` is false."""
    replayed: bool
    """Whether the decorated function was called again."""
    layer: str | None
    """The module's name in its model, as in `named_modules()`."""
    error: str
    """The exception's type and text, without secrets."""
    action: str
    """What the guard did, or why it gave up."""
    fix: str
    """The lasting fix."""
    rank: int | None
    time: str
    """In UTC, as ISO 8601."""
    step: int | None = None
    """How many optimizer steps the process had made under a guard; None if it is not known to make any."""
    model: str | None = None
    """The model's class and the program's name for it, as in "ResNet (`teacher`)"."""
    details: str = field(default="{}", repr=False, compare=False)
    """JSON text with the ranked causes and the facts; `to_dict()` has them parsed."""

    def repro_script(self) -> str | None:
        """A script that needs only torch and repeats the failing operation; None if no one operation has failed."""
        call = json.loads(self.details).get("facts", {}).get("operation", {}).get("call")
        return repro.script(call, self.error) if call else None

    def to_dict(self) -> dict[str, Any]:
        """The incident as `report_dir` stores it and `cudnn-guard explain` reads it."""
        fields = asdict(self)
        details = json.loads(fields.pop("details"))
        return {"format": FORMAT, "format_version": FORMAT_VERSION, **fields, "caveats": list(self.caveats), **details}
