"""What the program was doing as memory ran short, and with which libraries."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from cudnn_guard import torch_private
from cudnn_guard.holders.activations import COMPILED, block_of
from cudnn_guard.holders.census import CHECKPOINTING_FLAGS, Census
from cudnn_guard.holders.demand import Demand, Usage, needs_of
from cudnn_guard.holders.program import GATHERED_LOGITS, ITEM, Program, classes_of
from cudnn_guard.reporting import call_site
from cudnn_guard.state.containers import attributes
from cudnn_guard.state.module_index import unwrapped

_EVALUATES = re.compile(r"(?i)_?(?:eval|valid|val_|test$|test_(?:step|epoch|model)|predict|infer)")
_LOADS = {("torch", "_apply"), ("transformers", "from_pretrained"), ("diffusers", "to")}
_LEAST_PROGRESS = 0.05


@dataclass(frozen=True)
class Moment:
    """What the guard knows of the shortage."""

    model: Module | None
    records_graph: bool | None
    is_after_forward: bool  # in a backward pass or after it
    has_ended: bool  # the model's call or the backward pass has come to its end
    requested: int  # bytes that were refused
    has_trained_in_eval_mode: bool | None  # None before the first step
    earlier_peak: int


class Situation:
    """The facts that choose among the fixes. It refers to the program's objects, and so must not be kept."""

    def __init__(self, census: Census, moment: Moment) -> None:
        self._census, self._moment, self.program, self.models = census, moment, census.program, census.models
        program, site = census.program, census.program.site or call_site.current()
        self.device = census.device.index or 0
        self.place = f"{os.path.basename(site.path)}:{site.line}" if site else "the report's line"
        called = next((call.model for call in program.calls), moment.model)
        self.model = max(
            self.models,
            key=lambda each: (any(layer is called for _, layer in each.layers), each.is_in_graph, each.on_device),
            default=None,
        )
        self.model_name = self.model.named.name if self.model and self.model.named.origin.is_users else "model"
        pipelines = program.all("diffusers.DiffusionPipeline")
        self.pipeline = next((each.name if each.origin.is_users else "pipe" for each in pipelines), None)
        self._components = [id(part) for each in pipelines for part in attributes(each.value).values()]
        trainers = program.all("transformers.Trainer")
        self.trainer: dict[str, Any] | None = (
            attributes(attributes(trainers[0].value).get("args")) if trainers else None
        )
        self._optimizers = {type(each.value).__name__: needs_of(each.value) for each in program.all("torch.Optimizer")}
        self._needs = sum((needs_of(each.value) for each in program.all("torch.Optimizer")), Counter[str]())
        self.optimizer = max(self._optimizers, key=lambda name: self._optimizers[name]["optimizer"], default=None)
        self.is_loading = program.is_building or not _LOADS.isdisjoint(program.functions)
        self._is_updating = ("torch", "step") in program.functions
        gathered = [each for name, each in census.variables.items() if name.startswith(GATHERED_LOGITS)]
        self.gathers_logits = bool(gathered) and (self.trainer or {}).get("eval_accumulation_steps") is None
        dataset = attributes(trainers[0].value).get("eval_dataset") if trainers else None
        is_plain = type(dataset) in (list, tuple) or "datasets.Dataset" in classes_of(dataset)  # its `len` is no user's
        rows = max((row for each in gathered for row in each.rows), default=0)
        self._all_logits = (
            sum(each.size for each in gathered) * len(cast(Sized, dataset)) // rows if is_plain and rows else 0
        )
        records = moment.is_after_forward or (moment.records_graph is not False and self._is_recording())
        self.lacks_no_grad = records and self._only_evaluates(site.function if site else "")
        # A frozen model's call within a step is part of that step.
        self.trains = (records or bool(census.blocks) or self._is_updating) and not self.lacks_no_grad
        self.rows, self.largest = _rows(program), census.largest
        self.batch = max(self.rows, default=0)
        self.blocks = Counter({name: size for name, size in census.blocks.items() if _is_block(name)})
        if self.model is not None and self.model.has_flag(*CHECKPOINTING_FLAGS, value=None):
            names = [name for name, _ in self.model.layers if _is_block(name) and block_of(name) == name]
            self.blocks += Counter(
                dict.fromkeys(names, (census.blocks[""] + census.blocks[COMPILED]) // max(1, len(names)))
            )
        self.has_cross_entropy = census.has_cross_entropy
        self.lasting = [  # the variables that do not follow the batch
            each
            for each in sorted(census.variables.values(), key=lambda each: -each.size)
            if not each.origin.in_model and (each.is_collected or not each.keeps_graphs)  # as a GAN's fakes do
            if (each.is_collected and (each.depth or each.keeps_graphs))
            or not each.rows <= {self.batch}
            or each in gathered
        ]
        layers = [module for _, module in self.model.layers] if self.model else []
        self.has_batch_norm = any(issubclass(type(module), torch_private.BatchNorm) for module in layers)
        weights = (
            each for module in layers for each in torch_private.own_parameters(module).values() if each is not None
        )
        dtype = getattr(next(weights, None), "dtype", None)
        self.is_float32 = dtype is torch.float32 and not torch.is_autocast_enabled("cuda")
        self.is_offloaded = self.model is not None and self.model.has_flag("_hf_hook", value=None)
        self.setup = (
            dtype,
            self.model is not None and self.model.checkpoints,
            self.optimizer,
            self._needs["update"],
            self.is_offloaded,
        )

    def demand(self, usage: Usage) -> Demand:
        census, moment, parts = self._census, self._moment, Counter[str]()
        for kind in ("weights", "optimizer", "gradients", "casts", "logits", "key_value_cache"):
            parts[kind] = census.of(kind)
        parts["variables"], parts["blocks"] = sum(each.size for each in self.lasting), self.blocks.total()
        parts["working"] = usage.allocated + moment.requested - parts.total()
        parts["backward"] = max(0, usage.peak - usage.allocated - moment.requested)
        parts["earlier"] = moment.earlier_peak
        if self.program.is_building:  # its finished layers have no name yet
            parts["weights"] += parts.pop("working")
        if self.is_loading:
            is_next = [
                each.on_device or each is self.model or id(each.named.value) in self._components for each in self.models
            ]
            parts["weights"] += sum(each.elsewhere for each, moves in zip(self.models, is_next, strict=True) if moves)
            parts["unseen"] = (usage.limit or 0) // 6
        elif self.gathers_logits and self._all_logits:  # joining the last batch's makes a copy of them all
            parts["variables"] = 2 * self._all_logits
            del parts["logits"], parts["working"], parts["backward"]
        elif not moment.has_ended and not self._is_updating:
            so_far = sum(parts[name] for name in ("blocks", "logits", "working"))
            parts["unseen"] = int(so_far * max(1.0, 1 / max(census.progress, _LEAST_PROGRESS) - 1))
        elif census.is_repeated and not moment.is_after_forward:  # and may be called yet again
            parts["unseen"] = (parts["blocks"] + parts["working"]) // 2
        elif len(self.rows) > 1:  # the threads' peaks need not have met yet
            parts["unseen"] = parts["working"] + parts["backward"]
        if not self.trains:
            return Demand(parts, holds_gradients=True)
        gradients = self._needs["gradients"] or sum(each.trainable for each in self.models if each.is_in_graph)
        holds = parts["gradients"] > gradients / 2 and not (moment.is_after_forward or self._is_updating)
        missing = max(0, self._needs["optimizer"] - parts["optimizer"])
        if moment.is_after_forward:  # at the peak, the gradients had not yet taken the activations' place
            parts["backward"] += parts["gradients"]
        elif not self._is_updating:  # the gradients of the largest result and of its input
            parts["backward"] = max(parts["backward"], 2 * census.largest)
        parts["gradients"], parts["update"] = max(parts["gradients"], gradients), self._needs["update"]
        parts["optimizer"] += missing
        return Demand(parts, holds, self._is_updating, missing)

    def _is_recording(self) -> bool:
        """An error in a model's first operation leaves no graph to go by."""
        has_graph = bool(self._census.blocks) or any(each.is_in_graph for each in self.models)
        has_just_begun = not self._moment.has_ended and bool(self.program.calls and self.model and self.model.trainable)
        is_off = not torch.is_grad_enabled() or ("torch", "decorate_context") in self.program.functions
        return (has_graph and torch.is_grad_enabled()) or (has_just_begun and not is_off)

    def _only_evaluates(self, function: str) -> bool:
        moment = self._moment
        if moment.is_after_forward or self._is_updating or self._census.has_input_gradients:
            return False
        if _EVALUATES.match(function):
            return True
        # `from_pretrained` gives a model in eval mode, and some programs train it so.
        may_train_so = moment.has_trained_in_eval_mode or (moment.has_trained_in_eval_mode is None and self._optimizers)
        models = [each for each in self.models if each.is_in_graph or each is self.model]
        return (
            bool(models)
            and not may_train_so
            and not any(attributes(unwrapped(each.named.value)).get("training") for each in models)
        )


def _is_block(name: str) -> bool:
    return name.rpartition(".")[2].isdecimal()


def _rows(program: Program) -> list[int]:
    """The batch of each thread's model call. Outside any, it is the commonest first dimension of the variables."""
    loaders = {attributes(each.value).get("batch_size") for each in program.all("torch.DataLoader")}
    found = []
    for _, arguments in program.calls:
        values = [
            item for each in arguments for item in (dict.values(each) if issubclass(type(each), dict) else [each])
        ]
        for value in values:
            if issubclass(type(value), Tensor) and value.ndim and not value.is_nested:
                found.append(next((size for size in value.shape[:2] if size in loaders), value.shape[0]))  # time first
                break
            if type(value) in (list, tuple) and value and issubclass(type(value[0]), Tensor):  # as in detection
                found.append(len(value) if value[0].ndim == 3 else value[0].size(0) if value[0].ndim else 1)
                break
    named = (each.value for each in program.tensors if each.origin.is_users and ITEM not in each.name)
    tensors = [each for each in [*named] or [each.value for each in program.tensors] if not each.is_nested]
    firsts = Counter(each.shape[0] for each in tensors if each.ndim > 1 and not (each.is_leaf and each.requires_grad))
    return [size for size in found if size] or [size for size, _ in firsts.most_common(1) if size]
