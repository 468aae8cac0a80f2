"""Recovery of a backward operation.

A hook cannot catch its node's error, but it can enter a dispatch mode that does, for that node alone. The graph and
its saved tensors stay as torch made them, and the shield also works where backward runs outside the guard.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from cudnn_guard import torch_private
from cudnn_guard.ops import catalogue
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.guarded import GuardedCall
from cudnn_guard.ops.operation import Op
from cudnn_guard.recovery import graphs, trees
from cudnn_guard.recovery.scope import Echo, Scope, position
from cudnn_guard.torch_private import AtenOp

_KEY = "cudnn_guard.shield"
_MAX_NODES = 64  # an RNN without a fused kernel makes thousands, none of them cuDNN's


class Shield(torch_private.DispatchMode):
    tag = "shield"

    def __init__(self, home: Scope, owner: object) -> None:
        super().__init__()
        self._home = Echo(home)
        self._weight = owner if isinstance(owner, Tensor) else None  # a graph must not keep its model alive

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known = catalogue.shielded().get(op)
        if known is None or position.in_op:
            return op(*args, **kwargs)
        return self.guard(known, Call(op, args, kwargs, torch_private.argument_names(op)))

    def guard(self, op: Op, call: Call) -> Any:
        model = self._home.model() if self._home.model else None
        owner = next(each for each in (self._weight, model, self._home.site) if each is not None)
        return GuardedCall(op, call, self._home.scope(), owner, model).run()

    def cover(self, node: Node) -> None:
        node.metadata[_KEY] = self  # type: ignore[index]
        node.register_prehook(lambda _: self.push())
        node.register_hook(lambda _, __: self.pop())


def shield(result: Any, call: Call, home: Scope, owner: object) -> None:
    """Shield the nodes that this call added to the graph."""
    start = graphs.edges(trees.tensors(result))
    if not start or not torch_private.CAN_PUSH_MODES:
        return
    if not torch_private.CAN_READ_SAVED_TENSOR_HOOKS and torch_private.saves_are_hooked():
        return  # the recomputation would run under the shield
    mode = Shield(home, owner)
    for node in graphs.explore(start, set(graphs.edges(call.tensors())), _MAX_NODES).nodes:
        if any(word in node.name() for word in catalogue.SHIELDED_NODES):
            mode.cover(node)


def shield_attention(nodes: Iterable[Node], home: Scope) -> None:
    """Attention's backward on the CPU passes no key at which a kernel could guard it."""
    for node in nodes if torch_private.CAN_PUSH_MODES else ():
        if "AttentionForCpu" in node.name() and _KEY not in node.metadata:  # type: ignore[operator]
            Shield(home, None).cover(node)


def running_shield() -> Shield | None:
    node: Any = torch_private.current_node()
    return None if node is None else node.metadata.get(_KEY)
