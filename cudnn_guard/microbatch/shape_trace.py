"""Running a module on meta tensors, which need no memory: the only way to see it work on a batch that does not fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.engine.fault import drop_tensors
from cudnn_guard.microbatch import batch_dims
from cudnn_guard.microbatch.across_rows import Site, caller
from cudnn_guard.microbatch.batch_dims import BatchDims
from cudnn_guard.microbatch.probe_run import HasSideEffect, ProbeRunner
from cudnn_guard.state import tensors, trees
from cudnn_guard.state.trees import Arguments
from cudnn_guard.torch_private import AtenOp

_COPIES = ("aten::clone", "aten::_to_copy", "aten::copy_", "aten::_unsafe_view", "aten::cat", "aten::stack")
_ANY_LAYOUT = (*_COPIES, "aten::native_layer_norm", "aten::mm", "aten::bmm", "aten::addmm")
_CONSTANTS = ("empty", "zeros", "ones", "full", "expand", "repeat")  # what may make rows out of no rows
_INDEXING = ("index", "take", "put", "as_strided", "scatter", "batch_norm_legit_functional")


@dataclass
class _Event:
    """One operation of a trace."""

    op: AtenOp
    site: Site
    named: dict[str, Any]
    outputs: list[Tensor]


class ShapeTrace(torch_private.DispatchMode):
    """The operations of one such run. `output` is None if it has failed or changed its arguments."""

    def __init__(self, runner: ProbeRunner, arguments: Arguments) -> None:
        super().__init__()
        self.events: list[_Event] = []
        self.output: Any = None
        self.reads_values = False
        try:
            output = self._run(runner, arguments)
            state, self.has_drawn = runner.state(), runner.has_drawn()
            if state:  # a cache has been filled, which is no part of the usual path
                self.events.clear()
                self._run(runner, arguments)
            self.output, self.state = output, state
        except HasSideEffect:
            raise
        except Exception as error:
            drop_tensors(error)
        finally:
            runner.restore()

    def _run(self, runner: ProbeRunner, arguments: Arguments) -> Any:
        with torch.inference_mode(False):  # so that the copies count changes in place
            arguments = trees.copy_tree(arguments, _meta)
        with torch.no_grad(), self.pushed():
            output, self.mutated = runner.call(arguments)
        return output

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch_private.op_name(op).endswith(torch_private.ITEM) and args[0].is_meta:
            self.reads_values = True
            return 0
        given = trees.tensors((args, kwargs))
        if any(not t.is_meta for t in torch_private.written_tensors(op, args, kwargs)) or any(t.is_meta for t in given):
            args, kwargs = trees.map_tensors(_meta, (args, kwargs))
        if "device" in kwargs:
            kwargs = {**kwargs, "device": torch.device("meta")}
        if (result := _with_every_element(op, args)) is None:
            result = op(*args, **kwargs)
        else:
            self.reads_values = True
        scales = len(given) == 1 and torch.Tag.pointwise in op.tags and given[0].is_floating_point()
        factor = next((each for each in args[:2] if scales and not isinstance(each, Tensor)), 0)
        self.events.append(
            _Event(op, (op, *caller(), factor), torch_private.by_name(op, args, kwargs), trees.tensors(result))
        )
        return result

    def path(self) -> set[Site]:
        return {e.site for e in self.events if not e.op.is_view and torch_private.op_name(e.op) not in _COPIES}


def trace(module: Module, arguments: Arguments, dims: BatchDims, batch: int, sizes: Sequence[int]) -> list[ShapeTrace]:
    """One for each number of rows."""
    runner, shapes = ProbeRunner(module, meta=True), trees.copy_tree(arguments, _meta)
    parts = (
        batch_dims.select(shapes, dims, [row % batch for row in range(size)] if size > batch else range(size), batch)
        for size in sizes
    )
    return [ShapeTrace(runner, part) for part in parts]


def takes_another_path(few: ShapeTrace, whole: ShapeTrace) -> bool:
    """Whether the whole batch is known to run other code than a few rows do, as after `if len(x) > 64`."""
    complete = whole.output is not None
    return few.output is not None and bool(whole.path() - few.path() or (complete and few.path() - whole.path()))


def keeps_rows_apart(few: ShapeTrace, more: ShapeTrace) -> bool:
    """A proof from shapes alone: no tensor has the batch in two dimensions, and no operation works along it."""
    if (
        few.output is None
        or more.output is None
        or few.reads_values
        or few.state
        or few.has_drawn
        or len(few.events) != len(more.events)
    ):
        return False
    return all(_keeps_rows_apart(*pair) for pair in zip(few.events, more.events, strict=True))


def _keeps_rows_apart(few: _Event, more: _Event) -> bool:
    namespace, _, name = torch_private.op_name(few.op).partition("::")
    inputs = _batched(trees.tensors(few.named), trees.tensors(more.named))
    outputs = _batched(few.outputs, more.outputs)
    if few.site != more.site or namespace != "aten" or any(len(dims) > 1 for _, dims in (*inputs, *outputs)):
        return False
    if torch.Tag.nondeterministic_seeded in few.op.tags and few.named.get("dropout_p", 1):
        return False
    if any(word in name for word in _CONSTANTS[:4]):  # it takes the input for its type alone
        return True
    if not inputs:
        return not outputs or any(word in name for word in _CONSTANTS)
    if not outputs or any(word in name for word in _INDEXING):
        return False
    if name in ("permute", "transpose", "squeeze", "unsqueeze", "stack"):
        return True
    ndim, (batch_dim,) = inputs[0]
    if name == "slice" and few.named["self"].shape == few.outputs[0].shape:
        return True
    if names := {"dim", "dims"} & set(torch_private.argument_names(few.op)):
        dims = few.named.get(names.pop(), 0)
        return all(dim % ndim != batch_dim for dim in ([dims] if isinstance(dims, int) else dims or [batch_dim]))
    # Convolutions, pools and attention work along the later dimensions without naming them.
    return batch_dim == 0 or few.op.is_view or torch.Tag.pointwise in few.op.tags or f"aten::{name}" in _ANY_LAYOUT


def _batched(few: list[Tensor], more: list[Tensor]) -> list[tuple[int, list[int]]]:
    """The `ndim` of each tensor that grows with the batch, and the dimensions that do."""
    pairs = [(a.shape, b.shape) for a, b in zip(few, more, strict=False) if a.shape != b.shape]
    return [
        (len(a), [dim for dim in range(max(len(a), len(b))) if a[dim : dim + 1] != b[dim : dim + 1]]) for a, b in pairs
    ]


def _with_every_element(op: AtenOp, args: tuple[Any, ...]) -> Tensor | None:
    """The result of a selection by a mask, had the mask been true everywhere. None for any other operation."""
    name = torch_private.op_name(op)
    if name == "aten::nonzero":
        return torch.empty(args[0].numel(), args[0].dim(), dtype=torch.long, device="meta")
    if name == "aten::index" and len(args[1]) == 1 and args[1][0].dtype == torch.bool:
        return _meta(args[0].flatten(0, args[1][0].dim() - 1))
    return _meta(args[0].flatten()) if name == "aten::masked_select" else None


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta", requires_grad=False) if tensors.is_plain(tensor) else tensor
