"""Batches and outputs as trees: sequences, mappings, named tuples, dataclasses and plain objects."""

from __future__ import annotations

import copy
import dataclasses
import enum
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from types import MappingProxyType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cudnn_guard import torch_private

SCALARS = (bool, int, float, complex, str, bytes, type(None))
MAX_DEPTH = 8
MAX_LEAVES = 4096  # an argument may be a whole application
_SAMPLE = 2**18  # elements
_PLAIN_LEAVES = (*SCALARS, Tensor)
_NEVER_DATA = (*_PLAIN_LEAVES, enum.Enum, ModuleType, torch.optim.Optimizer, DataLoader, Dataset, Iterator)


def branches(value: Any) -> Mapping[Any, Any] | None:
    """The children of a container by key, or None for a leaf."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(islice(value, MAX_LEAVES + 1))) if len(value) <= MAX_LEAVES else None
    if isinstance(value, (dict, MappingProxyType)):
        return value if len(value) <= MAX_LEAVES else None
    if isinstance(value, _NEVER_DATA) or callable(value):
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
        if isinstance(child, _PLAIN_LEAVES):
            yield child
        else:
            yield from walk(child, depth - _cost(value))


def leaves(value: Any) -> list[Any]:
    return list(islice(walk(value), MAX_LEAVES))


def tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [] if isinstance(value, SCALARS) else [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def argument_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    found = [value for value in args if isinstance(value, Tensor)]
    return found if len(found) == len(args) and not kwargs else tensors((args, kwargs))


def map_tensors(function: Callable[[Tensor], Any], value: Any, depth: int = MAX_DEPTH) -> Any:
    """Copy the containers that hold tensors, with each tensor replaced."""
    if isinstance(value, Tensor):
        return function(value)
    children = branches(value) if depth > 0 else None
    if not children:
        return value
    mapped = {key: map_tensors(function, child, depth - _cost(value)) for key, child in children.items()}
    return value if all(mapped[key] is child for key, child in children.items()) else rebuild(value, mapped)


def copy_tree(value: Any, function: Callable[[Tensor], Any], depth: int = MAX_DEPTH) -> Any:
    """Like `map_tensors`, but every container is copied, so that a change to the result cannot reach the original."""
    if isinstance(value, Tensor):
        return function(value)
    children = branches(value) if depth > 0 else None
    if children is None:
        return value
    return rebuild(value, {k: copy_tree(child, function, depth - _cost(value)) for k, child in children.items()})


def fresh_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _cost(container: Any) -> int:
    return 1 if isinstance(container, (tuple, list, dict)) else 2  # objects often lead to things other than data


def version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else torch_private.version(tensor)


def shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)


def rounding(tensors: list[Tensor]) -> float:
    """The tolerance for results of other kernels, such as those for another batch size."""
    halves = any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in tensors)
    if halves or torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        return 0.1
    return 0.02 if any(tensor.is_cuda for tensor in tensors) else 0.001  # TF32


class Sample:
    """A little of an output, to tell whether a recomputation gave the same."""

    __slots__ = ("_taken_at", "_values")

    def __init__(self, tensor: Tensor) -> None:
        with torch_private.unobserved():
            self._values = _corner(tensor).clone() if tensor.numel() > _SAMPLE else tensor.detach()
        self._taken_at = version(self._values)

    def matches(self, tensor: Tensor) -> bool:
        now = _corner(tensor) if tensor.numel() > _SAMPLE else tensor
        return version(self._values) != self._taken_at or close(self._values, now, rounding([tensor]))


def _corner(tensor: Tensor) -> Tensor:
    corner = tensor.detach()
    while corner.numel() > _SAMPLE:
        corner = corner[0] if corner[0].numel() >= _SAMPLE else corner[: _SAMPLE // corner[0].numel()]
    return corner


class Marks:
    """Tells later whether tensors were replaced or changed in place, without keeping them alive."""

    __slots__ = ("_marks",)

    def __init__(self, found: list[Tensor]) -> None:
        self._marks = [(weakref.ref(tensor), version(tensor)) for tensor in found]

    def __len__(self) -> int:
        return len(self._marks)

    def are_among(self, found: list[Tensor]) -> bool:
        present = {id(tensor) for tensor in found}
        return all((t := ref()) is not None and id(t) in present and version(t) == at for ref, at in self._marks)


def with_versions(value: Any) -> Any:
    """Inference tensors do not count changes in place. Stand-ins that do show whether a second run makes any."""

    def counted(tensor: Tensor) -> Tensor:
        if not tensor.is_inference():
            return tensor
        with torch.inference_mode(False):
            return tensor.clone()

    return map_tensors(counted, value)


def close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Equal within a share of the largest magnitude. Integers must be equal."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not first.numel() or not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    first, second = first.detach(), second.detach()
    scale = float(torch.nan_to_num(first.abs(), nan=0.0, posinf=0.0).max())
    return bool(torch.isclose(first, second, rtol=0.0, atol=tolerance * scale, equal_nan=True).all())
