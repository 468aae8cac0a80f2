"""A Rescue for a script that names nothing: it saves the models and optimizers that it sees in training."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from pathlib import Path
from typing import Any

from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from cudnn_guard import environment
from cudnn_guard.rescue.hooks import RescueHooks
from cudnn_guard.rescue.manager import CheckpointManager
from cudnn_guard.rescue.objects import StatefulObjects, parameters_of
from cudnn_guard.rescue.rescue import Rescue, as_path
from cudnn_guard.state.weak import WeakIdDict, when_gone

_CAVEAT = "Its models and optimizers were found by watching the script. Schedulers and the data's position were not."


def discovering_rescue(directory: str | os.PathLike[str]) -> Rescue:
    """A Rescue that finds its objects. Nothing is made, written or installed until an optimizer has stepped."""
    return _DiscoveringRescue(as_path(directory))


class _DiscoveringRescue(Rescue):
    """A Rescue whose objects are found by watching the script."""

    def __init__(self, directory: Path) -> None:
        self._hooks = RescueHooks(_DiscoveringManager(directory, _DiscoveredObjects(), None))


class _DiscoveringManager(CheckpointManager):
    """A manager that sets itself up at the end of the first step, when its objects are known."""

    def start(self) -> None:
        """A forward pass in training mode does not yet show that the script trains."""

    def finish(self, count: int) -> None:
        if self._trainer is None:
            self._trainer = os.getpid()
            self._attempt(self._set_up)
        super().finish(count)

    def _set_up(self) -> None:
        self._claim()
        self.prepare(self.objects.measure())
        self._join_directory()
        self.loop.caveats.append(_CAVEAT)

    def _claim(self) -> None:
        """Lock the directory, or else take another, since the processes of a sweep must not share their files."""
        path = self.directory.path
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / f".rank-{environment.rank()[0] or 0}.lock").open("wb")
        when_gone(self, lock.close)
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # some file systems have no locks
                try:
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    self.directory.path = path / f"process-{os.getpid()}"


class _DiscoveredObjects(StatefulObjects):
    """The optimizers that have stepped, and the outermost modules whose parameters they update."""

    def __init__(self) -> None:
        self._seen: WeakIdDict[bool] = WeakIdDict()
        self._names: dict[str, weakref.ref[Any]] = {}
        self._known = 0

    def named(self) -> dict[str, Any]:
        if self._known != len(seen := self._seen.owners()):  # something is new, or has been dropped
            self._known, self._names = len(seen), {name: weakref.ref(item) for name, item in _name(seen).items()}
        return {name: item for name, ref in self._names.items() if (item := ref()) is not None}

    def notice(self, trained: Module | Optimizer) -> None:
        if self._seen.get(trained) is None:
            self._seen.put(trained, True)
            self._known = -1

    def optimizers(self) -> list[Optimizer]:
        """None: an optimizer that the script has finished with must not hold up the steps of the next."""
        return []

    def lacks_optimizer(self) -> bool:
        return False


def _name(seen: list[Module | Optimizer]) -> dict[str, Any]:
    optimizers = [item for item in seen if isinstance(item, Optimizer)]
    updated = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    modules = {id(module): module for module in (_unwrap(item) for item in seen if isinstance(item, Module))}
    inner = {id(part) for module in modules.values() for part in module.modules() if part is not module}
    models = [m for key, m in modules.items() if key not in inner and updated & set(map(id, m.parameters()))]
    return {
        kind if number == 1 else f"{kind}_{number}": item
        for kind, items in (("model", models), ("optimizer", optimizers))
        for number, item in enumerate(items, 1)
    }


def _unwrap(module: Module) -> Module:
    """The model inside DDP or torch.compile, whose weights have the names that its own class expects."""
    if isinstance(module, (DataParallel, DistributedDataParallel)) or type(module).__name__ == "OptimizedModule":
        return _unwrap(next(module.children(), None) or Module())
    return module
