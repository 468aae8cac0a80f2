"""One run of a module's replica on a few rows, after which nothing is left of it."""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.microbatch import filled
from cudnn_guard.microbatch.across_rows import AcrossRows, MixesRows, Site
from cudnn_guard.microbatch.batch_dims import Unsplittable
from cudnn_guard.microbatch.filled import Filled
from cudnn_guard.microbatch.probe_mode import ProbeMode, PythonReads
from cudnn_guard.microbatch.replica import Replica
from cudnn_guard.state import graphs, tensors, trees
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.module_index import ModuleIndex
from cudnn_guard.state.places import GeneratorPlace, Place, Source
from cudnn_guard.state.rollback import Rollback
from cudnn_guard.state.snapshot import Snapshot
from cudnn_guard.state.trees import Arguments

_KEY = "cudnn_guard.probe"


class _GraphMarker:
    """An object that lives as long as any node of a run's graph does."""


@dataclass
class ProbeResult:
    """What one run gave and did."""

    output: Any  # detached
    state: dict[str, list[Any]]  # what the run left behind, by place
    gradients: dict[int, Tensor] | None  # by weight, where custom functions take part in backward
    across: AcrossRows
    saw_chance: bool
    draws_in_python: bool
    changes: frozenset[str]
    filled: Filled


class ProbeRunner:
    """A replica, and what it takes to undo a run of it."""

    def __init__(self, module: Module, meta: bool = False) -> None:
        self.replica = Replica(module, meta)
        self._rollback = Rollback(ModuleIndex(list(self.replica.module.modules())), deep=True)
        self._original = Snapshot(ModuleIndex(list(module.modules())), thorough=True)  # closures may reach it

    def run(self, arguments: Arguments, sites: frozenset[Site] = frozenset(), poisoned: bool = False) -> ProbeResult:
        marker = _GraphMarker()
        try:
            result = self._observe(arguments, AcrossRows(sites), poisoned, marker)
        finally:
            self.restore()
        alive = weakref.ref(marker)
        del marker
        if alive() is not None and gc.collect() >= 0 and alive() is not None:
            raise NotApplicable("the forward leaves a tensor with a graph where the guard cannot take it back")
        return result

    def restore(self) -> None:
        self._rollback.restore()
        self._original.restore(hooks_state=False)

    def state(self) -> dict[str, list[Any]]:
        found: defaultdict[str, list[Any]] = defaultdict(list)
        for place, key, value in self._rollback.snapshot.changes():
            if isinstance(place, GeneratorPlace):
                found[place.describe(key)].append(repr(value))
            elif not is_derived_weight(place, key) and not _is_cached_again(place.saved.get(key), value):
                found[place.describe(key)].append(value)
        return dict(found)

    def has_drawn(self) -> bool:
        """From Python's or NumPy's generator, or from one of the module's own."""
        own = (isinstance(place, GeneratorPlace) for place, _, _ in self._rollback.snapshot.changes())
        return self._rollback.random.python_has_moved() or any(own)

    def _observe(self, arguments: Arguments, across: AcrossRows, poisoned: bool, marker: _GraphMarker) -> ProbeResult:
        with torch.inference_mode(False):  # so that the copies count changes in place
            arguments = trees.copy_tree(arguments, tensors.fresh_copy)
        inputs = trees.tensors(arguments)
        hooks, first_node = torch_private.users_hook_count(), next_node_number(self.replica.module)
        mode = ProbeMode(tensors.storages((*inputs, *self.replica.own_tensors)), across, poisoned)
        with filled.watching(arguments) as find_filled:
            with mode.pushed(), PythonReads(across):
                output = self.replica(arguments)
            fills = find_filled(output)
        if torch_private.users_hook_count() != hooks:
            raise Unsplittable("its forward registers hooks, which would see a part of the batch")
        state = self.state()
        for place, kept in state.items():
            if any(tensor.grad_fn is not None for tensor in trees.tensors(kept)):
                raise Unsplittable(f"it leaves a tensor with a graph in {place}")
        region = graphs.explore(graphs.edges(trees.tensors(output)), set(graphs.edges(inputs)))
        check_graph(region, first_node)
        if across.reaches((output, state)):
            raise MixesRows("its output depends on a value that is reduced over the batch, such as a loss")
        for node in region.nodes:
            node.metadata[_KEY] = marker  # type: ignore[index]
        gradients = _gradients(output, inputs) if any(map(torch_private.python_backward, region.nodes)) else None
        changes, draws = frozenset(name for name, _ in changed_state(self._rollback.snapshot)), self.has_drawn()
        state["a buffer"] = [tensor.clone() for tensor in self.replica.own_tensors]
        output = trees.map_tensors(Tensor.detach, output)
        return ProbeResult(output, state, gradients, across, mode.saw_chance, draws, changes, fills)


def next_node_number(module: Module) -> int:
    """DataParallel's threads each count for themselves."""
    return 0 if isinstance(module, torch.nn.DataParallel) else torch_private.next_node_number()


def check_graph(region: graphs.Region, first_node: int) -> None:
    """Each micro-batch's backward pass would go through any node that is older than the call."""
    if region.has_reentrant_checkpoint:
        raise Unsplittable("it uses reentrant checkpointing")
    if any(torch_private.node_number(node) < first_node for node in region.nodes):
        raise Unsplittable("it uses a tensor with a graph that is not among its arguments")


def changed_state(snapshot: Snapshot) -> Iterator[tuple[str, Source]]:
    """What has changed since, by a name that is the same for a module and its replica."""
    yield from ((place.describe(key), place.origin.source) for place, key, _ in snapshot.changes())
    yield from ((origin.name, origin.source) for _, origin in snapshot.written())


def is_derived_weight(place: Place, name: Any) -> bool:
    """Weight norm, spectral norm and pruning compute `weight` anew before each call."""
    sources = torch_private.parameters_in(place.holder)
    return f"{name}_g" in sources or f"{name}_orig" in sources


def _is_cached_again(old: Any, new: Any) -> bool:
    """One run may find a cache filled, where another computes the same for another key."""
    constants = all(isinstance(each, Tensor) and not (each.requires_grad or each.is_meta) for each in (old, new))
    return constants and old.device == new.device and tensors.close(old, new, 0.0)


def _gradients(output: Any, inputs: list[Tensor]) -> dict[int, Tensor] | None:
    """Those of a loss that is a sum over the output's elements. The inputs' become one number, under the key 0."""
    roots = [tensor for tensor in trees.tensors(output) if tensor.requires_grad and tensor.dim()]
    if not (leaves := graphs.leaves_of(roots)):
        return None
    try:
        with torch_private.gradient_hooks_muted(leaves.values()):
            seeds = [root.detach().cos() for root in roots]
            found = torch.autograd.grad(roots, list(leaves.values()), seeds, materialize_grads=True)
    except RuntimeError:  # which says nothing about the rows
        return None
    gradients = {key: grad.to_dense() for key, grad in zip(leaves, found, strict=True)}
    sums = [gradients.pop(id(tensor)).float().abs().sum() for tensor in inputs if id(tensor) in gradients]
    return {**gradients, 0: torch.stack(sums).sum()} if sums else gradients
