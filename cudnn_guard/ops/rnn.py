"""RNNs, LSTMs and GRUs."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.diagnosis.facts import Operation
from cudnn_guard.ops import precision
from cudnn_guard.ops.axes import MAX_GRID, Axis, Run
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op
from cudnn_guard.state.errors import NotApplicable
from cudnn_guard.state.trees import map_tensors

_OPTIONS = ("hx", "weight", "has_biases", "num_layers", "dropout", "train", "bidirectional")
PADDED = ("input", *_OPTIONS, "batch_first")
PACKED = ("input", "batch_sizes", *_OPTIONS)
MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # as cuDNN numbers them


class Rnn(Op):
    """All layers and directions of an RNN, whose size is its number of time steps."""

    def heeds_flag(self) -> bool:
        return self.phase == "forward"

    def weight(self, call: Call) -> Any:
        return call["weight"] and call["weight"][0]

    def axes(self, call: Call) -> Sequence[Axis]:
        return [TIME] if self.phase == "forward" and call["batch_sizes"] is None else []

    def size(self, call: Call) -> int:
        return _steps(call)

    def chunks_needed(self, call: Call) -> int:
        return TIME.needed(call)

    def caveats(self, call: Call) -> list[str]:
        if _drops(call) and (call["input"].is_cuda or TIME.most(call, 1) > 1):
            return ["The dropout between the RNN's layers draws other masks than cuDNN would have."]
        return []

    def describe(self, call: Call, operation: Operation) -> Operation:
        return replace(operation, sequence_length=self.size(call))

    def substitute(self, call: Call) -> Any:
        """Under autocast cuDNN gives float16, whichever type was asked for."""
        given = call["input"]
        if not self.replaces_cudnn(call):
            return call()
        casts = torch.is_autocast_enabled(given.device.type) and given.dtype != torch.float64
        dtype = torch.float16 if casts else given.dtype
        wide = _working_type(dtype)
        widened = {name: map_tensors(lambda t: t.to(dtype).to(wide), call[name]) for name in ("input", "hx", "weight")}
        with torch.autocast(given.device.type, enabled=False):
            return tuple(output.to(dtype) for output in call.but(**widened)())


class Time(Axis):
    """cuDNN's limit is on the length of a sequence. Each chunk begins with the state that the one before has left."""

    name = "time"

    def most(self, call: Call, min_batch: int) -> int:
        return _steps(call) // (MAX_GRID // 8) if _steps(call) > MAX_GRID // 2 else 1

    def needed(self, call: Call) -> int:
        return max(1, -(-_steps(call) // MAX_GRID))

    def in_chunks(self, call: Call, count: int, run: Run) -> Any:
        call = call.through(run)
        time = 1 if call["batch_first"] else 0
        state = tuple(call["hx"]) if isinstance(call["hx"], (tuple, list)) else (call["hx"],)
        if not call["bidirectional"]:
            output, state = _along_time(call, call["input"], state, time, count)
            return (output, *state)
        # A layer needs both directions of the layer below, whole, so each direction of each layer runs alone.
        runs = 2 * call["num_layers"]
        share = len(call["weight"]) // runs
        sequence, outputs, finals = call["input"], [], []
        for index in range(runs):
            weights = call["weight"][index * share : (index + 1) * share]
            alone = call.but(weight=weights, num_layers=1, dropout=0.0, bidirectional=False)
            first = tuple(part[index : index + 1] for part in state)
            with warnings.catch_warnings():  # cuDNN copies these few weights, and says so
                warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
                output, final = _along_time(alone, sequence.flip(time) if index % 2 else sequence, first, time, count)
            outputs.append(output.flip(time) if index % 2 else output)
            finals.append(final)
            if index % 2:
                sequence, outputs = torch.cat(outputs, -1), []
                if index < runs - 1:
                    sequence = torch.dropout(sequence, call["dropout"], call["train"])
        return (sequence, *(torch.cat(parts) for parts in zip(*finals, strict=True)))


TIME = Time()


class CudnnRnnBackward(Rnn):
    """cuDNN's own kernel for an RNN's gradients."""

    def substitute(self, call: Call) -> Any:
        """cuDNN's saved state is of no use to torch's own kernels, so the forward is computed again."""
        if _drops(call):
            raise NotApplicable("only cuDNN knows the dropout masks of this RNN")
        dtype = call["input"].dtype
        with torch_private.autograd_inside_kernel(), torch.autocast(call["input"].device.type, enabled=False):
            given = (call["input"], call["hx"], call["cx"], *in_their_shapes(call))
            sequence, *rest = (_leaf(tensor, _working_type(dtype)) for tensor in given)
            hx, cx, *weights = rest
            state = (hx, cx) if MODES[call["mode"]] == "lstm" else hx
            has_biases = call["weight_stride0"] >= 4
            options = (state, weights, has_biases, call["num_layers"], 0.0, False, call["bidirectional"])
            function = getattr(torch_private.RNN_NAMESPACE, MODES[call["mode"]])
            if call["batch_sizes"]:
                outputs = function(sequence, torch.tensor(call["batch_sizes"], device="cpu"), *options)
            else:
                outputs = function(sequence, *options, call["batch_first"])
            incoming = (call["grad_output"], call["grad_hy"], call["grad_cy"])
            pairs = [(output, grad) for output, grad in zip(outputs, incoming, strict=False) if grad is not None]
            leaves = [leaf for leaf in (sequence, *rest) if leaf is not None]
            found = iter(
                torch.autograd.grad([o for o, _ in pairs], leaves, [g for _, g in pairs], materialize_grads=True)
            )
        grads = [None if leaf is None else next(found).to(dtype) for leaf in (sequence, *rest)]
        return (*grads[:3], list(map(Tensor.reshape_as, cast(list[Tensor], grads[3:]), call["weight"])))


def in_their_shapes(call: Call) -> list[Tensor]:
    """Under autocast, cuDNN's backward gets each weight as one column."""
    each, state = call["weight_stride0"], call["hx"] if call["cx"] is None else call["cx"]
    rows = state.shape[-1] * (1, 1, 4, 3)[call["mode"]]
    shapes = [(rows, -1), (rows, -1), *[(-1,)] * (2 if each >= 4 else 0), (call["hx"].shape[-1], -1)]
    return [weight.reshape(shapes[index % each]) for index, weight in enumerate(call["weight"])]


def _along_time(
    call: Call, sequence: Tensor, state: tuple[Tensor, ...], time: int, count: int
) -> tuple[Tensor, tuple[Tensor, ...]]:
    outputs = []
    for chunk in sequence.chunk(count, time):
        output, *carried = call.but(input=chunk, hx=state if len(state) > 1 else state[0])()
        outputs.append(output)
        state = tuple(carried)
    return torch.cat(outputs, time), state


def _drops(call: Call) -> bool:
    return bool(call["train"] and call["dropout"] and call["num_layers"] > 1)


def _steps(call: Call) -> int:
    packed = call["batch_sizes"] is not None and len(call["batch_sizes"])
    return packed or int(call["input"].shape[1 if call["batch_first"] else 0])


def _working_type(dtype: torch.dtype) -> torch.dtype:
    """cuDNN sums in float32, where torch's own kernels would round the weights' gradients at every time step."""
    return torch.float32 if dtype in precision.HALVES else precision.working_type(dtype, "rnn")


def _leaf(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    return None if tensor is None else tensor.detach().to(dtype).requires_grad_()
