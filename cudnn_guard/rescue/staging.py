"""Host buffers that receive a copy of tensors without the host waiting for the GPU."""

from __future__ import annotations

import ctypes
import itertools
import time
from typing import Any

import torch

from cudnn_guard.rescue import serialization, shards

_serials = itertools.count(1)


class Buffers:
    """Room for one copy of the state, used again and again.

    Transfers are queued on the current stream, so they see every earlier update and no later one.
    """

    def __init__(self) -> None:
        self.serial = 0  # names the copy that is here; 0 while that is being overwritten
        self.size = 0  # bytes
        self.allocated = False  # whether the latest copy needed new memory
        self._sections: dict[str, list[torch.Tensor]] = {}
        self._origins: dict[str, list[torch.device]] = {}
        self._receipts: dict[torch.device, torch.Tensor] = {}
        self._awaited: list[ctypes.c_int64] = []
        self._immortal = False

    def fill(self, section: str, state: object) -> Any:
        """Start to copy `state`, and return it in plain types, with these buffers in the place of its tensors."""
        self.serial = 0
        buffers = self._sections.setdefault(section, [])
        origins = self._origins[section] = []
        # The sources are held so that a temporary's address cannot come round again and pass for a tied weight.
        copied: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.detach().to("cpu", copy=True)
            identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if identity not in copied:
                buffer = self._buffer(buffers, len(origins), tensor)
                origins.append(tensor.device)
                copied[identity] = buffer.copy_(tensor, non_blocking=tensor.is_cuda), tensor
            return copied[identity][0]

        # A buffer made in a validation's inference mode could never be written again.
        with torch.inference_mode(False), torch.no_grad():
            return serialization.encode(state, shards.by_local_part(copy))

    def seal(self) -> int:
        """Queue a receipt behind the transfers on each GPU, and return the copy's serial number.

        A dead context answers no question about an event, not even one that passed long ago. The receipt is a
        number that a kernel writes after the transfers, so it reaches the host only if the context outlived them.
        """
        serial = next(_serials)
        origins, awaited = self.origins(), []
        self.size = sum(buffer.nbytes for buffer, _ in origins)
        with torch.inference_mode(False):
            for device in {device for _, device in origins if device.type == "cuda"}:
                if device not in self._receipts:
                    self._receipts[device] = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
                stamp = torch.full((1,), serial, dtype=torch.int64, device=device)
                self._receipts[device].copy_(stamp, non_blocking=True)
                # Read without torch: a daemon thread that is inside it when the interpreter exits aborts the process.
                awaited.append(ctypes.c_int64.from_address(self._receipts[device].data_ptr()))
        self._awaited, self.serial = awaited, serial
        return serial

    def holds(self, serial: int, patience: float = 0.0) -> bool:
        """Whether that copy is here in full, or is within `patience` seconds. This makes no call to CUDA."""
        end = time.monotonic() + patience
        while self.serial == serial and any(receipt.value != serial for receipt in self._awaited):
            if time.monotonic() >= end:
                return False
            time.sleep(0.001)
        return self.serial == serial

    def origins(self) -> list[tuple[torch.Tensor, torch.device]]:
        """Each buffer in use, and the device that its contents came from."""
        return [
            pair for name, devices in self._origins.items() for pair in zip(self._sections[name], devices, strict=False)
        ]

    def never_free(self) -> None:
        """Keep the buffers for good. Freeing pinned memory records a CUDA event, which aborts on a dead context."""
        if self._receipts and not self._immortal:
            self._immortal = True
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _buffer(self, buffers: list[torch.Tensor], index: int, tensor: torch.Tensor) -> torch.Tensor:
        if index < len(buffers) and (buffers[index].shape, buffers[index].dtype) == (tensor.shape, tensor.dtype):
            return buffers[index]
        # With the source's strides (channels-last, say), the transfer needs no temporary on the GPU.
        strides = torch.empty_like(tensor, device="meta").stride()
        buffer = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        buffers[index : index + 1] = [buffer]
        self.allocated = True
        return buffer
