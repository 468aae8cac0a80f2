"""One run of a module on a few rows, after which nothing is left of it."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from cudnn_guard import torch_private
from cudnn_guard.recovery import graphs, trees
from cudnn_guard.recovery.fault import Refusal
from cudnn_guard.recovery.inventory import alive, inventory_of
from cudnn_guard.recovery.model_call import Arguments
from cudnn_guard.recovery.randomness import RandomState
from cudnn_guard.recovery.snapshot import Snapshot
from cudnn_guard.slicing.laboratory import Laboratory, Unsliceable, storages

_KEY = "cudnn_guard.probe"


class _Witness:
    """Lives as long as any node of a trial's graph does."""


@dataclass
class Result:
    output: Any  # detached
    state: dict[str, Any]  # what the run left in the module, by place
    gradients: dict[int, Tensor] | None  # by weight, where hooks or custom functions take part in backward


class Trials:
    def __init__(self, module: Module, run: Callable[..., Any]) -> None:
        self._module, self._run = module, run
        self._snapshot = Snapshot(inventory_of(module, fresh=True), backward_too=True)
        self._random = RandomState.capture()
        self.laboratory = Laboratory()
        self.counted = False  # whether a run changed plain attributes

    def run(self, arguments: Arguments, twice: bool = False) -> Result:
        """With `twice`, the result is that of a second run, which sees the plain attributes as the first left them."""
        witness = _Witness()
        try:
            if twice:
                self._observe(arguments, witness)
                self._snapshot.restore()
                self._random.restore()
            result = self._observe(arguments, witness)
        finally:
            self.counted |= bool(self._snapshot.counters_changed())
            self._snapshot.restore(counters_too=True)
            self._random.restore()
        alive = weakref.ref(witness)
        del witness
        if alive() is not None and gc.collect() >= 0 and alive() is not None:
            raise Refusal("the forward leaves a tensor with a graph where the guard cannot take it back")
        return result

    def _observe(self, arguments: Arguments, witness: _Witness) -> Result:
        with torch.inference_mode(False):  # so that the copies count changes in place
            args, kwargs = trees.copy_tree(arguments, trees.fresh_copy)
        given = trees.leaves((args, kwargs))
        marks = trees.Marks([leaf for leaf in given if isinstance(leaf, Tensor)])
        first_node = 0 if isinstance(self._module, torch.nn.DataParallel) else torch_private.next_node_number()
        statistics = [torch_private.own_buffers(norm) for norm in alive(self._snapshot.inventory.norms)]
        self.laboratory.writable = storages(given) | storages(self._snapshot.copied()) | storages(statistics)
        hooks = RemovableHandle.next_id
        with self.laboratory:
            output = self._run(*args, **kwargs)
        now = trees.leaves((args, kwargs))
        same = len(now) == len(given) and all(a is b for a, b in zip(now, given, strict=True))
        if not same or not marks.are_among(trees.tensors((args, kwargs))):
            raise Unsliceable("it changes its inputs in place")
        for place, kept in self._snapshot.replaced().items():
            if any(tensor.requires_grad for tensor in kept):
                raise Unsliceable(f"it leaves a tensor with a graph in {place}")
        region = graphs.explore(graphs.edges(trees.tensors(output)), set(graphs.edges(trees.tensors((args, kwargs)))))
        if region.has_reentrant_checkpoint:
            raise Unsliceable("it uses reentrant checkpointing")
        if any(torch_private.node_number(node) < first_node for node in region.nodes):
            raise Unsliceable("it uses a tensor with a graph that is not among its arguments")
        for node in region.nodes:
            node.metadata[_KEY] = witness  # type: ignore[index]
        custom = hooks != RemovableHandle.next_id or any(map(torch_private.python_backward, region.nodes))
        gradients = _gradients(output, trees.tensors((args, kwargs))) if custom else None
        buffers = [tensor.clone() for tensor in self._snapshot.copied()]
        return Result(
            trees.map_tensors(Tensor.detach, output), {**self._snapshot.replaced(), "a buffer": buffers}, gradients
        )


def _gradients(output: Any, inputs: list[Tensor]) -> dict[int, Tensor] | None:
    """Those of a loss that is a sum over the output's elements. The inputs' become one number, under the key 0."""
    roots = [tensor for tensor in trees.tensors(output) if tensor.requires_grad and tensor.dim()]
    if not (leaves := graphs.leaves_of(roots)):
        return None
    try:
        with torch_private.gradient_hooks_muted(v for v in leaves.values() if not any(v is t for t in inputs)):
            seeds = [root.detach().cos() for root in roots]
            found = torch.autograd.grad(roots, list(leaves.values()), seeds, materialize_grads=True)
    except RuntimeError:  # which says nothing about the rows
        return None
    gradients = {key: grad.to_dense() for key, grad in zip(leaves, found, strict=True)}
    sums = [gradients.pop(id(tensor)).float().abs().sum() for tensor in inputs if id(tensor) in gradients]
    return {**gradients, 0: torch.stack(sums).sum()} if sums else gradients
