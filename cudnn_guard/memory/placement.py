"""Moving cold tensors to host memory where kernels have no room left. Their storages stay the objects that they are.

A tensor moves only if nothing can hold its address: no CUDA graph, no other process, no view that an extension may
have been given, no other running thread, and none of the functions that this thread is in the middle of.
"""

from __future__ import annotations

import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.environment import health
from cudnn_guard.state import graphs, tensors

_WAITING = ("threading", "queue", "selectors", "multiprocessing.", "concurrent.", "cudnn_guard.memory.overflow")
_MOST_MOVED = 4  # reserves; a segment is freed only when all its tensors have left
_WORTH_MOVING = 2**20  # bytes
_MAX_NODES = 50_000
_FRAMES_IN_USE = 3


def make_room(device: torch.device) -> bool:
    """Move cold data out until kernels and library handles have room on the GPU. Returns whether any has moved."""
    if health.is_capturing():
        return False
    cold: list[UntypedStorage] | None = None
    moved = 0
    while moved < _MOST_MOVED * fallback.RESERVE:
        torch.cuda.empty_cache()
        missing, batch = fallback.RESERVE - torch.cuda.mem_get_info(device)[0], []
        if missing > 0 and cold is None:
            found = (each for each in movable(device) if each.nbytes() >= _WORTH_MOVING and not fallback.holds(each))
            cold = sorted(found, key=lambda storage: storage.nbytes() > 2 * fallback.RESERVE)
        while cold and missing > 0:
            batch.append(cold.pop(0))
            missing -= batch[-1].nbytes()
        if not batch or not _others_wait():
            break
        fallback.move_to_host(batch)
        if not fallback.holds(batch[0]):
            break
        moved += sum(map(UntypedStorage.nbytes, batch))
    return moved > 0


def movable(device: torch.device) -> list[UntypedStorage]:
    """The coldest first: the tensors that were saved earliest, then the optimizers' state, weights and gradients."""
    found: dict[type, list[Tensor]] = {Tensor: [], Optimizer: [], Parameter: []}
    for each in gc.get_objects():
        kind = type(each)
        if kind is Tensor or kind is Parameter:
            found[kind].append(each)
        elif issubclass(kind, Optimizer):
            states = (state for state in vars(each).get("state", {}).values() if isinstance(state, dict))
            found[Optimizer] += [value for state in states for value in state.values() if type(value) is Tensor]
        elif issubclass(kind, torch.cuda.CUDAGraph):
            return []
    nodes = sorted(graphs.explore(graphs.edges(found[Tensor]), limit=_MAX_NODES).nodes, key=torch_private.node_number)
    saved = (tensor for node in nodes for tensor in torch_private.saved_tensors(node) if _is_activation(tensor))
    grads = [weight.grad for weight in found[Parameter] if weight.is_leaf and weight.grad is not None]
    lasting = (each for each in (*found[Optimizer], *found[Parameter], *grads) if tensors.is_plain(each))
    alone = (each for each in lasting if torch_private.tensors_on(each.untyped_storage()) == 1)
    barred = torch_private.shared_storages() | tensors.storages(_tensors_in_use())
    storages = {
        key: storage
        for tensor in (*saved, *alone)
        if tensor.device == device and tensors.is_plain(tensor) and (storage := tensor.untyped_storage()).resizable()
        if (key := torch_private.storage_address(storage)) not in barred and storage.nbytes()
    }
    return list(storages.values())


def _is_activation(tensor: Tensor) -> bool:
    """An input that is saved has its graph. An output that is saved has none, and nothing else uses its storage."""
    if type(tensor) is not Tensor or not tensors.is_plain(tensor):
        return False
    base = torch_private.view_base(tensor)
    is_computed = (tensor if base is None else base).grad_fn is not None
    return is_computed or (base is None and torch_private.tensors_on(tensor.untyped_storage()) == 1)


def _tensors_in_use() -> Iterator[Tensor]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = (frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith("cudnn_guard"))
    for frame in islice(callers, _FRAMES_IN_USE):
        for value in list(frame.f_locals.values()):
            if issubclass(type(value), Module):
                yield from (each for each in torch_private.own_parameters(value).values() if each is not None)
            elif issubclass(type(value), Tensor):
                yield value


def _others_wait() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    names = [str(frame.f_globals.get("__name__")) for frame in frames.values()]
    frames.clear()
    # On autograd's thread, the one that has called backward waits too.
    return sum(not name.startswith(_WAITING) for name in names) <= (
        torch_private.in_backward() and "torch.autograd.graph" in names
    )
