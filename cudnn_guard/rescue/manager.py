"""The parts of one Rescue, and their life from set-up to the last write."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from cudnn_guard.environment import host_memory
from cudnn_guard.reporting.log import log
from cudnn_guard.rescue import loading, memory, resumption, shutdown
from cudnn_guard.rescue.directory import CheckpointDirectory
from cudnn_guard.rescue.loop import LoopTracker
from cudnn_guard.rescue.objects import StatefulObjects
from cudnn_guard.rescue.writer import AsyncWriter, checkpoints_kept


class CheckpointManager:
    """The owner of one Rescue's objects, directory, writer and loop tracker."""

    def __init__(self, directory: Path, objects: StatefulObjects, every: int | None) -> None:
        self.objects = objects
        self.directory = CheckpointDirectory(directory)
        self._every = every
        self._writer = AsyncWriter(self.directory)
        self._resumed_from: int | None = None
        self._resumed_as: tuple[int, int] | None = None  # the rank and world size of the file
        self._trainer: int | None = None  # the process
        self._setup_error: str | None = None
        self.loop = LoopTracker(objects, self._writer, every)

    def prepare(self, size: int) -> None:
        """Raise now whatever would otherwise come to light at the crash. `size` is one checkpoint's, in bytes."""
        self.directory.open(size)
        # One more checkpoint than is kept, so that a fault during a copy leaves the others good.
        memory.require(size, checkpoints_kept(self.directory.world) + 1, host_memory.local_ranks())
        shutdown.watch(self._writer)

    def restore(self) -> int:
        self._writer.forget()
        self.directory.open()
        path = self.directory.newest()
        contents = loading.load(path, self.objects) if path else None
        self.loop = LoopTracker(self.objects, self._writer, self._every, contents)
        self._resumed_from = self.loop.steps
        self._resumed_as = (self.directory.rank, self.directory.world) if contents else None
        if contents:
            resumption.restore_random(contents["random"])  # last, since a loader may draw when it is loaded or read
            log("INFO", f"Rescue: resuming after {self.loop.steps} steps, from {path}.")
            for caveat in contents["caveats"]:
                log("WARNING", f"Rescue: {path} may not resume the run exactly. {caveat}")
        return self.loop.steps

    def start(self) -> None:
        """The first step begins. By now the process knows its rank, and has set its own signal handlers."""
        self._trainer = os.getpid()
        self._attempt(self._join_directory)

    def finish(self, count: int) -> None:
        self.loop.finish(count, copy=self._setup_error is None)

    def is_forked(self) -> bool:
        """Whether this is a child of the process that trains, such as a DataLoader's worker."""
        return self._trainer not in (None, os.getpid())

    def save(self) -> None:
        """Write what is unwritten, ahead of an exception that may end the process without its exit handlers."""
        if sentences := self._writer.flush_unwritten():
            log("INFO", " ".join(sentences))

    def give_up(self, fault: str, dead: bool) -> list[str]:
        steps = self.loop.steps
        sentences = self._writer.flush() or [f"Rescue wrote nothing: {self._why_no_checkpoint()}."]
        return sentences + (self.directory.record.add_fault(fault, steps, dead) if self.directory.record else [])

    def _attempt(self, set_up: Callable[[], None]) -> None:
        """Run a part of the set-up and log its failure, since training has begun and it is too late to raise."""
        try:
            set_up()
        except Exception as error:
            self._setup_error = str(error).rstrip(".")
            log("ERROR", f"Rescue will save nothing: {self._setup_error}.")

    def _join_directory(self) -> None:
        self.directory.open(training=True)
        rank, world = self.directory.rank, self.directory.world
        if self._resumed_as and self._resumed_as != (rank, world):
            raise ValueError(
                f"restore() loaded the file of rank {self._resumed_as[0]} of {self._resumed_as[1]}, and this process "
                f"trains as rank {rank} of {world}. Start the job as before, and call restore() in every rank"
            )
        self.directory.set_aside_later_files(self._resumed_from)
        shutdown.watch(self._writer)

    def _why_no_checkpoint(self) -> str:
        steps, start = self.loop.steps, self._resumed_from or 0
        if self._setup_error is not None:
            reason = self._setup_error
        elif steps == start:
            reason = "it has seen no training step end" + (" since the restart" if start else "")
        elif self._every and steps // self._every == start // self._every:
            reason = f"its next checkpoint was due after {(steps // self._every + 1) * self._every} steps"
        else:
            reason = "the fault came before a checkpoint had reached host memory"
        return reason + (f". The file of {start} steps in {self.directory.path} still stands" if start else "")
