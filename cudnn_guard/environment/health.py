"""Whether a device can still run a kernel."""

from __future__ import annotations

import numbers
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cudnn_guard.environment import deadline, gpus, nvml
from cudnn_guard.environment.portable import torch_facts
from cudnn_guard.environment.portable.errors import error_text

if TYPE_CHECKING:
    import torch

# A device that refuses for one of these reasons is alive: it is full, or another thread is capturing a graph.
_ALIVE = ("out of memory", "can't allocate memory", "when stream is capturing", "capturing blocking stream")


@dataclass(frozen=True)
class Health:
    healthy: bool
    error: str | None = None  # what the kernel raised, or that it timed out


def device_is_healthy(device: torch.device | str | int | None = None, timeout: float = 10.0) -> bool:
    """Launch a small kernel, wait for it, and say whether that worked.

    False means that the CUDA context has died, that the build has no code for this GPU, that CUDA cannot start, or
    that the device did not finish its queued work in time. A GPU that is only full is healthy. While the calling
    thread captures a CUDA graph, nothing is launched and the answer is True.

    Args:
        device: Defaults to the calling thread's current CUDA device, or to the CPU on a machine without a GPU.
        timeout: Seconds to wait for the device.
    """
    return check_device(device, timeout).healthy


def check_device(device: torch.device | str | int | None = None, timeout: float = 10.0) -> Health:
    """`device_is_healthy`, with the reason."""
    _check_timeout(timeout)
    target = _parse(device)
    if is_capturing():
        return Health(True)
    try:
        target = _with_current_index(target)
    except Exception as error:
        return Health(False, error_text(error))
    subject = "the default device" if target is None else str(target)
    try:
        return deadline.call(subject, lambda: _probe(target), float(timeout))
    except deadline.Overdue:
        return Health(False, f"timed out: {subject} did not finish a small kernel within {float(timeout):g} s")


def is_capturing() -> bool:
    """Whether the calling thread's stream is capturing a CUDA graph. Never raises and never starts CUDA."""
    return torch_facts.is_capturing(sys.modules.get("torch"))


def _launch(device: torch.device) -> None:
    import torch

    if device.type == "cuda":
        torch.cuda.init()  # gives the plainest reason where CUDA cannot start
        torch.cuda.set_device(device)  # a new thread starts on device 0, and must not make a context there
        torch.cuda.synchronize(device)  # before allocating, so that a full card cannot hide an earlier fault
    # Synchronising passes on a build with no code for this GPU; only a launch fails. Reading back waits for it.
    values = torch.ones(2, dtype=torch.float32, device=device).tolist()
    if values != [1.0, 1.0]:
        raise RuntimeError(f"a kernel that writes ones on {device} gave {values}")


def _probe(device: torch.device | None) -> Health:
    # In its own thread the probe is outside the caller's dispatch modes, autocast and inference mode, and CUDA's
    # last error, which is kept for each thread, goes away with it.
    try:
        _launch(_first_device() if device is None else device)
    except Exception as error:
        text = error_text(error)
        if not any(reason in text.lower() for reason in _ALIVE) and type(error).__name__ != "OutOfMemoryError":
            return Health(False, text)
    return Health(True)


def _first_device() -> torch.device:
    """The default before CUDA has started. Asking starts the driver, so this too runs under the deadline."""
    import torch

    # Where there is a GPU that torch cannot see, trying it gives the reason.
    if torch.cuda.is_available() or (torch.version.cuda is not None and gpus.is_expected(nvml.read())):
        return torch.device("cuda", 0)
    return torch.device("cpu")


def _with_current_index(device: torch.device | None) -> torch.device | None:
    import torch

    if device is not None and (device.type != "cuda" or device.index is not None):
        return device
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return None if device is None else torch.device("cuda", 0)


def _parse(device: object) -> torch.device | None:
    import torch

    if device is None:
        return None
    message = f"device must be None, a GPU's index, a torch.device or a name such as 'cuda:0' or 'cpu', not {device!r}"
    if isinstance(device, bool) or not isinstance(device, (int, str, torch.device)):
        raise TypeError(message)
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    try:
        parsed = torch.device(name)
    except RuntimeError:
        raise ValueError(message) from None
    if parsed.type == "meta" or str(parsed) != name:  # torch wraps an index that does not fit in a byte
        raise ValueError(message)
    return parsed


def _check_timeout(timeout: object) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be more than 0 seconds, not {timeout!r}")
