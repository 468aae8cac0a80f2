"""Reading autograd graphs. Edges stay readable after a backward pass has freed the saved tensors."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from cudnn_guard import torch_private

Edge = tuple[Node, int]

_reentrant: weakref.WeakSet[CodeType] = weakref.WeakSet()  # the functions that have been seen around a nested pass


@dataclass
class Region:
    """A part of a graph."""

    nodes: set[Node] = field(default_factory=set)
    leaves: dict[int, Tensor] = field(default_factory=dict)  # by id, since tensors compare element by element
    exits: set[Edge] = field(default_factory=set)  # the edges of the border that were reached

    @property
    def has_reentrant_checkpoint(self) -> bool:
        """Whether it has such a node, which hides its leaves and runs a backward pass of its own."""
        codes = filter(None, map(torch_private.python_backward, self.nodes))
        return any(map(torch_private.is_reentrant_checkpoint, self.nodes)) or any(each in _reentrant for each in codes)


def note_nested_backward() -> None:
    """A node is calling `backward`, as a library's own checkpointing and reversible layers do."""
    _reentrant.update(frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))


def edges(values: Iterable[Any]) -> list[Edge]:
    """Where the gradients of tensors, or of `GradientEdge`s, enter the graph. Leaves are left out."""
    found = ((v.grad_fn, v.output_nr) if isinstance(v, Tensor) else (v.node, v.output_nr) for v in values)
    return [(node, number) for node, number in found if node is not None]


def explore(start: Iterable[Edge], border: Collection[Edge] = (), limit: float = float("inf")) -> Region:
    """What can be reached from `start` without crossing the border, up to a number of nodes."""
    region = Region()
    queue: list[Any] = list(start)
    for edge in queue:
        node = edge[0]
        if edge in border:
            region.exits.add(edge)
        elif node is not None and node not in region.nodes and len(region.nodes) < limit:
            if (leaf := getattr(node, "variable", None)) is not None:
                region.leaves[id(leaf)] = leaf
            else:
                region.nodes.add(node)
                queue.extend(node.next_functions)
    return region


def leaves_of(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    own = {id(tensor): tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf}
    return {**own, **explore(edges(tensors)).leaves}
