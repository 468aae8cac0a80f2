"""Finding the operations that run across the rows of a batch, and following their results.

A few rows cannot show a capacity that they do not reach, or a branch that they do not take. But they do show the
reduction that the model consults: it is one whose extent differs between two numbers of rows.
"""

from __future__ import annotations

import enum
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.engine import tracebacks
from cudnn_guard.microbatch.batch_dims import Unsplittable
from cudnn_guard.state import tensors, trees
from cudnn_guard.torch_private import AtenOp

Site = tuple[object, ...]  # an operation, and the instruction of the model's that calls it


class MixesRows(Unsplittable):
    """Raised where an operation across the rows matters, or else where the rows are no batch, but a sequence."""


class Reduced(enum.IntEnum):
    """What a tensor that was reduced over the batch holds."""

    COUNT = 1  # of the rows that have some property, or a row's rank: harmless for routing, but not against a limit
    EXTREME = 2  # that of the whole batch is that of one of its parts
    STATISTIC = 3


_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "dot")
_SCATTERED_SUMS = ("index_add", "scatter_add", "scatter_reduce")
_REDUCTIONS = {
    **dict.fromkeys(("cumsum", "bincount", "histc", "count_nonzero", "arange", "sort"), Reduced.COUNT),
    **dict.fromkeys(("max", "min", "amax", "amin", "aminmax", "any", "all", "equal", "allclose"), Reduced.EXTREME),
    **dict.fromkeys(
        (
            *("sum", "nansum", "mean", "prod", "var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm"),
            *("median", "nanmedian", "mode", "kthvalue", "topk", "argmax", "argmin", "logsumexp", "logcumsumexp"),
            *("cummax", "cummin", "cumprod", "_softmax", "_log_softmax"),
            *_PRODUCTS,
            *_SCATTERED_SUMS,
        ),
        Reduced.STATISTIC,
    ),
}
_ALONG_A_DIM = ("index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy")
_SHIFTS = ("roll", "flip")
_LIMITS = ("lt", "le", "gt", "ge", "clamp", "clamp_max", "minimum")
_SELECTIONS = ("nonzero", "masked_select", "unique", "_unique")  # their results' shapes depend on values
# They look at a mask to find a faster kernel, with the same result.
_MASK_HELPERS = (
    *("transformers.masking_utils", "transformers.modeling_attn_mask_utils"),
    *("transformers.modeling_flash_attention_utils", "transformers.modeling_utils"),
)
_READS_STATISTIC = "its Python code reads a sum or another statistic of the whole batch"
_TORCH = torch.__path__[0]


class AcrossRows:
    """The reductions of one run. `sites` are those that earlier runs have shown to be across the rows."""

    def __init__(self, sites: frozenset[Site] = frozenset()) -> None:
        self.extents: defaultdict[Site, set[float]] = defaultdict(set)
        self.items = 0  # values that Python has read, or that have decided a shape
        self.is_in_doubt = False  # whether each call must be compared with one in which its rows have other neighbours
        self._sites = sites
        self._reduced: dict[int, Reduced] = {}  # by storage
        self._given: set[int] = set()  # the storages of the arguments, and of what is made of their values alone

    def see_inputs(self, inputs: list[Tensor]) -> None:
        self._given = tensors.storages(inputs)

    def sites_that_differ(self, other: AcrossRows) -> frozenset[Site]:
        return frozenset(site for site, extents in self.extents.items() if other.extents.get(site, extents) != extents)

    def reaches(self, output: Any) -> bool:
        return any(self._kind(tensor) > Reduced.COUNT for tensor in trees.tensors(output))

    def see(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = torch_private.op_name(op).partition("::")[2].removesuffix("_")
        selects = name.startswith(_SELECTIONS) or (name == "index" and _has_mask(args[1]))
        if selects or name in (torch_private.ITEM, "equal", "allclose"):
            if only_chooses_a_kernel():
                return
            self.items += args[0].numel() if selects else 1
        if name == torch_private.PACK_SEQUENCE:  # which trims to the longest row
            self.is_in_doubt = True
        self._see_indices(op, name, args, result)
        kind = self._inherited(op, name, args, kwargs) if self._reduced else 0
        if (extent := _extent(op, name, args, kwargs, result)) is not None:
            width = args[-1].shape[-1] if name in _PRODUCTS else None  # tells the layers of a `Sequential` apart
            self.extents[site := (op, width, *caller())].add(extent)
            if site in self._sites:
                if name == "slice":
                    raise MixesRows("it cuts the rows off at a limit, such as a capacity")
                if name in _SHIFTS:
                    raise MixesRows("it moves values from row to row")
                counts = name in ("sum", *_SCATTERED_SUMS) and not args[0].is_floating_point()
                own, result = Reduced.COUNT if counts else _REDUCTIONS[name], result[1] if name == "sort" else result
                kind = max(kind, own)
                self.is_in_doubt |= own is Reduced.STATISTIC
        for key in tensors.storages(trees.tensors(result)) if kind or self._reduced else ():
            if kind:
                self._reduced[key] = Reduced(kind)
            elif key not in tensors.storages(trees.tensors(args)):
                self._reduced.pop(key, None)

    def see_tensor(self, tensor: Tensor) -> None:
        """Note that all of a tensor's values go to Python."""
        if self._kind(tensor) in (Reduced.COUNT, Reduced.STATISTIC):
            raise MixesRows(_READS_STATISTIC)
        self.items += tensor.numel()

    def _see_indices(self, op: AtenOp, name: str, args: tuple[Any, ...], result: Any) -> None:
        """An index among the arguments counts the rows of the whole batch, whatever it holds in this call."""
        for number, (index, size) in enumerate(lookups(name, args)):
            self.extents[site := (op, number, *caller())].add(size)
            if site in self._sites and self._is_given(index):
                raise MixesRows("it picks rows by an index that it is given")
        operands = [each for each in trees.tensors(args) if each.dim() and each.dtype != torch.bool]
        finds_places = name in _REDUCTIONS or name.startswith((*_SELECTIONS, "repeat_interleave", "searchsorted"))
        if operands and not finds_places and all(map(self._is_given, operands)):
            self._given |= tensors.storages(trees.tensors(result))
        else:
            self._given -= tensors.storages(trees.tensors(result))

    def _is_given(self, tensor: Tensor) -> bool:
        return not self._given.isdisjoint(tensors.storages([tensor]))

    def _inherited(self, op: AtenOp, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        kinds = [self._kind(tensor) for tensor in trees.tensors((args, kwargs))]
        kind = max(kinds, default=0)
        if name == torch_private.ITEM and kind in (Reduced.COUNT, Reduced.STATISTIC):
            raise MixesRows(_READS_STATISTIC)
        if kinds.count(Reduced.EXTREME) > 1:  # `max - min` of the whole batch may be that of none of its parts
            return Reduced.STATISTIC
        if kind != Reduced.COUNT:
            return kind
        if name in ("eq", "ne") and args[0].numel() == 1:  # `mask.sum() == mask.numel()` is a way to say `all`
            return Reduced.EXTREME
        if name in _LIMITS and any(
            not isinstance(limit, (int, float)) or limit for limit in args[1:] if limit is not None
        ):
            raise MixesRows("it holds a count over the batch against a limit, such as a capacity")
        # As an index or an offset, a count only routes the rows.
        return 0 if name in _LIMITS or not (kinds[0] or torch.Tag.pointwise in op.tags) else kind

    def _kind(self, tensor: Tensor) -> int:
        return self._reduced.get(torch_private.storage_id(tensor), 0) if tensors.is_plain(tensor) else 0


def caller() -> tuple[object, int]:
    """The instruction outside torch and the guard that has led here."""
    frame = _calling_frame()
    return (None, 0) if frame is None else (frame.f_code, frame.f_lasti)


def only_chooses_a_kernel() -> bool:
    """Whether the code that reads a value here is known to give the same result whatever it finds."""
    frame = _calling_frame()
    return frame is not None and frame.f_globals.get("__name__") in _MASK_HELPERS


def _calling_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and (tracebacks.is_ours(frame) or frame.f_code.co_filename.startswith(_TORCH)):
        frame = frame.f_back
    return frame


def lookups(name: str, args: tuple[Any, ...]) -> Iterator[tuple[Tensor, int]]:
    """Each index tensor of a call, with the size that it indexes."""
    name = name.rstrip("_")
    if name in _ALONG_A_DIM and args[0].dim():
        yield args[2], args[0].shape[args[1]]
    elif name == "embedding":
        yield args[1], len(args[0])
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        yield args[1][args[1] != args[4]], args[0].shape[min(1, args[0].dim() - 1)]
    elif name in ("index", "index_put"):
        dim = 0
        for index in args[1]:
            if index is not None and index.dtype not in (torch.bool, torch.uint8):
                yield index, args[0].shape[dim]
            dim += index.dim() if index is not None and index.dtype in (torch.bool, torch.uint8) else 1


def _has_mask(indices: list[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def _extent(op: AtenOp, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> float | None:
    """How many elements a reduction combines; or how many there are for a slice whose bound lies beyond them."""
    if name == "arange":
        return len(result)
    if (
        name not in (*_REDUCTIONS, *_SHIFTS, "slice")
        or not args
        or not isinstance(args[0], Tensor)
        or args[0].is_nested
    ):
        return None
    if name in _PRODUCTS:
        return int(args[-2].shape[-1])
    if name in _SCATTERED_SUMS:
        return float(args[3].numel() / max(1, args[0].numel()))
    named, shape = torch_private.by_name(op, args, kwargs), args[0].shape or (1,)
    if name == "slice":
        size = shape[named.get("dim", 0)]
        return size if any(size < abs(named.get(bound) or 0) < 2**31 for bound in ("start", "end")) else None
    dim = named.get("dim", -1 if name in ("topk", "kthvalue", "mode", "sort") else named.get("dims"))
    return int(math.prod(shape[each] for each in ([dim] if isinstance(dim, int) else dim or range(len(shape)))))
