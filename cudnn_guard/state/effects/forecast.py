"""A guess, from its code alone, at whether a model would pass the check. It decides only how much is intercepted."""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from cudnn_guard.state.effects import calls, known
from cudnn_guard.state.effects.bytecode import Expr, Listing, Site, listing_of
from cudnn_guard.state.effects.known import Role


def may_have_side_effects(modules: Iterable[Module]) -> bool:
    """Whether the program's own code among them may do more than compute and call modules. Packages are trusted."""
    seen: set[CodeType] = set()
    by_class = {type(module): module for module in modules}
    return not all(_only_computes(module.forward, module, seen) for module in by_class.values())


def is_pure_hook(hook: Any) -> bool:
    """Whether it is a plain function of the program's that only computes. A package's hook may well log."""
    is_own = isinstance(hook, FunctionType) and known.role_of_function(hook) is Role.OWN
    return is_own and not hook.__code__.co_freevars and _only_computes(hook, None, set())


def _only_computes(function: Any, module: Module | None, seen: set[CodeType]) -> bool:
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not isinstance(function, FunctionType):
        return callable(function) and function is not next and not any(calls.of_call(function))
    code, role = function.__code__, known.role_of_function(function)
    if role is not Role.OWN or code in seen:
        return role not in (Role.EFFECT, Role.STANDARD)
    seen.add(code)
    listings = map(listing_of, (code, *(each for each in code.co_consts if isinstance(each, CodeType))))
    return all(_is_plain(site, each, function, module, seen) for each in listings for site in each.sites.values())


def _is_plain(site: Site, listing: Listing, function: FunctionType, module: Module | None, seen: set[CodeType]) -> bool:
    subject = site.subject
    if site.kind in ("store", "delete"):
        return subject.kind == "item" and _is_made_here(subject.parts[0], listing)
    if site.kind != "call" or subject.kind in ("computed", "unknown"):  # a comprehension, or the end of a `with`
        return True
    if subject.kind == "local":  # a module from a list, unless it is a callback
        return subject.name not in function.__code__.co_varnames[: function.__code__.co_argcount]
    if (callee := _named(subject, function, module)) is not None:
        return isinstance(callee, Module) or _only_computes(callee, module, seen)
    if subject.kind != "attr":
        return subject.kind == "item"
    in_place = subject.name.endswith("_") and not _is_made_here(subject.parts[0], listing)
    is_tensors = hasattr(Tensor, subject.name) and not in_place and subject.name not in ("put", "add", "register_hook")
    return is_tensors or subject.name == "forward" or _is_made_here(subject.parts[0], listing)


def _is_made_here(expr: Expr, listing: Listing) -> bool:
    given = listing.assigned.get(expr.name, ()) if expr.kind == "local" else (expr,)
    return bool(given) and all(each.kind in ("display", "call", "computed") for each in given)


def _named(expr: Expr, function: FunctionType, module: Module | None) -> Any:
    """A global, a function of a Python module, or a child or a method of `self`. None for anything else."""
    if expr.kind == "global":
        return function.__globals__.get(expr.name, getattr(builtins, expr.name, None))
    if expr.kind in ("local", "cell"):
        return module if expr.name == "self" else None
    owner = _named(expr.parts[0], function, module) if expr.kind == "attr" else None
    return getattr(owner, expr.name, None) if isinstance(owner, (Module, ModuleType)) else None
