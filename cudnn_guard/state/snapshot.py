"""The state of a model that is cheap and certain to restore. A second run may change this and nothing else.

1. The attributes of its modules, and the lists, dictionaries and sets that are such attributes.
2. Its tables of buffers and of hooks.
3. Batch norm's statistics, and the values of other small tensors, up to a fixed size in all.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.state import tensors, trees
from cudnn_guard.state.containers import ABSENT, CONTAINERS, MAX_ITEMS, SavedContainer, held, read
from cudnn_guard.state.effects import raisers
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.flat_copy import FlatCopy, flat_copies
from cudnn_guard.state.history import Fingerprint
from cudnn_guard.state.module_index import ModuleIndex, alive, is_ours, own_attributes

_IS_TRAINING = attrgetter("training")
_STATISTICS, _COUNT = itemgetter("running_mean", "running_var"), itemgetter("num_batches_tracked")
_MAX_COPIED_BYTES = 2**18  # a larger tensor is nearly always a constant
_MAX_TOTAL_BYTES = 2**20


class Snapshot:
    """A model's state at one moment. Unless it `keeps_all`, it holds large tensors weakly and skips torch's layers."""

    _unhooked: Collection[int] = ()  # modules that had no hooks, by id

    def __init__(self, index: ModuleIndex, keeps_all: bool = False) -> None:
        self.index, self._first_hook = index, torch_private.next_hook_id()
        self._attributes: list[tuple[Module, dict[str, Any]]] = []
        self._containers: list[tuple[Module, str, SavedContainer]] = []
        found: list[Tensor] = []
        for ref, names in (*index.stateful, *((ref, ()) for ref in index.stateless if keeps_all)):
            if (module := ref()) is not None:
                self._attributes.append((module, attributes := module.__dict__.copy()))
                for name in names:
                    if (value := attributes.get(name)) is None:
                        continue
                    if isinstance(value, CONTAINERS) and len(value) <= MAX_ITEMS:
                        self._containers.append((module, name, SavedContainer.of(value, not keeps_all)))
                    elif isinstance(value, Tensor):
                        found.append(value)
                    if not keeps_all:
                        attributes[name] = held(value)
        for module in alive(index.buffered):
            if isinstance(table := torch_private.own_buffers(module), dict):
                self._containers.append((module, "", SavedContainer.of(table, not keeps_all)))
            found += [buffer for buffer in table.values() if buffer is not None]
        for module in alive(index.weighted) if keeps_all else ():  # `functional_call` exchanges them for a while
            if isinstance(table := torch_private.own_parameters(module), dict):
                self._containers.append((module, "", SavedContainer.of(table, weakly=False)))
        hooked = alive(index.hooked_modules(fresh=keeps_all))
        # Another rollback may put an old hook on a module that has none now.
        self._unhooked = {id(m) for m in alive(index.modules)} - set(map(id, hooked)) if keeps_all else ()
        for module in hooked:
            tables = torch_private.hook_tables(module)
            self._containers += [(module, "", SavedContainer.of(table, weakly=False)) for table in tables]
        self._copy_tensors(found)
        self._statistics = self._copy_statistics()

    def containers(self) -> Iterator[tuple[Module, SavedContainer]]:
        """Each saved container with its module. They are made only now, since a healthy call never asks for them."""
        yield from ((module, SavedContainer(vars(module), saved)) for module, saved in self._attributes)
        yield from ((module, each) for module, name, each in self._containers if name not in _fault_counters(module))

    def restore_containers(self) -> None:
        self.index.forget_hooks()
        for module in filter(torch_private.has_hooks, alive(self.index.modules)):
            first = 0 if id(module) in self._unhooked else self._first_hook
            torch_private.remove_hooks(module, partial(_is_the_users_since, first))
        for module, container in self.containers():
            container.restore(but=_fault_counters(module) if container.holder is vars(module) else frozenset())

    def restore_tensors(self) -> None:
        for copy in (*self._copies, *self._statistics):
            copy.restore()

    def changes(self) -> Iterator[tuple[SavedContainer, Any, Any]]:
        """Each container that has changed since, with the key and the new value."""
        for module, container in self.containers():
            for key, new in container.changes().items():
                if key not in _fault_counters(module) and not isinstance(new, torch_private.SCRIPTED):
                    yield container, key, new

    def drop_graphs(self, start: Snapshot) -> None:
        """Keep the values of the tensors that are new since `start`, but not the activations that their graphs hold."""
        new = {id(value) for _, _, value in start.changes()}
        for _, container in self.containers():
            for key, value in container.saved.items():
                if id(value) in new and isinstance(value, Tensor) and value.grad_fn is not None:
                    container.saved[key] = value.detach()

    def copied_tensors(self) -> list[Tensor]:
        return [tensor for copy in (*self._copies, *self._statistics) for tensor in copy.tensors]

    def check(self) -> None:
        """Raise `NotApplicable` if something has changed of which it keeps no copy."""
        if self._uncopied.changed():
            raise NotApplicable("the failed run has changed one of the model's tensors in place, too large to copy")

    def tensors_have_changed(self, statistics_too: bool = True) -> bool:
        copies = (*self._copies, *(self._statistics if statistics_too else ()))
        return not all(tensors.close(copy.flat, FlatCopy(copy.tensors).flat, 0.0) for copy in copies)

    def _copy_tensors(self, found: list[Tensor]) -> None:
        room, copied, uncopied = _MAX_TOTAL_BYTES, [], []
        for tensor in found:
            is_data = type(tensor) is Tensor and tensors.is_plain(tensor) and not tensor.requires_grad
            if is_data and tensor.nbytes <= min(room, _MAX_COPIED_BYTES):
                room -= tensor.nbytes
                copied.append(tensor)
            else:
                uncopied.append(tensor)
        self._copies, self._uncopied = flat_copies(copied) if copied else [], tensors.Versions(uncopied)

    def _copy_statistics(self) -> list[FlatCopy]:
        norms = list(map(torch_private.own_buffers, filter(_IS_TRAINING, alive(self.index.norms))))
        if not norms:
            return []
        statistics, counts = list(chain.from_iterable(map(_STATISTICS, norms))), list(map(_COUNT, norms))
        try:
            return [FlatCopy(statistics, fixed_shapes=True), FlatCopy(counts, fixed_shapes=True)]
        except (RuntimeError, TypeError, AttributeError):  # on several devices, or some are None
            return flat_copies(tensor for tensor in (*statistics, *counts) if tensor is not None)


class SettledSnapshot(Snapshot):
    """What stands for the snapshot of a settled call. It has nothing to restore, and refuses if anything differs."""

    def __init__(self, index: ModuleIndex, then: Fingerprint, first_hook: int) -> None:
        self.index, self._fingerprint, self._first_hook = index, then, first_hook
        self._attributes, self._containers, self._copies, self._statistics = [], [], [], []

    def check(self) -> None:
        then, now = self._fingerprint, fingerprint(self.index)
        modules = {id(module): module for module in alive(self.index.modules)}
        for owner, name in (key for key in {**then, **now} if then.get(key, ABSENT) != now.get(key, ABSENT)):
            if owner not in modules or name not in _fault_counters(modules[owner]):
                raise NotApplicable(f"the model's `{name}` has changed, and was not saved since it had not before")


def fingerprint(index: ModuleIndex) -> Fingerprint:
    """A mark of each attribute, buffer and hook that a snapshot saves. It holds no object and waits for no GPU."""
    stateful = alive([ref for ref, _ in index.stateful])
    found = {(id(module), name): _mark(vars(module)[name]) for module in stateful for name in own_attributes(module)}
    for module in alive(index.buffered):
        found |= {(id(module), name): _mark(buffer) for name, buffer in torch_private.own_buffers(module).items()}
    for module in alive(index.hooked_modules()):
        if hooks := [id(hook) for hook in torch_private.hooks(module) if not is_ours(hook)]:
            found[id(module), "hooks"] = hooks
    return found


def _mark(value: Any, is_item: bool = False) -> object:
    if isinstance(value, Tensor):
        return id(value), tensors.version(value), tensors.shape(value)
    if isinstance(value, (*CONTAINERS, tuple)) and not is_item:
        items = read(value).items() if len(value) <= MAX_ITEMS else ()
        return len(value), [(_mark(key, True), _mark(item, True)) for key, item in items]
    return value if isinstance(value, trees.SCALARS) and value == value else id(value)


def _fault_counters(module: Module) -> frozenset[str]:
    """The attributes by which a test's module decides to raise a GPU error."""
    code = getattr(vars(type(module)).get("forward"), "__code__", None)
    paths = raisers.counters_of(code) if code is not None else frozenset()
    return frozenset(path.removeprefix("self.") for path in paths if path.startswith("self.")) if paths else paths


def _is_the_users_since(first: int, key: int, hook: Any) -> bool:
    return key >= first and not is_ours(hook)
