"""How many slices to use: finding the number, remembering it, and trying fewer again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.recovery.announcement import Outcome
from cudnn_guard.recovery.memory import ByOwner, put_bounded
from cudnn_guard.recovery.model_call import ModelCall, Signature
from cudnn_guard.recovery.scope import Settings
from cudnn_guard.slicing.leeway import Leeway, limit_on

_FIRST_WAIT = 32  # calls
_LONGEST_WAIT = 2048
_LOOK_EVERY = 4
_MORE_ROOM = 1.2
_REHEARSALS = 2  # an optimizer allocates its state after the first step
_MIB = 2**20


@dataclass
class Sizing:
    """For one model or function, and one shape of input."""

    count: int = 1
    outcome: Outcome | None = None
    wait: int = _FIRST_WAIT // 2
    calls: int = 0
    room: int | None = None
    leeway: Leeway = field(default_factory=Leeway)

    def settle(self, count: int, outcome: Outcome | None, device: torch.device | None) -> None:
        """After a failure. Each one doubles the wait before the next try at fewer slices."""
        self.count, self.outcome = count, outcome or self.outcome
        self.calls, self.room, self.wait = 0, room_on(device), min(2 * self.wait, _LONGEST_WAIT)

    def relax(self, count: int, device: torch.device | None) -> None:
        self.count, self.calls, self.room = count, 0, room_on(device)

    def needs_rehearsal(self) -> bool:
        return self.calls < _REHEARSALS

    def may_grow(self, device: torch.device | None) -> bool:
        self.calls += 1
        if self.calls >= self.wait:
            return True
        room = room_on(device) if self.calls % _LOOK_EVERY == 0 else None
        return room is not None and self.room is not None and room > _MORE_ROOM * self.room + 64 * _MIB


sizings: ByOwner[dict[Signature, Sizing]] = ByOwner()


def more_than(count: int) -> int:
    """2, 3, 4, 6, 8, 12, ...: the first number that fits gives slices of at least two thirds of the largest."""
    power = 1 << (count.bit_length() - 1)
    return 2 if count < 2 else power * 3 // 2 if count < power * 3 // 2 else power * 2


def fewer_than(count: int) -> int:
    fewer = 1
    while more_than(fewer) < count:
        fewer = more_than(fewer)
    return fewer


def describe(batch: int, count: int) -> str:
    return f"{count} slices of at most {-(-batch // count)} of the {batch} rows"


def sizing_for(owner: object, key: Signature) -> Sizing:
    known = sizings.setdefault(owner, dict)
    return known.get(key) or put_bounded(known, key, Sizing())


def count_for(owner: object, key: Signature) -> int:
    size = (sizings.get(owner) or {}).get(key)
    return size.count if size else 1


def allowed(owner: object, key: Signature, settings: Settings) -> Sizing | None:
    """The remembered slices, if there are any and this guard may use them."""
    size = (sizings.get(owner) or {}).get(key)
    return size if size and size.count > 1 and size.outcome and size.outcome.is_allowed(settings) else None


def in_force(call: ModelCall, settings: Settings) -> Sizing | None:
    return allowed(call.module, call.signature, settings)


def device_for(inputs: Iterable[Tensor]) -> torch.device | None:
    """The GPU whose room matters. A batch may still be on the host."""
    current = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
    return device_of(inputs) or current


def device_of(tensors: Iterable[Tensor]) -> torch.device | None:
    return next((tensor.device for tensor in tensors if tensor.is_cuda), None)


def room_on(device: torch.device | None) -> int | None:
    """The bytes that this process could still allocate."""
    if device is None:
        return None
    return limit_on(device, torch.cuda.memory_reserved(device)) - torch.cuda.memory_allocated(device)


def rehearse_backward(outputs: Sequence[Tensor], leaves: Sequence[Tensor], scale: float, summed: bool) -> None:
    """Run backward for its use of memory alone, beside stand-ins for the outputs' gradients and the sums."""
    roots = [output for output in outputs if output.requires_grad]
    sizes = [(int(root.nbytes * scale), root.device) for root in roots]
    sizes += [(leaf.nbytes, leaf.device) for leaf in leaves if summed]
    ballast = [torch.empty(size, dtype=torch.uint8, device=device) for size, device in sizes]
    with torch_private.gradient_hooks_muted(leaves):
        torch.autograd.grad(roots, leaves, [root.new_zeros(()).expand_as(root) for root in roots], allow_unused=True)
    del ballast


def memory_holders(models: Iterable[Module]) -> str:
    """What holds the memory, when the smallest slice does not fit."""
    weights = {id(weight): weight for model in models for weight in model.parameters()}.values()
    own = sum(weight.nbytes + (0 if weight.grad is None else weight.grad.nbytes) for weight in weights)
    text = f"The weights and their gradients hold {own / _MIB:,.0f} MiB"
    if (device := device_of(weights)) is None:
        return f"{text}; the optimizer's state and one slice's activations come on top."
    free, total = torch.cuda.mem_get_info(device)
    live, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    return (
        f"{text}, the optimizer's state and other live tensors {max(0, live - own) / _MIB:,.0f} MiB, torch's cache "
        f"{(reserved - live) / _MIB:,.0f} MiB, and other processes with the CUDA context "
        f"{(total - free - reserved) / _MIB:,.0f} MiB. That leaves {(room_on(device) or 0) / _MIB:,.0f} MiB for one "
        "slice's activations and the loss."
    )
