"""The random state is reused while a generator's memory is unchanged, which must never give a stale one."""

import random
import sys

import numpy as np
import pytest

from cudnn_guard.recovery import randomness
from cudnn_guard.recovery.randomness import RandomState
from tests.training import seed

MOVES = [
    lambda: None,
    random.random,
    lambda: random.gauss(0, 1),  # every second one comes from a spare, and leaves the generator as it is
    lambda: random.getrandbits(32 * 624),  # back to the same position, among other words
    lambda: random.seed(1),
    np.random.rand,
    np.random.randn,
    lambda: np.random.seed(1),
    lambda: np.random.set_bit_generator(np.random.MT19937(1)),
]


def draws():
    return random.gauss(0, 1), random.random(), np.random.randn(), np.random.rand()


@pytest.mark.parametrize("readable", [True, False])
def test_a_captured_state_is_the_current_one(monkeypatch, readable):
    if not readable:
        monkeypatch.setattr(randomness, "_python", None)
    seed()
    choices = random.Random(0)
    for _ in range(500):
        choices.choice(MOVES)()
        state = RandomState.capture()
        assert state.python == random.getstate()
        np.testing.assert_equal(state.numpy, np.random.get_state(legacy=False))
    expected = draws()
    state.restore()
    assert draws() == expected


@pytest.mark.skipif(sys.implementation.name != "cpython", reason="reads CPython's memory")
def test_an_unchanged_state_is_not_built_again():
    seed()
    first, second = RandomState.capture(), RandomState.capture()
    assert first.python is second.python and first.numpy is second.numpy
