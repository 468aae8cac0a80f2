"""The check of `doctor`: a real overflow, in a process of its own."""

from __future__ import annotations

import torch

from cudnn_guard.allocator import fallback, native

_MIB = 2**20


def run(device: torch.device) -> dict[str, str]:
    """The `status` and the `detail` of the check."""
    if device.type != "cuda":
        missing = "" if native.PATH.exists() else f", and this installation has no {native.PATH.name}"
        return {"status": "skipped", "detail": f"there is no GPU{missing}"}
    fallback.set_limits(None, {})
    torch.cuda.empty_cache()
    total, before = torch.cuda.get_device_properties(device).total_memory, torch.cuda.memory_reserved(device)
    try:
        if reason := fallback.why_missing() or fallback.why_pointless(device):
            return {"status": "skipped", "detail": f"a full GPU will raise its error, since {reason}"}
        torch.cuda.set_per_process_memory_fraction((before + 24 * _MIB) / total, device)
        values = torch.ones(16 * _MIB, dtype=torch.int32, device=device).add_(1)
        if not fallback.holds(values.untyped_storage()):
            return {"status": "failed", "detail": "a tensor beyond the memory cap did not go to host memory"}
        if not bool((values.cpu() == 2).all()):
            return {"status": "failed", "detail": "kernels gave wrong values in host memory"}
    except torch.cuda.OutOfMemoryError:
        reason = fallback.why_missing() or "the host has no memory to spare, or cannot pin it"
        return {"status": "skipped", "detail": f"a full GPU will raise its error, since {reason}"}
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
        fallback.set_limits(0, {})
    return {"status": "passed", "detail": f"up to {(fallback.room(None) + fallback.pinned()) / 2**30:.0f} GiB"}
