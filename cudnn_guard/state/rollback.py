"""Going back to the start of a model's call. Every second run and every micro-batch does so through this type."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.state import trees
from cudnn_guard.state.arguments import ArgumentState
from cudnn_guard.state.effects.check import Restored
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.module_index import ModuleIndex, alive
from cudnn_guard.state.rng import RandomState
from cudnn_guard.state.snapshot import Snapshot
from cudnn_guard.state.threads import OtherThreads
from cudnn_guard.state.trees import Arguments

AUTOCAST_DEVICES = ("cuda", "cpu")


class TrainingModes:
    """Whether each of some modules was training."""

    __slots__ = ("_refs", "_training")

    def __init__(self, modules: list[weakref.ref[Module]]) -> None:
        self._refs, self._training = modules, [(module := ref()) is not None and module.training for ref in modules]

    def switched(self) -> list[Module]:
        pairs = ((ref(), training) for ref, training in zip(self._refs, self._training, strict=True))
        return [module for module, training in pairs if module is not None and module.training != training]


class Rollback:
    """The state of some modules, of their call's arguments and of the global generators, at one moment.

    While another thread runs, it leaves alone all that this thread may use: the generators, Python's objects but for a
    key-value cache, and the buffers of a model that several threads call. A second run may then not change those.
    """

    _threads: OtherThreads | None = None
    _modes: TrainingModes | None = None
    _autocast: Mapping[str, torch.dtype] = {}

    def __init__(self, snapshot: Snapshot, arguments: ArgumentState | None, random: RandomState | None) -> None:
        self.snapshot, self.arguments, self.random = snapshot, arguments, random
        if random is not None or type(snapshot) is Snapshot or (arguments and arguments.plain):
            self._threads = OtherThreads()

    @classmethod
    def of(cls, index: ModuleIndex, arguments: Arguments | None = None) -> Rollback:
        """One that saves all it can, whatever time and memory that takes."""
        state = arguments and ArgumentState(arguments)
        rollback = cls(Snapshot(index, keeps_all=True), state, RandomState.capture())
        rollback.note_modes()
        return rollback

    def note_modes(self) -> None:
        """Save the training and autocast modes too, which may be others by the time of backward."""
        self._modes = TrainingModes(self.snapshot.index.modal)
        self._autocast = {d: torch.get_autocast_dtype(d) for d in AUTOCAST_DEVICES if torch.is_autocast_enabled(d)}

    def other_thread(self) -> str | None:
        """A sentence that names a thread which keeps it from restoring everything."""
        return (self._threads or OtherThreads()).obstacle()

    def check(self, arguments: bool = True) -> None:
        """Raise `NotApplicable` if it is known that `restore` would miss something."""
        snapshot, plain = self.snapshot, self.arguments.plain if self.arguments else []
        snapshot.check()
        if arguments and self.arguments is not None:
            self.arguments.check()
        if (other := self.other_thread()) and (
            any(snapshot.changes())
            or any(container.changes() for container in plain)
            or (self._modes and self._modes.switched())
            or (snapshot.index.history.is_shared and snapshot.tensors_have_changed())
        ):
            raise NotApplicable(f"the model's state has changed since the call began, and {other}")

    def restore(self, random: bool = True, caches: bool = True) -> str | None:
        """Put the state back, as far as other threads allow. Returns `other_thread()`."""
        other, arguments = self.other_thread(), self.arguments
        if not other:
            if random and self.random is not None:
                self.random.restore()
            self.snapshot.restore_containers()
            for module in self._modes.switched() if self._modes else ():
                module.training = not module.training
        if not (other and self.snapshot.index.history.is_shared):
            self.snapshot.restore_tensors()
        for container in (*arguments.plain * (not other), *arguments.caches * caches) if arguments else ():
            container.restore()
        return other

    def restored(self, random: bool = True) -> Restored:
        """What `restore` puts back. Ask ahead of that, since it hides which tensors were lost."""
        snapshot, arguments = self.snapshot, self.arguments
        found = Restored(modules=alive(snapshot.index.modules), why_not=self.other_thread())
        alone = not found.why_not
        for module, container in snapshot.containers() if alone else ():
            holders = {id(container.holder), *([id(module)] if container.holder is vars(module) else [])}
            found.objects |= {*holders, id(torch_private.unsaved_buffer_names(module))}
            found.lost |= {(holder, key) for key in container.lost_keys() for holder in (id(module), *holders)}
        for module in found.modules if alone else ():  # transformers registers hooks at a model's first call
            found.objects |= set(map(id, torch_private.hook_tables(module)))
        if alone or not snapshot.index.history.is_shared:
            found.tensors = snapshot.copied_tensors()
        if arguments is not None:
            containers = [*arguments.plain * alone, *arguments.caches]
            found.objects |= arguments.ids_of(containers)
            for container in containers:
                found.lost |= {(each, key) for key in container.lost_keys() for each in arguments.ids_of([container])}
        found.objects |= set(map(id, self.random.generators())) if alone and random and self.random else set()
        return found

    def now(self, arguments: Arguments | None = None) -> Rollback:
        """The same state, as it is at present."""
        return Rollback.of(self.snapshot.index, arguments)

    @contextlib.contextmanager
    def revisiting(self, arguments: Arguments | None = None) -> Iterator[None]:
        """Go around a recomputation, after which everything is as it is now."""
        inputs, now = trees.argument_tensors(*arguments) if arguments else [], self.now(arguments)
        try:
            yield
        finally:
            now.restore()
            del inputs  # held until here, so that they can be put back

    @contextlib.contextmanager
    def forward_modes(self) -> Iterator[None]:
        """Turn gradients on, and set autocast as it was."""
        with contextlib.ExitStack() as stack, torch.enable_grad():
            for device in AUTOCAST_DEVICES:
                if device in self._autocast or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, self._autocast.get(device), device in self._autocast))
            yield
