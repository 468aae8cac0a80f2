"""How much memory a whole step needs, estimated from a census that was taken somewhere within it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from cudnn_guard.allocator import fallback
from cudnn_guard.holders.census import size_of, weights_of
from cudnn_guard.state import device_memory
from cudnn_guard.state.containers import attributes

# The parts of a demand. Those of a pass but the first grow with the batch.
LASTING = ("weights", "optimizer", "variables")
PER_BATCH = ("blocks", "logits", "key_value_cache", "working", "backward", "unseen")
_PASS = ("casts", *PER_BATCH)

_STATES = {"Adam": 2, "AdamW": 2, "NAdam": 2, "RAdam": 2, "Adamax": 2, "Adadelta": 2, "RMSprop": 1, "Adagrad": 1}
_CONTEXT = 2**30  # about the most that CUDA and its libraries take for themselves


@dataclass(frozen=True)
class Usage:
    """The allocator's figures, in which the host memory that stands in for the device's counts too."""

    allocated: int
    peak: int
    limit: int | None = None  # the most that this process can hold on the device
    holes: int = 0
    outside: int = 0  # held by others than torch's allocator, where that sets the limit

    @property
    def others(self) -> int:
        return max(0, self.outside - _CONTEXT)


def usage_of(device: torch.device, counted: int) -> Usage:
    """`counted` is what a census has found, which is all that is known of the CPU."""
    for gpu in fallback.simulated:  # it counts only what was made after it
        size, held = gpu.usage()
        older = max(0, counted - held)
        return Usage(older + held, older + max(held, int(gpu.peak)), older + size)
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        peak, reserved = torch.cuda.max_memory_allocated(device), torch.cuda.memory_reserved(device)
        limit, own = device_memory.limit_on(device), reserved - fallback.on_host(device)
        outside = max(0, total - free - own) if limit >= 0.98 * (free + own) else 0
        return Usage(max(counted, torch.cuda.memory_allocated(device)), peak, limit, max(0, reserved - peak), outside)
    return Usage(counted, counted)


@dataclass(frozen=True)
class Demand:
    """The bytes that a step needs, by what they are for.

    "blocks" are the activations that checkpointing would drop, "backward" is what that pass takes on top of them, and
    "update" what the optimizer's step does. "unseen" is a margin for a pass that had not ended. "earlier" is the peak
    of the steps that have fitted, and so the least that a change to some other part of the program can leave.
    """

    parts: Counter[str]
    holds_gradients: bool  # during the forward pass
    is_in_update: bool = False  # where it ran short
    missing_state: int = 0  # the part of "optimizer" that the first update is yet to allocate

    def peak(self, with_margin: bool = False) -> int:
        return max(self._in_pass(with_margin), self._in_update(), 0 if with_margin else self.parts["earlier"])

    def scaled(self, factors: Mapping[str, float], accumulates: bool = False) -> Demand:
        parts = Counter({name: int(size * factors.get(name, 1)) for name, size in self.parts.items()})
        return replace(self, parts=parts, holds_gradients=self.holds_gradients or accumulates)

    def with_peak(self, peak: int) -> Demand:
        """Corrected by the allocator's peak, once the step has ended."""
        known = self.scaled({"unseen": 0})
        if self.is_in_update:  # a lower peak says nothing, since the guard has made the rest of that update in chunks
            known.parts["update"] += max(0, peak - self._in_update())
        elif peak > 1.03 * self._in_update():
            known.parts["backward"] = 0
            known.parts["backward"] = max(0, peak + self.missing_state - known._in_pass(False))
        return known

    def _in_pass(self, with_margin: bool) -> int:
        names = (*LASTING, *(name for name in _PASS if with_margin or name != "unseen"))
        return sum(self.parts[name] for name in names) + self.parts["gradients"] * self.holds_gradients

    def _in_update(self) -> int:
        return sum(self.parts[name] for name in (*LASTING, "gradients", "update"))


def needs_of(optimizer: Any) -> Counter[str]:
    """What one of torch's optimizers takes once it has made a step."""
    needs, weights = Counter[str](), [weight for weight in weights_of(optimizer) if weight.requires_grad]
    needs["gradients"] = sum(map(size_of, weights))
    if weights and type(optimizer).__module__.startswith("torch.optim"):
        groups = attributes(optimizer)["param_groups"]
        states = _STATES.get(type(optimizer).__name__, 0)
        needs["optimizer"] = (states + bool(groups[0].get("momentum") or groups[0].get("amsgrad"))) * needs["gradients"]
        if states and weights[0].is_cuda and not groups[0].get("fused") and groups[0].get("foreach") is not False:
            needs["update"] = max(
                sum(size_of(each) for each in group["params"] if each.requires_grad) for group in groups
            )
    return needs
