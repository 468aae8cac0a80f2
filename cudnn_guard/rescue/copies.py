"""The copies in host memory, and their way to the disk."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch

from cudnn_guard.environment import deadline
from cudnn_guard.reporting.log import log
from cudnn_guard.rescue import memory
from cudnn_guard.rescue.directory import Directory
from cudnn_guard.rescue.fileformat import Contents
from cudnn_guard.rescue.staging import Buffers

_PATIENCE = 1.0  # seconds for a transfer to arrive when someone is waiting: on a dead GPU it never does
_BACKGROUND_PATIENCE = 20.0
_WRITE_SECONDS = 60.0
_WRITE_BYTES_A_SECOND = 2e7  # a disk that is slower than this is taken to hang


@dataclass(eq=False)
class Copy:
    steps: int
    buffers: Buffers
    serial: int
    contents: Contents
    settled: bool  # False: the loop may not have finished with this step, so resume from it only as a last resort
    path: Path | None = None  # once it is written

    def has_arrived(self, patience: float = 0.0) -> bool:
        return self.buffers.holds(self.serial, patience)


def copies_kept(world: int) -> int:
    """With several ranks, the one that fails may be a copy behind the others."""
    return 1 if world == 1 else 2


class Copies:
    """The training thread adds copies, and any thread or signal handler may write them.

    So the two sides share no lock. Attributes are replaced whole, and a write checks afterwards that its buffers
    were not reused.
    """

    def __init__(self, directory: Directory) -> None:
        self.draft: Copy | None = None  # taken after a step, before the next has begun
        self._directory = directory
        self._kept: tuple[Copy, ...] = ()  # the newest first
        self._flushing: tuple[Copy, ...] = ()
        self._queued: Copy | None = None
        self._buffers: list[Buffers] = []
        self._stalled: Copy | None = None
        self._last_error = ""

    def free_buffers(self) -> Buffers | None:
        """Buffers that no good copy needs, or None if the GPU has yet to deliver the latest copy."""
        # Waiting for a transfer that was queued a step or more ago leaves the GPU with work to do.
        if self._kept and not self._kept[0].has_arrived(0.0 if self._kept[0] is self._stalled else _PATIENCE):
            self._stalled = self._kept[0]
            return None
        self._kept = self._kept[: copies_kept(self._directory.world)]
        busy = [copy.buffers for copy in (*self._kept, *self._flushing, self._queued) if copy]
        for buffers in self._buffers:
            if buffers not in busy:
                return buffers
        memory.require(max((buffers.size for buffers in self._buffers), default=0), 1)
        self._buffers.append(Buffers())
        return self._buffers[-1]

    def keep(self, copy: Copy, write: bool) -> None:
        self._kept = (copy, *(other for other in self._kept if other.steps != copy.steps))
        self.draft = None
        if write and self._queued is None:
            self._queued = copy
            try:
                threading.Thread(
                    target=self._write_queued, args=(copy,), name="cudnn_guard rescue", daemon=True
                ).start()
            except RuntimeError:
                self._queued = None
                raise

    def forget(self) -> None:
        """Drop the copies, and wait for a write that is under way."""
        self.draft, self._kept, self._queued = None, (), None
        self._flush_in_time()

    def flush(self) -> list[str]:
        """Write the newest good copies, and say what came of it. Nothing here calls CUDA."""
        self.never_free()
        return self._flush_in_time()

    def flush_unwritten(self) -> list[str]:
        """`flush`, with nothing to say if the files were there already, or their directory has been removed."""
        news = any(copy and not copy.path for copy in (self.draft, *self._kept[:1]))
        sentences = self.flush()
        return sentences if news and self._directory.path.exists() else []

    def never_free(self) -> None:
        for buffers in self._buffers:
            buffers.never_free()

    def _flush_in_time(self) -> list[str]:
        try:
            return deadline.call(self._subject(), self._flush, self._write_deadline())
        except deadline.Overdue:
            return [f"Rescue could not finish writing to {self._directory.path}: the disk does not answer."]

    def _flush(self) -> list[str]:
        draft = self.draft
        self._flushing = candidates = tuple(copy for copy in (draft, *self._kept) if copy)
        sentences: list[str] = []
        wanted = copies_kept(self._directory.world)
        for copy in candidates:
            if wanted and copy.has_arrived(_PATIENCE if copy is candidates[0] else 0.0):
                failure = self._write(copy)
                sentences.append(failure or _describe(copy))
                # Other ranks may have no such draft.
                wanted -= not failure and copy.settled and (copy is not draft or self._directory.world == 1)
        if (queued := self._queued) and queued.has_arrived():  # its own thread may not get another chance
            self._write(queued)
        self._flushing = ()
        return list(dict.fromkeys(sentences))

    def _write_queued(self, copy: Copy) -> None:
        def write() -> str:
            return (self._write(copy) or self._directory.absentees()) if self._queued is copy else ""

        with contextlib.suppress(deadline.Overdue):
            if copy.has_arrived(_BACKGROUND_PATIENCE):
                error = deadline.call(self._subject(), write, threading.TIMEOUT_MAX)
                if error and error != self._last_error:
                    log("WARNING", error)
                self._last_error = error
        if self._queued is copy:
            self._queued = None

    def _write(self, copy: Copy) -> str:
        """Returns a sentence if it fails."""

        def save(file: BinaryIO) -> None:
            torch.save(copy.contents, file)
            if not copy.has_arrived():
                raise RuntimeError("the copy was replaced while it was being written")

        try:
            if copy.path is None:
                copy.path = self._directory.write(copy.steps, copy.settled, save)
                with contextlib.suppress(OSError):
                    self._directory.prune()
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch.save wraps it
            return f"Rescue could not write to {self._directory.path}: {getattr(cause, 'strerror', None) or cause}."
        return ""

    def _subject(self) -> str:
        """Calls with the same subject take turns."""
        return f"rescue in {self._directory.path}"

    def _write_deadline(self) -> float:
        return _WRITE_SECONDS + sum(buffers.size for buffers in self._buffers) / _WRITE_BYTES_A_SECOND


def _describe(copy: Copy) -> str:
    sentence = f"Rescue saved the state after {copy.steps} step{'s' * (copy.steps != 1)} to {copy.path}."
    if not copy.settled:
        sentence += " The loop may not have finished with that step, so restore() prefers an earlier file."
    return sentence
