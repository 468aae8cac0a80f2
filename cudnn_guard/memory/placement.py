"""Moving cold tensors to host memory where a GPU has no room left to work in.

Their storages stay the objects that they are. A tensor moves only if nothing is seen that may hold its address: no CUDA
graph, no other process, no view that an extension may have been given, no number that points into it, no other running
thread, and none of the functions that this thread is in the middle of.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import threading
import time
import traceback
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.environment import health
from cudnn_guard.state import device_memory, graphs, tensors

_WAITING = ("threading", "queue", "selectors", "multiprocessing.", "concurrent.", "cudnn_guard.memory.overflow")
_ROUNDS = 6
_WORTH_MOVING = 2**20  # bytes
_MAX_NODES = 50_000
_FRAMES_IN_USE = 3
_LEAST_ADDRESS = 2**24

_next_search: dict[tuple[bool, bool], float] = {}  # one that has found too little is not soon repeated


def make_room_for_kernels(device: torch.device) -> bool:
    """They and the libraries' handles need it outside torch's allocator. Returns whether anything has moved."""
    return _move_out(device, lambda: fallback.RESERVE - torch.cuda.mem_get_info(device)[0], True, partly=True)


def make_room(device: torch.device, size: int, lasting: bool) -> bool:
    """For so many bytes of tensors, with saved ones alone or with lasting ones alone. Returns whether any has moved."""

    def missing() -> int:
        return size + torch.cuda.memory_reserved(device) - fallback.on_host(device) - device_memory.limit_on(device)

    return _move_out(device, missing, lasting, partly=False)


def _move_out(device: torch.device, missing: Callable[[], int], lasting: bool, partly: bool) -> bool:
    """A segment is freed only when all its tensors have left, so this may take a few rounds."""
    if health.is_capturing() or time.monotonic() < _next_search.get((lasting, partly), 0.0):
        return False
    torch.cuda.empty_cache()
    if (need := missing()) <= 0:
        return False
    start, moved = time.monotonic(), 0
    found = movable(device, saved=partly or not lasting, lasting=lasting)
    cold = [each for each in found if each.nbytes() >= _WORTH_MOVING and not fallback.holds(each)]
    cold.sort(key=lambda storage: storage.nbytes() > 2 * max(need, fallback.RESERVE))
    if not partly and sum(map(UntypedStorage.nbytes, cold)) < need / 2:
        cold = []
    for _ in range(_ROUNDS):
        batch = []
        while cold and need > 0:
            batch.append(cold.pop(0))
            need -= batch[-1].nbytes()
        if not batch or not _others_wait():
            break
        fallback.move_to_host(batch)
        moved += sum(each.nbytes() for each in batch if fallback.holds(each))
        torch.cuda.empty_cache()
        need = missing()
    if missing() > 0:
        _next_search[lasting, partly] = time.monotonic() + 10 * (time.monotonic() - start)
    return moved > 0


def movable(device: torch.device, saved: bool = True, lasting: bool = True) -> list[UntypedStorage]:
    """The coldest first: the tensors that were saved earliest, then the optimizers' state, weights and gradients."""
    found: dict[type, list[Tensor]] = {Tensor: [], Optimizer: [], Parameter: []}
    objects = gc.get_objects()
    for each in objects:
        kind = type(each)
        if kind is Tensor or kind is Parameter:
            found[kind].append(each)
        elif issubclass(kind, Optimizer):
            states = (state for state in vars(each).get("state", {}).values() if isinstance(state, dict))
            found[Optimizer] += [value for state in states for value in state.values() if type(value) is Tensor]
        elif issubclass(kind, torch.cuda.CUDAGraph):
            return []
    nodes = graphs.explore(graphs.edges(found[Tensor] if saved else ()), limit=_MAX_NODES).nodes
    in_order = sorted(nodes, key=torch_private.node_number)
    inputs = {id(each) for each in found[Tensor] if each.is_leaf}  # the program may use them in every step
    in_graphs = (each for node in in_order for each in torch_private.saved_tensors(node) if id(each) not in inputs)
    activations = filter(_is_activation, in_graphs)
    grads = [weight.grad for weight in found[Parameter] if weight.is_leaf and weight.grad is not None]
    plain = filter(tensors.is_plain, (*found[Optimizer], *found[Parameter], *grads) if lasting else ())
    alone = (each for each in plain if torch_private.tensors_on(each.untyped_storage()) == 1)
    variables = _variables_in_use()
    barred = torch_private.shared_storages() | tensors.storages(_tensors_among(variables))
    addresses = _addresses_among([*objects, variables]) if lasting else []
    storages = {
        key: storage
        for tensor in (*activations, *alone)
        if tensor.device == device and tensors.is_plain(tensor) and (storage := tensor.untyped_storage()).resizable()
        if (key := torch_private.storage_address(storage)) not in barred and storage.nbytes()
        if bisect_left(addresses, start := storage.data_ptr()) == bisect_left(addresses, start + storage.nbytes())
    }
    return list(storages.values())


def _is_activation(tensor: Tensor) -> bool:
    """An input that is saved has its graph. An output that is saved has none, and nothing else uses its storage."""
    if type(tensor) is not Tensor or not tensors.is_plain(tensor):
        return False
    base = torch_private.view_base(tensor)
    is_computed = (tensor if base is None else base).grad_fn is not None
    return is_computed or (base is None and torch_private.tensors_on(tensor.untyped_storage()) == 1)


def _variables_in_use() -> list[object]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = (frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith("cudnn_guard"))
    return [value for frame in islice(callers, _FRAMES_IN_USE) for value in list(frame.f_locals.values())]


def _tensors_among(variables: list[Any]) -> Iterator[Tensor]:
    for value in variables:
        if issubclass(type(value), Module) and "training" in vars(value):  # or it is yet to be set up
            yield from (each for each in torch_private.own_parameters(value).values() if each is not None)
        elif issubclass(type(value), Tensor):
            yield value


def _addresses_among(objects: list[object]) -> list[int]:
    """The large numbers that they hold, in order. The collector does not list a container of plain values itself."""
    found: list[int] = []
    while objects:
        held = gc.get_referents(*objects)
        found += [each for each in held if type(each) is int and each > _LEAST_ADDRESS]
        found += [each.value or 0 for each in held if type(each) is ctypes.c_void_p]
        objects = [each for each in held if type(each) in (dict, tuple) and not gc.is_tracked(each)]
    return sorted(found)


def _others_wait() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    names = [str(frame.f_globals.get("__name__")) for frame in frames.values()]
    frames.clear()
    # On autograd's thread, the one that has called backward waits too.
    return sum(not name.startswith(_WAITING) for name in names) <= (
        torch_private.in_backward() and "torch.autograd.graph" in names
    )
