"""What the guard tells a Rescue."""

from __future__ import annotations

import torch


class RescueHooks:
    def enter(self, decorated: bool) -> None:
        """A guard that was given this rescue begins."""

    def leave(self, decorated: bool, completed: bool) -> None:
        """That guard ends."""

    def before_forward(self, module: torch.nn.Module) -> None:
        """An outermost module is about to run."""

    def after_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer has stepped."""

    def give_up(self, fault: str) -> list[str]:
        """Write the newest good copy, and say what was done."""
        return []
