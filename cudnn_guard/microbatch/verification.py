"""What only the real batch can show: whether it takes the code elsewhere, and whether Python decides by its values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from cudnn_guard import torch_private
from cudnn_guard.engine.best_effort import is_from_a_handler
from cudnn_guard.engine.fault import recognise
from cudnn_guard.microbatch import batch_dims
from cudnn_guard.microbatch.across_rows import only_chooses_a_kernel
from cudnn_guard.microbatch.batch_dims import Unsplittable
from cudnn_guard.microbatch.outer_settings import OuterSettings
from cudnn_guard.microbatch.probe import SplitSpec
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

    def __init__(self, module: Module, spec: SplitSpec, rollback: Rollback) -> None:
        self._module, self._spec, self._rollback = module, spec, rollback
        self._values: list[list[object]] = []  # that Python has read, in each micro-batch
        self._sizes: set[int] = set()

    def run(self, part: Callable[[], Any], rows: int) -> Any:
        """One micro-batch. The first call is checked for side effects, and later ones must keep to its path."""
        spec, hooks = self._spec, torch_private.users_hook_count()
        log = _ValueLog()
        with contextlib.ExitStack() as stack:
            if spec.reads_values:
                stack.enter_context(log.pushed())
                stack.enter_context(PythonReads(log.see_tensor))
            try:
                output = self._run_harmlessly(part, rows)
            except Exception as error:
                if not spec.is_untried or recognise(error) or is_from_a_handler(error):
                    raise
                raise NewPath from None  # the probe will show whether the whole batch fails too
        self._values.append(log.values)
        if log.values != self._values[0]:
            raise Unsplittable("its Python code reads values that differ from micro-batch to micro-batch")
        if torch_private.users_hook_count() != hooks:
            raise Unsplittable("hooks are registered during its forward, which would see a part of the batch")
        return output

    def _run_harmlessly(self, part: Callable[[], Any], rows: int) -> Any:
        spec, is_new = self._spec, rows not in self._sizes
        self._sizes.add(rows)
        if not (is_new or spec.reads_values or spec.is_in_doubt):
            with effects.paused():  # nothing can take it another way than the one before
                return part()
        if spec.calls and effects.can_follow() and not (spec.is_untried and spec.path.has_compiled_code):
            return effects.follow(spec.path, part)
        output, path = run_checked(part, self._rollback.restored())
        if spec.calls and not spec.path.includes(path):
            raise NewPath
        spec.path.add(path)
        return output

    def see_graph(self, region: graphs.Region, first_node: int) -> None:
        """Of the first micro-batch. It may differ from the probe's, as with the weights of `functional_call`."""
        check_graph(region, first_node)
        codes = () if self._spec.saw_graph else filter(None, map(torch_private.python_backward, region.nodes))
        if any(not _TRUSTED.intersection(Path(code.co_filename).parents) for code in codes):
            raise Unsplittable("there was no room to test whether its own backward function keeps the rows apart")

    def see_output(self, output: Any) -> None:
        """Of one micro-batch."""
        for kind in {type(tensor) for tensor in trees.tensors(output)} - {Tensor, Parameter}:
            raise Unsplittable(f"it returns a {kind.__name__}, which cannot be joined")

    def conclude(self, whole: Any, count: int, prepare: Callable[[Sequence[int]], Callable[[], Any]]) -> None:
        """Compare with a second run in which every row has other neighbours: once, and then where there is doubt.

        At a size that has not been probed, one such micro-batch does, of as few rows as the spec holds for.
        """
        spec = self._spec
        in_doubt = not spec.caveats and spec.is_in_doubt
        if count == spec.batch and in_doubt:
            raise Unsplittable("it may decide by the whole batch, and single rows cannot be compared with others")
        in_full, others = in_doubt or not spec.calls, min(count + 1, spec.most(1))
        others = others if in_full else max(others, spec.most(spec.borrowed_for))
        if count < spec.batch and not spec.caveats and (in_full or spec.is_untried):
            self._compare(whole, others, others if in_full else 1, prepare)
        spec.settings = spec.settings or OuterSettings(spec.path, self._module)
        spec.calls, spec.is_untried = spec.calls + 1, False

    def _compare(
        self, whole: Any, count: int, runs: int, prepare: Callable[[Sequence[int]], Callable[[], Any]]
    ) -> None:
        spec = self._spec
        with self._rollback.revisiting():
            for rows in batch_dims.deal(spec.batch, count)[:runs]:
                expected = batch_dims.select(whole, spec.outputs, rows, spec.batch)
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
