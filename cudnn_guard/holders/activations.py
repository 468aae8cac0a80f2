"""The tensors that autograd has saved, each with the layer that saved it or the variable that keeps an old graph."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from cudnn_guard import torch_private
from cudnn_guard.holders.program import Named

COMPILED = "compiled code"  # in the place of a layer
_MOST_NODES = 30_000
_MOST_GROUPS = 3


class Operation(NamedTuple):
    """One node of a graph."""

    node: Any
    saved: list[Tensor]
    layer: str  # that of the weight which was used last
    keeper: Named | None  # the variable that keeps it, if it was made before the last update
    is_compiled: bool


class Graphs:
    """All that can be reached from the program's tensors."""

    def __init__(self, tensors: Iterable[Named], last_update: int) -> None:
        """`last_update` is the number of the first node that was made after it."""
        self._last_update = last_update
        self.leaves: set[int] = set()  # the ids of those that have been used since
        self.old_nodes = Counter[str]()  # by the variable that keeps them
        self.inputs: set[int] = set()  # those among them that are no parameters
        self.uses = 0  # of leaves
        self._roots: dict[Any, Named] = {}  # by node
        self._users: defaultdict[Any, list[Any]] = defaultdict(list)
        self._weights: dict[Any, int] = {}  # the id of a leaf that a node takes
        for root in tensors:
            stack, name = [root.value.grad_fn], root.variable
            while stack and len(self._roots) < _MOST_NODES:
                if (node := stack.pop()) is None or node in self._roots:
                    continue
                self._roots[node], is_new = root, torch_private.node_number(node) >= last_update
                self.old_nodes[name] += not is_new
                for child, _ in node.next_functions:
                    if (leaf := getattr(child, "variable", None)) is not None:
                        self._weights[node] = id(leaf)
                        if is_new:
                            self.leaves.add(id(leaf))
                            self.inputs.update(() if issubclass(type(leaf), Parameter) else [id(leaf)])
                            self.uses += 1
                    else:
                        self._users[child].append(node)
                        stack.append(child)

    def operations(self, layers: Mapping[int, str], is_safe: Callable[[], bool]) -> Iterator[Operation]:
        """In the order of the forward pass. `layers` is by a weight's id."""
        numbers = {node: torch_private.node_number(node) for node in self._roots}
        # A double backward pass numbers its nodes on another thread, so what uses a new node is new too.
        queue = [node for node, number in numbers.items() if number >= self._last_update]
        new = set(queue)
        for node in queue:
            queue += (users := [user for user in self._users[node] if user not in new])
            new.update(users)
        layer = ""
        for node in sorted(numbers, key=numbers.__getitem__):
            if not is_safe():
                return
            tensors, is_compiled = list(torch_private.saved_tensors(node)), "CompiledFunction" in type(node).__name__
            if (weight := self._weights.get(node)) is not None and weight not in self.inputs:
                layer = layers.get(weight, "")  # FSDP has put another in the place of the one that was used
            layer = (
                COMPILED if is_compiled else next((layers[id(each)] for each in tensors if id(each) in layers), layer)
            )
            yield Operation(node, tensors, layer, None if node in new else self._roots[node], is_compiled)


def block_of(layer: str) -> str:
    """A layer's name up to its first index: "model.layers.3" for "model.layers.3.mlp.up_proj"."""
    return re.sub(r"(\.\d+)\..*", r"\1", layer)


def stack_of(block: str) -> str:
    return re.sub(r"\.\d+$", ".*", block)


def grouped(sizes: Mapping[str, int]) -> Counter[str]:
    """The few largest blocks. Siblings count as one, as "model.layers.*", unless one holds most of it."""
    stacks, groups = Counter[str](), Counter[str]()
    for block, size in sizes.items():
        stacks[stack_of(block)] += size
    for block, size in sizes.items():
        groups[block if size > 0.6 * stacks[stack_of(block)] else stack_of(block)] += size
    largest = Counter(dict(groups.most_common(_MOST_GROUPS)))
    return largest + Counter({"other layers": groups.total() - largest.total()})
