"""Faults for your own tests, on any device. They are raised beneath the guard, where real ones come from."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook

from cudnn_guard import torch_private
from cudnn_guard.allocator import fallback
from cudnn_guard.checks import schedule
from cudnn_guard.environment import health
from cudnn_guard.memory import reclaim
from cudnn_guard.state import graphs, tensors, trees
from cudnn_guard.torch_private import AtenOp

__all__ = ["Injection", "inject"]

FaultName = Literal[
    "no_engine",
    "not_supported",
    "execution_failed",
    "size_limit",
    "out_of_memory",
    "non_finite",
    "wrong_values",
    "dead_context",
]

_FAILED = "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"
_MESSAGES = {
    "no_engine": "GET was unable to find an engine to execute this computation",
    "not_supported": "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous "
    "input.",
    "execution_failed": _FAILED,
    "dead_context": _FAILED,
    "size_limit": "input tensor must fit into 32-bit index math",
    "out_of_memory": "CUDA out of memory. Tried to allocate 2.00 GiB.",
}
_BY_SIZE = ("size_limit", "out_of_memory")
_CUDNN_WORK = ("conv", "batch_norm", "instance_norm", "rnn", "lstm", "gru", "grid_sampler", "ctc_loss", "attention")
_OTHER_WORK = (
    "aten::linear",
    "aten::matmul",
    "aten::mm",
    "aten::addmm",
    "aten::bmm",
    "aten::embedding",
    "layer_norm",
    "group_norm",
)
_BOUNDLESS = 2**50  # bytes
_MARK = "(injected by cudnn_guard.testing)"
_ROWS = "cudnn_guard.testing"


@dataclass
class Injection:
    """The record and the switch of one injected fault."""

    fired: int = 0
    """How often the fault has struck, also where host memory has then served."""
    active: bool = True
    """Set it to pause the fault, or to end it."""
    peak_bytes: int = 0
    """With `max_bytes`, the most that the tensors made in the block have held on that GPU."""


@contextlib.contextmanager
def inject(
    fault: FaultName,
    *,
    layer: Module | None = None,
    phase: Literal["forward", "backward"] = "forward",
    step: int | None = None,
    times: int | None = None,
    max_batch: int = 0,
    batch_dim: int = 0,
    max_bytes: int | None = None,
) -> Iterator[Injection]:
    """Make operations fail inside the block, in this thread and in the backward passes that it starts.

    A fault behaves as its real counterpart does. The first three strike while cuDNN is on. So do "non_finite" and
    "wrong_values", which raise nothing, and give NaN or finite garbage. "size_limit" and "out_of_memory" strike batches
    over `max_batch`, cuDNN or not. After "dead_context" the device fails its health check until the block ends.

    For "wrong_values", `check_results` starts over as the block begins, as it would on another installation. It finds
    that fault in the first call of a shape, so not one that `step` holds back until later.

    Args:
        layer: The module whose operations fail. Default: every operation of a kind that cuDNN serves.
        phase: "forward" or "backward".
        step: Strike only after exactly this many optimizer steps in the block. Default: at every step.
        times: Strike at most so often. Default: until a remedy avoids it.
        max_batch: The largest batch that passes.
        batch_dim: Where the layer's first input has the batch.
        max_bytes: For "out_of_memory", in the place of `max_batch`: act as a GPU of this size, in either phase.
            What the tensors that were made in the block would hold beyond it goes to host memory, as far as a guard
            allows. Otherwise the operation fails.
    """
    if fault not in get_args(FaultName):
        raise ValueError(f"unknown fault {fault!r}: the faults are {', '.join(get_args(FaultName))}")
    if phase not in ("forward", "backward"):
        raise ValueError(f'phase must be "forward" or "backward", not {phase!r}')
    if layer is not None and not isinstance(layer, Module):
        raise TypeError(f"layer must be a module, such as model.get_submodule(name), not {layer!r}")
    numbers = {"step": step, "times": times, "max_batch": max_batch, "batch_dim": batch_dim, "max_bytes": max_bytes}
    for name, value in numbers.items():
        if value is not None and (not isinstance(value, int) or value < 0):
            raise ValueError(f"{name} must be a whole number from 0 up, not {value!r}")
    if max_bytes is not None and (fault != "out_of_memory" or layer is not None or max_batch):
        raise ValueError('max_bytes goes with "out_of_memory", and with neither layer nor max_batch')
    if fault == "wrong_values":
        schedule.start_over()
    with contextlib.ExitStack() as stack:
        mode: Any = _SmallGpu(step, times, max_bytes) if max_bytes is not None else None
        if mode is not None:
            fallback.simulated.append(mode)
            stack.callback(fallback.simulated.remove, mode)
            stack.callback(reclaim.gpus.pop, torch.device("cpu"), None)
        mode = mode or _Injector(fault, layer is not None, phase, step, times, max_batch, batch_dim, stack)
        stack.enter_context(register_optimizer_step_post_hook(mode.count_step))
        if layer is not None:
            stack.enter_context(layer.register_forward_pre_hook(mode.enter_layer, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(mode.leave_layer, with_kwargs=True, always_call=True))
        stack.enter_context(mode.entered())
        yield mode.injection


class _Timed(torch_private.DispatchMode):
    """A dispatch mode that knows when its fault may strike."""

    is_a_device = True

    def __init__(self, step: int | None, times: int | None) -> None:
        super().__init__()
        self._step, self._times, self._steps = step, times, 0
        self.injection = Injection()

    def count_step(self, *_: object) -> None:
        self._steps += 1

    def is_due(self) -> bool:
        return self.injection.active and self._step in (None, self._steps) and self.injection.fired != self._times


class _SmallGpu(_Timed):
    """Counts the storages that operations make, for as long as they live. What does not fit asks the fallback."""

    peak = 0.0

    def __init__(self, step: int | None, times: int | None, max_bytes: int) -> None:
        super().__init__(step, times)
        self._max_bytes, self._lock = max_bytes, threading.RLock()
        self._bytes = {False: 0, True: 0}  # by whether they are on the host
        self._storages: dict[int, tuple[weakref.ref[UntypedStorage], int, bool]] = {}
        self._ended: list[weakref.ref[UntypedStorage]] = []  # a callback in Python could swallow Ctrl-C
        self._keys: dict[int, int] = {}  # by the id of each reference

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "batch_norm" in torch_private.op_name(op):  # a real allocation fails before the statistics advance
            self._refuse_if_hopeless(args[0].nbytes + 8 * args[0].shape[1] * args[0].itemsize)
        result, given = op(*args, **kwargs), tensors.storages(trees.tensors((args, kwargs)))
        made = {torch_private.storage_id(t): t.untyped_storage() for t in trees.tensors(result) if tensors.is_plain(t)}
        self.on_host()
        new = [storage for key, storage in made.items() if key not in given and key not in self._storages]
        size = sum(map(UntypedStorage.nbytes, new))
        if overflows := self._refuse_if_hopeless(size):
            self.injection.fired += 1
        for storage in new:
            self._place(storage, overflows)
        if overflows:
            fallback.note_simulated_overflow(size)
        return result

    def on_host(self) -> int:
        with self._lock:
            while self._ended:
                self._forget(self._keys.get(id(self._ended.pop())))
            return self._bytes[True]

    def room(self) -> int:
        return self.usage()[0] - self._bytes[False]

    def usage(self) -> tuple[int, int]:
        return self._max_bytes if self.injection.active else _BOUNDLESS, self.on_host() + self._bytes[False]

    def move(self, storage: UntypedStorage, to_gpu: bool) -> None:
        fits = storage.nbytes() <= self.room() if to_gpu else fallback.may_serve(storage.nbytes())
        if fits:
            self._place(storage, not to_gpu)

    def has_made(self, storage: UntypedStorage) -> bool:
        self.on_host()
        return torch_private.storage_address(storage) in self._storages

    def holds(self, storage: UntypedStorage) -> bool:
        ref, _, is_on_host = self._storages.get(torch_private.storage_address(storage), (None, 0, False))
        return is_on_host and ref is not None and ref() is storage

    def _refuse_if_hopeless(self, size: int) -> bool:
        """Whether so many bytes have to go to the host."""
        overflows = 0 < size > self.room() and self.is_due()
        if overflows and not fallback.may_serve(size):
            self.injection.fired += 1
            amount = f"{size / 2**20:.2f} MiB" if size > 2**20 else f"{size} bytes"
            raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {amount}. {_MARK}")
        return overflows

    def _place(self, storage: UntypedStorage, on_host: bool) -> None:
        key, ref = torch_private.storage_address(storage), weakref.ref(storage, self._ended.append)
        with self._lock:
            self._forget(key)
            self._storages[key], self._keys[id(ref)] = (ref, storage.nbytes(), on_host), key
            self._bytes[on_host] += storage.nbytes()
            self.injection.peak_bytes = max(self.injection.peak_bytes, self._bytes[False])
            self.peak = max(self.peak, sum(self._bytes.values()))

    def _forget(self, key: int | None) -> None:
        if key in self._storages:
            ref, size, on_host = self._storages.pop(key)
            self._bytes[on_host] -= size
            del self._keys[id(ref)]


class _Injector(_Timed):
    """Fails the operations of one layer, or of the kinds that cuDNN serves."""

    def __init__(
        self,
        fault: str,
        one_layer: bool,
        phase: str,
        step: int | None,
        times: int | None,
        max_batch: int,
        batch_dim: int,
        stack: contextlib.ExitStack,
    ) -> None:
        super().__init__(step, times)
        self._fault, self._one_layer, self._phase, self._stack = fault, one_layer, phase, stack
        self._max_batch, self._batch_dim = max_batch, batch_dim
        self._inside: int | None = None  # the rows of the layer's input, while it runs

    def enter_layer(self, layer: Module, args: Any, kwargs: Any) -> None:
        self._inside = trees.tensors((args, kwargs))[0].shape[self._batch_dim]

    def leave_layer(self, layer: Module, args: Any, kwargs: Any, output: Any) -> None:
        border = set(graphs.edges(trees.tensors((args, kwargs))))
        for node in graphs.explore(graphs.edges(trees.tensors(output)), border).nodes:
            node.metadata[_ROWS, id(self)] = self._inside  # type: ignore[index]
        self._inside = None

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._strikes(torch_private.op_name(op), args):
            return op(*args, **kwargs)
        self.injection.fired += 1
        if self._fault in ("non_finite", "wrong_values"):
            result, spoil = op(*args, **kwargs), _spoiled if self._fault == "non_finite" else _garbled
            given = tensors.storages(trees.tensors((args, kwargs)))  # cuDNN's RNN also returns its weights
            return trees.map_tensors(lambda t: t if tensors.storages([t]) & given else spoil(t), result)
        if self._fault == "dead_context":
            dead = RuntimeError("CUDA error: device-side assert triggered")
            self._stack.enter_context(mock.patch.object(health, "_launch", side_effect=dead))
        error = torch.cuda.OutOfMemoryError if self._fault == "out_of_memory" else RuntimeError
        raise error(f"{_MESSAGES[self._fault]} {_MARK}")

    def _strikes(self, name: str, args: tuple[Any, ...]) -> bool:
        if not self.is_due() or not args:
            return False
        if not any(word in name for word in ((*_CUDNN_WORK, *_OTHER_WORK) if self._one_layer else _CUDNN_WORK)):
            return False
        rows = self._rows(name, args[0])
        if rows is None or self._fault in _BY_SIZE:
            return rows is not None and rows > self._max_batch
        uses_cudnn = torch.backends.cuda.cudnn_sdp_enabled() if "attention" in name else torch.backends.cudnn.enabled
        return self._fault == "dead_context" or bool(uses_cudnn)

    def _rows(self, name: str, first: Any) -> int | None:
        """The batch of an operation that is in the chosen layer and phase; None for any other."""
        if not self._one_layer:
            return len(first) if ("backward" in name) == (self._phase == "backward") else None
        place = self._inside
        if self._phase == "backward":
            node: Any = torch_private.current_node()
            place = node.metadata.get((_ROWS, id(self))) if node is not None and place is None else None
        if place is None:
            return None
        # The guard may run the layer's one operation on a part of its batch.
        is_cut = any(word in name for word in ("conv", "grid_sampler")) and self._batch_dim == 0
        return min(place, len(first)) if is_cut else place


def _spoiled(tensor: Tensor) -> Tensor:
    return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor


def _garbled(tensor: Tensor) -> Tensor:
    """Values of the usual size, in the wrong places and with the wrong sign."""
    return tensor.copy_(-tensor.flatten().roll(1).view(tensor.shape)) if tensor.is_floating_point() else tensor
