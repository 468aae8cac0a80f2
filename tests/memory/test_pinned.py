"""The pool of pinned memory."""

import random

import torch

from cudnn_guard.allocator import fallback
from cudnn_guard.memory import pinned

CPU = torch.device("cpu")


class Borrower:
    def __init__(self, size, mark, limit=None):
        self.mark, self.storage = mark, pinned.take(size, CPU, limit, self)
        if self.storage is not None:
            assert self.storage.nbytes() == size
            self.storage.fill_(mark)


def test_no_two_loans_overlap_and_the_limit_holds(nothing_pinned):
    draw, alive, refused = random.Random(0), [], 0
    for number in range(600):
        alive.append(Borrower(draw.choice([1, 300, draw.randrange(1, 3000)]), number % 251, limit=60_000))
        if alive[-1].storage is None:
            refused += bool(alive.pop())
        if len(alive) > 40 or (alive and draw.random() < 0.3):
            gone = alive.pop(draw.randrange(len(alive)))
            assert set(gone.storage.tolist()) == {gone.mark}
        assert fallback.pinned() <= 60_000
    assert 0 < refused < 500
    del alive, gone
    pinned.drop_spare()
    assert not fallback.pinned()


def test_tensors_of_other_sizes_pin_no_more(nothing_pinned):
    first = [Borrower(2**16, 1) for _ in range(8)]
    before = fallback.pinned()
    del first
    later = [Borrower(size, 2) for size in range(1000, 20_000, 500)]
    assert fallback.pinned() == before < 1.6 * 8 * 2**16 and all(each.storage is not None for each in later)
