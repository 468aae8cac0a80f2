"""The random generators of torch, Python and NumPy."""

from __future__ import annotations

import ctypes
import pickle
import random
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

_MT19937_BYTES = 624 * 4 + 4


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
        return cls(torch.default_generator.get_state(), cuda, _python_state(), numpy and _numpy_state(numpy))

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


class _Twister:
    """Python and NumPy build their states word by word, which is slow. So the last state is reused while the
    generator's memory is unchanged."""

    def __init__(self, generator: Any, address: int) -> None:
        self.generator = generator  # held, so that the memory stays
        self._memory = (ctypes.c_char * _MT19937_BYTES).from_address(address)
        self._latest: tuple[bytes, Any] = (b"", None)

    def unchanged_state(self) -> Any:
        memory, state = self._latest
        return state if self._memory.raw == memory else None

    def read(self, get_state: Callable[[], Any]) -> Any:
        memory, state = self._memory.raw, get_state()
        if self._memory.raw == memory:  # or another thread has drawn meanwhile
            self._latest = memory, state
        return state


def _find_python_twister() -> _Twister | None:
    """CPython keeps the position and the words right after the object's header. That is checked, not assumed."""
    generator, header = getattr(random.getstate, "__self__", None), object.__basicsize__
    if sys.implementation.name != "cpython" or type(generator) is not random.Random:
        return None
    if random.Random.__basicsize__ < header + _MT19937_BYTES:
        return None
    *words, position = generator.getstate()[1]
    address = id(generator) + header
    laid_out = ctypes.string_at(address, _MT19937_BYTES) == struct.pack("i624I", position, *words)
    return _Twister(generator, address) if laid_out else None


_python = _find_python_twister()
_numpy: _Twister | None = None


def _python_state() -> Any:
    if _python is None:
        return random.getstate()
    state = _python.unchanged_state()
    # The spare normal deviate is kept outside that memory.
    return state if state and state[2] is _python.generator.gauss_next else _python.read(random.getstate)


def _numpy_state(numpy: Any) -> Any:
    global _numpy
    generator = numpy.get_bit_generator() if hasattr(numpy, "get_bit_generator") else None
    if generator is None or type(generator) is not numpy.MT19937:
        return numpy.get_state(legacy=False)
    if (twister := _numpy) is None or twister.generator is not generator:
        twister = _numpy = _Twister(generator, generator.ctypes.state_address)
    state = twister.unchanged_state()
    # A spare normal deviate may have been handed out since, which leaves the memory as it is.
    return state if state and not state["has_gauss"] else twister.read(partial(numpy.get_state, legacy=False))
