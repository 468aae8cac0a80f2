"""Recording operations, so that a tensor can be freed and later be made again. No module is called for that.

1. A recipe is about storages, so views need no recording. A `Value` is one storage between two writes.
2. Only a repeatable ATen operation gives a recipe. What a recipe reads and cannot make itself, it holds.
3. A write that the dispatcher sees first copies what a recipe holds. One that it does not see is found by
   `verification`.
4. The pass is cut into segments, and no recipe reaches into an earlier one. That bounds the memory of one replay.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.errors import FaultKind
from cudnn_guard.engine.fault import recognise
from cudnn_guard.state import tensors, trees
from cudnn_guard.torch_private import AtenOp

SMALLEST = {"cuda": 2**18, "cpu": 2**8}  # bytes; less is not worth a recipe or a copy

Layout = tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]

_REAL = frozenset((torch.float32, torch.float16, torch.bfloat16))
_TAG = "_cudnn_guard_recipe"
_HEAVY = ("mm", "convolution", "linear")
# No values yet, sums in an order that varies, state of their own, or dearer than their result is large.
_UNREPEATABLE = (
    *("empty", "resize", "set_", "fresh"),
    *("scatter", "index_add", "index_copy", "index_reduce", "put", "cum", "bincount", "hist", "unpool"),
    *("rnn", "lstm", "gru", "attention", "ctc"),
)
_UNREPEATABLE_TAGS = ("nondeterministic_seeded", "nondeterministic_bitwise", "dynamic_output_shape")
_MOST_HELD = 2  # bytes that a recipe may newly hold, for each that it gives
_MOST_MADE = 6  # segment sizes; the bytes that are not saved cost time too


class Value:
    """One storage between two writes: its bytes, or the call that gives them, or both."""

    call: Call | None = None
    index = 0  # among that call's results
    segment = -1
    readers = 0  # the calls that take it
    saved: Any = None  # the `SavedStorage` that looks after it
    replayed: tuple[Tensor, Layout] | None = None  # the result that has brought its bytes back

    def __init__(self, data: UntypedStorage | None, nbytes: int) -> None:
        self.data, self.nbytes = data, nbytes

    def get(self) -> UntypedStorage:
        if self.saved is not None:
            self.saved.owner.use(self)
        if self.data is None or self.data.nbytes() < self.nbytes:
            raise InputIsGone
        return self.data

    def view(self, layout: Layout) -> Tensor:
        data, replayed = self.get(), self.replayed
        return replayed[0] if replayed is not None and replayed[1] == layout else view_of(data, layout)


class InputIsGone(Exception):
    """Raised in a replay if a storage that the recipe holds has been emptied, as a sharded model's weights are."""


class _Input(NamedTuple):
    value: Value
    layout: Layout
    weight: Tensor | None  # using it saves making a view

    def get(self) -> Tensor:
        value, weight = self.value, self.weight
        if weight is not None and weight.untyped_storage() is value.get() and layout_of(weight) == self.layout:
            return weight
        return value.view(self.layout)


class Call:
    """One recorded operation."""

    __slots__ = ("args", "flags", "inputs", "is_in_place", "kwargs", "may_round_otherwise", "number", "op", "outputs")

    op: AtenOp
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[weakref.ref[Value]]
    number: int
    flags: list[Any] | None
    is_in_place: bool
    may_round_otherwise: bool  # cuDNN may choose another engine for it, or for a call before it

    def run(self, flags_now: list[Any]) -> list[Value]:
        """Returns the values that it has given their data."""
        args = [each.get() if type(each) is _Input else _with_tensors(each) for each in self.args]
        if self.is_in_place and (target := self.args[0]).value.readers > 1:
            args[0] = view_of(target.value.get().clone(), target.layout)
        if self.flags is None or self.flags == flags_now:
            result = self._call(args)
        else:
            try:
                torch_private.set_kernel_flags(self.flags)
                result = self._call(args)
            finally:
                torch_private.set_kernel_flags(flags_now)
        results = (result,) if type(result) is Tensor else result
        made = [value for ref in self.outputs if (value := ref()) is not None and value.data is None and value.call]
        for value in made:
            tensor = results[value.index]
            value.data, value.call, value.replayed = tensor.untyped_storage(), None, (tensor, layout_of(tensor))
        return made

    def _call(self, args: list[Any]) -> Any:
        try:
            return self.op(*args, **self.kwargs)
        except RuntimeError as error:
            if self.is_in_place or recognise(error) is not FaultKind.CUDNN:
                raise
        with torch_private.intercepting_ops(True):  # so that it is cured as any other operation is
            return self.op(*args, **self.kwargs)


def replay(value: Value, on_made: Callable[[Value], None]) -> None:
    """Run the calls that lead to a value, in their first order. Each is let go at once, and its inputs with it."""
    calls: dict[int, Call] = {}
    stack = [value]
    while stack:
        if (call := stack.pop().call) is not None and call.number not in calls:
            calls[call.number] = call
            stack += [each for each in call.inputs if each.data is None]
    del call
    flags = torch_private.kernel_flags()
    with torch.no_grad(), torch_private.without_autocast(), torch_private.intercepting_ops(False):
        for number in sorted(calls):
            for made in calls.pop(number).run(flags):
                on_made(made)


def layout_of(tensor: Tensor) -> Layout:
    return tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()


def view_of(data: UntypedStorage, layout: Layout) -> Tensor:
    with torch_private.unobserved():
        return torch.empty(0, dtype=layout[0], device=data.device).set_(data, *layout[1:])


def is_bytes_alone(tensor: Tensor) -> bool:
    """Whether a storage and a layout say all about it."""
    return (
        tensors.is_plain(tensor)
        and (tensor.dtype in _REAL or not (tensor.is_quantized or tensor.is_conj()))
        and not tensor.is_neg()
    )


def is_weight(tensor: Tensor) -> bool:
    if type(tensor) is Parameter:
        return True
    base = tensor if (base := torch_private.view_base(tensor)) is None else base
    return isinstance(base, Parameter) or (base.requires_grad and base.is_leaf)


def _with_tensors(argument: Any) -> Any:
    if type(argument) is not list or not argument or type(argument[0]) is int:
        return argument
    return [each.get() if type(each) is _Input else each for each in argument]


@dataclass(slots=True)
class _Given:
    """A tensor among the arguments of an operation that is being recorded."""

    tensor: Tensor
    storage: UntypedStorage
    value: Value | None
    is_weight: bool
    learns: bool
    within: list[Any]
    place: int


class _Kind(NamedTuple):
    """What an operation's schema and name say."""

    is_view: bool
    writes: bool
    is_repeatable: bool
    is_heavy: bool
    is_convolution: bool
    is_batch_norm: bool  # its schema hides that it writes the running statistics


_kinds: dict[AtenOp, _Kind] = {}


def _kind_of(op: AtenOp) -> _Kind:
    name, written = torch_private.op_name(op), torch_private.written_arguments(op)
    tags, is_aten = [tag.name for tag in getattr(op, "tags", ())], name.startswith("aten::")
    moves_data = any(word in name for word in ("resize", "set_"))
    is_view = getattr(op, "is_view", False) or ("inplace_view" in tags and not moves_data)
    is_repeatable = (
        is_aten
        and written in ((), ("self",))
        and not any(word in name for word in _UNREPEATABLE)
        and not any(tag in tags for tag in _UNREPEATABLE_TAGS)
    )
    is_norm = "batch_norm" in name and "backward" not in name
    if is_norm and torch_private.argument_names(op)[3:6] != ("running_mean", "running_var", "training"):
        is_repeatable = is_norm = False
    is_heavy = any(word in name for word in _HEAVY)
    return _kinds.setdefault(op, _Kind(is_view, bool(written), is_repeatable, is_heavy, "conv" in name, is_norm))


class Owner(Protocol):
    """The pass that a recorder works for."""

    def note_held(self, value: Value) -> None: ...
    def look(self) -> None: ...


class Recorder(torch_private.DispatchMode):
    """A dispatch mode that gives the results of one pass their recipes, on one device and one stream."""

    owner: Owner | None = None
    is_recording = True  # otherwise it only looks out for writes
    has_copied = False  # whether a write has threatened what a recipe holds
    count = 0  # of the operations seen

    def __init__(self, device: torch.device, room: float, segment_share: float) -> None:
        """A segment may save that share of the room which the tensors without a recipe have left."""
        super().__init__()
        self._device, self._room, self._least_room, self._segment_share = device, room, room / 4, segment_share
        self._smallest = SMALLEST.get(device.type, math.inf)
        self._stream = torch_private.raw_stream(device.index) if device.type == "cuda" else None
        self._held: dict[int, weakref.ref[Value]] = {}  # by the storage's address; the others hang on their storages
        self._tagged: list[weakref.ref[UntypedStorage]] = []
        self.on_other_streams: set[int] = set()  # storages that may be in use for longer than they seem to
        self._segment = self._saved_bytes = self._made_bytes = 0
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._weights: list[Value] | None = [] if is_distributed else None  # of this segment, which may be sharded

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.count += 1
        kind = _kinds.get(op) or _kind_of(op)
        if kind.is_view:
            return op(*args, **kwargs)
        target = None
        if self.owner is not None and not kind.writes:
            self.owner.look()
        if kind.writes and kind.is_repeatable and isinstance(args[0], Tensor):
            target = self.before_write(args[0])
        elif kind.writes or (kind.is_batch_norm and args[5]):
            for tensor in torch_private.written_tensors(op, args, kwargs) if kind.writes else args[3:5]:
                if tensor is not None:
                    self.before_write(tensor)
        result = op(*args, **kwargs)
        if not self.is_on_own_stream():
            self.on_other_streams |= tensors.storages(trees.tensors((args, kwargs, result)))
        elif kind.is_repeatable and self.is_recording and torch.is_grad_enabled() and (target or not kind.writes):
            self._record(op, kind, args, kwargs, result, target)
        return result

    def is_on_own_stream(self) -> bool:
        return self._stream is None or torch_private.raw_stream(self._device.index) == self._stream

    def hold(self, storage: UntypedStorage) -> Value:
        """The present value of a storage, which keeps its bytes from now on. It is being saved."""
        if self._weights:
            self._cut_if_resharded()
        value = self._find(storage) or Value(None, storage.nbytes())
        if value.segment != self._segment:
            value.call = None
        if value.data is None:
            self._keep(value, storage)
            self._saved_bytes += value.nbytes if value.call else 0
            self._room -= 0 if value.call else value.nbytes
        return value

    def before_write(self, tensor: Tensor) -> Value | None:
        """Set the old value apart from the storage. Returns it, if a recipe can start from it."""
        if not tensors.is_plain(tensor := torch_private.as_kernels_see(tensor)):
            return None
        storage = tensor.untyped_storage()
        if (value := self._find(storage)) is None:
            return None
        vars(storage).pop(_TAG, None)
        if value.data is not None:
            del self._held[torch_private.storage_address(storage)]
            value.saved = None  # autograd gets the new bytes, or its error, as it would without the guard
            self.has_copied |= value.readers > 0 and value.call is None
            value.data = storage.clone() if value.readers and value.call is None else None
        return value if value.call is not None and storage.resizable() else None

    def stop_recording(self) -> None:
        self.is_recording = False
        while self._tagged:
            if (storage := self._tagged.pop()()) is not None:
                vars(storage).pop(_TAG, None)

    def _find(self, storage: UntypedStorage) -> Value | None:
        recorder, value = vars(storage).get(_TAG, (None, None))
        if recorder is self:
            return value  # type: ignore[no-any-return]
        ref = self._held.get(torch_private.storage_address(storage))
        return value if ref is not None and (value := ref()) is not None and value.data is storage else None

    def _keep(self, value: Value, storage: UntypedStorage) -> None:
        vars(storage).pop(_TAG, None)
        value.data, self._held[torch_private.storage_address(storage)] = storage, weakref.ref(value)

    def _record(
        self, op: AtenOp, kind: _Kind, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, target: Value | None
    ) -> None:
        """It runs at every operation of a pass, so it is written for speed."""
        outputs, size = [], 0
        for index, each in enumerate(result if isinstance(result, (tuple, list)) else (result,)):
            if type(each) is Tensor and each.layout is torch.strided and not each.is_nested:
                nbytes = (storage := each.untyped_storage()).nbytes()
                if nbytes >= self._smallest and each.device == self._device and is_bytes_alone(each):
                    outputs.append((index, storage))
                    size += nbytes
        if not outputs or (kwargs and any(isinstance(each, (Tensor, list)) for each in kwargs.values())):
            return
        if self._weights:
            self._cut_if_resharded()
        arguments = [*args[:3], None, None, *args[5:]] if kind.is_batch_norm and args[5] else list(args)
        if (given := self._given(arguments)) is None or (target is not None and target.segment != self._segment):
            return
        learns, newly_held, largest = False, 0, 0
        for each in given:
            if any(each.storage is storage for _, storage in outputs):
                if target is None:
                    return  # a view that its schema does not admit
                each.value = target
            value, nbytes = each.value, each.storage.nbytes()
            learns, largest = learns or each.learns, max(largest, nbytes)
            if not each.is_weight and (value is None or (value.data is None and value.segment != self._segment)):
                newly_held += nbytes
        if (kind.is_heavy and not learns) or newly_held > _MOST_HELD * size:  # a frozen part of a model saves nothing
            return
        used = max(self._saved_bytes / (1 if kind.is_heavy and size <= largest else 1.5), self._made_bytes / _MOST_MADE)
        if used > self._segment_share * max(self._room, self._least_room) and target is None:
            self._cut()
            return
        call = Call()
        call.op, call.args, call.kwargs, call.number, call.is_in_place = op, arguments, kwargs, self.count, bool(target)
        call.flags = torch_private.kernel_flags() if kind.is_heavy else None
        call.inputs, call.outputs, call.may_round_otherwise = [], [], kind.is_convolution
        for each in given:
            value, tensor = self._read(each), each.tensor
            each.within[each.place] = _Input(value, layout_of(tensor), tensor if type(tensor) is Parameter else None)
            call.inputs.append(value)
            call.may_round_otherwise |= value.call is not None and value.call.may_round_otherwise
        for index, storage in outputs:
            value = Value(None, storage.nbytes())
            value.call, value.index, value.segment = call, index, self._segment
            call.outputs.append(weakref.ref(value))
            vars(storage)[_TAG] = self, value
            self._tagged.append(weakref.ref(storage))
        self._made_bytes += size

    def _given(self, arguments: list[Any]) -> list[_Given] | None:
        """The tensors among them, whose lists are copied. None if one cannot be part of a recipe."""
        found: list[_Given] = []
        for place, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                places = [(arguments, place)]
            elif type(argument) is list and argument and type(argument[0]) is not int:
                within = arguments[place] = list(argument)
                places = [(within, index) for index, each in enumerate(within) if isinstance(each, Tensor)]
            else:
                continue
            for within, index in places:
                tensor = torch_private.as_kernels_see(original := within[index])
                if not is_bytes_alone(tensor) or (tensor.device != self._device and tensor.dim()):
                    return None
                storage = tensor.untyped_storage()
                value = self._find(storage)
                weighs = (value is None or value.call is None) and is_weight(tensor)
                found.append(_Given(tensor, storage, value, weighs, original.requires_grad, within, index))
        return found

    def _read(self, given: _Given) -> Value:
        storage, is_ours = given.storage, given.storage.resizable()  # or else NumPy or a file has it
        value = given.value or self._find(storage) or Value(None, storage.nbytes())
        if value.segment != self._segment or not is_ours:
            value.call = None
        if value.data is None and value.call is None:
            if given.is_weight and given.tensor.device == self._device:
                self._keep(value, storage)
            elif is_ours and given.tensor.device == self._device:
                self._keep(value, storage)
                self._note_held(given.tensor, value)
            else:
                value.data = storage.clone()  # whoever owns it may change it unseen
        if self._weights is not None and given.is_weight:
            self._weights.append(value)
        value.readers += 1
        return value

    def _note_held(self, tensor: Tensor, value: Value) -> None:
        if tensor.is_cuda:  # it now lives longer than its owner knows
            tensor.record_stream(torch.cuda.current_stream(self._device))
        self._room -= value.nbytes
        if self.owner is not None and value.nbytes >= self._smallest:
            self.owner.note_held(value)

    def _cut(self) -> None:
        self._segment += 1
        self._saved_bytes = self._made_bytes = 0
        if self._weights:
            self._weights.clear()

    def _cut_if_resharded(self) -> None:
        """Backward gathers a layer's weights for that layer alone. Gathering them again is no write to copy for."""
        storages = (each.data for each in self._weights or ())
        if gone := [each for each in storages if each is not None and not each.nbytes()]:
            for storage in gone:
                self._held.pop(torch_private.storage_address(storage), None)
            self._cut()
