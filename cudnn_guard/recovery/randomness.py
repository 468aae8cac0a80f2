"""The random generators of torch, Python and NumPy."""

from __future__ import annotations

import ctypes
import pickle
import random
import sys
from dataclasses import dataclass
from typing import Any

import torch

_MT19937_BYTES = 624 * 4 + 4
_latest_numpy: tuple[bytes, Any] = (b"", None)


@dataclass(slots=True)
class RandomState:
    cpu: torch.Tensor
    cuda: dict[int, torch.Tensor]
    python: tuple[Any, ...]
    numpy: Any  # what `numpy.random.get_state(legacy=False)` gives, or None if NumPy is not in use

    @classmethod
    def capture(cls) -> RandomState:
        """Read every generator. This neither starts CUDA nor synchronises."""
        generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()  # not so after a fork
        cuda = {index: generator.get_state() for index, generator in enumerate(generators)}
        numpy = sys.modules.get("numpy.random")
        return cls(torch.get_rng_state(), cuda, random.getstate(), numpy and _numpy_state(numpy))

    def is_current(self) -> bool:
        now = RandomState.capture()
        pairs = zip((self.cpu, *self.cuda.values()), (now.cpu, *now.cuda.values()), strict=False)
        same = self.python == now.python and pickle.dumps(self.numpy) == pickle.dumps(now.numpy)
        return same and all(torch.equal(then, later) for then, later in pairs)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for index, state in self.cuda.items():
            torch.cuda.set_rng_state(state, index)
        for generator in torch.cuda.default_generators if torch.cuda.is_initialized() and not self.cuda else ():
            generator.manual_seed(generator.initial_seed())  # CUDA has started since
        random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)


def _numpy_state(numpy: Any) -> Any:
    """NumPy builds its state word by word, in twice the time of all else that a guarded call does. So the last one is
    reused while the generator's memory is unchanged, and no spare normal deviate could have been handed out."""
    global _latest_numpy
    generator = numpy.get_bit_generator() if hasattr(numpy, "get_bit_generator") else None
    if generator is None or type(generator) is not numpy.MT19937:
        return numpy.get_state(legacy=False)
    memory, (known, state) = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES), _latest_numpy
    if memory != known or state["has_gauss"]:
        state = numpy.get_state(legacy=False)
        _latest_numpy = memory, state
    return state
