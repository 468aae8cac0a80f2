"""Finding out by experiment, on two or three rows, whether a module can run in micro-batches, and along what."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

from cudnn_guard import torch_private
from cudnn_guard.engine.fault import drop_tensors, recognise
from cudnn_guard.engine.scope import Scope
from cudnn_guard.microbatch import batch_dims, candidates, shape_trace
from cudnn_guard.microbatch.across_rows import MixesRows, Site
from cudnn_guard.microbatch.batch_dims import SAME, SAMPLES, BatchDims, Unsplittable
from cudnn_guard.microbatch.mutated_args import MutatedArgs
from cudnn_guard.microbatch.outer_settings import OuterSettings
from cudnn_guard.microbatch.probe_run import ProbeResult, ProbeRunner
from cudnn_guard.state import ranks, tensors, trees
from cudnn_guard.state.checksums import are_finite
from cudnn_guard.state.effects import check as effects
from cudnn_guard.state.effects.path import Path
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.module_index import training_norms
from cudnn_guard.state.trees import Arguments
from cudnn_guard.torch_private import patches

BATCH_NORM = "Batch norm normalises each micro-batch by its own statistics. Its running statistics advance once."
CHANCE = "Dropout draws other masks than it would for the whole batch."

_MAX_COSTLY_GUESSES = 4
_REACH = 4


@dataclass
class SplitSpec:
    """How a module can run in micro-batches."""

    batch: int
    inputs: BatchDims
    outputs: BatchDims
    mutated: MutatedArgs
    smallest: int = 1  # rows
    caveats: list[str] = field(default_factory=list)  # how the output would differ, whichever modules are split
    is_in_doubt: bool = False  # then each call is compared with one in which its rows have other neighbours
    saw_graph: bool = False  # the probe may have had no room for one
    reads_values: bool = False  # in Python, which must then find the same in each micro-batch
    draws: bool = False  # from the global generators
    is_compiled: bool = False
    counters: frozenset[str] = frozenset()  # the attributes that each call changes
    path: Path = field(default_factory=Path, compare=False)  # that its checked calls have taken
    settings: OuterSettings | None = field(default=None, compare=False)  # as those calls have read them
    calls: int = field(default=0, compare=False)  # that have passed their checks
    reach: int = field(default=1, compare=False)  # so many times the batch would run the same code
    batches: set[int] = field(default_factory=set, compare=False)  # the other sizes of batch that are known to
    borrowed_for: int = field(default=0, compare=False)  # rows or more, if it comes from a call of another size
    is_untried: bool = field(default=False, compare=False)  # at this size

    def most(self, min_batch: int) -> int:
        return self.batch // max(self.smallest, min_batch)


class _WrongGuess(Exception):
    """Raised where the batch does not lie as guessed, or the rows are mixed."""


def probe(module: Module, arguments: Arguments, scope: Scope) -> SplitSpec | str:
    """The spec, or why the module must run whole. `NotApplicable` rules out its children too."""
    norms = training_norms(module)
    if ranks.has_peers() and any(isinstance(norm, torch.nn.SyncBatchNorm) for norm in norms):
        raise NotApplicable(
            "SyncBatchNorm holds collectives, so the model cannot run in micro-batches on one rank alone"
        )
    if any(isinstance(value, PackedSequence) for value in (*arguments[0], *arguments[1].values())):
        return "it takes a packed sequence"
    layers = (None, *module.modules())
    if any(torch_private.hooks(layer, forward=False) for layer in layers):
        return "it has backward hooks, which would see a part of the batch"
    try:
        with _conditions(scope):
            spec = _search(module, arguments)
            whole, larger = other_paths(module, arguments, spec, scope, _REACH * spec.batch)
            if whole:
                return "it runs other code for the whole batch than for a few rows"
            spec.reach = 1 if larger else _REACH
    except Unsplittable as reason:
        return str(reason)
    except torch.cuda.OutOfMemoryError as error:
        drop_tensors(error)
        return "there is no room to test whether its rows stay apart"
    if norms:
        spec.smallest = 2
        spec.caveats.insert(0, BATCH_NORM)
    return spec


def other_paths(module: Module, arguments: Arguments, spec: SplitSpec, scope: Scope, *more: int) -> list[bool]:
    """For the whole batch, and for more numbers of rows: whether they run other code than two rows do."""
    with _conditions(scope):
        few, *others = shape_trace.trace(module, arguments, spec.inputs, spec.batch, (2, spec.batch, *more))
    return [shape_trace.takes_another_path(few, each) for each in others]


@contextlib.contextmanager
def _conditions(scope: Scope) -> Iterator[None]:
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with scope.changed(dry_run=True), patches.eager_stance(), effects.paused():
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def _search(module: Module, arguments: Arguments) -> SplitSpec:
    runner, reason, too_large, mixed = ProbeRunner(module), None, 0, 0
    for batch, inputs in candidates.candidates(arguments):
        rows = candidates.probe_rows(arguments, inputs, batch)
        # The graph of three rows may be too much already.
        for graph, count in dict.fromkeys((torch.is_grad_enabled() and g, n) for g, n in ((1, 3), (0, 3), (0, 2))):
            try:
                return _Experiment(runner, arguments, batch, inputs, bool(graph)).conduct(rows[:count])
            except (_WrongGuess, MixesRows) as wrong:
                reason, mixed = reason or str(wrong), mixed + isinstance(wrong, MixesRows)
                break
            except Unsplittable:
                raise
            except Exception as error:
                kind = recognise(error)
                drop_tensors(error)
                if kind is None:
                    reason = reason or f"it fails on a part of the batch, with {type(error).__name__}"
                    break
        else:
            if _Experiment(runner, arguments, batch, inputs, graph=False).has_room_for(rows[0]) and (
                spec := _cropped(runner, arguments, batch, inputs, rows) or _by_shapes(module, arguments, batch, inputs)
            ):
                return spec
            too_large += 1  # or the guess has left the real batch whole
        if too_large + mixed == _MAX_COSTLY_GUESSES:
            break
    if too_large:
        raise Unsplittable("it fails even on two rows, and its shapes alone do not show that the rows stay apart")
    raise Unsplittable(reason or "none of its arguments has a batch of more than one row")


def _cropped(
    runner: ProbeRunner, arguments: Arguments, batch: int, inputs: BatchDims, rows: list[int]
) -> SplitSpec | None:
    """For a module that has room for one row only, but takes shorter sequences or smaller images."""
    try:
        return _Experiment(runner, candidates.cropped(arguments, inputs), batch, inputs, graph=False).conduct(rows)
    except (_WrongGuess, MixesRows) as wrong:
        raise Unsplittable(str(wrong)) from None
    except Unsplittable:
        raise
    except Exception as error:
        drop_tensors(error)
        return None


def _by_shapes(module: Module, arguments: Arguments, batch: int, inputs: BatchDims) -> SplitSpec | None:
    """For one that has room for one row only, of a fixed size."""
    one, two, three = shape_trace.trace(module, arguments, inputs, batch, (1, 2, 3))
    if not shape_trace.keeps_rows_apart(two, three) or one.output is None or shape_trace.takes_another_path(one, two):
        return None
    with contextlib.suppress(_WrongGuess, Unsplittable, RuntimeError):
        if (outputs := _infer(two.output, one.output, 2)) is not None:
            return SplitSpec(batch, inputs, outputs, two.mutated, is_compiled=torch_private.compiled_frames() > 0)
    return None


@dataclass
class _Experiment:
    """The test of one guess at where the batch lies."""

    runner: ProbeRunner
    arguments: Arguments
    batch: int
    inputs: BatchDims
    graph: bool

    def conduct(self, rows: list[int]) -> SplitSpec:
        count = len(rows)
        alone, single = self._run([rows[1]] * count), self._single(rows[1])
        reference = single or self._run([rows[1]] * 2)
        together, fewer = self._run(rows, alone.across.sites_that_differ(reference.across)), self._run(rows[1:])
        outputs = _infer(together.output, fewer.output, count)
        if outputs is None:
            raise _WrongGuess("no output has a batch dimension")
        spec = SplitSpec(self.batch, self.inputs, outputs, together.mutated)
        spec.is_in_doubt, spec.saw_graph = together.across.is_in_doubt, self.graph
        spec.is_compiled = self.runner.is_compiled
        spec.counters = frozenset(name.strip("`") for name, kept in together.state.items() if _are_numbers(kept))
        for name, kept in together.state.items():
            if not all(batch_dims.agree(kept, other.state.get(name), SAME) for other in (alone, fewer)):
                raise Unsplittable(f"it keeps something of the batch in {name}")
        if alone.across.items != reference.across.items:
            raise MixesRows("its Python code reads the values of each row, or selects by them")
        # The same shapes take the same kernels, so a row must come out the same whatever its neighbours are.
        middle = batch_dims.select(together.output, outputs, range(1, 2), count)
        if not batch_dims.agree(middle, batch_dims.select(alone.output, outputs, range(1, 2), count), SAME):
            raise _WrongGuess("a row's output depends on the other rows")
        rounding = tensors.rounding(trees.tensors((self.arguments, together.output)))
        if not batch_dims.agree(
            batch_dims.select(together.output, outputs, range(1, count), count), fewer.output, rounding
        ):
            raise _WrongGuess("a row's output depends on the size of the batch or on its place in it")
        if are_finite(trees.tensors(together.output)) and self._catches_nan(rows, outputs):
            raise _WrongGuess("a row's output depends on the other rows")
        if together.gradients and not _add_up(together, fewer, self._run(rows[:1]), rounding):
            raise Unsplittable("its backward pass mixes the rows' gradients")
        if torch.is_grad_enabled() and not self.graph and not replace(self, graph=True).has_room_for(rows[0]):
            raise NotApplicable("even a single row does not fit, with what it keeps for backward")
        spec.smallest = 1 if single and batch_dims.agree(middle, single.output, rounding) else 2
        spec.caveats += [CHANCE] if together.saw_chance else []
        spec.draws = together.saw_chance or together.draws_in_python
        spec.reads_values = together.across.items > 0
        if _has_samples(self.inputs) or together.draws_in_python:  # the next draw may mix the rows, as mixup's does
            spec.is_in_doubt = True
        return spec

    def has_room_for(self, row: int) -> bool:
        try:
            self._run([row])
        except Exception as error:
            drop_tensors(error)
            return recognise(error) is None
        return True

    def _select(self, rows: Sequence[int]) -> Arguments:
        selected: Arguments = batch_dims.select(self.arguments, self.inputs, rows, self.batch)
        return selected

    def _run(self, rows: Sequence[int], sites: frozenset[Site] = frozenset()) -> ProbeResult:
        arguments = self._select(rows)
        with torch.set_grad_enabled(self.graph):
            return self.runner.run(arguments, sites)

    def _single(self, row: int) -> ProbeResult | None:
        """`squeeze()` and the like treat a batch of one differently."""
        try:
            return self._run([row])
        except Unsplittable:
            raise
        except Exception:
            return None

    def _catches_nan(self, rows: list[int], outputs: BatchDims) -> bool:
        """Mixing that is multiplied by zero today shows in nothing else. All rows but the last become NaN."""
        last = len(rows) - 1
        arguments = trees.copy_tree(self._select(rows), lambda tensor: tensor.detach().clone())
        poisoned = False
        for tensor, span in zip(trees.tensors(arguments), batch_dims.spans(arguments, self.inputs), strict=True):
            for row in (range(row, row + 1) for row in range(last)):
                if tensor.is_floating_point() and span != batch_dims.Span() and span.is_in(row):
                    span.of(tensor, row, len(rows)).fill_(math.nan)
                    poisoned = True
        try:
            with torch.no_grad():
                output = poisoned and self.runner.run(arguments, poisoned=True).output
            return poisoned and not are_finite(
                trees.tensors(batch_dims.select(output, outputs, range(last, len(rows)), len(rows)))
            )
        except Exception:  # the model rejects NaN, which says nothing
            return False


def _add_up(together: ProbeResult, fewer: ProbeResult, first: ProbeResult, rounding: float) -> bool:
    if not (together.gradients and fewer.gradients and first.gradients):
        return False
    sums = (fewer.gradients.get(key, 0) + first.gradients.get(key, 0) for key in together.gradients)
    errors = [(grad - total).float().norm() for grad, total in zip(together.gradients.values(), sums, strict=True)]
    return not sum(errors) > rounding * sum(grad.float().norm() for grad in together.gradients.values())


def _are_numbers(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, (int, float)) for value in values)


def _has_samples(dims: BatchDims) -> bool:
    return any(map(_has_samples, dims.values())) if isinstance(dims, dict) else dims == SAMPLES


def _infer(more: Any, fewer: Any, count: int) -> BatchDims | None:
    """The batch dimensions, from the outputs for `count` rows and for one less. None where both are the same."""
    if isinstance(more, Tensor) and isinstance(fewer, Tensor):
        dims = [dim for dim, (a, b) in enumerate(zip(more.shape, fewer.shape, strict=False)) if a != b]
        if more.shape == fewer.shape and tensors.close(more, fewer, SAME):
            return None
        if not more.dim():
            raise Unsplittable("it returns a value that is reduced over the batch, such as a loss")
        if len(dims) == 1 and more.dim() == fewer.dim() and more.layout == torch.strided:
            each, rest = divmod(more.shape[dims[0]], count)
            if not rest and fewer.shape[dims[0]] == each * (count - 1):
                return dims[0]
        raise _WrongGuess("an output does not have the batch in one dimension")
    if type(more) in (list, tuple) and type(fewer) is type(more) and (len(more), len(fewer)) == (count, count - 1):
        return SAMPLES
    children, others = trees.branches(more), trees.branches(fewer)
    if children is None or others is None or list(children) != list(others):
        if batch_dims.agree(more, fewer, SAME):
            return None
        raise _WrongGuess(f"an output of type {type(more).__name__} cannot be joined")
    found = {
        key: found_dims
        for key, child in children.items()
        if (found_dims := _infer(child, others[key], count)) is not None
    }
    return found or None
