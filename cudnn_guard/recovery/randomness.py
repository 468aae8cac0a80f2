"""The random generators of torch, Python and NumPy."""

from __future__ import annotations

import random
import sys
from dataclasses import dataclass
from typing import Any

import torch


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
        return cls(torch.get_rng_state(), cuda, random.getstate(), numpy and numpy.get_state(legacy=False))

    def torch_equals(self, other: RandomState) -> bool:
        pairs = zip((self.cpu, *self.cuda.values()), (other.cpu, *other.cuda.values()), strict=False)
        return all(torch.equal(first, second) for first, second in pairs)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for index, state in self.cuda.items():
            torch.cuda.set_rng_state(state, index)
        for generator in torch.cuda.default_generators if torch.cuda.is_initialized() and not self.cuda else ():
            generator.manual_seed(generator.initial_seed())  # CUDA has started since
        random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)
