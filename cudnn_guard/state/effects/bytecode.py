"""What each instruction of a function reads, writes or calls, for CPython 3.10 and later.

A trace function cannot see the interpreter's stack. So the stack is simulated once for each function, with expressions
such as `self.cache[key]` in the place of values. What is not understood is unknown, and a write to that is refused.
"""

from __future__ import annotations

import bisect
import dis
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, Literal, NamedTuple

from cudnn_guard.state.weak import WeakIdDict

Kind = Literal["local", "cell", "global", "const", "attr", "item", "call", "display", "computed", "null", "unknown"]


class Expr(NamedTuple):
    """An operand. A "display" makes a new container, as `[]` does. `offset` is that of the instruction that gave it."""

    kind: Kind
    name: Any = None
    parts: tuple[Expr, ...] = ()
    offset: int = -1

    @property
    def text(self) -> str:
        """As in the source, for a variable and what follows it. Empty for anything else."""
        if self.kind in ("local", "cell", "global"):
            return str(self.name)
        if self.kind not in ("attr", "item") or not (base := self.parts[0].text):
            return repr(self.name) if self.kind == "const" else ""
        return f"{base}.{self.name}" if self.kind == "attr" else f"{base}[{self.parts[1].text or '...'}]"

    def walk(self) -> Iterator[Expr]:
        yield self
        for part in self.parts:
            yield from part.walk()


class Site(NamedTuple):
    """An instruction that matters. An "update" is `+=` or the like, and a "use" reads all of a container."""

    kind: Literal["load", "store", "delete", "update", "call", "use", "test"]
    subject: Expr
    arguments: tuple[Expr, ...] = ()
    keywords: tuple[str, ...] = ()


UNKNOWN, _NULL = Expr("unknown"), Expr("null")

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX", "CALL_METHOD")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_USES = ("GET_ITER", "GET_YIELD_FROM_ITER", "GET_AITER", "UNPACK_SEQUENCE", "UNPACK_EX", "CONTAINS_OP")
_ADDS_TO_DISPLAY = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_MERGE", "DICT_UPDATE")
_NO_RESULT = (
    *("POP_", "JUMP_", "END_FOR", "NOP", "NOT_TAKEN", "RESUME", "TO_BOOL", "MAKE_CELL", "COPY_FREE_VARS"),
    *("GEN_START", "SETUP_FINALLY", "SETUP_ANNOTATIONS", "DELETE_FAST", "STORE_NAME", "DELETE_NAME"),
)
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))

_listings: WeakIdDict[Listing] = WeakIdDict()


def listing_of(code: CodeType) -> Listing:
    return _listings.setdefault(code, lambda: Listing(code))


class Listing:
    """The sites and the control flow of one function, by offset."""

    def __init__(self, code: CodeType) -> None:
        self.sites: dict[int, Site] = {}
        self.assigned: dict[str, list[Expr]] = {}  # what each local variable is given
        self.lines: dict[int, int | None] = {}
        self.successors: dict[int, list[int]] = {}  # where no exception is raised
        self.handlers: dict[int, int] = {}
        self.raises: set[int] = set()
        self._constants, self._keywords = code.co_consts, tuple[str, ...]()
        self._simulate(code)
        self._offsets = list(self.lines)
        self._note_parameters(code)
        # A property or a method gives these values, so they have to be caught as it returns.
        subjects = (site.subject for site in self.sites.values() if site.kind in ("store", "delete", "update", "call"))
        self.awaited = {part.offset for subject in subjects for part in subject.walk()}

    def start_of(self, lasti: int) -> int:
        """The offset of the instruction that a frame's `f_lasti` lies in."""
        return self._offsets[max(0, bisect.bisect_right(self._offsets, lasti) - 1)]

    def reachable(self, starts: Iterable[int], loops: bool = True, exceptions: bool = False) -> set[int]:
        found, queue = set[int](), list(starts)
        for offset in queue:
            if offset not in found:
                found.add(offset)
                queue += [each for each in self.successors[offset] if loops or each > offset]
                queue += [self.handlers[offset]] if exceptions and offset in self.handlers else []
        return found

    def _note_parameters(self, code: CodeType) -> None:
        count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
        for name in code.co_varnames[:count]:
            self.assigned.setdefault(name, []).append(UNKNOWN)
        if code.co_flags & inspect.CO_VARKEYWORDS:
            self.assigned.setdefault(code.co_varnames[count], []).append(Expr("display"))

    def _simulate(self, code: CodeType) -> None:
        instructions = self._read_flow(code)
        stacks: dict[int, list[Expr]] = {offset: [] for offset in (0, *self.handlers.values())}
        pending, stores = set(stacks), dict[tuple[int, str], Expr]()
        while pending:
            pending.remove(offset := min(pending))
            for following in self.successors[offset] or [-1]:
                stack, instruction = _Stack(stacks[offset]), instructions[offset]
                jumps = instruction.opcode in _JUMPS and following == instruction.argval
                self._step(instruction, offset, stack, jumps, stores)
                known = stacks.get(following)
                merged = stack.items if known is None else _merged(known, stack.items)
                if following >= 0 and merged != known:
                    stacks[following] = merged
                    pending.add(following)
        for (_, name), value in stores.items():
            self.assigned.setdefault(name, []).append(value)

    def _read_flow(self, code: CodeType) -> dict[int, dis.Instruction]:
        """An instruction with a long argument has the offset of its prefix, as it has for jumps and for tracing."""
        bytecode, instructions, start = dis.Bytecode(code), dict[int, dis.Instruction](), None
        for instruction in bytecode:
            start = instruction.offset if start is None else start
            if instruction.opname != "EXTENDED_ARG":
                instructions[start], start = instruction, None
        offsets = list(instructions)
        lines = {at: line for first, end, line in code.co_lines() for at in range(first, end, 2)}
        covered = [(each.start, each.end, each.target) for each in getattr(bytecode, "exception_entries", ())]
        for offset, following in zip(offsets, [*offsets[1:], None], strict=True):
            instruction, name = instructions[offset], instructions[offset].opname
            self.lines[offset] = lines.get(offset)
            self.successors[offset] = [] if following is None or name in (*_ENDS, *_ALWAYS_JUMP) else [following]
            self.raises |= {offset} if name == "RAISE_VARARGS" else set()
            if instruction.opcode in _JUMPS and name.startswith("SETUP_"):  # Python 3.10 has no table of handlers
                covered.append((offset + 1, instruction.argval, instruction.argval))
            elif instruction.opcode in _JUMPS:
                self.successors[offset].append(instruction.argval)
        for first, end, handler in covered:
            self.handlers.update((offset, handler) for offset in range(first, end) if offset in instructions)
        return instructions

    def _step(
        self, instruction: dis.Instruction, offset: int, stack: _Stack, jumps: bool, stores: dict[tuple[int, str], Expr]
    ) -> None:
        name, value, argument = instruction.opname, instruction.argval, instruction.arg or 0
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps)
        if name.startswith(("LOAD_FAST", "STORE_FAST")):  # from Python 3.13, one instruction may do two of these
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            for verb, variable in zip(verbs, value if isinstance(value, tuple) else [value], strict=True):
                if verb == "STORE":
                    stores[offset, variable] = stack.pop()
                else:
                    stack.push(_NULL if name.endswith("CLEAR") else Expr("local", variable))
        elif name in _CALLS:
            self._call(name, offset, stack, argument + 2 if name == "CALL" else 1 - effect)
        elif name.startswith(("STORE_", "DELETE_")) and not name.startswith(_NO_RESULT):
            self._store(name, value, offset, stack.pop_many(-effect))
        elif (loaded := _load(instruction, offset, stack)) is not None:
            self.sites[offset] = Site("load", loaded)
            stack.push(*[_NULL] * (effect + len(loaded.parts) + (name == "BINARY_SLICE") - 1), loaded)
        elif name == "KW_NAMES":
            self._keywords = self._constants[argument]
        elif not stack.rearrange(name, argument) and name != "PRECALL":
            self._other(instruction, offset, stack, effect)

    def _call(self, name: str, offset: int, stack: _Stack, count: int) -> None:
        callee, *arguments = [each for each in stack.pop_many(count) if each is not _NULL] or [UNKNOWN]
        keywords, self._keywords = self._keywords, ()
        if name.endswith("_KW") and arguments:
            keywords = arguments.pop().name or ()
        self.sites[offset] = Site("call", callee, tuple(arguments), keywords)
        stack.push(Expr("call", None, (callee, *arguments), offset))

    def _store(self, name: str, value: Any, offset: int, operands: list[Expr]) -> None:
        verb, _, what = name.partition("_")
        operands = operands[verb == "STORE" :]
        targets = {
            "GLOBAL": Expr("global", value),
            "DEREF": Expr("cell", value),
            "ATTR": Expr("attr", value, tuple(operands)),
            "SUBSCR": Expr("item", None, tuple(operands)),
            "SLICE": Expr("item", None, (*operands[:1], UNKNOWN)),
        }
        self.sites[offset] = Site("store" if verb == "STORE" else "delete", targets.get(what, UNKNOWN))

    def _other(self, instruction: dis.Instruction, offset: int, stack: _Stack, effect: int) -> None:
        name, top = instruction.opname, stack.top()
        if name in (*_USES, *_ADDS_TO_DISPLAY):
            self.sites[offset] = Site("use", top)
        elif "JUMP" in name and "_IF_" in name:
            self.sites[offset] = Site("test", top)
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.push(Expr("const", instruction.argval))
        elif name.startswith((*_NO_RESULT, *_ADDS_TO_DISPLAY)):
            stack.pop_many(-effect)
        elif effect > 0 and not name.startswith("BUILD_"):
            replaced = not name.startswith(("LOAD_", "FOR_ITER")) or name in ("LOAD_SPECIAL", "LOAD_FROM_DICT_OR_DEREF")
            stack.push(*[UNKNOWN] * (effect + len(stack.pop_many(replaced))))
        else:
            operands = tuple(stack.pop_many(1 - effect))
            if name.startswith("INPLACE_") or (name == "BINARY_OP" and instruction.argrepr.endswith("=")):
                self.sites[offset] = Site("update", operands[0], operands[1:])
            is_display = name.startswith("BUILD_") and name != "BUILD_SLICE"
            stack.push(Expr("display" if is_display else "computed", None, operands))


def _load(instruction: dis.Instruction, offset: int, stack: _Stack) -> Expr | None:
    """The variable, attribute or item that an instruction loads, if it does."""
    name, value = instruction.opname, instruction.argval
    if name in ("LOAD_GLOBAL", "LOAD_DEREF"):
        return Expr("global" if name == "LOAD_GLOBAL" else "cell", value)
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return Expr("attr", value, (stack.pop(),), offset)
    if name == "LOAD_SUPER_ATTR":
        function, *arguments = stack.pop_many(3)
        return Expr("attr", value, (Expr("call", None, (function, *arguments)), UNKNOWN, UNKNOWN), offset)
    if name == "BINARY_SLICE":
        return Expr("item", None, (stack.pop_many(3)[0], UNKNOWN), offset)
    if name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
        return Expr("item", None, tuple(stack.pop_many(2)), offset)
    return None


def _merged(first: list[Expr], second: list[Expr]) -> list[Expr]:
    """Where two paths meet. They are aligned at the top, since a handler's stack is not known beneath that."""
    pairs = zip(reversed(first), reversed(second), strict=False)
    return [one if one == other else UNKNOWN for one, other in pairs][::-1]


class _Stack:
    """The simulated stack. Beneath its known items lie unknown ones."""

    def __init__(self, items: list[Expr]) -> None:
        self.items = list(items)

    def push(self, *items: Expr) -> None:
        self.items += items

    def top(self) -> Expr:
        return self.items[-1] if self.items else UNKNOWN

    def pop(self) -> Expr:
        return self.items.pop() if self.items else UNKNOWN

    def pop_many(self, count: int) -> list[Expr]:
        return [self.pop() for _ in range(count)][::-1]

    def rearrange(self, name: str, argument: int) -> bool:
        """Carry out an instruction that only copies or moves items. False for any other."""
        if name == "PUSH_NULL":
            self.push(_NULL)
        elif name in ("DUP_TOP", "DUP_TOP_TWO"):
            self.push(*self.pop_many(1 + name.endswith("TWO")) * 2)
        elif name == "COPY":
            items = self.pop_many(argument)
            self.push(*items, items[0])
        elif name == "SWAP":
            first, *middle, last = self.pop_many(argument)
            self.push(last, *middle, first)
        elif name.startswith("ROT_") and sys.version_info < (3, 11):
            *rest, last = self.pop_many(_ROTATIONS.get(name, argument))
            self.push(last, *rest)
        else:
            return False
        return True
