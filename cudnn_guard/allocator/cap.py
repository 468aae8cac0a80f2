"""`set_per_process_memory_fraction` under the fallback."""

from __future__ import annotations

import torch

from cudnn_guard import torch_private
from cudnn_guard.allocator.native import DEVICES, State
from cudnn_guard.torch_private import patches


class Caps:
    """The user's caps on the GPUs' memory.

    torch checks a cap before it asks the driver, so the fallback would never hear of the request. While the fallback is
    on, torch therefore has no cap, and the C file enforces it. The user goes on setting and reading their own value.
    """

    def __init__(self, state: State) -> None:
        self._state, self._are_ours = state, False
        self._fractions = {device: share for device, share in torch_private.memory_fractions().items() if share < 1}
        self._set_in_torch = patches.intercept_memory_fraction(self._set, self.fraction)

    def fraction(self, device: int) -> float:
        return self._fractions.get(device, 1.0)

    def take_over(self, on: bool) -> None:
        if on != self._are_ours:
            self._are_ours = on
            for device in list(self._fractions):
                self._enforce(device)

    def _set(self, fraction: float, device: int) -> None:
        self._set_in_torch(fraction, device)  # which checks the arguments
        self._fractions[device] = fraction
        self._enforce(device)
        if fraction >= 1:
            del self._fractions[device]

    def _enforce(self, device: int) -> None:
        fraction = self.fraction(device)
        if device >= DEVICES or torch_private.is_in_bad_fork():
            return
        if self._are_ours and fraction < 1:
            self._state.cap[device] = max(1, int(fraction * torch.cuda.get_device_properties(device).total_memory))
            self._set_in_torch(1.0, device)
        else:
            self._set_in_torch(fraction, device)
            self._state.cap[device] = 0
