"""A fallback is made of matrix products, which obey other precision flags than cuDNN does.

Those flags belong to the process, so changing one would change the results of other threads, and would not reach a
later backward pass. Where they allow more rounding than cuDNN's do, the fallback computes in a wider type instead.
"""

from __future__ import annotations

from typing import Any, Literal

import torch

HALVES = (torch.float16, torch.bfloat16)


def working_type(dtype: torch.dtype, kind: Literal["conv", "rnn"]) -> torch.dtype:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if dtype == torch.float32 and allows_tf32(matmul, matmul) and not allows_tf32(getattr(cudnn, kind, None), cudnn):
        return torch.float64
    if dtype == torch.float16 and getattr(matmul, "allow_fp16_accumulation", False):
        return torch.float32
    return dtype


def allows_tf32(new: Any, old: Any) -> bool:
    """From torch 2.9 on, reading `allow_tf32` raises once a program has set `fp32_precision`."""
    setting = getattr(new, "fp32_precision", None)
    return bool(old.allow_tf32 if setting is None else setting == "tf32")
