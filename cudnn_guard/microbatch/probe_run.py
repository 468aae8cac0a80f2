"""One run of a module's replica on a few rows, after which nothing is left of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.microbatch.across_rows import AcrossRows, MixesRows, Site
from cudnn_guard.microbatch.batch_dims import Unsplittable
from cudnn_guard.microbatch.mutated_args import MutatedArgs, MutationWatch
from cudnn_guard.microbatch.probe_mode import ProbeMode, PythonReads
from cudnn_guard.microbatch.replica import Replica
from cudnn_guard.state import graphs, tensors, trees
from cudnn_guard.state.containers import SavedContainer
from cudnn_guard.state.effects.check import Restored, SideEffectCheck
from cudnn_guard.state.effects.path import Path
from cudnn_guard.state.errors import SideEffect
from cudnn_guard.state.module_index import ModuleIndex
from cudnn_guard.state.rollback import Rollback
from cudnn_guard.state.trees import Arguments


class HasSideEffect(Unsplittable):
    """Raised where each micro-batch would repeat something that must happen once."""


@dataclass
class ProbeResult:
    """What one run gave and did."""

    output: Any  # detached
    state: dict[str, list[Any]]  # what the run left behind, by name
    gradients: dict[int, Tensor] | None  # by weight, where custom functions take part in backward
    across: AcrossRows
    saw_chance: bool
    draws_in_python: bool
    mutated: MutatedArgs


class ProbeRunner:
    """A replica, and what it takes to undo a run of it."""

    def __init__(self, module: Module, meta: bool = False) -> None:
        self.replica, self.is_compiled = Replica(module, meta), any(map(torch_private.is_compiled, module.modules()))
        self._rollback = Rollback.of(ModuleIndex(list(self.replica.module.modules())))

    def run(self, arguments: Arguments, sites: frozenset[Site] = frozenset(), poisoned: bool = False) -> ProbeResult:
        try:
            return self._observe(arguments, AcrossRows(sites), poisoned)
        finally:
            self.restore()

    def call(self, arguments: Arguments) -> tuple[Any, MutatedArgs]:
        """The replica's output, under the check for side effects."""
        watch, restored = MutationWatch(arguments), self._rollback.restored()
        restored.objects |= watch.containers()
        output, path = run_checked(partial(self.replica, arguments), restored)
        self.is_compiled |= path.has_compiled_code
        return output, watch.find(output)

    def restore(self) -> None:
        self._rollback.restore()

    def state(self) -> dict[str, list[Any]]:
        found: defaultdict[str, list[Any]] = defaultdict(list)
        for container, key, value in self._rollback.snapshot.changes():
            if not _is_derived_weight(container, key) and not _is_cached_again(container.saved.get(key), value):
                found[f"`{key}`" if isinstance(key, str) else "a list or a dictionary"].append(value)
        return dict(found)

    def has_drawn(self) -> bool:
        """Whether the run has drawn from Python's or NumPy's generator."""
        random = self._rollback.random
        return random is not None and not self._rollback.other_thread() and random.python_has_moved()

    def _observe(self, arguments: Arguments, across: AcrossRows, poisoned: bool) -> ProbeResult:
        with torch.inference_mode(False):  # so that the copies count changes in place
            arguments = trees.copy_tree(arguments, tensors.fresh_copy)
        inputs, mode = trees.tensors(arguments), ProbeMode(across, poisoned)
        across.see_inputs(inputs)
        hooks, first_node = torch_private.users_hook_count(), next_node_number(self.replica.module)
        with mode.pushed(), PythonReads(across.see_tensor):
            output, mutated = self.call(arguments)
        if torch_private.users_hook_count() != hooks:
            raise Unsplittable("its forward registers hooks, which would see a part of the batch")
        state = self.state()
        for name, kept in state.items():
            if any(tensor.grad_fn is not None for tensor in trees.tensors(kept)):
                raise Unsplittable(f"it leaves a tensor with a graph in {name}")
        region = graphs.explore(graphs.edges(trees.tensors(output)), set(graphs.edges(inputs)))
        check_graph(region, first_node)
        if across.reaches((output, state, self.replica.own_tensors)):
            raise MixesRows("its output or its state depends on a value that is reduced over the batch, such as a loss")
        gradients = None
        if any(map(torch_private.python_backward, region.nodes)):
            gradients, _ = run_checked(partial(_gradients, output, inputs), Restored())
        state["a buffer"] = [tensor.clone() for tensor in self.replica.own_tensors]
        output = trees.map_tensors(Tensor.detach, output)
        return ProbeResult(output, state, gradients, across, mode.saw_chance, self.has_drawn(), mutated)


def run_checked(call: Callable[[], Any], restored: Restored) -> tuple[Any, Path]:
    """The result of a run on a part of the batch, and the code that it has executed."""
    check = SideEffectCheck(restored, splits_batch=True)
    try:
        return check.run(call), check.path
    except SideEffect as effect:
        raise HasSideEffect(str(effect)) from None


def next_node_number(module: Module) -> int:
    """The number of the next graph node; 0 under DataParallel, whose threads each count for themselves."""
    return 0 if isinstance(module, torch.nn.DataParallel) else torch_private.next_node_number()


def check_graph(region: graphs.Region, first_node: int) -> None:
    """Raise `Unsplittable` if each micro-batch's backward would go through a node that is not its own."""
    if region.has_reentrant_checkpoint:
        raise Unsplittable("it uses reentrant checkpointing")
    if any(torch_private.node_number(node) < first_node for node in region.nodes):
        raise Unsplittable("it uses a tensor with a graph that is not among its arguments")


def _is_derived_weight(container: SavedContainer, name: Any) -> bool:
    """Whether it is a weight that weight norm, spectral norm or pruning computes anew before each call."""
    sources = torch_private.parameters_in(container.holder)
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
    with torch_private.gradient_hooks_muted(leaves.values()):
        seeds = [root.detach().cos() for root in roots]
        found = torch.autograd.grad(roots, list(leaves.values()), seeds, materialize_grads=True)
    gradients = {key: grad.to_dense() for key, grad in zip(leaves, found, strict=True)}
    sums = [gradients.pop(id(tensor)).float().abs().sum() for tensor in inputs if id(tensor) in gradients]
    return {**gradients, 0: torch.stack(sums).sum()} if sums else gradients
