"""The statement of the program that fills a variable."""

from __future__ import annotations

import ast
import linecache
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from cudnn_guard.holders.program import Origin

_COLLECTING = ("append", "appendleft", "add", "put", "update", "extend", "insert")
_LONGEST_FILE = 5000  # lines


@dataclass(frozen=True)
class Statement:
    """A call or an assignment that stores a value in the variable."""

    path: str
    node: ast.Call | ast.Assign | ast.AugAssign
    target: str  # the last name in what it stores to
    stored: ast.expr | None  # what it adds to the variable; None if it replaces the variable's value
    function_line: int

    def calling(self, method: str) -> str | None:
        """Its text, with a call such as `.item()` on what it stores. None unless that can be a single tensor."""
        if not isinstance(self.stored, (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.BinOp)):
            return None
        old = ast.unparse(self.stored)
        new = f"({old})" if isinstance(self.stored, ast.BinOp) else old.removesuffix(".detach()")
        head, _, tail = ast.unparse(self.node).rpartition(old)
        return None if ".extend(" in head else f"{head}{new}{method}{tail}"


def find(name: str, origin: Origin, other_files: Iterable[str]) -> Statement | None:
    """One that collects before one that assigns. A local variable is looked for in its own function alone."""
    root, *members = re.findall(r"\w+", name) or [""]
    found = [
        each
        for path in dict.fromkeys((origin.path, *other_files))
        for each in _statements(path, "".join(linecache.getlines(path)[:_LONGEST_FILE]))
        if each.target in members
        or (each.target == root and (not origin.first_line or (path, each.function_line) == origin[:2]))
    ]
    return min(found, key=lambda each: (each.stored is None, each.target != root), default=None)


@lru_cache(maxsize=8)
def _statements(path: str, text: str) -> list[Statement]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has given them once already
            return list(_within(ast.parse(text), path, 0))
    except (SyntaxError, ValueError, RecursionError):
        return []


def _within(parent: ast.AST, path: str, function_line: int) -> Iterator[Statement]:
    for node in ast.iter_child_nodes(parent):
        line = function_line
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in _COLLECTING and node.args:
                stored = node.args[-1 if node.func.attr == "insert" else 0]
                yield Statement(path, node, _last_name(node.func.value), stored, line)
        elif isinstance(node, ast.AugAssign):
            yield Statement(path, node, _last_name(node.target), node.value, line)
        elif isinstance(node, ast.Assign):
            targets = getattr(node.targets[0], "elts", node.targets[:1])
            yield from (Statement(path, node, _last_name(target), _added_by(node), line) for target in targets)
        yield from _within(node, path, line)


def _added_by(assignment: ast.Assign) -> ast.expr | None:
    """`value`, in `table[key] = value` and in `total = total + value`."""
    target, value = assignment.targets[0], assignment.value
    if (
        isinstance(value, ast.BinOp)
        and isinstance(value.op, ast.Add)
        and ast.unparse(value.left) == ast.unparse(target)
    ):
        return value.right
    return value if isinstance(target, ast.Subscript) else None


def _last_name(node: ast.expr) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
