"""How the probe runs operations: with no chance, no other ranks and no bad index."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cudnn_guard import torch_private
from cudnn_guard.microbatch.across_rows import AcrossRows, lookups, only_chooses_a_kernel
from cudnn_guard.microbatch.batch_dims import Unsplittable
from cudnn_guard.state import ranks
from cudnn_guard.state.effects.tensor_effects import RATES
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.torch_private import AtenOp

_MASKS = ("bernoulli", "bernoulli_")
_NOISE = ("normal", "normal_", "uniform", "uniform_", "exponential_", "rand", "rand_like", "randn", "randn_like")
_REJECT_NAN = ("binary_cross_entropy", "multinomial", *_MASKS, *torch_private.ASSERTIONS)


class ProbeMode(torch_private.DispatchMode):
    """The dispatch mode of one run. A wrong guess at the batch dimension must end in an exception, not in an assertion
    that kills the context."""

    def __init__(self, across: AcrossRows, poisoned: bool) -> None:
        super().__init__()
        self.across, self.poisoned = across, poisoned  # `poisoned`: the inputs hold NaNs
        self.saw_chance = False

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._run(op, args, kwargs)
        self.across.see(op, args, kwargs, result)
        return result

    def _run(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        namespace, _, name = torch_private.op_name(op).partition("::")
        if "c10d" in namespace and ranks.has_peers():
            raise NotApplicable(
                "the model's forward holds collectives, so it cannot run in micro-batches on one rank alone"
            )
        if kwargs.get("generator") is not None or (name == "embedding" and args[3:4] == (True,)):
            raise Unsplittable("it has a random generator of its own, or scales gradients by frequency")
        if self.poisoned and name in _REJECT_NAN:
            raise ValueError(f"{name} does not take NaN")
        for index, size in lookups(name, args):
            if index.numel() and index.dtype != torch.bool and not -size <= index.min() <= index.max() < size:
                raise IndexError(f"{name} would be out of range")
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        if name in _MASKS or name in _NOISE:
            self.saw_chance = True
            return op(*args, **kwargs).fill_(1 if name in _MASKS else 0.5)
        named = torch_private.by_name(op, args, kwargs)
        rates = [rate for rate in RATES if rate in torch_private.argument_names(op)]
        self.saw_chance |= not rates or (named.get("train") is not False and any(named.get(rate) for rate in rates))
        return op(**{**named, **dict.fromkeys(rates, 0.0)})


class PythonReads(TorchFunctionMode):
    """A function mode that notices when a tensor's values go to Python whole, which no operation shows."""

    def __init__(self, on_read: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and not only_chooses_a_kernel():
            self._on_read(args[0])
        return function(*args, **(kwargs or {}))
