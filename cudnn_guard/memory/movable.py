"""Finding the tensors that may move between a GPU and the host, the coldest first.

A tensor may move only if nothing is seen that may hold its address: no CUDA graph, no other process, no view that
Python does not know, no number that points into it, and none of the functions that this thread is in the middle of.
"""

from __future__ import annotations

import ctypes
import enum
import gc
import sys
import traceback
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import compress, filterfalse, islice
from types import BuiltinFunctionType, FunctionType, GetSetDescriptorType
from typing import Any, NamedTuple
from weakref import ReferenceType

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Embedding, EmbeddingBag, Module, Parameter
from torch.optim import Optimizer

from cudnn_guard import torch_private
from cudnn_guard.holders.program import locals_of
from cudnn_guard.state import graphs, heap, tensors
from cudnn_guard.state.weak import WeakIdDict

_MAX_NODES = 50_000
_FRAMES_IN_USE = 3
_LEAST_ADDRESS = 2**24
_LONGEST_TABLE = 2**14  # of addresses, in a tensor
_RUN = 2**26  # bytes of neighbours that go together, so that whole segments are freed
_GOLDEN = 0.618034  # its multiples spread evenly, and so do a model's copies over its layers
_PLAIN = (Tensor, Parameter)
_MAY_HOLD_ADDRESSES = (int, ctypes.c_void_p, dict, tuple)
_HOLD_NO_DATA = {FunctionType, BuiltinFunctionType, ReferenceType, GetSetDescriptorType, property, type}
_TAKE_ADDRESSES = ("tensorrt", "onnxruntime", "cupy", "numba", "pycuda", "warp", "jax", "nvidia.dali")

calls: WeakIdDict[int] = WeakIdDict()  # of each model, while memory is short


class Use(enum.IntEnum):
    """What a tensor is to the program, by how often it would cross the bus."""

    SAVED = 0  # for backward
    COLLECTED = 1  # in a list
    IDLE = 2  # a table of embeddings, or a model that is not called
    STATE = 3  # an optimizer's
    FROZEN = 4  # weights
    TRAINED = 5  # weights and their gradients


class Movable(NamedTuple):
    """A storage that may move."""

    storage: UntypedStorage
    use: Use


def note_call(model: Module) -> int:
    """Returns the model's count."""
    return calls.put(model, (calls.get(model) or 0) + 1)


def find(device: torch.device, saved: bool, lasting: bool) -> list[Movable]:
    variables = _variables_in_use()  # first, or `objects` would hold the frames' copies
    objects = heap.objects(gc.get_objects)
    try:
        return _find(objects, variables, device, saved, lasting)
    finally:
        objects.clear()  # a cycle would keep all of them


def _find(
    objects: list[Any], variables: list[object], device: torch.device, saved: bool, lasting: bool
) -> list[Movable]:
    types = list(map(type, objects))
    kinds = set(types)
    if any(issubclass(kind, torch.cuda.CUDAGraph) for kind in kinds):
        return []

    optimizers = [kind for kind in kinds if issubclass(kind, Optimizer)]
    few = list(compress(objects, map({*_PLAIN, *optimizers, list}.__contains__, types)))
    with torch_private.unobserved(), torch_private.without_overrides():
        known = list(filter(tensors.is_plain, _of_types(few, _PLAIN)))
        addresses = []
        barred = torch_private.shared_storages() | tensors.storages(_tensors_among(variables))
        in_graphs = _saved(known) if saved else ()
        found = [Movable(each.untyped_storage(), Use.SAVED) for each in in_graphs if each.device == device]
        if lasting:
            holders = compress(objects, map((kinds - _HOLD_NO_DATA).__contains__, types))
            held = _of_types(gc.get_referents(*holders), (*_PLAIN, *_MAY_HOLD_ADDRESSES))
            named = [each for each in _of_types(held, _PLAIN) if tensors.is_plain(each) and each.device == device]
            found += _lasting(
                named,
                _of_types(few, optimizers),
                [each for each in few if type(each) is list and each is not variables],
            )
            addresses = sorted([*_numbers_in(held), *_numbers_in_tensors(known)])
    storages = {torch_private.storage_address(each.storage): each for each in reversed(found)}
    return [
        each
        for key, each in reversed(storages.items())
        if key not in barred and each.storage.resizable() and (size := each.storage.nbytes())
        if bisect_left(addresses, start := each.storage.data_ptr()) == bisect_left(addresses, start + size)
    ]


def _saved(known: list[Tensor]) -> Iterator[Tensor]:
    """The earliest first. An input that is saved has its graph. An output has none, and nothing else uses it."""
    nodes = graphs.explore(graphs.edges(known), limit=_MAX_NODES).nodes
    inputs = {id(each) for each in known if each.is_leaf}  # the program may use them in every step
    for node in sorted(nodes, key=torch_private.node_number):
        for each in torch_private.saved_tensors(node):
            if type(each) is Tensor and tensors.is_plain(each) and id(each) not in inputs:
                base = torch_private.view_base(each)
                is_computed = (each if base is None else base).grad_fn is not None
                if is_computed or (base is None and torch_private.tensors_on(each.untyped_storage()) == 1):
                    yield each


def _lasting(known: list[Tensor], optimizers: list[Optimizer], lists: list[Any]) -> list[Movable]:
    """Where two uses share a storage, the hotter counts."""
    uses: dict[int, tuple[Use, int]] = {}  # by storage, with the calls that read it
    users = {id(each): each for each in known}

    def note(found: Iterable[Any], use: Use, count: int = 0) -> None:
        for tensor in _plain(found):
            users[id(tensor)] = tensor
            key = torch_private.storage_id(tensor)
            uses[key] = max(uses.get(key, (use, 0)), (use, count.bit_length()))

    for model in calls.owners():
        for module in model.modules():
            own = (*torch_private.own_parameters(module).values(), *torch_private.own_buffers(module).values())
            is_sparse = isinstance(module, (Embedding, EmbeddingBag))
            note(own, Use.IDLE if is_sparse else Use.FROZEN, 0 if is_sparse else calls.get(model) or 0)
    for attributes in map(vars, optimizers):
        weights = [weight for group in attributes.get("param_groups", ()) for weight in group["params"]]
        note([*weights, *(weight.grad for weight in weights if weight.is_leaf)], Use.TRAINED)
        states = (state for state in attributes.get("state", {}).values() if isinstance(state, dict))
        note((value for state in states for value in state.values()), Use.STATE)
    note((each for each in known if type(each) is Parameter), Use.IDLE)
    note((each for each in known if type(each) is Tensor and each.requires_grad and each.is_leaf), Use.TRAINED)
    if not any(name in sys.modules for name in _TAKE_ADDRESSES):  # such a library keeps them where Python can't see
        listed = set(map(id, _of_types(gc.get_referents(*lists), (Tensor,))))
        note((each for each in known if id(each) in listed), Use.COLLECTED)
    weights = [each for each in users.values() if each.requires_grad and each.is_leaf]
    owned = list(_plain([*map(torch_private.view_base, users.values()), *(each.grad for each in weights)]))
    users.update({id(each): each for each in owned})
    owners = Counter(map(id, owned))  # in C++; autograd may hold a weight too, but an extension must hold nothing
    free = (each for key, each in users.items() if each.requires_grad or torch_private.owners(each) <= 1 + owners[key])

    counts = Counter(map(torch_private.storage_id, free))
    storages = {torch_private.storage_id(each): each.untyped_storage() for each in users.values()}
    device, found, sizes = known[0].device if known else None, [], Counter[object]()
    for key, heat in uses.items():
        if (storage := storages[key]).device == device and torch_private.tensors_on(storage) <= counts[key]:
            found.append(((*heat, sizes[heat] // _RUN * _GOLDEN % 1), Movable(storage, heat[0])))
            sizes[heat] += storage.nbytes()
    return [each for _, each in sorted(found, key=lambda pair: pair[0])]


def _plain(found: Iterable[Any]) -> Iterator[Tensor]:
    """A wrapper such as DTensor gives the tensors inside it."""
    for each in found:
        if isinstance(each, Tensor) and tensors.is_plain(each):
            yield each
        elif isinstance(each, Tensor) and (flatten := getattr(each, "__tensor_flatten__", None)):
            yield from _plain(getattr(each, name) for name in flatten()[0])


def _variables_in_use() -> list[object]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = (frame for frame in frames if not str(frame.f_globals.get("__name__")).startswith("cudnn_guard"))
    tables = (f.f_globals if f.f_code.co_name == "<module>" else locals_of(f) for f in islice(callers, _FRAMES_IN_USE))
    return [value for table in tables for value in list(table.values())]


def _tensors_among(variables: list[Any]) -> Iterator[Tensor]:
    for value in variables:
        if issubclass(type(value), Module) and "training" in vars(value):  # or it is yet to be set up
            yield from (each for each in torch_private.own_parameters(value).values() if each is not None)
        elif issubclass(type(value), Tensor):
            yield value


def _of_types(objects: list[Any], wanted: Collection[type]) -> list[Any]:
    return list(compress(objects, map(set(wanted).__contains__, map(type, objects))))


def _numbers_in(held: list[Any]) -> Iterator[int]:
    """The large ones. The collector does not list a container of plain values itself."""
    while held:
        yield from filter(_LEAST_ADDRESS.__lt__, _of_types(held, (int,)))
        yield from (each.value or 0 for each in _of_types(held, (ctypes.c_void_p,)))
        held = gc.get_referents(*filterfalse(gc.is_tracked, _of_types(held, (dict, tuple))))


def _numbers_in_tensors(known: list[Tensor]) -> Iterator[int]:
    """Kernels that work on many tensors take a table of their addresses."""
    tables = [each for each in known if each.dtype in (torch.int64, torch.uint64) and each.numel() <= _LONGEST_TABLE]
    tables = [each for each in tables if each.untyped_storage().nbytes() >= each.nbytes > 0]
    for device in {each.device for each in tables}:
        numbers = torch.cat([each.flatten().view(torch.int64) for each in tables if each.device == device]).cpu()
        yield from numbers[numbers > _LEAST_ADDRESS].tolist()
