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

    def __init__(self, data: UntypedStorage | None, nbytes: int) -> None:
        self.data, self.nbytes = data, nbytes

    def get(self) -> UntypedStorage:
        if self.saved is not None:
            self.saved.owner.use(self)
        if self.data is None or self.data.nbytes() < self.nbytes:
            raise InputIsGone
        return self.data


class InputIsGone(Exception):
    """Raised in a replay if a storage that the recipe holds has been emptied, as a sharded model's weights are."""


class _Input(NamedTuple):
    value: Value
    layout: Layout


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

    def run(self) -> list[Value]:
        """Returns the values that it has given their data."""
        args = list(map(_to_tensor, self.args))
        if self.is_in_place and (target := self.args[0]).value.readers > 1:
            args[0] = view_of(target.value.get().clone(), target.layout)
        before = self.flags and torch_private.kernel_flags()
        try:
            if before and self.flags and before != self.flags:
                torch_private.set_kernel_flags(self.flags)
            result = self._call(args)
        finally:
            if before and before != self.flags:
                torch_private.set_kernel_flags(before)
        results = result if isinstance(result, (tuple, list)) else (result,)
        made = [value for ref in self.outputs if (value := ref()) is not None and value.data is None and value.call]
        for value in made:
            value.data, value.call = results[value.index].untyped_storage(), None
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
    with torch.no_grad(), torch_private.without_autocast(), torch_private.intercepting_ops(False):
        for number in sorted(calls):
            for made in calls.pop(number).run():
                on_made(made)


def layout_of(tensor: Tensor) -> Layout:
    return tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()


def view_of(data: UntypedStorage, layout: Layout) -> Tensor:
    with torch_private.unobserved():
        return torch.empty(0, dtype=layout[0], device=data.device).set_(data, *layout[1:])


def is_bytes_alone(tensor: Tensor) -> bool:
    """Whether a storage and a layout say all about it."""
    return tensors.is_plain(tensor) and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


def is_weight(tensor: Tensor) -> bool:
    base = tensor if (base := torch_private.view_base(tensor)) is None else base
    return isinstance(base, Parameter) or (base.requires_grad and base.is_leaf)


def _to_tensor(argument: Any) -> Any:
    if type(argument) is _Input:
        return view_of(argument.value.get(), argument.layout)
    return list(map(_to_tensor, argument)) if type(argument) is list else argument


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
        results = result if isinstance(result, (tuple, list)) else (result,)
        outputs = [
            (index, storage)
            for index, each in enumerate(results)
            if type(each) is Tensor and is_bytes_alone(each) and each.device == self._device
            if (storage := each.untyped_storage()).nbytes() >= self._smallest
        ]
        if not outputs or (kwargs and any(isinstance(each, (Tensor, list)) for each in kwargs.values())):
            return
        if kind.is_batch_norm and args[5]:
            args = (*args[:3], None, None, *args[5:])  # the statistics advance once
        given = [each for a in args for each in (a if type(a) is list else (a,)) if isinstance(each, Tensor)]
        learns, given = any(each.requires_grad for each in given), list(map(torch_private.as_kernels_see, given))
        if not all(is_bytes_alone(each) and (each.device == self._device or not each.dim()) for each in given):
            return
        storages, size = [each.untyped_storage() for each in given], sum(each.nbytes() for _, each in outputs)
        if target is None and any(storage is each for _, storage in outputs for each in storages):
            return  # a view that its schema does not admit
        if kind.is_heavy and not learns:
            return  # a frozen part of the model saves nothing
        self._cut_if_resharded()
        if target is not None and target.segment != self._segment:
            return
        is_narrow = kind.is_heavy and size <= max(map(UntypedStorage.nbytes, storages))
        used = max(self._saved_bytes / (1 if is_narrow else 1.5), self._made_bytes / _MOST_MADE)
        if used > self._segment_share * max(self._room, self._least_room) and target is None:
            self._cut()
            return
        values = [target if target and each is outputs[0][1] else self._find(each) for each in storages]
        new = (
            storage.nbytes()
            for tensor, storage, value in zip(given, storages, values, strict=True)
            if not is_weight(tensor) and (value is None or (value.data is None and value.segment != self._segment))
        )
        if sum(new) > _MOST_HELD * size:
            return
        call = Call()
        call.inputs = list(map(self._read, given, storages, values))
        inputs = map(_Input, call.inputs, map(layout_of, given))
        call.args = [_with_inputs(each, inputs) for each in args]
        call.op, call.kwargs, call.number, call.is_in_place = op, kwargs, self.count, target is not None
        call.flags = torch_private.kernel_flags() if kind.is_heavy else None
        call.may_round_otherwise = kind.is_convolution or any(
            each.call.may_round_otherwise for each in call.inputs if each.call
        )
        call.outputs = []
        for index, storage in outputs:
            value = Value(None, storage.nbytes())
            value.call, value.index, value.segment = call, index, self._segment
            call.outputs.append(weakref.ref(value))
            vars(storage)[_TAG] = self, value
            self._tagged.append(weakref.ref(storage))
        self._made_bytes += size

    def _read(self, tensor: Tensor, storage: UntypedStorage, value: Value | None) -> Value:
        value = value or self._find(storage) or Value(None, storage.nbytes())
        if value.segment != self._segment or not storage.resizable():  # NumPy has got it
            value.call = None
        if value.data is None and value.call is None:
            if tensor.device != self._device or not (storage.resizable() or is_weight(tensor)):
                value.data = storage.clone()  # whoever owns it may change it unseen
            else:
                self._keep(value, storage)
                if not is_weight(tensor):
                    self._note_held(tensor, value)
        if self._weights is not None and value.call is None and is_weight(tensor):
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
        if self._weights and (gone := [each for each in storages if each is not None and not each.nbytes()]):
            for storage in gone:
                self._held.pop(torch_private.storage_address(storage), None)
            self._cut()


def _with_inputs(argument: Any, inputs: Any) -> Any:
    if isinstance(argument, Tensor):
        return next(inputs)
    return [_with_inputs(each, inputs) for each in argument] if type(argument) is list else argument
