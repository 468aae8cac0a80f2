"""A step's loss and a sample of its gradients, which must not depend on which rows share a micro-batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_SAMPLE = 1024  # elements of each gradient
_LOSS_IS_FINER = 10  # times, than the gradients


class Outcome(NamedTuple):
    """What one run through all micro-batches has given."""

    losses: list[float]  # weighted, so that they add up
    gradients: dict[int, Tensor]  # on the CPU, by the weight's id

    @classmethod
    def of(cls, losses: list[float], gradients: Mapping[int, Tensor], scale: float) -> Outcome:
        return cls(losses, {key: _sample(each) * scale for key, each in gradients.items()})

    def agrees_with(self, other: Outcome, rounding: float) -> bool:
        """What is not finite in either does not count, since a GradScaler overflows on purpose."""
        if self.gradients.keys() != other.gradients.keys():
            return False
        if abs(sum(self.losses) - sum(other.losses)) > rounding / _LOSS_IS_FINER * sum(map(abs, self.losses)):
            return False
        if not self.gradients:
            return True
        ours, theirs = (torch.cat([each.gradients[key] for key in self.gradients]) for each in (self, other))
        finite = (ours - theirs).isfinite()
        return bool((ours - theirs)[finite].norm() <= rounding * ours[finite].norm())


def _sample(gradient: Tensor) -> Tensor:
    flat = gradient.detach().to_dense().flatten()
    return flat[:: len(flat) // _SAMPLE | 1].cpu().real.double()
