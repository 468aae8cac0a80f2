"""What one Rescue holds: its objects, its directory, its copies and the loop's progress."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from cudnn_guard.reporting.log import log
from cudnn_guard.rescue import loading, memory, resumption, shutdown
from cudnn_guard.rescue.copies import Copies, copies_kept
from cudnn_guard.rescue.directory import Directory
from cudnn_guard.rescue.objects import Objects
from cudnn_guard.rescue.progress import Progress


class Job:
    def __init__(self, directory: Path, objects: Objects, every: int | None) -> None:
        self.objects = objects
        self.directory = Directory(directory)
        self._every = every
        self._copies = Copies(self.directory)
        self._resumed_from: int | None = None
        self._trainer: int | None = None  # the process
        self._refusal = ""
        self.progress = Progress(objects, self._copies, every)

    def prepare(self, size: int) -> None:
        """Raise now whatever would otherwise come to light at the crash. `size` is one copy's, in bytes."""
        self.directory.open(size)
        # One more copy than is kept, so that a fault during a copy leaves the others good.
        memory.require(size, copies_kept(self.directory.world) + 1, memory.local_ranks())
        shutdown.watch(self._copies)

    def restore(self) -> int:
        self._copies.forget()
        self.directory.open()
        path = self.directory.newest()
        contents = loading.load(path, self.objects) if path else None
        self.progress = Progress(self.objects, self._copies, self._every, contents)
        self._resumed_from = self.progress.steps
        if contents:
            resumption.restore_random(contents["random"])  # last, since a loader may draw when it is loaded or read
            log("INFO", f"Rescue: resuming after {self.progress.steps} steps, from {path}.")
            for caveat in contents["caveats"]:
                log("WARNING", f"Rescue: {path} may not resume the run exactly. {caveat}")
        return self.progress.steps

    def start(self) -> None:
        """The first step begins. By now the process knows its rank, and has set its own signal handlers."""
        self._trainer = os.getpid()
        self._attempt(self._take_place)

    def finish(self, count: int) -> None:
        self.progress.finish(count, copy=not self._refusal)

    def is_forked(self) -> bool:
        """Whether this is a child of the process that trains, such as a DataLoader's worker."""
        return self._trainer not in (None, os.getpid())

    def save(self) -> None:
        """For an exception that may end the process without its exit handlers."""
        if sentences := self._copies.flush_unwritten():
            log("INFO", " ".join(sentences))

    def give_up(self, fault: str) -> list[str]:
        steps = self.progress.steps
        sentences = self._copies.flush() or [f"Rescue wrote nothing: {self._why_no_copy()}."]
        return sentences + (self.directory.faults.add(fault, steps) if self.directory.faults else [])

    def _attempt(self, set_up: Callable[[], None]) -> None:
        """Training has begun, so it is too late to raise."""
        try:
            set_up()
        except Exception as error:
            self._refusal = str(error).rstrip(".")
            log("ERROR", f"Rescue will save nothing: {self._refusal}.")

    def _take_place(self) -> None:
        self.directory.open()
        self.directory.branch(self._resumed_from)
        shutdown.watch(self._copies)

    def _why_no_copy(self) -> str:
        steps, start = self.progress.steps, self._resumed_from or 0
        if self._refusal:
            reason = self._refusal
        elif steps == start:
            reason = "it has seen no training step end" + (" since the restart" if start else "")
        elif self._every and steps // self._every == start // self._every:
            reason = f"its next copy was due after {(steps // self._every + 1) * self._every} steps"
        else:
            reason = "the fault came before a copy had reached host memory"
        return reason + (f". The file of {start} steps in {self.directory.path} still stands" if start else "")
