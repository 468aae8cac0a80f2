"""The checkpoints in host memory, and their way to the disk."""

from __future__ import annotations

import contextlib
import math
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch

from cudnn_guard.environment import deadline
from cudnn_guard.reporting.log import log
from cudnn_guard.rescue import memory
from cudnn_guard.rescue.directory import CheckpointDirectory
from cudnn_guard.rescue.fileformat import Contents
from cudnn_guard.rescue.staging import Buffers

_TRANSFER_SECONDS = 1.0  # seconds for a transfer to arrive when someone is waiting: on a dead GPU it never does
_BACKGROUND_TRANSFER_SECONDS = 20.0
_WRITE_SECONDS = 60.0
_WRITE_BYTES_A_SECOND = 2e7  # a disk that is slower than this is taken to hang


class WriteFailed(Exception):
    """A checkpoint did not reach the disk. The message is a sentence for the user."""


@dataclass(eq=False)
class Checkpoint:
    """The training state after a step, in host memory."""

    steps: int
    buffers: Buffers
    serial: int
    contents: Contents
    settled: bool  # False: the loop may not have finished with this step, so resume from it only as a last resort
    path: Path | None = None  # once it is written

    def has_arrived(self, patience: float = 0.0) -> bool:
        return self.buffers.holds(self.serial, patience)


def checkpoints_kept(world: int) -> int:
    """How many stay in memory. With several ranks, the one that fails may be a checkpoint behind the others."""
    return 1 if world == 1 else 2


class AsyncWriter:
    """The holder of the newest checkpoints, which writes some in the background and the rest when it is flushed.

    The training thread adds checkpoints, and any thread or signal handler may write them. So the two sides share no
    lock. Attributes are replaced whole, and a write checks afterwards that its buffers were not reused.
    """

    def __init__(self, directory: CheckpointDirectory) -> None:
        self.pending: Checkpoint | None = None  # taken after a step, before the next has begun
        self.steps = 0  # that the loop has finished
        self._directory = directory
        self._kept: tuple[Checkpoint, ...] = ()  # the newest first
        self._flushing: tuple[Checkpoint, ...] = ()
        self._queued: Checkpoint | None = None
        self._buffers: list[Buffers] = []
        self._stalled: Checkpoint | None = None
        self._last_problem: type | None = None  # of the latest background write, so that it is logged once

    def free_buffers(self) -> Buffers | None:
        """Buffers that no good checkpoint needs, or None if the GPU has yet to deliver the latest checkpoint."""
        # Waiting for a transfer that was queued a step or more ago leaves the GPU with work to do.
        if self._kept and not self._kept[0].has_arrived(0.0 if self._kept[0] is self._stalled else _TRANSFER_SECONDS):
            self._stalled = self._kept[0]
            return None
        self._kept = self._kept[: checkpoints_kept(self._directory.world)]
        busy = [checkpoint.buffers for checkpoint in (*self._kept, *self._flushing, self._queued) if checkpoint]
        for buffers in self._buffers:
            if buffers not in busy:
                return buffers
        memory.require(max((buffers.size for buffers in self._buffers), default=0), 1)
        self._buffers.append(Buffers())
        return self._buffers[-1]

    def keep(self, checkpoint: Checkpoint, write: bool) -> None:
        self._kept = (checkpoint, *(other for other in self._kept if other.steps != checkpoint.steps))
        self.pending = None
        if write and self._queued is None:
            self._queued = checkpoint
            try:
                threading.Thread(
                    target=self._write_queued, args=(checkpoint,), name="cudnn_guard rescue", daemon=True
                ).start()
            except RuntimeError:
                self._queued = None
                raise

    def forget(self) -> None:
        """Drop the checkpoints, and wait for a write that is under way."""
        self.pending, self._kept, self._queued = None, (), None
        self._flush_in_time()

    def flush(self) -> list[str]:
        """Write the newest good checkpoints, and say what came of it. Nothing here calls CUDA."""
        self.never_free()
        return self._flush_in_time()

    def flush_unwritten(self) -> list[str]:
        """`flush`, with nothing to say if the files were there already, or their directory has been removed."""
        news = any(checkpoint and not checkpoint.path for checkpoint in (self.pending, *self._kept[:1]))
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
        pending, world = self.pending, self._directory.world
        self._flushing = candidates = tuple(checkpoint for checkpoint in (pending, *self._kept) if checkpoint)
        if world > 1 and (shared := self._most_widely_held()):
            with contextlib.suppress(WriteFailed):  # it is tried again below
                self._write(shared)
        sentences: list[str] = []
        wanted = checkpoints_kept(world)
        for checkpoint in candidates:
            if wanted and checkpoint.has_arrived(_TRANSFER_SECONDS if checkpoint is candidates[0] else 0.0):
                try:
                    self._write(checkpoint)
                except WriteFailed as error:
                    sentences.append(str(error))
                else:
                    sentences.append(_describe(checkpoint))
                    # Other ranks may have no pending checkpoint of this step.
                    wanted -= checkpoint.settled and (checkpoint is not pending or world == 1)
        if (queued := self._queued) and queued.has_arrived():  # its own thread may not get another chance
            with contextlib.suppress(WriteFailed):
                self._write(queued)
        self._flushing = ()
        return list(dict.fromkeys(sentences))

    def _most_widely_held(self) -> Checkpoint | None:
        """The checkpoint that the other ranks most likely have too. The launcher may allow time for only one write.

        That is the newest of those that most peers have written. If they have written none, it is the newest that a
        whole step has followed: this rank could not have finished that step before all had begun it.
        """
        written: list[int] = []
        with contextlib.suppress(OSError):
            written = self._directory.steps_of_peers()

        def likelihood(checkpoint: Checkpoint) -> tuple[int, bool, int]:
            peers = written.count(checkpoint.steps)
            return peers, peers > 0 or checkpoint.steps < self.steps, checkpoint.steps

        return max((checkpoint for checkpoint in self._kept if checkpoint.has_arrived()), key=likelihood, default=None)

    def _write_queued(self, checkpoint: Checkpoint) -> None:
        def write() -> None:
            if self._queued is checkpoint:
                self._write(checkpoint)
                self._directory.require_every_rank()

        try:
            if checkpoint.has_arrived(_BACKGROUND_TRANSFER_SECONDS):
                deadline.call(self._subject(), write, math.inf)
                self._last_problem = None
        except (WriteFailed, ValueError) as problem:
            if type(problem) is not self._last_problem:
                log("WARNING", str(problem))
            self._last_problem = type(problem)
        finally:
            if self._queued is checkpoint:
                self._queued = None

    def _write(self, checkpoint: Checkpoint) -> None:
        def save(file: BinaryIO) -> None:
            torch.save(checkpoint.contents, file)
            if not checkpoint.has_arrived():
                raise RuntimeError("the checkpoint was replaced while it was being written")

        try:
            if checkpoint.path is None:
                checkpoint.path = self._directory.write(checkpoint.steps, checkpoint.settled, save)
                with contextlib.suppress(OSError):
                    self._directory.prune()
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch.save wraps it
            reason = getattr(cause, "strerror", None) or cause
            raise WriteFailed(f"Rescue could not write to {self._directory.path}: {reason}.") from None

    def _subject(self) -> str:
        """The name under which its writes take turns."""
        return f"rescue in {self._directory.path}"

    def _write_deadline(self) -> float:
        return _WRITE_SECONDS + sum(buffers.size for buffers in self._buffers) / _WRITE_BYTES_A_SECOND


def _describe(checkpoint: Checkpoint) -> str:
    sentence = (
        f"Rescue saved the state after {checkpoint.steps} step{'s' * (checkpoint.steps != 1)} to {checkpoint.path}."
    )
    if not checkpoint.settled:
        sentence += " The loop may not have finished with that step, so restore() prefers an earlier file."
    return sentence
