"""The effects of calling native code, which cannot be traced."""

from __future__ import annotations

import functools
import io
import random
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.state.effects import known
from cudnn_guard.state.effects.operands import FROM_TENSOR, MISSING

OUTSIDE: Any = object()  # the target of an effect that is on no object, but on a file or the like

_IMMUTABLE_TYPE = 1 << 8  # among a type's flags
_STATELESS = (str, bytes, int, float, complex, tuple, frozenset, range, slice, type, Tensor, property, BaseException)


class Effect(NamedTuple):
    """What an instruction is about to do. It is harmless if its `target` is new, or is restored before a second run.

    With a `key`, it gives one attribute or item of the target a new value.
    """

    what: str
    target: Any = OUTSIDE
    key: Any = MISSING


def of_call(callee: Any, arguments: Sequence[Any] = (), keywords: Sequence[str] = ()) -> Iterator[Effect]:
    """The effects of a call. Python code has none here, since it is judged as it runs."""
    if callee is MISSING or callee is FROM_TENSOR:
        return
    if isinstance(callee, functools.partial):
        yield from of_call(callee.func, (*callee.args, *arguments), (*keywords, *callee.keywords))
    elif isinstance(callee, torch_private.SCRIPTED):
        yield from of_script(callee)
    elif isinstance(callee, MethodType) and _runs_python(callee.__func__):
        return
    elif isinstance(callee, type):
        yield from _of_type(callee)
    elif isinstance(function := callee.__func__ if isinstance(callee, MethodType) else callee, FunctionType):
        if _package(function) == "numpy":
            yield from _of_function(function, arguments, keywords)
    elif not _runs_python(callee):
        yield from _of_native(callee, arguments, keywords)


def of_script(scripted: Any) -> Iterator[Effect]:
    if torch_private.script_keeps_state(scripted):
        yield Effect("runs TorchScript that changes its attributes")


def of_callback(value: Any) -> Iterator[Effect]:
    """The effects of an argument that native code may call unseen, as in `map(log.append, values)`."""
    if callable(value) and not isinstance(value, type) and _receiver(value) is not None:
        yield from of_call(value)


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def _runs_python(callee: Any) -> bool:
    """An object with a `__call__` of Python's, or a cache around a function."""
    return isinstance(type(callee).__call__, FunctionType) or _package(type(callee)) in ("functools", "wrapt")


def _of_type(kind: type) -> Iterator[Effect]:
    """A class of Python's has a module that is loaded from source. Making a native object may open a file."""
    source = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__", ".py")
    is_python = not kind.__flags__ & _IMMUTABLE_TYPE and str(source).endswith((".py", ".pyc"))
    if not is_python and not _keeps_all_in_itself(kind):
        yield Effect(f"makes a `{kind.__name__}`")


def _of_native(callee: Any, arguments: Sequence[Any], keywords: Sequence[str]) -> Iterator[Effect]:
    name, receiver = getattr(callee, "__name__", type(callee).__name__), _receiver(callee)
    if receiver is None and hasattr(callee, "__objclass__"):  # as in `list.append(log, value)`
        receiver, arguments = (arguments[0], arguments[1:]) if arguments else (MISSING, ())
    if receiver is None:
        yield from _of_function(callee, arguments, keywords)
        return
    kind, what = type(receiver), f"calls `{type(receiver).__name__}.{name}`"
    if is_array(receiver) or kind.__name__ == "ufunc":
        yield from _of_numpy(name, receiver, arguments, keywords)
    elif name in ("__setattr__", "__delattr__"):
        yield Effect(what, receiver, arguments[0] if arguments and name == "__setattr__" else MISSING)
    elif receiver is FROM_TENSOR or isinstance(receiver, _STATELESS) or _package(kind) == "torch":
        return
    elif _keeps_all_in_itself(kind) or name in known.WRITERS:
        if name not in known.READERS and not _is_immutable(kind):
            draws = "Random" in kind.__name__ or ".random" in kind.__module__
            yield Effect("draws random numbers" if draws else what, receiver)
        if name == "shuffle" and arguments:
            yield Effect(what, arguments[0])
    elif not (name in known.READERS and name.startswith("__")):
        yield Effect(what)


def _of_function(callee: Any, arguments: Sequence[Any], keywords: Sequence[str]) -> Iterator[Effect]:
    name, package = getattr(callee, "__name__", type(callee).__name__), _package(callee)
    if package == "numpy":
        inputs = getattr(callee, "nin", None)  # of a ufunc, whose further arguments are outputs
        keywords = ("out",) if inputs is not None and len(arguments) - len(keywords) > inputs else keywords
        yield from _of_numpy(name, MISSING, arguments, keywords)
    elif name in known.WRITERS:
        key = arguments[1] if name == "setattr" and len(arguments) > 1 else MISSING
        yield Effect(f"calls `{name}`", arguments[0] if arguments else MISSING, key)
    elif package in ("posix", "nt") and name in known.PURE_SYSTEM_CALLS:
        return
    elif name in known.PURE_MODULES.get(package, (name,)):
        yield Effect(f"calls `{name}`")


def _of_numpy(name: str, receiver: Any, arguments: Sequence[Any], keywords: Sequence[str]) -> Iterator[Effect]:
    what = f"calls NumPy's `{name}`"
    if name in known.ARRAY_SAVERS:
        yield Effect(what)
    elif is_array(receiver) and name in known.ARRAY_WRITERS | known.WRITERS:
        yield Effect(what, receiver)
    elif name in known.WRITERS:
        yield Effect(what, arguments[0] if arguments else MISSING)
    elif "out" in keywords and arguments:
        yield Effect(what, arguments[list(keywords).index("out") - len(keywords)])


def _receiver(callee: Any) -> Any:
    """The object of a native method; None for a function."""
    if _runs_python(callee) or (isinstance(callee, MethodType) and isinstance(callee.__func__, FunctionType)):
        return None
    receiver = getattr(callee, "__self__", None)
    is_pybind_record = type(receiver).__name__ == "PyCapsule" or type(receiver).__module__ == "pybind11_builtins"
    return None if isinstance(receiver, ModuleType) or is_pybind_record else receiver


def _package(definition: Any) -> str:
    """A method of torch's `_VariableFunctions` or a ufunc names no module of its own."""
    module = getattr(definition, "__module__", None)
    if module is None:
        owner = getattr(definition, "__self__", None)
        module = owner.__name__ if isinstance(owner, ModuleType) else type(definition).__module__
    return str(module).partition(".")[0]


def _is_immutable(kind: type) -> bool:
    """Whether no method changes such an object. A lock counts, since a run leaves it as it found it."""
    names = ("Pattern", "Match", "Struct", "mappingproxy", "code", "lock", "RLock", "dtype", "Decimal")
    is_number = kind.__module__.startswith("numpy") and ".random" not in kind.__module__
    return kind.__name__ in names or is_number or kind.__module__ == "datetime"


def _keeps_all_in_itself(kind: type) -> bool:
    """Whether such an object reaches nothing outside itself, as a file or a cursor does."""
    plain = issubclass(kind, (*known.CONTAINERS, random.Random, io.StringIO, io.BytesIO))
    return plain or _package(kind) in known.PURE_MODULES
