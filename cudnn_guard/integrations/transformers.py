"""Hugging Face transformers: `GuardedTrainer` in the place of `Trainer`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from torch import Tensor
from torch.nn import Module

try:
    from transformers import Trainer
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(f"{missing}. Install it with `pip install 'cudnn-guard[transformers]'`.") from missing

from cudnn_guard import torch_private
from cudnn_guard.engine.settings import MicroBatch
from cudnn_guard.guard import cudnn_guard
from cudnn_guard.integrations.options import TrainerOptions
from cudnn_guard.reporting.incident import Incident
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.module_index import is_defining, unwrapped

__all__ = ["GuardedTrainer"]

_SCALINGS = ("MulBackward", "DivBackward", "ToCopyBackward")


class GuardedTrainer(Trainer):
    """A `Trainer` whose training, evaluation and prediction are guarded.

    For another kind of trainer, put it first among the bases: `class Mine(GuardedTrainer, Seq2SeqTrainer)`.

    Args:
        guard_options: Those of `safe_cudnn`, and the decorator's `state`.

    Attributes:
        incidents: What has happened so far.
    """

    def __init__(self, *args: Any, guard_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        options = TrainerOptions(guard_options or {})
        self._guard_block = options.block
        self._guarded_training = cudnn_guard(_call, **options.for_steps)
        split = partial(_split, (guard_options or {}).get("min_batch", 1))
        self._accumulating_training = cudnn_guard(_call, accumulate="sum", split=split, **options.for_steps)
        self._guarded_prediction = cudnn_guard(_call, **options.for_steps)
        self.incidents: list[Incident] = options.block.incidents
        super().__init__(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._guard_block:
            return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._guard_block:
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._guard_block:
            return super().predict(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        guarded = self._accumulating_training if self._may_accumulate else self._guarded_training
        return guarded(super().training_step, *args, **kwargs)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        if isinstance(inputs, _Rows) and not (isinstance(loss, Tensor) and _is_sum_over_tokens(loss)):
            raise NotApplicable("the model's loss is no plain sum over tokens, so micro-batches would not add up to it")
        return loss

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._guarded_prediction(super().prediction_step, *args, **kwargs)

    @cached_property
    def _may_accumulate(self) -> bool:
        """Whether model and loss are transformers' own, no hook would notice, and backward makes no update."""
        model = unwrapped(self.accelerator.unwrap_model(self.model))
        model = getattr(model, "get_base_model", lambda: model)()  # inside PEFT's
        classes = type(self).__mro__
        inner = classes[classes.index(GuardedTrainer) + 1 : classes.index(Trainer)]
        return (
            type(model).__module__.startswith("transformers.")
            and self.model_accepts_loss_kwargs
            and type(self).compute_loss is GuardedTrainer.compute_loss
            and not any({"compute_loss", "training_step"} & vars(kind).keys() for kind in inner)
            and not (self.compute_loss_func or self.label_smoother or self.is_deepspeed_enabled)
            and self.args.world_size == 1 >= self.args.n_gpu
            and not any(word in str(self.args.optim).lower() for word in ("lomo", "layerwise"))
            and not _has_hooks(model)
        )


class _Rows(dict[str, Any]):
    """A micro-batch of the trainer's inputs."""


def _split(min_batch: int, args: tuple[Any, ...], kwargs: dict[str, Any], count: int) -> list[MicroBatch]:
    """Cut a step's batch. Each part's loss is divided by the whole step's token count, so that they add up."""
    if len(args) == 4 and args[3] is not None:
        step, model, inputs, tokens = args
        rows = {len(value) if isinstance(value, Tensor) and value.dim() == 2 else 0 for value in inputs.values()}
        if len(rows) == 1 and (count := min(count, rows.pop() // min_batch)) > 1:
            parts = zip(*(value.tensor_split(count) for value in inputs.values()), strict=True)
            return [((step, model, _Rows(zip(inputs, part, strict=True)), tokens), kwargs, 1) for part in parts]
    return [(args, kwargs, 1)]


def _has_hooks(model: Module) -> bool:
    on_layers = (hook for layer in (None, *model.modules()) for hook in torch_private.hooks(layer))
    on_weights = (
        torch_private.has_gradient_hooks(p) or torch_private.acts_on_accumulation(p) for p in model.parameters()
    )
    return not all(map(is_defining, on_layers)) or any(on_weights)


def _is_sum_over_tokens(loss: Tensor) -> bool:
    """A model may take `num_items_in_batch` and still return a mean, or add an auxiliary loss."""
    node = loss.grad_fn
    while node is not None and node.name().startswith(_SCALINGS):
        first, *others = (child for child, _ in node.next_functions)
        node = None if any(others) else first
    return node is not None and torch_private.sums_over_targets(node)


def _call(step: Any, /, *args: Any, **kwargs: Any) -> Any:
    return step(*args, **kwargs)
