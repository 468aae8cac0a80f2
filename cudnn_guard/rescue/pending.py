"""A checkpoint that is being filled, between the end of a step and the start of the next.

The top of the user's loop lies somewhere in that gap, and no hook sees it. Before it come the scheduler, the EMA and
validation; after it, the next batch. So the objects are copied as late as possible, and what the batch is drawn from,
the random state and any data loader, as early as possible.
"""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import Any

from torch.optim import Optimizer

from cudnn_guard.rescue import fileformat, groups
from cudnn_guard.rescue.interval import CheckpointInterval
from cudnn_guard.rescue.objects import StatefulObjects, innermost, settings_of
from cudnn_guard.rescue.resumption import current_random
from cudnn_guard.rescue.staging import Buffers
from cudnn_guard.rescue.writer import Checkpoint


class PendingCheckpoint:
    """A checkpoint whose step has ended. It has the random state and the early objects, and `take` adds the rest."""

    def __init__(
        self, steps: int, write: bool, objects: StatefulObjects, early: Collection[str], buffers: Buffers
    ) -> None:
        self.steps = steps
        self.write = write
        self.taken = False
        self.current = False  # nothing but the next step's own opening has happened since it was taken
        self._objects = objects
        self._buffers = buffers
        self._serial = 0
        self._body: dict[str, Any] = {}
        self.random = current_random()
        buffers.allocated = False
        states = {
            name: settings_of(item) if isinstance(item, Optimizer) else item.state_dict()
            for name, item in objects.named().items()
            if name in early
        }
        self._early = buffers.fill("early", states)

    def take(self, stepped: Collection[int], interval: CheckpointInterval) -> None:
        """Copy the objects, and the gradients that the optimizers with identities in `stepped` have not used."""
        self.taken = self.current = False
        started = time.perf_counter()
        named = self._objects.named()
        states = {name: item.state_dict() for name, item in named.items()}
        body = {
            "objects": states,
            "parameters": self._objects.unowned_parameters(),
            "gradients": self._objects.gradients(stepped),
        }
        self._body = self._buffers.fill("body", body)
        self._serial = self._buffers.seal()
        origins = self._buffers.origins()
        self._body["devices"] = [(buffer, str(device)) for buffer, device in origins if device.type != "cpu"]
        self._body["optimizers"] = {
            name: type(innermost(item)).__name__ for name, item in named.items() if isinstance(item, Optimizer)
        }
        self._body["groups"] = groups.describe(self._objects)
        self.taken = True
        interval.note_copy(origins, None if self._buffers.allocated else time.perf_counter() - started)

    def as_checkpoint(self, settled: bool, **more: object) -> Checkpoint:
        head = {"format": fileformat.NAME, "version": fileformat.VERSION, "steps": self.steps}
        contents = {**head, **self._body, "early": self._early, "random": self.random, **more}
        return Checkpoint(self.steps, self._buffers, self._serial, contents, settled)
