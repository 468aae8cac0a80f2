"""What a forward operation leaves on its nodes, so that their operations are guarded as that layer's."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.checks.schedule import CheckedPass
from cudnn_guard.engine.scope import SavedScope, Scope
from cudnn_guard.ops import registry
from cudnn_guard.ops.call import Call
from cudnn_guard.state import graphs, trees
from cudnn_guard.torch_private import interception

_KEY = "cudnn_guard.op"
_MAX_NODES = 64  # an RNN without a fused kernel makes thousands, none of them cuDNN's


class BackwardOpGuard:
    """A pre-hook that switches interception on, which the autograd engine undoes after the node.

    The graph and its saved tensors stay as torch made them, and it also works where backward runs outside the guard.
    """

    def __init__(self, scope: Scope, owner: object, this_pass: CheckedPass | None) -> None:
        self.saved, self.this_pass = SavedScope(scope), this_pass
        self.weight = owner if isinstance(owner, Tensor) else None  # a graph must not keep its model alive

    def __call__(self, _: object) -> None:
        interception.intercept_ops(True)


def attach(result: Any, call: Call, scope: Scope, owner: object, this_pass: CheckedPass | None) -> None:
    """To the nodes that this call has added to the graph."""
    if start := graphs.edges(trees.tensors(result)):
        guard = BackwardOpGuard(scope, owner, this_pass)
        for node in graphs.explore(start, set(graphs.edges(call.tensors())), _MAX_NODES).nodes:
            if any(word in node.name() for word in registry.BACKWARD_NODES):
                node.metadata[_KEY] = guard  # type: ignore[index]
                torch_private.add_node_prehook(node, guard)


def of_running_node() -> BackwardOpGuard | None:
    node: Any = torch_private.current_node()
    return None if node is None else node.metadata.get(_KEY)
