"""`Rescue`, the checkpointer that users give to a guard, and the checks of its arguments."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from cudnn_guard.rescue.hooks import RescueHooks
from cudnn_guard.rescue.manager import CheckpointManager
from cudnn_guard.rescue.objects import StatefulObjects


class Rescue:
    """A checkpointer that keeps the training state in host memory, and writes it when the run is about to be lost.

    Give it to the guard as `rescue=`. With several ranks, every rank makes one, with the same directory.

        rescue = Rescue("runs/rescue", {"model": model, "optimizer": optimizer})
        start = rescue.restore()
        with safe_cudnn(rescue=rescue):
            for step in range(start, total):
                ...

    Args:
        directory: Where the files go. It is made if it is missing.
        objects: By name, whatever changes in training and has `state_dict()` and `load_state_dict()`.
        every: Steps between checkpoints. By default, as few as 1% of the time allows.

    Raises:
        TypeError: An object's state cannot be saved.
        OSError: The directory cannot be written.
        MemoryError: The copies would not fit in host memory.
    """

    def __init__(
        self, directory: str | os.PathLike[str], objects: Mapping[str, object], every: int | None = None
    ) -> None:
        _check_objects(objects)
        path, given, interval = as_path(directory), StatefulObjects(objects), _as_interval(every)
        size = given.measure()
        manager = CheckpointManager(path, given, interval)
        manager.prepare(size)
        self._hooks = RescueHooks(manager)

    def restore(self) -> int:
        """Load the newest file into the objects and the random generators. Call it just before the loop.

        Every rank must call it, and all resume from the same step. It uses no collective.

        Returns:
            The number of steps that the file holds, or 0 if there is none. A step is one call of a decorated
            function that trains; in a `with` block, one step of the optimizers.

        Raises:
            ValueError: The files are from another model or number of ranks, or are all damaged.
            OSError: A file cannot be read. No earlier one is used, since other ranks may be able to read it.
        """
        return self._hooks.restore()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Rescue cannot be pickled or copied. Make one in each process, or under Lightning use strategy='ddp' "
            "instead of 'ddp_spawn'."
        )


def hooks_of(rescue: Rescue) -> RescueHooks:
    """The side of a Rescue that the guard talks to."""
    return rescue._hooks


def as_path(directory: object) -> Path:
    if not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"directory must be a path, not {type(directory).__name__}")
    if not os.fspath(directory):
        raise ValueError("directory is empty: name one, or '.' for the current directory")
    return Path(directory).expanduser().absolute()


def _as_interval(every: object) -> int | None:
    if every is None:
        return None
    if isinstance(every, bool) or not isinstance(every, numbers.Integral):
        raise TypeError(f"every must be a whole number of steps or None, not {every!r}")
    if int(every) < 1:
        raise ValueError(f"every must be at least 1, not {every}")
    return int(every)


def _check_objects(objects: object) -> None:
    example = '{"model": model, "optimizer": optimizer}'
    if not isinstance(objects, Mapping):
        raise TypeError(f"objects must be a dictionary such as {example}, not {type(objects).__name__}")
    if not objects:
        raise ValueError(f"objects is empty: name what is to be saved, as in {example}")
    for name, item in objects.items():
        if not isinstance(name, str):
            raise TypeError(f"the keys of objects must be strings, not {name!r}")
        for method in ("state_dict", "load_state_dict"):
            if not callable(getattr(item, method, None)):
                raise TypeError(f"objects[{name!r}] is of type {type(item).__name__}, which has no {method}()")
