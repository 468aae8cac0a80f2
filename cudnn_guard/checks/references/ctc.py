"""The CTC loss, on torch's own kernel."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from cudnn_guard.checks.references.reference import Outputs, Pair, Reference, Rounding
from cudnn_guard.ops.call import Call
from cudnn_guard.ops.operation import Op


class Loss(Reference):
    """cuDNN computes the gradient in the forward pass, so that counts as an output."""

    outvotes_both = False  # torch's own kernel does not normalise its input, and the lengths decide which one runs

    def __init__(self, op: Op, call: Call) -> None:
        super().__init__(op, call)
        self._learns = torch.is_grad_enabled() and call["log_probs"].requires_grad

    @staticmethod
    def may_use_cudnn(call: Call) -> bool:
        return not call["log_probs"].is_cuda or call["targets"].dtype == torch.int32

    def outputs(self, call: Call, result: Any) -> Outputs:
        return [result, self._run(self.call)[1]] if self._learns else [result]

    def pairs(self, outputs: Outputs, rounded: Rounding) -> Iterator[Pair]:
        # cuDNN normalises its input, which some programs rely on. It takes only int32 targets.
        log_probs = rounded(self.call["log_probs"].float()).log_softmax(-1)
        if torch.are_deterministic_algorithms_enabled():  # which torch's kernel for the GPU is not
            log_probs = log_probs.cpu()
        targets = self.call["targets"].to(log_probs.device, torch.long)
        lengths = (torch.as_tensor(self.call[name]).flatten().tolist() for name in ("input_lengths", "target_lengths"))
        arguments = (log_probs, targets, *lengths, *self.call.args[4:])
        expected = self._run(Call(torch.ops.aten.ctc_loss.IntList, arguments, {}, self.call.names))
        for number, (output, wanted) in enumerate(zip(outputs, expected, strict=False)):
            if output is not None and wanted is not None:
                yield number, output, wanted.to(output.device)

    def _run(self, call: Call) -> tuple[Tensor, Tensor | None]:
        if not self._learns:
            return call(), None
        with torch.enable_grad():
            leaf = call["log_probs"].detach().requires_grad_()
            loss = call.but(log_probs=leaf)()
            return loss.detach(), torch.autograd.grad(loss.sum(), leaf)[0]
