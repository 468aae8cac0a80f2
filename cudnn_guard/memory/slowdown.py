"""How much of a pass's time on the GPU goes to host memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


class Meter:
    """The stopwatch of one forward pass and its backward pass. Without a device it measures nothing."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device, self._stopped = device, False
        self._whole: list[tuple[Any, Any]] = []  # pairs of events
        self._host: list[tuple[Any, Any]] = []

    def stop(self) -> None:
        self._stopped = True

    def mark(self) -> Any:
        if self._device is None or self._stopped:
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def add_host_time(self, since: Any) -> None:
        if since is not None:
            self._host.append((since, self.mark()))

    @contextlib.contextmanager
    def on_host(self) -> Iterator[None]:
        start = self.mark()
        yield
        self.add_host_time(start)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        start = self.mark()
        yield
        if start is not None:
            self._whole.append((start, self.mark()))

    def describe(self, as_ratio: bool) -> str | None:
        """A first pass also allocates, fails and builds plans, so it would give too small a ratio."""
        if not (self._whole and self._host):
            return None
        host = _elapsed(self._host)
        whole = max(_elapsed(self._whole), 1.01 * host)
        ratio = f", so it is {whole / (whole - host):.1f} times as slow or more" if as_ratio and whole else ""
        return f"{host:,.0f} of its {whole:,.0f} ms{ratio}"


def _elapsed(spans: list[tuple[Any, Any]]) -> float:
    for _, end in spans:
        end.synchronize()
    return float(sum(start.elapsed_time(end) for start, end in spans))


def describe_size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{max(nbytes / 2**20, 1):,.0f} MiB"
