"""Text for a terminal of ordinary width, in which the user's own text stays text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable

WIDTH = 100
_GLUE = "\0"  # stands for a space inside a size, or inside code, which must stay on one line to be copied


def printable(text: str) -> str:
    """Replace control characters, so that text from a log or a path cannot steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def paragraph(label: str, text: str, width: int = WIDTH) -> str:
    """The text, wrapped and indented to the label's width."""
    parts = re.sub(r"(?<=\d) (?=[KMG]iB)", _GLUE, printable(text)).split("`")
    parts[1::2] = [code.replace(" ", _GLUE) for code in parts[1::2]]
    wrapper = textwrap.TextWrapper(width, label, " " * len(label), break_long_words=False, break_on_hyphens=False)
    return wrapper.fill("`".join(parts)).replace(_GLUE, " ")


def rows(table: Iterable[tuple[str, str]], width: int = WIDTH) -> list[str]:
    """Labelled paragraphs, without the empty ones."""
    return [paragraph(f"  {label + ':':<9}", text, width) for label, text in table if text]
