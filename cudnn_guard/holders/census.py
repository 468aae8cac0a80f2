"""A count of one device's memory, by what holds it. Each storage counts once, for the first holder that claims it."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Module

from cudnn_guard import torch_private
from cudnn_guard.holders import activations, source
from cudnn_guard.holders.program import ITEM, Named, Origin, Program, layers
from cudnn_guard.state.containers import attributes
from cudnn_guard.state.module_index import unwrapped
from cudnn_guard.state.tensors import shape as shape_of

_KEY_VALUE_CACHE = re.compile(
    r"(?i)past_key_value|(?:kv|key|value|\b[kv])_?cache|cache_[kv]\b|\.layers\W+(?:keys|values)$"
)
_MOST_LOOKUPS = 6
CHECKPOINTING_FLAGS = ("gradient_checkpointing", "grad_checkpointing")


@dataclass
class Variable:
    """The tensors under one name that belong to no model, optimizer or current graph."""

    name: str
    origin: Origin
    size: int = 0
    count: int = 0
    rows: set[int] = field(default_factory=set)  # the tensors' first dimensions
    is_scalar: bool = True
    keeps_graphs: bool = False
    depth: int = 0  # of containers around its tensors
    statement: source.Statement | None = None

    @property
    def is_collected(self) -> bool:
        return self.keeps_graphs if self.statement is None else self.statement.stored is not None

    @property
    def place(self) -> str:
        found = self.statement
        return f"{os.path.basename(found.path)}:{found.node.lineno}" if found else os.path.basename(self.origin.path)


@dataclass
class Model:
    """An outermost module."""

    named: Named
    layers: list[tuple[str, Module]]
    label: str
    on_device: int = 0  # bytes of weights
    elsewhere: int = 0
    trainable: int = 0
    is_in_graph: bool = False

    def has_flag(self, *names: str, value: bool | None = True) -> bool:
        """Whether a layer has one of these attributes, with this value or, for None, with any."""
        found = (attributes(module) for _, module in self.layers)
        return any(name in own and (value is None or own[name] is value) for own in found for name in names)

    @cached_property
    def checkpoints(self) -> bool:
        """By its library's flag or, where it has none, by its code."""
        if self.has_flag(*CHECKPOINTING_FLAGS, value=None):
            return self.has_flag(*CHECKPOINTING_FLAGS)
        kinds = {type(module) for _, module in self.layers}
        names = (name for kind in kinds for name in getattr(getattr(kind.forward, "__code__", None), "co_names", ()))
        return any(name.startswith("checkpoint") for name in names)


class Census:
    """The holders at one moment. It refers to the program's tensors, and so must not be kept."""

    def __init__(self, program: Program, device: torch.device, last_update: int, is_safe: Callable[[], bool]) -> None:
        self.program, self.device = program, device
        self.sizes = Counter[tuple[str, str]]()  # by kind and name
        self.variables: dict[str, Variable] = {}
        self.blocks = Counter[str]()  # saved activations, by block
        self.largest = 0  # of the activations and logits of eager code
        self.progress = 1.0  # the share of a model's layers that its graph has reached
        self._results = Counter[str | None]()  # the elements that operations have made, by block; None has the logits
        self.has_cross_entropy = False
        self._claimed: set[int] = set()
        self._layers: dict[int, str] = {}  # by a weight's id
        self._shapes: set[tuple[int, ...]] = set()  # of the weights, sorted
        self._vocabularies: set[int] = set()
        self.models = _models(program)
        graphs = activations.Graphs(program.tensors, last_update)
        for model in self.models:
            self._count_model(model, graphs)
        for optimizer in program.all("torch.Optimizer"):
            self._count_optimizer(optimizer)
        self.old_nodes = graphs.old_nodes
        self.is_repeated = graphs.uses > 1.5 * len(graphs.leaves)  # a model has been called several times
        self.has_input_gradients = not graphs.inputs <= self._layers.keys()
        self._count_graphs(graphs, is_safe)
        self._count_variables()

    def of(self, *kinds: str) -> int:
        return sum(size for (kind, _), size in self.sizes.items() if kind in kinds)

    def share_out(self, freed: int) -> bool:
        """Count what a backward pass has freed, by the sizes of its operations' results. Returns whether it could."""
        if not (total := self._results.total()) or any(model.checkpoints for model in self.models):
            return False
        shares = {block: freed * size // total for block, size in self._results.items()}
        self.sizes["logits", "logits"] += shares.get(None, 0)
        blocks = Counter({block: size for block, size in shares.items() if block is not None})
        self.blocks += blocks
        self._name_activations("activations (estimated)", blocks)
        return True

    def _claim(self, tensor: Tensor | None) -> int:
        """Its bytes on the device, if nothing has claimed them yet."""
        size = 0
        for part in _parts(tensor):
            with contextlib.suppress(RuntimeError):  # a sparse tensor has no storage
                if part.device == self.device and (key := torch_private.storage_id(part)) not in self._claimed:
                    self._claimed.add(key)
                    size += part.untyped_storage().nbytes()
        return size

    def _count_weight(self, weight: Tensor, owner: str, layer: str) -> None:
        self._layers.setdefault(id(weight), layer)
        self._shapes.add(tuple(sorted(weight.shape)))
        self.sizes["weights", f"weights of {owner}"] += self._claim(weight)
        self.sizes["gradients", f"gradients of {owner}"] += self._claim(weight.grad if weight.is_leaf else None)

    def _count_model(self, model: Model, graphs: activations.Graphs) -> None:
        used, weighted, widths, tables = 0, 0, [0], [0]
        for name, module in model.layers:
            members = (*torch_private.own_parameters(module).values(), *torch_private.own_buffers(module).values())
            own = [each for each in members if each is not None and not torch.nn.parameter.is_lazy(each)]
            for weight in own:
                if id(weight) not in self._layers:
                    size, is_here = size_of(weight), weight.device == self.device
                    model.on_device, model.elsewhere = (
                        model.on_device + size * is_here,
                        model.elsewhere + size * (not is_here),
                    )
                    model.trainable += size * weight.requires_grad
                    self._count_weight(weight, model.label, f"{model.named.name}.{name}".rstrip("."))
            weighted += bool(own)
            used = weighted if any(id(each) in graphs.leaves for each in own) else used
            widths += [attributes(module).get("out_features", 0)] if issubclass(type(module), Linear) else []
            tables += [attributes(module).get("num_embeddings", 0)] if issubclass(type(module), Embedding) else []
        if widths[-1] == max(tables) > 0:
            self._vocabularies.add(widths[-1])
        if used:
            model.is_in_graph, self.progress = True, min(self.progress, used / weighted)

    def _count_optimizer(self, optimizer: Named) -> None:
        own = attributes(optimizer.value)
        for weight in weights_of(optimizer.value):
            self._count_weight(weight, f"what `{optimizer.name}` trains", "")
        states = (state for state in list(own.get("state", {}).values()) if type(state) is dict)
        held = (value for state in states for value in list(state.values()) if issubclass(type(value), Tensor))
        name = f"state of {type(optimizer.value).__name__} (`{optimizer.name}`)"
        self.sizes["optimizer", name] += sum(map(self._claim, held))

    def _count_graphs(self, graphs: activations.Graphs, is_safe: Callable[[], bool]) -> None:
        for operation in graphs.operations(self._layers, is_safe):
            block = activations.block_of(operation.layer)
            self.has_cross_entropy |= type(operation.node).__name__.startswith("NllLoss")
            for shape in torch_private.result_shapes(operation.node) if operation.keeper is None else ():
                self._results[None if self._are_logits(shape) else block] += math.prod(shape)
            for tensor in operation.saved:
                self._count_saved(tensor, operation, block)
        self._name_activations("saved activations", self.blocks)

    def _count_saved(self, tensor: Tensor, operation: activations.Operation, block: str) -> None:
        if not (size := self._claim(tensor)):
            return
        if operation.keeper is not None and operation.keeper.origin.is_users:
            self._variable(operation.keeper, size).keeps_graphs = True
        elif tensor.ndim > 1 and tensor.itemsize == 2 and tuple(sorted(shape_of(tensor))) in self._shapes:
            self.sizes["casts", "weights cast to half precision"] += size
        else:
            self.largest = max(self.largest, 0 if operation.is_compiled else size)
            if self._are_logits(shape_of(tensor)):
                self.sizes["logits", "logits"] += size
            else:
                self.blocks[block] += size

    def _name_activations(self, what: str, blocks: Counter[str]) -> None:
        for group, size in activations.grouped(blocks).items():
            self.sizes["activations", f"{what} in {group}" if group else what] += size

    def _count_variables(self) -> None:
        for each in self.program.tensors:
            if not (size := self._claim(each.value)):
                continue
            if _KEY_VALUE_CACHE.search(each.name):
                self.sizes["key_value_cache", "key-value cache"] += size
            elif self._are_logits(shape_of(each.value)) and (each.origin.in_model or not each.may_collect):
                self.sizes["logits", "logits"] += size
                self.largest = max(self.largest, size * each.value.requires_grad)
            elif each.origin.in_model and not each.origin.is_users:
                self.sizes["temporaries", "inputs, results and temporaries of the call"] += size
            else:
                self._variable(each, size)
        for variable in sorted(self.variables.values(), key=lambda each: -each.size)[:_MOST_LOOKUPS]:
            if variable.origin.is_users:
                variable.statement = source.find(variable.name, variable.origin, self.program.users_files)
        self.sizes.update({("variable", name): each.size for name, each in self.variables.items()})

    def _variable(self, holder: Named, size: int) -> Variable:
        name = holder.variable
        variable = self.variables.setdefault(name, Variable(name, holder.origin))
        variable.size, variable.count = variable.size + size, variable.count + 1
        variable.rows.update(shape_of(holder.value)[:1])
        variable.is_scalar &= holder.value.numel() == 1
        variable.depth = max(variable.depth, holder.name.count(ITEM) + (ITEM in name))
        return variable

    def _are_logits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) > 1 and shape[-1] in self._vocabularies


def weights_of(optimizer: object) -> list[Tensor]:
    return [weight for group in attributes(optimizer).get("param_groups", ()) for weight in group["params"]]


def size_of(tensor: Tensor) -> int:
    return sum(math.prod(part.shape) * part.itemsize for part in _parts(tensor))


def _parts(tensor: Tensor | None) -> Iterator[Tensor]:
    """The tensor itself or, of a subclass such as DTensor, those that it wraps."""
    if tensor is not None and not hasattr(type(tensor), "__tensor_flatten__"):
        yield tensor
    elif tensor is not None:
        for held in (*gc.get_referents(tensor), *attributes(tensor).values()):
            yield from _parts(held) if issubclass(type(held), Tensor) else ()


def _models(program: Program) -> list[Model]:
    found: dict[int, Model] = {}
    inner: set[int] = set()
    for each in program.all("torch.Module"):
        if id(each.value) not in inner and (own := layers(each.value)):
            kind = type(unwrapped(each.value)).__name__
            label = f"{kind} (`{each.name}`)" if each.origin.is_users else kind
            found[id(each.value)] = Model(each, list(own.values()), label)
            inner |= own.keys() - {id(each.value)}
    return [model for key, model in found.items() if key not in inner]
