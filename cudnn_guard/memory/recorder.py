"""Recording the operations of a pass, so that their results have recipes. replay.py has the rules."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from cudnn_guard import torch_private
from cudnn_guard.memory import planner
from cudnn_guard.memory.planner import Policy
from cudnn_guard.memory.rates import Rates
from cudnn_guard.memory.replay import SMALLEST, Call, Input, Value, cost_of, is_bytes_alone, is_weight, layout_of
from cudnn_guard.state import tensors, trees
from cudnn_guard.torch_private import AtenOp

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
_SMALL_INPUT = 5  # times smaller than the result; it is held rather than made again
_MOST_MADE = 6  # segment sizes; the bytes that are not saved cost time too


class _Kind(NamedTuple):
    """What an operation's schema and name say."""

    op: AtenOp  # so that its id stays its own
    is_view: bool
    writes: bool
    is_repeatable: bool
    is_heavy: bool
    is_convolution: bool
    is_attention: bool
    is_batch_norm: bool  # its schema hides that it writes the running statistics


_kinds: dict[int, _Kind] = {}  # by the id of the operation, whose hash is slow


def _kind_of(op: AtenOp) -> _Kind:
    name, written = torch_private.op_name(op), torch_private.written_arguments(op)
    tags, is_aten = [tag.name for tag in getattr(op, "tags", ())], name.startswith("aten::")
    moves_data = any(word in name for word in ("resize", "set_"))
    is_view = getattr(op, "is_view", False) or ("inplace_view" in tags and not moves_data) or "unsafe_view" in name
    is_repeatable = (
        is_aten
        and written in ((), ("self",))
        and not any(word in name for word in _UNREPEATABLE)
        and not any(tag in tags for tag in _UNREPEATABLE_TAGS)
    )
    is_norm = "batch_norm" in name and "backward" not in name
    if is_norm and torch_private.argument_names(op)[3:6] != ("running_mean", "running_var", "training"):
        is_repeatable = is_norm = False
    is_heavy, is_attention = is_aten and any(word in name for word in _HEAVY), "::_scaled_dot_product" in name
    kind = _Kind(op, is_view, bool(written), is_repeatable, is_heavy, "convolution" in name, is_attention, is_norm)
    return _kinds.setdefault(id(op), kind)


class Owner(Protocol):
    """The pass that a recorder works for."""

    is_behind: bool

    def note_held(self, value: Value) -> None: ...
    def look(self) -> None: ...


class Recorder(torch_private.DispatchMode):
    """A dispatch mode that gives the results of one pass their recipes, on one device and one stream."""

    owner: Owner | None = None
    is_recording = True  # otherwise it only looks out for writes
    has_copied = False  # whether a write has threatened what a recipe holds
    count = 0  # of the operations seen
    milliseconds = 0.0  # of the GPU, as estimated in a watched pass

    def __init__(
        self, device: torch.device, room: float, segment_share: float, policy: Policy, rates: Rates, watched: bool
    ) -> None:
        """A segment may save that share of the room which the tensors without a recipe have left."""
        super().__init__()
        self._device, self._room, self._least_room, self._segment_share = device, room, room / 4, segment_share
        self._policy, self._rates, self._watched = policy, rates, watched
        self._planned = policy.ops and {id(op): least for op, least in policy.ops.items()}
        self._smallest = SMALLEST.get(device.type, math.inf)
        self.is_on_own_stream = torch_private.stream_check(device)
        self._held: dict[int, weakref.ref[Value]] = {}  # by the storage's id; the others hang on their storages
        self._tagged: list[weakref.ref[UntypedStorage]] = []
        self.on_other_streams: set[int] = set()  # storages that may be in use for longer than they seem to
        self._segment = self._saved_bytes = self._made_bytes = 0
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._weights: list[Value] | None = [] if is_distributed else None  # of this segment, which may be sharded

    def dispatch(self, op: AtenOp, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.count += 1
        kind = _kinds.get(id(op)) or _kind_of(op)
        if kind.is_view:
            return op(*args, **kwargs)
        target = None
        if kind.writes and kind.is_repeatable and isinstance(args[0], Tensor):
            target = self.before_write(args[0])
        elif kind.writes or (kind.is_batch_norm and args[5]):
            for tensor in torch_private.written_tensors(op, args, kwargs) if kind.writes else args[3:5]:
                if tensor is not None:
                    self.before_write(tensor)
        if self.owner is not None and self.owner.is_behind and not kind.writes:
            self.owner.look()
        result = op(*args, **kwargs)
        if self._watched:
            self.milliseconds += self._time_of(kind, args, result)
        if not self.is_on_own_stream():
            self.on_other_streams |= tensors.storages(trees.tensors((args, kwargs, result)))
        elif kind.is_repeatable and self.is_recording and (target or not kind.writes):
            least = self._planned.get(id(op), math.inf) if self._planned else 0.0
            if (least < math.inf or self._watched) and torch.is_grad_enabled():
                self._record(kind, args, kwargs, result, target, least)
        return result

    def price_of(self, value: Value) -> float:
        is_known = value.call is not None
        return (
            planner.price_of(value.cost, value.nbytes, self._rates, self._policy.host_weight) if is_known else math.inf
        )

    def hold(self, storage: UntypedStorage) -> Value:
        """The present value of a storage, which keeps its bytes from now on. It is being saved."""
        if self._weights:
            self._cut_if_resharded()
        value = self.find(storage) or Value(None, storage.nbytes())
        if value.segment != self._segment:
            value.call = None
        if value.data is None:
            if value.call is not None:
                value.cost = cost_of(value)
                value.call = value.call if 4 * value.cost.held <= 3 * value.nbytes else None  # or little is gained
            self._keep(value, storage)
            if value.call is None:
                self._room -= value.nbytes * (not self._planned)
            elif not self._planned or self.price_of(value) <= self._policy.price:
                self._saved_bytes += value.nbytes
        return value

    def note_back(self, value: Value) -> None:
        """It has a new storage."""
        self._held[id(value.data)] = weakref.ref(value)

    def before_write(self, tensor: Tensor) -> Value | None:
        """Set the old value apart from the storage. Returns it, if a recipe can start from it."""
        if not tensors.is_plain(tensor := torch_private.as_kernels_see(tensor)):
            return None
        storage = tensor.untyped_storage()
        if (value := self.find(storage)) is None:
            return None
        vars(storage).pop(_TAG, None)
        if value.data is not None:
            del self._held[id(storage)]
            value.saved = None  # autograd gets the new bytes, or its error, as it would without the guard
            self.has_copied |= value.readers > 0 and value.call is None
            value.data = storage.clone() if value.readers and value.call is None else None
        return value if value.call is not None and storage.resizable() else None

    def stop_recording(self) -> None:
        self.is_recording = False
        while self._tagged:
            if (storage := self._tagged.pop()()) is not None:
                vars(storage).pop(_TAG, None)

    def find(self, storage: UntypedStorage) -> Value | None:
        if (tag := storage.__dict__.get(_TAG)) is not None and tag[0] is self:
            return tag[1]  # type: ignore[no-any-return]
        ref = self._held.get(id(storage))
        return value if ref is not None and (value := ref()) is not None and value.data is storage else None

    def _keep(self, value: Value, storage: UntypedStorage) -> None:
        storage.__dict__.pop(_TAG, None)
        value.data, self._held[id(storage)] = storage, weakref.ref(value)

    def _time_of(self, kind: _Kind, args: tuple[Any, ...], result: Any) -> float:
        """The longer of what the GPU's memory and its arithmetic need."""
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        if type(first) is not Tensor or first.layout is not torch.strided or first.is_nested:
            return 0.0
        rates = self._rates
        given = [each for each in args if type(each) in (Tensor, Parameter) and each.layout is torch.strided]
        memory = (first.nbytes + sum(each.nbytes for each in given)) / rates.memory
        if not (kind.is_heavy or kind.is_attention) or len(given) < 2 or not all(each.dim() for each in given[:3]):
            return memory * (2 if kind.is_batch_norm else 1)
        rate = rates.half if first.itemsize < 4 else rates.single
        if kind.is_convolution:  # float32 runs as TF32, and the channels may be moved to and fro
            terms, rate = given[1].numel() / max(len(given[1]), 1), max(rate / 2, rates.half / 5)
        else:
            terms = 2 * given[1].shape[-2] if kind.is_attention else given[:3][-2].shape[-1]
        return float(memory + 2 * terms * first.numel() / rate)

    def _record(
        self,
        kind: _Kind,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        target: Value | None,
        least: float,
    ) -> None:
        """It runs at many operations of a pass, so it is written for speed."""
        outputs, size = [], 0
        for index, each in enumerate(result if isinstance(result, (tuple, list)) else (result,)):
            if type(each) is Tensor and each.layout is torch.strided and not each.is_nested:
                nbytes = (storage := each.untyped_storage()).nbytes()
                if nbytes >= self._smallest and each.device == self._device and is_bytes_alone(each):
                    outputs.append((index, storage))
                    size += nbytes
        is_planned = size >= least
        if not outputs or not (is_planned or self._watched):
            return
        if kwargs and any(isinstance(each, (Tensor, list)) for each in kwargs.values()):
            return
        if self._weights:
            self._cut_if_resharded()
        arguments = [*args[:3], None, None, *args[5:]] if kind.is_batch_norm and args[5] else list(args)
        if target is not None and target.segment != self._segment:
            return
        newly_held, largest, learns, found, has_floats = 0, 0, False, [], False
        for within, place in _tensors_among(arguments):
            tensor = original = within[place]
            if type(tensor) is not Tensor and type(tensor) is not Parameter:
                tensor = torch_private.as_kernels_see(tensor)
            is_here = tensor.device == self._device
            if not is_bytes_alone(tensor) or (not is_here and tensor.dim()):
                return
            value = self.find(storage := tensor.untyped_storage())
            for _, made in outputs:
                if made is storage and (value := target) is None:
                    return  # a view that its schema does not admit
            nbytes, is_fresh = storage.nbytes(), value is None or value.data is None
            learns, largest = learns or original.requires_grad, max(largest, nbytes)
            has_floats = has_floats or tensor.dtype.is_floating_point
            has_recipe = value is not None and value.call is not None and value.segment == self._segment
            is_made = has_recipe and (value is target or not is_fresh or _SMALL_INPUT * nbytes > size)
            weighs = not has_recipe and is_weight(tensor)
            if is_fresh and not (is_made or weighs):
                newly_held += nbytes
            found.append((within, place, tensor, storage, value, is_made, weighs, is_here))
        if (kind.is_heavy and not learns) or newly_held > _MOST_HELD * size:  # a frozen part of a model saves nothing
            return
        if not has_floats and kwargs.get("dtype") is None and _has_default_dtype(result):
            return
        if is_planned and target is None:
            saved = self._saved_bytes / (1 if kind.is_heavy and size <= largest else 1.5)
            if max(saved, self._made_bytes / _MOST_MADE) > self._segment_share * max(self._room, self._least_room):
                self._cut()
                return
        call = Call()
        call.op, call.args, call.kwargs, call.number = kind.op, arguments, kwargs, self.count
        call.flags, call.is_in_place = torch_private.kernel_flags() if kind.is_heavy else None, target is not None
        call.inputs, call.outputs, call.may_round_otherwise = [], [], kind.is_convolution
        for within, place, tensor, storage, value, is_made, weighs, is_here in found:
            value = value or self.find(storage) or Value(None, storage.nbytes())
            if not (is_made and storage.resizable()):  # or else NumPy or a file has it
                self._hold_as_input(value, tensor, storage, weighs, is_here)
            value.readers += 1
            within[place] = Input(value, layout_of(tensor), tensor if type(tensor) is Parameter else None)
            call.inputs.append(value)
            call.may_round_otherwise |= value.call is not None and value.call.may_round_otherwise
        call.milliseconds = self._time_of(kind, args, result)
        for index, storage in outputs:
            value = Value(None, storage.nbytes())
            value.call, value.index, value.segment = call, index, self._segment
            call.outputs.append(weakref.ref(value))
            storage.__dict__[_TAG] = self, value
            self._tagged.append(weakref.ref(storage))
        self._made_bytes += size * is_planned

    def _hold_as_input(
        self, value: Value, tensor: Tensor, storage: UntypedStorage, weighs: bool, is_here: bool
    ) -> None:
        value.call = None
        if self._weights is not None and weighs:
            self._weights.append(value)
        if value.data is not None:
            return
        if not is_here or not (weighs or storage.resizable()):
            value.data = storage.clone()  # whoever owns it may change it unseen
            return
        self._keep(value, storage)
        if not weighs:
            if tensor.is_cuda:  # it now lives longer than its owner knows
                tensor.record_stream(torch.cuda.current_stream(self._device))
            self._room -= value.nbytes * (not self._planned)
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
                self._held.pop(id(storage), None)
            self._cut()


def _has_default_dtype(result: Any) -> bool:
    """Of an operation that has been given no such type. The default may be another one by the time of its replay."""
    return any(each.dtype == torch.get_default_dtype() for each in trees.tensors(result))


def _tensors_among(arguments: list[Any]) -> list[tuple[list[Any], int]]:
    """Where each is. A list of them is copied."""
    found = []
    for place, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            found.append((arguments, place))
        elif type(argument) is list and argument and type(argument[0]) is not int:
            within = arguments[place] = list(argument)
            found += [(within, index) for index, each in enumerate(within) if isinstance(each, Tensor)]
    return found
