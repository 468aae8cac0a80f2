"""What the guard must know of an operation: how large a call is, how to cut it, and how to do it without cuDNN."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from cudnn_guard.diagnosis.facts import Operation
from cudnn_guard.ops import flags
from cudnn_guard.ops.axes import MAX_GRID, Axis, Run
from cudnn_guard.ops.call import Call

MAX_INDEX = 2**31 - 1
_MOST_CHUNKS_OF_A_ROW = 64  # a 7 x 7 kernel's patches are 49 times its input


@dataclass(frozen=True)
class Op:
    """One kind of operation in one phase."""

    kind: str
    phase: str
    input: str = "input"
    gradient: str | None = None  # the argument that holds the incoming gradient
    uses_cudnn: bool = True  # or stands for it on the CPU; the others are guarded for their size limits

    has_workspace = False  # whether a part of one row needs less memory than the row
    only_when_huge = False  # whether a call within 32 bits is passed straight on

    def weight(self, call: Call) -> Any:
        return call["weight"]

    def axes(self, call: Call) -> Sequence[Axis]:
        """In the order of their use. The first is the batch, or what takes its place."""
        return []

    def size(self, call: Call) -> int:
        """What a limit on this operation is measured in; it shrinks with the chunk."""
        values = (call[name] for name in (self.input, self.gradient) if name is not None)
        return max(int(value.numel()) for value in values if value is not None)

    def chunks_needed(self, call: Call) -> int:
        """More than one where the call is beyond a known limit."""
        return max(math.prod(axis.needed(call) for axis in self.axes(call)), -(-self.size(call) // MAX_INDEX))

    def is_near_a_limit(self, call: Call) -> bool:
        """A quicker test, with room to spare."""
        given = call[self.input]
        return not given.is_nested and (max(given.shape[:2], default=0) > MAX_GRID or 2 * self.size(call) > MAX_INDEX)

    def chunk_counts(self, call: Call, min_batch: int, for_memory: bool) -> Iterator[int]:
        """The numbers of chunks that are worth trying, rising. They cut the batch before any other axis."""
        most = [axis.most(call, min_batch) for axis in self.axes(call)]
        if not most or (for_memory and not self.uses_cudnn):
            return
        rows, needed = most[0], self.chunks_needed(call)
        last = min(math.prod(most), max(rows, needed) * _MOST_CHUNKS_OF_A_ROW)
        last = rows if for_memory and not self.has_workspace else last
        count = min(max(2, needed), last)
        while count > 1:
            yield count
            count = 0 if count == last else min(2 * count, rows) if count < rows else min(4 * count, last)

    def division(self, call: Call, count: int, min_batch: int = 1) -> list[tuple[Axis, int]]:
        """How `count` chunks are spread over the axes. They are fewer only if the call cannot be cut so finely."""
        axes = self.axes(call)
        counts = [axis.needed(call) for axis in axes]
        for index, axis in enumerate(axes):
            others = math.prod(counts) // counts[index]
            counts[index] = max(counts[index], min(-(-count // others), axis.most(call, min_batch)))
        return [(axis, each) for axis, each in zip(axes, counts, strict=True) if each > 1]

    def in_chunks(self, call: Call, count: int, min_batch: int = 1) -> Any:
        run: Run = Call.__call__
        for axis, each in reversed(self.division(call, count, min_batch)):
            run = partial(axis.in_chunks, count=each, run=run)
        return run(call)

    def in_chunks_of(self, call: Call, size: int, min_batch: int) -> Any:
        return self.in_chunks(call, -(-self.size(call) // size), min_batch)

    def describe_chunks(self, call: Call, count: int, min_batch: int) -> str:
        axes, counts = zip(*self.division(call, count, min_batch), strict=True)
        return f"in {math.prod(counts)} chunks along {' and '.join(axis.name for axis in axes)}"

    def caveats(self, call: Call) -> list[str]:
        """How running it in another way changes the mathematics."""
        return []

    def caveats_without_cudnn(self, call: Call) -> list[str]:
        """How it changes the mathematics if its whole model runs again without cuDNN."""
        return []

    def describe(self, call: Call, operation: Operation) -> Operation:
        return operation

    def without_cudnn(self, call: Call) -> Any:
        with flags.attention_off if self.kind == "attention" else flags.layers_off:
            return self.substitute(call)

    def describe_substitute(self, call: Call) -> str:
        return "without cuDNN"

    def substitute(self, call: Call) -> Any:
        """With the flag off, most operations choose another backend by themselves."""
        return call()

    def skips_cudnn(self, call: Call) -> bool:
        """Whether cuDNN's kernel returns nothing at all for this call."""
        return False

    def heeds_flag(self) -> bool:
        """Whether `cudnn.enabled` sends it to kernels that give other types or strides."""
        return False

    def written_last(self, call: Call) -> list[Any]:
        """The arguments that it changes only after it has saved all that backward needs."""
        return []

    def replaces_cudnn(self, call: Call) -> bool:
        """Whether cuDNN would have made this call but for the guard, so that its types and strides are expected."""
        return bool(call[self.input].is_cuda) and flags.layers_off.overrides_user
