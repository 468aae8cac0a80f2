"""Tests on the words around a match."""

from __future__ import annotations

import re

from cudnn_guard.diagnosis.text import pattern

_REACH = 80


def follows(match: re.Match[str], expression: str) -> bool:
    """Whether the match comes right after the expression."""
    return pattern(f"(?:{expression})$").search(match.string, max(0, match.start() - _REACH), match.start()) is not None


def precedes(match: re.Match[str], expression: str) -> bool:
    """Whether the match comes right before the expression."""
    return pattern(expression).match(match.string, match.end()) is not None
