"""The running program's models, optimizers and tensors, under the names that it has given them.

The search starts at the variables of every thread's frames and of the program's own modules. It reads `__dict__` and
the built-in containers directly, so it runs none of the program's code: no property, `__getattr__` or `repr`.
"""

from __future__ import annotations

import dis
import gc
import inspect
import re
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.reporting.call_site import CallSite, is_users
from cudnn_guard.state.containers import attributes
from cudnn_guard.torch_private import module_calls

ITEM = "[...]"  # in a name, for any index or key: a key may be a secret
GATHERED_LOGITS = "all_preds"  # in the evaluation loop of transformers' Trainer
_ATOMS = frozenset(map(id, (str, bytes, int, float, bool, type(None))))
_SECONDS = 0.5  # for the program's own variables, and half as much again for those of libraries
_LIBRARY_DEPTH = 6
_COUNTING = ("cudnn_guard.holders", "cudnn_guard.engine")  # their frames' variables would lead back to the search
_LONG = 256  # items; a longer container waits until all else has been searched
_MOST_ITEMS = 200_000
_OF_INTEREST = {
    *("torch.Module", "torch.Optimizer", "torch.DataLoader", "accelerate.Accelerator", "diffusers.DiffusionPipeline"),
    *("transformers.Trainer", "lightning.Trainer", "pytorch_lightning.Trainer"),
}


class Origin(NamedTuple):
    """The function or the module that a variable belongs to."""

    path: str
    first_line: int = 0  # of the function
    is_users: bool = True
    in_model: bool = False  # it lasts no longer than a model's call


class Named(NamedTuple):
    """An object, and the shortest expression that leads to it."""

    value: Any
    name: str
    origin: Origin
    depth: int = 0

    @property
    def variable(self) -> str:
        """The name without its last indices, which all items of nested containers share."""
        return re.sub(rf"(?:{re.escape(ITEM)})+$", "", self.name)

    @property
    def may_collect(self) -> bool:
        """A tensor in a list is that list's, even while a variable has it too."""
        return (self.origin.is_users and ITEM in self.name) or self.name.startswith(GATHERED_LOGITS)


class Call(NamedTuple):
    """A thread's outermost module call."""

    model: Module
    arguments: list[Any]


@dataclass
class Program:
    """What a search has found. It holds the program's tensors, and so must not be kept."""

    tensors: list[Named] = field(default_factory=list)  # once for each name, the most telling first
    objects: dict[str, list[Named]] = field(default_factory=dict)  # by class, as in `_OF_INTEREST`
    calls: list[Call] = field(default_factory=list)
    functions: list[tuple[str, str]] = field(default_factory=list)  # that are running: the package, and the name
    site: CallSite | None = None  # the first thread's innermost frame outside any model, in the program's own code
    users_files: list[str] = field(default_factory=list)  # of those functions
    is_building: bool = False  # a module's `__init__` is running, outside any model's call

    def all(self, *classes: str) -> list[Named]:
        return [each for name in classes for each in self.objects.get(name, ())]


def search(failed: Sequence[FrameType] = (), target: object = None) -> Program:
    """`failed` has the frames of an error's traceback. With a `target`, the search ends once that has been found."""
    program, roots = Program(), list(_globals())
    for stack in _stacks(failed):
        roots += _variables(stack, program)
    walk = _Walk(program, target)
    walk.run((root for root in roots if root.origin.is_users), _SECONDS, sys.maxsize)
    walk.run((root for root in roots if not root.origin.is_users), _SECONDS / 2, _LIBRARY_DEPTH)
    program.tensors.sort(key=lambda each: (each.origin.in_model, not each.may_collect, not each.origin.is_users))
    return program


def classes_of(value: object) -> set[str]:
    """Its class and the bases, each as "package.Name"."""
    return {f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in type(value).__mro__}


def layers(model: Module) -> dict[int, tuple[str, Module]]:
    """As `named_modules()`, which a model may override. By id."""
    found, stack = {}, [("", model)]
    while stack:
        name, module = stack.pop()
        if id(module) not in found and "_modules" in attributes(module):  # or it is yet to be set up
            found[id(module)] = name, module
            children = reversed(torch_private.own_modules(module).items())
            stack += [(f"{name}.{key}".lstrip("."), child) for key, child in children if child is not None]
    return found


class _Walk:
    """A breadth-first search, so that each object gets its shortest name."""

    def __init__(self, program: Program, target: object) -> None:
        self._program, self._target, self._is_done = program, target, False
        self._seen: dict[int, object] = {}
        self._interest: dict[int, set[str]] = {}  # by the id of a class

    def run(self, roots: Iterable[Named], seconds: float, deepest: int) -> None:
        queue, long, deadline = deque(roots), deque[Named](), time.monotonic() + seconds
        while (queue or long) and not self._is_done and time.monotonic() < deadline:
            if not queue:
                _expand(long.popleft(), queue)
                continue
            each = queue.popleft()
            value, kind = each.value, type(each.value)
            if id(value) in self._seen or id(kind) in _ATOMS:
                continue
            if issubclass(kind, Tensor):
                self._program.tensors.append(each)
                continue
            self._seen[id(value)], self._is_done = value, value is self._target
            if id(kind) not in self._interest:
                self._interest[id(kind)] = classes_of(value) & _OF_INTEREST
            for name in self._interest[id(kind)]:
                self._program.objects.setdefault(name, []).append(each)
            if each.depth < deepest:
                base = _container_of(kind)
                long.append(each) if base and base.__len__(value) > _LONG else _expand(each, queue)


def _container_of(kind: type) -> Any:
    return next((base for base in (dict, list, tuple, deque, set) if issubclass(kind, base)), None)


def _expand(parent: Named, queue: deque[Named]) -> None:
    value, name, origin, depth = parent
    kind = type(value)
    named: dict[str, Any] = {}
    items: list[Any] = []
    if base := _container_of(kind):
        items = list(dict.values(value) if base is dict else base.__iter__(value))[:_MOST_ITEMS]
    elif issubclass(kind, Module):
        named = {
            key: each for key, each in attributes(value).copy().items() if key not in torch_private.MODULE_INTERNALS
        }
        named |= dict(torch_private.own_modules(value).items()) if "_modules" in attributes(value) else {}
    elif kind is FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=False)
        named = {key: each for key, cell in cells for each in gc.get_referents(cell)}
    elif issubclass(kind, type):
        named = dict(vars(value)) if _is_users_module(sys.modules.get(str(vars(value).get("__module__")))) else {}
    elif not issubclass(kind, (ModuleType, FrameType)) and not str(kind.__module__).startswith("cudnn_guard."):
        named = attributes(value).copy()
        if issubclass(kind, Optimizer):
            named = {key: each for key, each in named.items() if key not in ("state", "param_groups")}
        elif not named or "__wrapped__" in named:  # slots, or a cache that is written in C
            items = [each for each in gc.get_referents(value) if each is not kind]
    item = name + ITEM
    queue += [Named(each, item, origin, depth + 1) for each in items if id(type(each)) not in _ATOMS]
    members = ((key, each) for key, each in named.items() if type(key) is str and id(type(each)) not in _ATOMS)
    queue += [Named(each, f"{name}.{key}", origin, depth + 1) for key, each in members]


def _is_users_module(module: object) -> bool:
    names = attributes(module)
    path = names.get("__file__")
    return names.get("__name__") == "__main__" if type(path) is not str else is_users(str(names["__name__"]), path)


def _globals() -> Iterator[Named]:
    for module in list(sys.modules.values()):
        if _is_users_module(module):
            yield from _named(attributes(module), Origin(attributes(module).get("__file__") or ""))


def _named(variables: dict[str, Any], origin: Origin) -> list[Named]:
    """A notebook's `_` and `_7` come after the names that were chosen."""
    found = [Named(value, name, origin) for name, value in list(variables.items()) if str(name)[:2] != "__"]
    return sorted(found, key=lambda each: str(each.name).startswith("_"))


def _stacks(failed: Sequence[FrameType]) -> Iterator[list[FrameType]]:
    """Each thread's frames, the outermost first, and this thread first."""
    tops = sys._current_frames()
    try:
        for thread in sorted(tops, key=lambda thread: thread != threading.get_ident()):
            frames = [frame for frame, _ in traceback.walk_stack(tops[thread])][::-1]
            frames = [frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith(_COUNTING)]
            yield list(dict.fromkeys([*frames, *failed])) if thread == threading.get_ident() else frames
    finally:
        tops.clear()


def _variables(stack: list[FrameType], program: Program) -> Iterator[Named]:
    """Those from the program's outermost frame inwards. What lies above that, such as a test runner, only starts it."""
    modules = [str(frame.f_globals.get("__name__")) for frame in stack]
    own = [is_users(module, frame.f_code.co_filename) for module, frame in zip(modules, stack, strict=True)]
    in_model, site = False, None
    for index in range(own.index(True) if any(own) else 0, len(stack)):
        frame, code = stack[index], stack[index].f_code
        program.functions.append((modules[index].partition(".")[0], code.co_name))
        variables = locals_of(frame)
        if code is module_calls.MODULE_CALL_CODE and not in_model and "self" in variables:
            in_model = True
            program.calls.append(Call(variables["self"], [*variables["args"], *variables["kwargs"].values()]))
        if code.co_name == "__init__" and not in_model and issubclass(type(variables.get("self")), Module):
            program.is_building = True
        if own[index]:
            site = site if in_model else CallSite(modules[index], code.co_filename, code.co_name, frame.f_lineno)
            program.users_files.append(code.co_filename)
            yield from _named(frame.f_globals, Origin(code.co_filename))
        is_ours = modules[index].startswith("cudnn_guard")
        yield from _named(variables, Origin(code.co_filename, code.co_firstlineno, own[index], in_model or is_ours))
    program.site = program.site or site


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's variables.

    Before Python 3.13, `f_locals` is a snapshot that the frame keeps, with its tensors, so it is emptied again. But
    it is also what `locals()` has returned, and what a tracer writes back to the frame.
    """
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or _uses_locals(code):
        return {}
    snapshot = frame.f_locals
    variables = dict(snapshot)
    may_be_traced = frame.f_trace or sys.getprofile() or frame.f_lineno == code.co_firstlineno
    if type(snapshot) is dict and not may_be_traced:
        snapshot.clear()
    return variables


@lru_cache(1024)
def _uses_locals(code: CodeType) -> bool:
    names = {"locals", "exec"}.intersection(code.co_names)
    return bool(names) and any(each.opname == "LOAD_GLOBAL" and each.argval in names for each in dis.Bytecode(code))
