"""Finding out by experiment, on two or three rows, whether a module can run in slices, and along what."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils.rnn import PackedSequence

from cudnn_guard.recovery import finite, ranks, trees
from cudnn_guard.recovery.fault import Refusal, drop_tensors, recognise
from cudnn_guard.recovery.model_call import Arguments
from cudnn_guard.recovery.scope import Scope, inside_model
from cudnn_guard.slicing import candidates, cuts, laboratory
from cudnn_guard.slicing.cuts import SAME, SAMPLES, Cuts
from cudnn_guard.slicing.laboratory import Unsliceable
from cudnn_guard.slicing.trial import Result, Trials

BATCH_NORM = "Batch norm normalises each slice by that slice's own statistics. Its running statistics advance once."
CHANCE = "Dropout and other random layers draw other numbers than they would for the whole batch."
COUNTERS = "The output depends on a plain attribute that the failed attempt had already advanced."

_MAX_TOO_LARGE = 4


@dataclass
class Layout:
    batch: int
    inputs: Cuts
    outputs: Cuts
    smallest: int = 1  # rows
    caveats: list[str] = field(default_factory=list)

    def most_slices(self, min_batch: int) -> int:
        return self.batch // max(self.smallest, min_batch)


class _WrongGuess(Exception):
    pass


def probe(module: Module, run: Callable[..., Any], arguments: Arguments, scope: Scope) -> Layout | str:
    """The module's layout, or why it has none. A `Refusal` rules out its children too."""
    norms = laboratory.training_norms(module)
    if ranks.has_peers() and any(isinstance(norm, torch.nn.SyncBatchNorm) for norm in norms):
        raise Refusal("SyncBatchNorm holds collectives, so the model cannot run in slices on one rank alone")
    if any(isinstance(value, PackedSequence) for value in (*arguments[0], *arguments[1].values())):
        return "it takes a packed sequence"
    try:
        with scope.experiment(), inside_model(quiet=True), laboratory.prepared(module):
            layout = _search(Trials(module, run), arguments)
    except Unsliceable as reason:
        return str(reason)
    if norms:
        layout.smallest = 2
        layout.caveats.insert(0, BATCH_NORM)
    return layout


def _search(trials: Trials, arguments: Arguments) -> Layout:
    reason, too_large = None, 0
    for batch, inputs in candidates.candidates(arguments):
        rows = candidates.probe_rows(arguments, inputs, batch)
        # The graph of three rows may be too much already.
        for graph, count in dict.fromkeys((torch.is_grad_enabled() and g, n) for g, n in ((1, 3), (0, 3), (0, 2))):
            try:
                return _Experiment(trials, arguments, batch, inputs, bool(graph)).conduct(rows[:count])
            except _WrongGuess as wrong:
                reason = reason or str(wrong)
                break
            except Unsliceable:
                raise
            except Exception as error:
                kind = recognise(error)
                drop_tensors(error)
                if kind is None:
                    reason = reason or f"it fails on a part of the batch, with {type(error).__name__}"
                    break
        else:
            too_large += 1  # or the guess has left the real batch whole
            if too_large == _MAX_TOO_LARGE:
                break
    if too_large:
        raise Unsliceable("it fails even on two rows, so its slices cannot be checked")
    raise Unsliceable(reason or "none of its arguments has a batch of more than one row")


@dataclass
class _Experiment:
    trials: Trials
    arguments: Arguments
    batch: int
    inputs: Cuts
    graph: bool

    def conduct(self, rows: list[int]) -> Layout:
        count = len(rows)
        self.trials.laboratory.saw_chance = False
        together, fewer = self._run(rows), self._run(rows[1:])
        outputs = _infer(together.output, fewer.output, count)
        if outputs is None:
            raise _WrongGuess("no output has a batch dimension")
        # The same shapes take the same kernels, so a row must come out the same whatever its neighbours are.
        alone = self._run([rows[1]] * count)
        for place, kept in together.state.items():
            if not all(cuts.agree(kept, other.state.get(place), SAME) for other in (alone, fewer)):
                raise Unsliceable(f"it keeps something of the batch in {place}")
        middle = cuts.select(together.output, outputs, range(1, 2), count)
        if not cuts.agree(middle, cuts.select(alone.output, outputs, range(1, 2), count), SAME):
            raise _WrongGuess("a row's output depends on the other rows")
        rounding = trees.rounding(trees.tensors((self.arguments, together.output)))
        if not cuts.agree(cuts.select(together.output, outputs, range(1, count), count), fewer.output, rounding):
            raise _WrongGuess("a row's output depends on the size of the batch or on its place in it")
        if finite.all_finite(middle) and self._catches_nan(rows, outputs):
            raise _WrongGuess("a row's output depends on the other rows")
        if together.gradients and not self._add_up(together, fewer, self._single(rows[0]), rounding):
            raise Unsliceable("its backward pass mixes the rows' gradients")
        single = self._single(rows[1])
        layout = Layout(
            self.batch, self.inputs, outputs, 1 if single and cuts.agree(middle, single.output, rounding) else 2
        )
        if self.trials.laboratory.saw_chance:
            layout.caveats.append(CHANCE)
        if self.trials.counted and not cuts.agree(together.output, self._run(rows, twice=True).output, SAME):
            layout.caveats.append(COUNTERS)
        return layout

    def _select(self, rows: Sequence[int]) -> Arguments:
        selected: Arguments = cuts.select(self.arguments, self.inputs, rows, self.batch)
        return selected

    def _run(self, rows: Sequence[int], twice: bool = False) -> Result:
        arguments = self._select(rows)
        with torch.set_grad_enabled(self.graph):
            return self.trials.run(arguments, twice)

    def _single(self, row: int) -> Result | None:
        """`squeeze()` and the like treat a batch of one differently."""
        try:
            return self.trials.run(self._select([row]))
        except Unsliceable:
            raise
        except Exception:
            return None

    def _add_up(self, together: Result, fewer: Result, first: Result | None, rounding: float) -> bool:
        if not (together.gradients and fewer.gradients and first and first.gradients):
            return True
        sums = (fewer.gradients.get(key, 0) + first.gradients.get(key, 0) for key in together.gradients)
        errors = [(grad - total).float().norm() for grad, total in zip(together.gradients.values(), sums, strict=True)]
        return not sum(errors) > rounding * sum(grad.float().norm() for grad in together.gradients.values())

    def _catches_nan(self, rows: list[int], outputs: Cuts) -> bool:
        """Mixing that is multiplied by zero today shows in nothing else."""
        arguments = trees.copy_tree(self._select(rows), lambda tensor: tensor.detach().clone())
        poisoned = False
        for tensor, span in zip(trees.tensors(arguments), cuts.spans(arguments, self.inputs), strict=True):
            for row in (range(row, row + 1) for row in range(len(rows)) if row != 1):
                if tensor.is_floating_point() and span != cuts.Span() and span.is_in(row):
                    span.of(tensor, row, len(rows)).fill_(math.nan)
                    poisoned = True
        self.trials.laboratory.poisoned = True
        try:
            with torch.no_grad():
                output = poisoned and self.trials.run(arguments).output
            return poisoned and not finite.all_finite(cuts.select(output, outputs, range(1, 2), len(rows)))
        except Exception:  # the model rejects NaN, which says nothing
            return False
        finally:
            self.trials.laboratory.poisoned = False


def _infer(more: Any, fewer: Any, count: int) -> Cuts | None:
    """The cuts of an output, from those for `count` rows and for one row less. None where it is the same for both."""
    if isinstance(more, Tensor) and isinstance(fewer, Tensor):
        dims = [dim for dim, (a, b) in enumerate(zip(more.shape, fewer.shape, strict=False)) if a != b]
        if more.shape == fewer.shape and trees.close(more, fewer, SAME):
            return None
        if not more.dim():
            raise Unsliceable("it returns a value that is reduced over the batch, such as a loss")
        if len(dims) == 1 and more.dim() == fewer.dim() and more.layout == torch.strided:
            each, rest = divmod(more.shape[dims[0]], count)
            if not rest and fewer.shape[dims[0]] == each * (count - 1):
                return dims[0]
        raise _WrongGuess("an output does not have the batch in one dimension")
    if type(more) in (list, tuple) and type(fewer) is type(more) and (len(more), len(fewer)) == (count, count - 1):
        return SAMPLES
    children, others = trees.branches(more), trees.branches(fewer)
    if children is None or others is None or list(children) != list(others):
        if cuts.agree(more, fewer, SAME):
            return None
        raise _WrongGuess(f"an output of type {type(more).__name__} cannot be joined")
    found = {key: cut for key, child in children.items() if (cut := _infer(child, others[key], count)) is not None}
    return found or None
