"""A copy of the training state in host memory, for the faults that kill the CUDA context."""

from cudnn_guard.rescue.hooks import RescueHooks
from cudnn_guard.rescue.rescue import Rescue, hooks_of

__all__ = ["Rescue", "RescueHooks", "hooks_of"]
