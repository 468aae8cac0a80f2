"""The global random generators of torch, Python and NumPy."""

from __future__ import annotations

import pickle
import random
import sys
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(slots=True)
class RandomState:
    """The states of those generators at one moment."""

    cpu: torch.Tensor
    cuda: dict[int, torch.Tensor]
    python: tuple[Any, ...] | None
    numpy: Any  # what `numpy.random.get_state(legacy=False)` gives, or None

    @classmethod
    def capture(cls, python: bool = True) -> RandomState:
        """Read the generators, without starting CUDA or waiting for it. Python's and NumPy's are slow to read."""
        generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()  # not so after a fork
        cuda = {index: generator.get_state() for index, generator in enumerate(generators)}
        others = (random.getstate(), _numpy_state()) if python else (None, None)
        return cls(torch.default_generator.get_state(), cuda, *others)

    def generators(self) -> list[object]:
        """The generators that it has read. torch's first stands for all of torch's."""
        found: list[object] = [torch.default_generator]
        found += [random.random.__self__] if self.python is not None else []  # type: ignore[attr-defined]
        return found + ([sys.modules["numpy.random"].rand.__self__] if self.numpy is not None else [])

    def python_has_moved(self) -> bool:
        """Whether Python's or NumPy's generator has drawn since, as far as they were read."""
        numpy = self.numpy is not None and pickle.dumps(self.numpy) != pickle.dumps(_numpy_state())
        return numpy or (self.python is not None and self.python != random.getstate())

    def is_current(self) -> bool:
        now = RandomState.capture(python=False)
        pairs = zip((self.cpu, *self.cuda.values()), (now.cpu, *now.cuda.values()), strict=False)
        return not self.python_has_moved() and all(torch.equal(*pair) for pair in pairs)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for index, state in self.cuda.items():
            torch.cuda.set_rng_state(state, index)
        for generator in torch.cuda.default_generators if torch.cuda.is_initialized() and not self.cuda else ():
            generator.manual_seed(generator.initial_seed())  # CUDA has started since
        if self.python is not None:
            random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)


def _numpy_state() -> Any:
    numpy = sys.modules.get("numpy.random")
    return numpy and numpy.get_state(legacy=False)
