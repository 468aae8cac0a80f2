"""One call of the autograd engine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.state import graphs, ranks
from cudnn_guard.state.grad_tracker import GradTracker
from cudnn_guard.state.graphs import Region
from cudnn_guard.state.model_call import ModelCall


@dataclass
class BackwardPass:
    """The engine's arguments, and what is known of the pass."""

    roots: Sequence[Any]
    grads: Sequence[Tensor | None]
    keep_graph: bool
    create_graph: bool
    inputs: Sequence[Any]
    more: tuple[Any, ...]
    options: dict[str, Any]
    tracker: GradTracker = field(init=False)
    ddp: ranks.Ddp | None = None
    left_out: set[int] = field(default_factory=set)  # leaves that an earlier attempt has finished
    _graph: Region | None = None

    @property
    def accumulates(self) -> bool:
        """Whether it is `backward`, and not `autograd.grad`."""
        return bool(self.options.get("accumulate_grad"))

    @property
    def is_plain(self) -> bool:
        """Whether it is `backward()` without further arguments."""
        return self.accumulates and not (self.create_graph or self.inputs or self.left_out)

    @property
    def graph(self) -> Region:
        if self._graph is None:
            self._graph = graphs.explore(graphs.edges(self.roots))
        return self._graph

    def why_out_of_step(self, call: ModelCall | None = None) -> str | None:
        if call is not None and (call.index.sharded or not call.alone):
            return "the model's passes hold collectives, so running them again would put this rank out of step"
        if self.ddp is None:
            unknown = "the gradients may be on their way to other ranks, through a wrapper that is not DDP"
            return unknown if ranks.has_peers() else None
        return self.ddp.retry_blocker

    def why_untracked(self) -> str | None:
        """After a failure: why it cannot be said what the pass has done."""
        leaves = self.graph.leaves.values()
        if self.tracker.overlooks(leaves):
            return "a gradient outside the model may or may not have been added to"
        if any(map(torch_private.acts_on_accumulation, leaves)):
            return "a hook acts on each gradient as it is finished, and may have updated weights"
        return None

    def has_scaled_loss(self) -> bool:
        """Whether the loss is multiplied by a large power of two, as a GradScaler does."""
        root = self.roots[0] if self.roots else None
        factor = torch_private.multiplier(root.grad_fn) if isinstance(root, Tensor) else None
        with torch_private.unobserved():  # a dispatch mode would get a Python number in the tensor's place
            scale = 0.0 if factor is None or factor.dim() else float(factor)
        return 1 < scale < math.inf and not int(scale) & (int(scale) - 1)
