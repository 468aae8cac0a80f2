"""Whether a replayed tensor is the one that was saved. An extension or NumPy can write to a tensor unseen.

Until a place in the pass has been right twice, its tensor is also copied to the host. That copy is compared bit for
bit, and backward uses the copy. From then on, sums of the tensor are compared. Either is read when backward ends.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from cudnn_guard import torch_private
from cudnn_guard.memory.replay import view_of
from cudnn_guard.state import tensors

DIFFERS = (
    "cudnn_guard has recomputed a tensor that differs from the saved one, so this backward pass is wrong. Something "
    "has changed it, or a weight or an input that it was made from, in a way that torch cannot see. Run the step "
    "again: that tensor is kept from now on."
)
_TIMES = 2
_SUMS = 256
_CHUNK = 2**22  # elements


@dataclass
class Trust:
    """What the passes of one model have shown."""

    passed: Counter[float] = field(default_factory=Counter)  # by the place of a saved tensor
    rounded: Counter[float] = field(default_factory=Counter)  # how often it has differed from its copy
    failed: set[Hashable] = field(default_factory=set)  # operations, whose results are kept
    is_read: bool = False  # whether backward has run through any of their graphs
    has_ended: bool = False  # whether one of them has

    def allows(self, kind: Hashable, place: float) -> bool:
        return kind not in self.failed and (self.rounded[place] <= 2 * _TIMES or self.passed[place] >= _TIMES)

    def needs_a_copy(self, place: float) -> bool:
        """Not in a model whose graphs never run backward, as in an evaluation without `no_grad`."""
        return self.passed[place] < _TIMES and (self.is_read or not self.has_ended)


@dataclass
class Original:
    """What is left of a tensor that has been dropped."""

    kind: Hashable  # the operation that made it
    place: float
    dtype: torch.dtype
    may_round_otherwise: bool
    sums: Tensor


class Replay(NamedTuple):
    """What is known of a tensor that has been made again."""

    original: Original
    sums: Tensor
    differed: Tensor | None  # from its copy, which has then taken its place


def sums_of(tensor: Tensor) -> Tensor:
    """Those of equal parts of its whole storage."""
    storage, dtype = tensor.untyped_storage(), tensor.dtype
    with torch_private.unobserved():
        if not dtype.is_floating_point or dtype.itemsize < 2:
            dtype = torch.uint8 if storage.nbytes() % 4 else torch.int32
            tensor = view_of(storage, (dtype, 0, (1,), (1,)))
        count = storage.nbytes() // dtype.itemsize
        rows = math.gcd(count, _SUMS)
        table = tensor.as_strided((rows, count // rows), (count // rows, 1), 0)
        return table.sum(1, dtype=torch.float32 if dtype.itemsize == 2 else dtype)


def restore(data: UntypedStorage, copy: UntypedStorage) -> Tensor:
    """Give a storage the bytes of its copy on the host. Returns whether it had others, without waiting."""
    dtype = torch.uint8 if data.nbytes() % 4 else torch.int32
    with torch_private.unobserved():
        found = []
        layout = dtype, 0, (data.nbytes() // dtype.itemsize,), (1,)
        for part, old in zip(*(view_of(each, layout).split(_CHUNK) for each in (data, copy)), strict=True):
            old = old.to(part.device, non_blocking=True)
            found.append(part.ne(old).any())
            part.copy_(old)
        return torch.stack(found).any()


def judge(replays: list[Replay], trust: Trust) -> bool:
    """Whether backward has got the right tensors. If all were right, this waits for the GPU once."""
    with torch_private.unobserved():
        sums = zip(*((each.original.sums, each.sums) for each in replays), strict=True)
        flags = [each.differed for each in replays if each.differed is not None]
        is_suspect = bool(torch.stack([torch.ne(*map(torch.cat, sums)).any(), *flags]).any())
        is_right = True
        for each in replays:
            kind, place = each.original.kind, each.original.place
            is_wrong, has_copy = is_suspect and _is_wrong(each), each.differed is not None
            if has_copy:  # another engine of cuDNN's may explain a small difference, but not again and again
                (trust.rounded if is_suspect and bool(each.differed) else trust.passed)[place] += 1
            if is_wrong:
                trust.failed.add(kind)
            is_right &= has_copy or not is_wrong
    if not is_right:
        trust.passed.clear()
    return is_right


def _is_wrong(replay: Replay) -> bool:
    old, sums = replay.original, replay.sums
    if not (old.may_round_otherwise and sums.is_cuda):
        return bool(replay.differed) or not tensors.close(old.sums, sums, 0.0)
    # Where the largest value of a window is, depends on rounding without any bound.
    return sums.is_floating_point() and not tensors.close(old.sums, sums, 0.1 if old.dtype.itemsize < 4 else 0.02)
