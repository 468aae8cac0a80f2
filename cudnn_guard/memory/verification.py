"""Whether a replayed tensor is the one that was saved. An extension or NumPy can write to a tensor unseen.

Until a place in the pass has been right twice, its tensor is also copied to the host. That copy is compared bit for
bit, and stands in if the replay differs. From then on, sums of the tensor are compared when backward ends.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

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
_CHUNK = 2**24  # bytes


@dataclass
class Trust:
    """What the passes of one model have shown."""

    passed: Counter[float] = field(default_factory=Counter)  # by the place of a saved tensor
    failed: set[Hashable] = field(default_factory=set)  # operations, whose results are kept

    def needs_a_copy(self, place: float) -> bool:
        return self.passed[place] < _TIMES


@dataclass
class Original:
    """What is left of a tensor that has been dropped."""

    kind: Hashable  # the operation that made it
    place: float
    dtype: torch.dtype
    may_round_otherwise: bool
    sums: Tensor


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


def differing(pairs: list[tuple[Original, Tensor]]) -> list[Original]:
    """Those whose new sums differ. If none does, this waits for the GPU once."""
    with torch_private.unobserved():
        first, second = (torch.cat(sums) for sums in zip(*((old.sums, new) for old, new in pairs), strict=True))
        if torch.equal(first, second):
            return []
        return [old for old, new in pairs if not _is_close(old, new)]


def has_bytes(data: UntypedStorage, copy: Tensor) -> bool:
    with torch_private.unobserved():
        parts = view_of(data, (torch.uint8, 0, (data.nbytes(),), (1,))).split(_CHUNK)
        return all(torch.equal(part.cpu(), old) for part, old in zip(parts, copy.split(_CHUNK), strict=True))


def _is_close(old: Original, sums: Tensor) -> bool:
    if not (old.may_round_otherwise and sums.is_cuda):
        return tensors.close(old.sums, sums, 0.0)
    # Where the largest value of a window is, depends on rounding without any bound.
    return not sums.is_floating_point() or tensors.close(old.sums, sums, 0.1 if old.dtype.itemsize < 4 else 0.02)
