"""What the guard tells a Rescue, and which of it is a training step."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, ParamSpec

import torch
from torch.nn import Module
from torch.optim import Optimizer

from cudnn_guard.engine import best_effort
from cudnn_guard.reporting.log import log
from cudnn_guard.rescue.loop import Mode
from cudnn_guard.rescue.manager import CheckpointManager
from cudnn_guard.rescue.objects import identity, innermost
from cudnn_guard.rescue.step_counter import StepCounter
from cudnn_guard.state.weak import when_gone

P = ParamSpec("P")

_MANY_UPDATES = 100  # in one decorated call
_MANY_STRAY_UPDATES = 5  # more than the reports of one step
_MANY_FORWARDS = 5000  # in one step of a `with` block

_FAILED = "Training went on after a step that failed, which is not counted."
_IRREGULAR = (
    "The optimizers do not step in one fixed order, so a `with` block cannot tell where a step ends. "
    "Decorate the step instead."
)
_NO_UPDATE = (
    "A decorated call ran the model in training mode and left neither a gradient nor an update, and is counted as a "
    "step. If it is validation, run it under torch.no_grad() or after model.eval()."
)
_NO_FORWARD = (
    "The optimizer steps with no module call to be seen, as when the whole step is compiled, so a `with` block cannot "
    "tell where a step begins. Decorate the step instead."
)
_UNCOUNTED = "Some decorated calls that looked like validation may have been training, and are not counted."


class _GuardNesting(threading.local):
    """The guards that are open in one thread, and what has happened inside the outermost."""

    depth = 0
    decorated = False  # the outermost guard, which decides what a step is
    trained = False
    possible_training: Mode | None = None
    updates = 0


def _best_effort(method: Callable[Concatenate[RescueHooks, P], None]) -> Callable[Concatenate[RescueHooks, P], None]:
    """Run a hook under the lock, and log what it raises: a failed copy must not end a healthy run."""

    @functools.wraps(method)
    def hook(self: RescueHooks, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if self._process != os.getpid():  # the lock's holder has not come along
            self._process, self._lock = os.getpid(), threading.RLock()
            self._forked = self._manager.is_forked()
        if self._forked:
            return
        try:
            with self._lock:
                method(self, *args, **kwargs)
        except Exception as error:
            if best_effort.is_from_a_handler(error):
                raise
            self._warn(f"Rescue could not take a copy: {type(error).__name__}: {error}".splitlines()[0])

    return hook


class RescueHooks:
    """The receiver of the guard's events, which finds the training steps in them. It raises no error of its own."""

    def __init__(self, manager: CheckpointManager) -> None:
        self._manager = manager
        self._optimizer_ids = set(map(identity, manager.objects.optimizers()))
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._thread = _GuardNesting()
        self._blocks = 0  # outermost `with` blocks that are open, in any thread
        self._trainer: int | None = None  # the thread of the latest step
        self._counter: StepCounter | None = None  # while a `with` block is what marks the steps
        # A forward in eval mode, or with no gradients (as in a reentrant checkpoint), is training if an update follows.
        self._possible_training: Mode | None = None
        self._possible_training_calls = 0  # decorated calls that held nothing else
        self._stray_updates = 0  # since the last step
        self._sees_forwards = False
        self._updates_inside = False
        self._interrupted = False
        self._forked = False
        self._checks_indices = False
        self._warnings: list[str] = []
        self._watch_optimizers()

    @_best_effort
    def enter(self, decorated: bool) -> None:
        """A guard begins: one call of a decorated function, or a `with` block."""
        thread = self._thread
        thread.depth += 1
        if thread.depth > 1:
            return
        thread.decorated, thread.trained, thread.possible_training, thread.updates = decorated, False, None, 0
        if not decorated:
            self._blocks += 1
        elif self._is_between_steps():
            try:
                self._manager.loop.before_call()
            except BaseException as error:
                if not isinstance(error, Exception) or best_effort.is_from_a_handler(error):
                    thread.depth = 0  # Ctrl-C during the copy: the call will not be made
                raise

    @_best_effort
    def leave(self, decorated: bool, completed: bool) -> None:
        """That guard ends. `completed` is False if an exception left it."""
        thread, loop = self._thread, self._manager.loop
        if thread.depth != 1:
            thread.depth = max(0, thread.depth - 1)
            return
        thread.depth = 0
        if not thread.decorated:
            self._blocks -= 1
        if not completed:
            self._interrupted |= loop.in_step
            self._manager.save()
        if thread.decorated and thread.trained:
            if completed:
                self._finish_call(thread.updates)
            else:
                loop.in_step = False
        elif self._is_between_steps():
            self._possible_training_calls += thread.decorated and thread.possible_training is not None
            loop.after_untrained_guard()

    @_best_effort
    def before_forward(self, module: Module) -> None:
        """An outermost module is about to run inside the guard."""
        # Losses and transforms are modules too, always in training mode, and they run in validation as well.
        if not (self._thread.depth or self._blocks) or next(module.parameters(), None) is None:
            return
        loop = self._manager.loop
        mode = module.training, torch.is_grad_enabled()
        if mode in loop.training_modes:
            self._manager.objects.notice(module)
            self._sees_forwards = True
            loop.stepped.clear()
            self._train(updated=False)
            return
        if any(mode):
            self._manager.objects.notice(module)
            self._possible_training = self._thread.possible_training = mode
        if self._is_between_steps():
            loop.before_untrained_forward(module, self._in_call())

    @_best_effort
    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        """An optimizer has stepped inside the guard."""
        if self._thread.depth or self._blocks:
            self._manager.objects.notice(optimizer)
            self._update(optimizer, guarded=True)

    def give_up(self, fault: str, dead: bool = False) -> list[str]:
        """Write the newest good checkpoint. Returns sentences for the incident's report. `dead`: the context is."""
        if self._manager.is_forked():
            return []
        self._interrupted |= self._manager.loop.in_step
        try:
            return [*self._manager.give_up(fault, dead), *self._warnings[-1:]]
        except Exception as error:
            return [f"Rescue failed: {type(error).__name__}: {error}"]

    def suspects_indices(self) -> bool:
        """Whether an earlier run's context died in a step that this run has not passed yet."""
        record = self._manager.directory.record
        if record is None or record.died_after is None or self._manager.loop.steps > record.died_after:
            return False
        if not self._checks_indices:
            self._checks_indices = True
            log(
                "INFO",
                f"Rescue: the last run's CUDA context died after {record.died_after} steps, so check_indices is on "
                "until this run has passed that point.",
            )
        return True

    def restore(self) -> int:
        with self._lock:
            steps = self._manager.restore()
            self._counter, self._possible_training, self._interrupted = None, None, False
        return steps

    def _in_call(self) -> bool:
        return self._thread.depth > 0 and self._thread.decorated

    def _is_between_steps(self) -> bool:
        """Whether this thread may take a copy now. One taken in another would race with the trainer's updates."""
        return not self._manager.loop.in_step and self._trainer in (None, threading.get_ident())

    def _train(self, updated: bool) -> None:
        loop = self._manager.loop
        if not loop.started:
            self._manager.start()
        begins = not loop.in_step
        if self._in_call():
            self._thread.trained = True
            self._counter = None
        elif begins or self._counter:  # otherwise this is a helper thread of a decorated call
            self._count_forward()
        if begins:
            self._trainer = threading.get_ident()
            loop.begin(updated)
        elif self._counter:
            loop.continue_step()

    def _count_forward(self) -> None:
        if self._counter is None:
            self._counter = StepCounter(self._manager.objects)
            if self._manager.objects.lacks_optimizer():
                self._warn(
                    "Rescue was given no optimizer. In a `with` block only an optimizer's step ends a step, so "
                    "give it the optimizer, or decorate the step if the weights are updated by hand."
                )
        self._counter.forwards += 1
        if self._counter.forwards == _MANY_FORWARDS:
            self._warn(
                f"Rescue has seen {_MANY_FORWARDS} forward passes in training mode and no step end, so it copies "
                "nothing. In a `with` block a step ends when each of its optimizers has stepped."
            )

    def _update(self, optimizer: Optimizer, guarded: bool) -> None:
        """One step may be reported several times, and counts once."""
        loop, in_call = self._manager.loop, self._in_call()
        if self._optimizer_ids and identity(optimizer) not in self._optimizer_ids:
            return
        if not loop.in_step:
            mode = self._thread.possible_training if in_call else self._possible_training
            if mode:
                loop.training_modes.add(mode)
                self._sees_forwards = True
                if self._possible_training_calls > (0 if in_call else 1):
                    loop.add_caveat(_UNCOUNTED)
            if mode or in_call or (guarded and not self._sees_forwards):
                self._train(updated=True)
            elif guarded:
                self._stray_updates += 1
                if self._stray_updates == _MANY_STRAY_UPDATES:
                    loop.add_caveat(_NO_FORWARD)
        loop.note_update(optimizer)
        if in_call:
            self._thread.updates += 1
            if self._thread.updates == _MANY_UPDATES:
                self._warn(
                    "Rescue counts one decorated call as one step, and copies nothing during it. This call makes "
                    "many updates: decorate the single step, or use a `with` block."
                )
        elif loop.in_step and self._counter and (count := self._counter.count(optimizer)):
            if self._counter.irregular:
                loop.add_caveat(_IRREGULAR)
            self._finish(count)
            if not self._sees_forwards:  # they are all inside a compiled function, or there are no modules
                loop.add_caveat(_NO_FORWARD)
                loop.copy_now()

    @_best_effort
    def _after_any_step(self, optimizer: Optimizer) -> None:
        """A guard may hold only the forward pass, and leave the update to its caller."""
        if not self._thread.depth:
            self._update(optimizer, guarded=False)

    def _finish_call(self, updates: int) -> None:
        objects = self._manager.objects
        self._updates_inside |= updates > 0
        no_update = self._updates_inside and not updates and not objects.of_type(torch.amp.GradScaler)
        if no_update and all(parameter.grad is None for _, parameter in objects.parameters()):
            self._manager.loop.add_caveat(_NO_UPDATE)
        self._finish(1)

    def _finish(self, count: int) -> None:
        self._possible_training, self._possible_training_calls, self._stray_updates = None, 0, 0
        if self._interrupted:
            self._manager.loop.add_caveat(_FAILED)
        self._manager.finish(count)

    def _watch_optimizers(self) -> None:
        reference = weakref.ref(self)

        def hook(optimizer: Optimizer, args: object, kwargs: object) -> None:
            if not torch.compiler.is_compiling() and (hooks := reference()):
                hooks._after_any_step(optimizer)

        for optimizer in self._manager.objects.optimizers():
            with contextlib.suppress(AttributeError):  # a wrapper that skips `Optimizer.__init__` takes no hooks
                handle: Any = innermost(optimizer).register_step_post_hook(hook)
                when_gone(self, partial(handle.hooks_dict_ref().pop, handle.id, None))

    def _warn(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < 10:
            self._warnings.append(text)
            log("WARNING", text)
