"""The one way to the log."""

from __future__ import annotations

import contextlib

from loguru import logger

from cudnn_guard import environment


def log(level: str, text: str) -> None:
    """Send finished text to the application's loguru sinks. A sink that fails is not the caller's problem."""
    with contextlib.suppress(Exception):
        rank, _ = environment.rank()
        # The text is an argument, so braces and angle brackets in it stay text. An exception is never passed:
        # sinks print the variables of its frames, secrets and tensors included.
        logger.bind(rank=rank).log(level, "{}{}", "" if rank is None else f"[rank {rank}] ", text)
