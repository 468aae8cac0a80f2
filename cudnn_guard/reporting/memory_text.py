"""What holds the memory, as text bars and as a chart for a notebook."""

from __future__ import annotations

import html
import sys
import textwrap

from cudnn_guard.diagnosis.facts import Memory
from cudnn_guard.diagnosis.text import amount
from cudnn_guard.reporting.layout import WIDTH, printable, rows

_BAR = 20  # characters, for the total
_INDENT = 11


def bars(memory: Memory) -> list[str]:
    """Plain ASCII, since a log's encoding is not known."""
    total = sum(abs(holder.size) for holder in memory.holders) or 1  # a stored report may hold anything
    lines = rows([("Memory", _title(memory))]) if memory.holders else []
    for holder in memory.holders:
        start = f"{amount(holder.size):>{_INDENT + 9}} {'#' * max(1, round(_BAR * holder.size / total)):<{_BAR}} "
        name = textwrap.wrap(printable(holder.name), WIDTH - len(start), max_lines=2, placeholder="...")
        lines.append(start + f"\n{'':<{len(start)}}".join(name))
    return lines


def growth(memory: Memory) -> str:
    if (found := memory.growth) is None:
        return ""
    return (
        f"{found.holder}, by {amount(found.size)} a {found.unit}. At that rate the host memory that the guard may take "
        f"runs out too, in about {found.left:,} {found.unit}s."
    )


def chart(memory: Memory) -> str:
    """HTML with no script and no style sheet, which a notebook would strip."""
    total = sum(holder.size for holder in memory.holders) or 1
    cells = (
        f'<tr><td style="text-align:right">{amount(holder.size)}</td><td style="width:16em">'
        f'<div style="background:#4c78a8;height:1em;width:{holder.size / total:.1%}"></div></td>'
        f'<td style="text-align:left">{escape(holder.name)}</td></tr>'
        for holder in memory.holders
    )
    return f'<table><caption style="text-align:left">{_title(memory)}</caption>{"".join(cells)}</table>'


def escape(text: str) -> str:
    """For HTML in a notebook, where MathJax leaves only code alone."""
    return f'<code style="background:none;color:inherit">{html.escape(printable(text))}</code>'


def show_in_notebook(memory: Memory) -> None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel") and memory.holders:
        sys.modules["IPython.display"].display({"text/html": chart(memory)}, raw=True)


def _title(memory: Memory) -> str:
    total = sum(holder.size for holder in memory.holders)
    room = f", with room for {amount(memory.capacity)}" if memory.capacity else ""
    need = f"; a whole step needs {'about' if memory.is_whole else 'at least'} {amount(memory.need)}"
    return f"{amount(total)} in all{room}{need * (memory.need > 1.05 * total)}"
