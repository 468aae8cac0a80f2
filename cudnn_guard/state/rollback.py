"""Going back to the start of a model's call. Every second run and every micro-batch does so through this type."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.state import threads, trees
from cudnn_guard.state.arguments import ArgumentState
from cudnn_guard.state.effects.check import Restored
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.module_index import ModuleIndex, alive
from cudnn_guard.state.rng import RandomState
from cudnn_guard.state.snapshot import Snapshot
from cudnn_guard.state.trees import Arguments

AUTOCAST_DEVICES = ("cuda", "cpu")
OTHER_THREADS = "another thread is running, whose work a rollback could undo"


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

    __slots__ = ("_autocast", "_modes", "_threads", "arguments", "random", "snapshot")

    def __init__(
        self,
        index: ModuleIndex,
        arguments: ArgumentState | None = None,
        python_random: bool = True,
        keeps_all: bool = True,
    ) -> None:
        """Reading Python's and NumPy's generators is slow, and keeping all tensors takes memory."""
        self.snapshot, self.arguments = Snapshot(index, keeps_all), arguments
        self.random, self._threads = RandomState.capture(python_random), threading.enumerate()
        self._autocast: dict[str, torch.dtype] = {}
        self._modes: TrainingModes | None = None
        if keeps_all or torch.is_grad_enabled():  # by the time of backward, these may be different
            self._modes = TrainingModes(index.modal)
            self._autocast = {d: torch.get_autocast_dtype(d) for d in AUTOCAST_DEVICES if torch.is_autocast_enabled(d)}

    @property
    def is_alone(self) -> bool:
        return not threads.are_others_running(self._threads)

    def check(self, arguments: bool = True) -> None:
        """Raise `NotApplicable` if it is known that `restore` would miss something."""
        snapshot, plain = self.snapshot, self.arguments.plain if self.arguments else []
        if snapshot.has_lost_a_tensor():
            raise NotApplicable("the failed run has changed one of the model's tensors in place, too large to copy")
        if arguments and self.arguments is not None:
            self.arguments.check()
        if not self.is_alone and (
            any(snapshot.changes())
            or any(container.changes() for container in plain)
            or (self._modes and self._modes.switched())
            or (snapshot.index.known.is_shared and snapshot.tensors_have_changed())
        ):
            raise NotApplicable(f"the model's state has changed since the call began, and {OTHER_THREADS}")

    def restore(self, random: bool = True, caches: bool = True) -> None:
        alone, arguments = self.is_alone, self.arguments
        if alone:
            self.snapshot.restore_containers()
            for module in self._modes.switched() if self._modes else ():
                module.training = not module.training
        if alone or not self.snapshot.index.known.is_shared:
            self.snapshot.restore_tensors()
        for container in (*arguments.plain * alone, *arguments.caches * caches) if arguments else ():
            container.restore()
        if alone and random:
            self.random.restore()

    def restored(self, random: bool = True) -> Restored:
        """What `restore` puts back. Ask ahead of that, since it hides which tensors were lost."""
        alone, snapshot, arguments = self.is_alone, self.snapshot, self.arguments
        found = Restored(modules=alive(snapshot.index.modules), why_not=None if alone else OTHER_THREADS)
        for module, container in snapshot.containers() if alone else ():
            holders = {id(container.holder), *([id(module)] if container.holder is vars(module) else [])}
            found.objects |= {*holders, id(torch_private.unsaved_buffer_names(module))}
            found.lost |= {(holder, key) for key in container.lost_keys() for holder in (id(module), *holders)}
        for module in found.modules if alone else ():  # transformers registers hooks at a model's first call
            found.objects |= set(map(id, torch_private.hook_tables(module)))
        if alone or not snapshot.index.known.is_shared:
            found.tensors = snapshot.copied_tensors()
        if arguments is not None:
            containers = [*arguments.plain * alone, *arguments.caches]
            found.objects |= arguments.ids_of(containers)
            for container in containers:
                found.lost |= {(each, key) for key in container.lost_keys() for each in arguments.ids_of([container])}
        found.objects |= set(map(id, self.random.generators())) if alone and random else set()
        return found

    def now(self, arguments: Arguments | None = None) -> Rollback:
        """The same state, as it is at present."""
        state = arguments and ArgumentState(arguments, trees.argument_tensors(*arguments))
        return Rollback(self.snapshot.index, state)

    @contextlib.contextmanager
    def revisiting(self, arguments: Arguments | None = None) -> Iterator[None]:
        """For a recomputation: afterwards everything is as it is now."""
        inputs, now = trees.argument_tensors(*arguments) if arguments else [], self.now(arguments)
        try:
            yield
        finally:
            now.restore()
            del inputs  # held until here, so that they can be put back

    @contextlib.contextmanager
    def forward_modes(self) -> Iterator[None]:
        """Gradients on, and autocast as it was."""
        with contextlib.ExitStack() as stack, torch.enable_grad():
            for device in AUTOCAST_DEVICES:
                if device in self._autocast or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, self._autocast.get(device), device in self._autocast))
            yield
