"""Batches and outputs as trees: sequences, mappings, named tuples, dataclasses and plain objects."""

from __future__ import annotations

import copy
import dataclasses
import enum
import random
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, repeat
from types import MappingProxyType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

SCALARS = (bool, int, float, complex, str, bytes, type(None))
MAX_DEPTH = 8
MAX_ITEMS = 4096  # of plain values in a container, and of the leaves that are read of an argument
PLAIN_LEAVES = (*SCALARS, Tensor)
NEVER_DATA = (enum.Enum, ModuleType, torch.optim.Optimizer, DataLoader, Dataset, Iterator)


def branches(value: Any) -> Mapping[Any, Any] | None:
    """The children of a container by key, or None for a leaf."""
    if isinstance(value, (tuple, list)):
        return None if len(value) > MAX_ITEMS and isinstance(value[0], SCALARS) else dict(enumerate(value))
    if isinstance(value, (dict, MappingProxyType)):
        return None if len(value) > MAX_ITEMS and isinstance(next(iter(value.values())), SCALARS) else value
    if isinstance(value, (*PLAIN_LEAVES, *NEVER_DATA, random.Random)) or callable(value):
        return None
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(like: Any, children: Mapping[Any, Any]) -> Any:
    """A container of the same type with other children."""
    if isinstance(like, tuple) and hasattr(like, "_fields"):
        return tuple.__new__(type(like), children.values())
    if isinstance(like, (tuple, list)):
        return type(like)(list(children.values()))
    if isinstance(like, MappingProxyType):
        return MappingProxyType(dict(children))
    result = copy.copy(like)
    for key, child in children.items():
        if isinstance(like, dict):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result


def walk(value: Any, depth: int = MAX_DEPTH) -> Iterator[Any]:
    """Every leaf, in order."""
    children = None if isinstance(value, Tensor) or depth <= 0 else branches(value)
    if children is None:
        yield value
        return
    for child in list(children.values()):
        if isinstance(child, PLAIN_LEAVES):
            yield child
        else:
            yield from walk(child, depth - cost(value))


def leaves(value: Any) -> list[Any]:
    return list(walk(value))


def tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [] if isinstance(value, SCALARS) else [leaf for leaf in walk(value) if isinstance(leaf, Tensor)]


def argument_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors among a call's arguments, up to a limit, since an argument may be a whole application."""
    if not kwargs and all(map(isinstance, args, repeat(Tensor))):
        return list(args)
    return [leaf for leaf in islice(walk((args, kwargs)), MAX_ITEMS) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], value: Any, depth: int = MAX_DEPTH) -> Any:
    """Copy the containers that hold tensors, with each tensor replaced."""
    if isinstance(value, Tensor):
        return function(value)
    children = branches(value) if depth > 0 else None
    if not children:
        return value
    mapped = {key: map_tensors(function, child, depth - cost(value)) for key, child in children.items()}
    return value if all(mapped[key] is child for key, child in children.items()) else rebuild(value, mapped)


def copy_tree(value: Any, function: Callable[[Tensor], Any], depth: int = MAX_DEPTH) -> Any:
    """Like `map_tensors`, but every container is copied, so that a change to the result cannot reach the original."""
    if isinstance(value, Tensor):
        return function(value)
    children = branches(value) if depth > 0 else None
    if children is None:
        return value
    return rebuild(value, {k: copy_tree(child, function, depth - cost(value)) for k, child in children.items()})


def cost(container: Any) -> int:
    """How much depth a container uses up. Objects often lead to things other than data."""
    return 1 if isinstance(container, (tuple, list, dict)) else 2


def is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return isinstance(value, (*SCALARS, torch.device))
