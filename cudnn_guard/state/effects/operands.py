"""The values of an instruction's operands in a running frame, found without running any of the user's code."""

from __future__ import annotations

import contextlib
from collections import deque
from types import BuiltinFunctionType, FrameType, FunctionType, WrapperDescriptorType
from typing import Any

from torch import Tensor

from cudnn_guard.state.effects.bytecode import Expr, listing_of
from cudnn_guard.state.tensors import WeakTensor

MISSING: Any = object()  # a value that cannot be found
FROM_TENSOR: Any = object()  # what a tensor's attribute, method or index gives; a dispatch mode sees the writes to it


class Operands:
    """The operands of one frame. It holds no frame, so that it keeps no tensor alive."""

    def __init__(self, frame: FrameType) -> None:
        self.listing = listing_of(frame.f_code)
        self._returned: dict[int, Any] = {}  # by the offset of the instruction that has called Python code

    def note_return(self, frame: FrameType, value: Any) -> None:
        if (offset := self.listing.start_of(frame.f_lasti)) in self.listing.awaited:
            self._returned[offset] = WeakTensor(value) if isinstance(value, Tensor) else value

    def release(self, used: Expr) -> None:
        for part in used.walk() if self._returned else ():
            self._returned.pop(part.offset, None)

    def value(self, expr: Expr, frame: FrameType) -> Any:
        kind = expr.kind
        if kind in ("local", "cell"):
            return frame.f_locals.get(expr.name, MISSING)
        if kind == "global":
            return frame.f_globals.get(expr.name, frame.f_builtins.get(expr.name, MISSING))
        if kind == "const":
            return expr.name
        if kind == "call":
            return self._result(expr, frame)
        if kind not in ("attr", "item"):
            return MISSING
        if expr.offset in self._returned:
            return self._caught(expr.offset)
        base = self.value(expr.parts[0], frame)
        return attribute(base, expr.name) if kind == "attr" else item(base, self.value(expr.parts[1], frame))

    def origin(self, expr: Expr) -> set[str]:
        """The kinds of expression that have made an operand, or all that its variable is given."""
        given = self.listing.assigned.get(expr.name, [expr]) if expr.kind == "local" else [expr]
        return {each.kind for each in given}

    def _caught(self, offset: int) -> Any:
        value = self._returned[offset]
        if type(value) is not WeakTensor:
            return value
        return FROM_TENSOR if (tensor := value()) is None else tensor

    def _result(self, expr: Expr, frame: FrameType) -> Any:
        """The result of a call of Python code, or of a built-in function that only looks something up."""
        callee = self.value(expr.parts[0], frame)
        if callee is FROM_TENSOR:
            return MISSING if expr.parts[0].name == "numpy" else FROM_TENSOR
        if isinstance(callee, type) and callee not in (type, super):
            return MISSING  # what `__init__` has returned is not the object
        if expr.offset in self._returned:
            return self._caught(expr.offset)
        first, second, *_ = *(self.value(part, frame) for part in expr.parts[1:3]), MISSING, MISSING
        if callee is super:
            owner = frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""), MISSING)
            with contextlib.suppress(TypeError):
                return super(first, second) if expr.parts[1:] else super(frame.f_locals.get("__class__"), owner)
        if callee is getattr and isinstance(second, str):
            return attribute(first, second)
        if callee is vars:
            return attribute(first, "__dict__")
        if callee is type and first is not MISSING:
            return type(first)
        if isinstance(callee, BuiltinFunctionType):
            if callee.__name__ in ("get", "setdefault") and isinstance(callee.__self__, dict):
                return item(callee.__self__, first)
            if str(callee.__module__).startswith("torch"):
                return FROM_TENSOR
        return MISSING


def attribute(owner: Any, name: str) -> Any:
    if owner is MISSING or owner is FROM_TENSOR:
        return owner
    kind = type(owner)
    if issubclass(kind, Tensor):
        return vars(owner).get(name, FROM_TENSOR)
    classes = (*owner.__mro__, *kind.__mro__) if issubclass(kind, type) else kind.__mro__
    classes = owner.__self_class__.__mro__ if kind is super else classes
    found = type(next((vars(each)[name] for each in classes if name in vars(each)), None))
    if issubclass(found, property) or isinstance(getattr(found, "__get__", None), FunctionType):
        return MISSING
    lookups = (vars(each).get("__getattribute__") for each in kind.__mro__)
    try:
        return next(each for each in lookups if isinstance(each, WrapperDescriptorType))(owner, name)
    except AttributeError:
        return MISSING


def item(container: Any, key: Any) -> Any:
    kind = type(container)
    if container is FROM_TENSOR or issubclass(kind, Tensor):
        return FROM_TENSOR
    if issubclass(kind, dict) and is_plain_key(key):
        return dict.get(container, key, MISSING)
    for plain in (list, tuple, deque):
        if issubclass(kind, plain) and type(key) is int and -plain.__len__(container) <= key < plain.__len__(container):
            return plain.__getitem__(container, key)
    return MISSING


def is_plain_key(key: Any) -> bool:
    """Whether it can be looked up without running any of the user's code."""
    if type(key) is tuple:
        return all(map(is_plain_key, key))
    return key is not MISSING and key is not FROM_TENSOR and isinstance(type(key).__hash__, WrapperDescriptorType)
