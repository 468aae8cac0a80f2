"""What only the real batch can show: whether it takes the code elsewhere, and whether Python decides by its values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from cudnn_guard import torch_private
from cudnn_guard.engine.best_effort import is_from_a_handler
from cudnn_guard.engine.fault import recognise
from cudnn_guard.microbatch import batch_dims
from cudnn_guard.microbatch.across_rows import Check, only_chooses_a_kernel
from cudnn_guard.microbatch.batch_dims import Unsplittable
from cudnn_guard.microbatch.probe import Verdict
from cudnn_guard.microbatch.probe_mode import PythonReads
from cudnn_guard.microbatch.probe_run import check_graph, run_checked
from cudnn_guard.state import graphs, tensors, trees
from cudnn_guard.state.effects import check as effects
from cudnn_guard.state.errors import NewPath
from cudnn_guard.state.rollback import Rollback
from cudnn_guard.torch_private import AtenOp

_TRUSTED = {Path(torch.__file__).parent, Path(__file__).parents[1]}  # torch's backward functions, and the guard's


class Verifier:
    """The checks of one call in micro-batches."""

    def __init__(self, verdict: Verdict, rollback: Rollback) -> None:
        self._verdict, self._rollback = verdict, rollback
        self._values: list[list[object]] = []  # that Python has read, in each micro-batch
        self._sizes: set[int] = set()

    def run(self, part: Callable[[], Any], rows: int) -> Any:
        """One micro-batch. The first call is checked for side effects, and later ones must keep to its path."""
        verdict, hooks = self._verdict, torch_private.users_hook_count()
        log = _ValueLog()
        with contextlib.ExitStack() as stack:
            if verdict.reads_values:
                stack.enter_context(log.pushed())
                stack.enter_context(PythonReads(log.see_tensor))
            try:
                output = self._run_harmlessly(part, rows)
            except Exception as error:
                if not verdict.is_untried or recognise(error) or is_from_a_handler(error):
                    raise
                raise NewPath from None  # the probe will show whether the whole batch fails too
        self._values.append(log.values)
        if log.values != self._values[0]:
            raise Unsplittable("its Python code reads values that differ from micro-batch to micro-batch")
        if torch_private.users_hook_count() != hooks:
            raise Unsplittable("hooks are registered during its forward, which would see a part of the batch")
        return output

    def _run_harmlessly(self, part: Callable[[], Any], rows: int) -> Any:
        verdict, is_new = self._verdict, rows not in self._sizes
        self._sizes.add(rows)
        if not (is_new or verdict.reads_values or verdict.check is Check.ALWAYS):
            with effects.paused():  # nothing can take it another way than the one before
                return part()
        if verdict.calls and effects.can_follow() and not (verdict.is_untried and verdict.path.has_compiled_code):
            return effects.follow(verdict.path, part)
        output, path = run_checked(part, self._rollback.restored())
        if verdict.calls and not verdict.path.includes(path):
            raise NewPath
        verdict.path.add(path)
        return output

    def see_graph(self, region: graphs.Region, first_node: int) -> None:
        """Of the first micro-batch. It may differ from the probe's, as with the weights of `functional_call`."""
        check_graph(region, first_node)
        codes = () if self._verdict.saw_graph else filter(None, map(torch_private.python_backward, region.nodes))
        if any(not _TRUSTED.intersection(Path(code.co_filename).parents) for code in codes):
            raise Unsplittable("there was no room to test whether its own backward function keeps the rows apart")

    def see_output(self, output: Any) -> None:
        """Of one micro-batch."""
        for kind in {type(tensor) for tensor in trees.tensors(output)} - {Tensor, Parameter}:
            raise Unsplittable(f"it returns a {kind.__name__}, which cannot be joined")

    def conclude(self, whole: Any, count: int, prepare: Callable[[Sequence[int]], Callable[[], Any]]) -> None:
        """Compare with a second run in which every row has other neighbours: once, and then where there is doubt.

        At a size that has not been probed, one such micro-batch does, of as few rows as the verdict holds for.
        """
        verdict = self._verdict
        in_doubt = not verdict.caveats and verdict.check is Check.ALWAYS
        if count == verdict.batch and in_doubt:
            raise Unsplittable("it may decide by the whole batch, and single rows cannot be compared with others")
        in_full, others = in_doubt or not verdict.calls, min(count + 1, verdict.most(1))
        others = others if in_full else max(others, verdict.most(verdict.borrowed_for))
        if count < verdict.batch and not verdict.caveats and (in_full or verdict.is_untried):
            self._compare(whole, others, others if in_full else 1, prepare)
        verdict.calls, verdict.is_untried = verdict.calls + 1, False

    def _compare(
        self, whole: Any, count: int, runs: int, prepare: Callable[[Sequence[int]], Callable[[], Any]]
    ) -> None:
        verdict = self._verdict
        with self._rollback.revisiting():
            for rows in (list(range(first, verdict.batch, count)) for first in range(runs)):
                expected = batch_dims.select(whole, verdict.outputs, rows, verdict.batch)
                found = self.run(prepare(rows), len(rows))
                if not batch_dims.agree(expected, found, tensors.rounding(trees.tensors(expected))):
                    raise Unsplittable("a row's output depends on which rows share its micro-batch")


class _ValueLog(torch_private.DispatchMode):
    """A dispatch mode that notes the values that operations hand to Python."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[object] = []

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        name = torch_private.op_name(op)
        if name.endswith((torch_private.ITEM, "::equal", "::allclose")) and not only_chooses_a_kernel():
            self.values.append(result)
        return result

    def see_tensor(self, tensor: Tensor) -> None:
        self.values.append(tensor.tolist())
