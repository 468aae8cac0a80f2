"""`check_indices`: an `IndexError` in the place of the device-side assert that would kill the CUDA context."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.engine.scope import Scope
from cudnn_guard.ops.call import Call
from cudnn_guard.state import tensors
from cudnn_guard.state.module_index import unwrapped
from cudnn_guard.state.weak import WeakIdDict
from cudnn_guard.torch_private import module_calls

_INTEGERS = (torch.int64, torch.int32, torch.uint8)
_MASKS = (torch.bool, torch.uint8)

_passed: WeakIdDict[object] = WeakIdDict()  # such as a graph's edges, which every layer of every step indexes with


@dataclass(frozen=True)
class Range:
    """A tensor of indices, and the values that it may hold."""

    noun: str  # for one value
    values: Tensor
    first: int
    end: int
    of: str  # what the values index
    ignored: int | None = None

    def is_kept(self) -> bool:
        """It waits for the device that the values are on, unless they have passed before and are unchanged."""
        if not tensors.is_plain(self.values) or self.values.dtype not in _INTEGERS or not self.values.numel():
            return True
        values = self.values
        state = (tensors.version(values), values.data_ptr(), values.shape, self.first, self.end, self.ignored)
        if _passed.get(values) == state:
            return True
        low, high = torch.stack(self._counted().aminmax()).tolist()
        is_kept = bool(self.first <= low and high < self.end)
        if is_kept and not values.is_inference():  # which has no version
            _passed.put(values, state)
        return is_kept

    def complaint(self, operation: str) -> str:
        counted = self._counted().long()
        outside = (counted < self.first) | (counted >= self.end)
        position = [int(at) for at in torch.unravel_index(outside.flatten().byte().argmax(), outside.shape)]
        allowed = f"{self.first} to {self.end - 1}" + ("" if self.ignored is None else f", or {self.ignored}")
        others = int(outside.sum()) - 1
        return (
            f"{self.noun} {int(counted[tuple(position)])}{f' at position {position}' if position else ''} is out of "
            f"range in {operation}{_place()}. The allowed range for {self.of} is {allowed}."
            + (f" {others:,} more of the {counted.numel():,} values are out of range too." if others else "")
            + " cudnn_guard's check_indices raised this before the kernel ran, so the GPU is still usable."
        )

    def _counted(self) -> Tensor:
        values = self.values[tuple(slice(None if stride else 1) for stride in self.values.stride())]  # not expanded
        return values if self.ignored is None else values.masked_fill(values.long() == self.ignored, self.first)


def is_wanted(scope: Scope) -> bool:
    settings = scope.settings
    return settings.check_indices or any(rescuer.suspects_indices() for rescuer in settings.rescuers)


def complaint(name: str, call: Call) -> str | None:
    """None if all is well."""
    with torch_private.unobserved():
        operation = "indexing" if RANGES[name] is _subscripts else name.rstrip("_")
        return next((each.complaint(operation) for each in RANGES[name](call) if not each.is_kept()), None)


def _ids(table: str, call: Call, wraps: bool = False) -> Iterator[Range]:
    rows = len(call[table])
    yield Range("Id", call["indices"], -rows if wraps else 0, rows, f"a table of {rows} rows")


def _labels(call: Call, first: int = 0) -> Iterator[Range]:
    scores = call["self"]
    classes = scores.shape[min(1, scores.dim() - 1)] if scores.dim() else 1
    ignored = (
        None if "ignore_index" not in call.names else -100 if call["ignore_index"] is None else call["ignore_index"]
    )
    yield Range("Label", call["target"], first, classes, f"{classes} classes", ignored)


def _one_hot(call: Call) -> Iterator[Range]:
    if (classes := call["num_classes"] or -1) > 0:
        yield Range("Label", call["self"], 0, classes, f"{classes} classes")


def _transcripts(call: Call) -> Iterator[Range]:
    targets, classes = call["targets"], call["log_probs"].shape[-1]
    if targets.dim() == 2 or call["log_probs"].dim() == 2:  # what follows a row's length is padding
        lengths = torch.as_tensor(call["target_lengths"], device=targets.device).view(*targets.shape[:-1], 1)
        targets = targets.where(torch.arange(targets.shape[-1], device=targets.device) < lengths, 0)
    yield Range("Label", targets, 0, classes, f"{classes} classes")


def _along_dim(call: Call, wraps: bool = False) -> Iterator[Range]:
    shape, dim = call["self"].shape, call["dim"]
    if isinstance(dim, int) and -len(shape) <= dim < len(shape) and shape.numel():
        yield _dimension(call["index"], shape, dim, wraps)


def _subscripts(call: Call) -> Iterator[Range]:
    shape, dim = call["self"].shape, 0
    if not shape.numel() or any(index is not None and not index.numel() for index in call["indices"]):
        return
    for index in call["indices"]:
        is_mask = index is not None and index.dtype in _MASKS
        if index is not None and not is_mask and dim < len(shape):
            yield _dimension(index, shape, dim, wraps=True)
        dim += index.dim() if is_mask else 1


def _flat(call: Call) -> Iterator[Range]:
    count = call["self"].numel()
    yield Range("Index", call["index"], -count, count, f"a tensor of {count} elements")


def _unpooled(call: Call) -> Iterator[Range]:
    count = math.prod(call["output_size"])
    yield Range("Index", call["indices"], 0, count, f"an output of {count} places")


def _dimension(index: Tensor, shape: torch.Size, dim: int, wraps: bool) -> Range:
    return Range("Index", index, -shape[dim] if wraps else 0, shape[dim], f"dimension {dim} of {tuple(shape)}")


def _in_place_too(*names: str) -> list[str]:
    return [*names, *(f"{name}_" for name in names)]


# By the name of the ATen operation, for all its overloads.
RANGES: dict[str, Callable[[Call], Iterator[Range]]] = {
    **dict.fromkeys(("embedding", "embedding_bag"), partial(_ids, "weight")),
    "embedding_renorm_": partial(_ids, "self", wraps=True),
    **dict.fromkeys(("cross_entropy_loss", "nll_loss_nd", "nll_loss", "nll_loss2d", "multi_margin_loss"), _labels),
    "multilabel_margin_loss": partial(_labels, first=-1),
    "ctc_loss": _transcripts,
    "one_hot": _one_hot,
    **dict.fromkeys(("gather", "index_select", *_in_place_too("index_add", "index_copy", "index_reduce")), _along_dim),
    **dict.fromkeys(_in_place_too("scatter", "scatter_add", "scatter_reduce"), _along_dim),
    **dict.fromkeys(_in_place_too("index_fill"), partial(_along_dim, wraps=True)),
    **dict.fromkeys(("index", *_in_place_too("index_put")), _subscripts),
    **dict.fromkeys(("take", *_in_place_too("put")), _flat),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), _unpooled),
}


def _place() -> str:
    """The innermost module that is running, and the innermost line that is neither torch's nor ours."""
    frames = list(traceback.walk_stack(sys._getframe()))
    modules = [frame.f_locals["self"] for frame, _ in frames if frame.f_code is module_calls.MODULE_CALL_CODE]
    place = ""
    if modules:
        model, layer = unwrapped(modules[-1]), modules[0]
        name = next((name for name, module in model.named_modules() if module is layer), "")
        place = (
            f", in {type(model).__name__}.{name} ({type(layer).__name__})" if name else f", in {type(layer).__name__}"
        )
    for frame, line in frames:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "cudnn_guard"):
            return f"{place}, at {frame.f_code.co_filename}:{line}"
    return place
