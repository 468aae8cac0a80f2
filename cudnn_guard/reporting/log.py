"""The one way to the log."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING

from loguru import logger

from cudnn_guard import environment
from cudnn_guard.reporting import call_site

if TYPE_CHECKING:
    from loguru import Record


def log(level: str, text: str) -> None:
    """Send finished text to the application's loguru sinks. A sink that fails is not the caller's problem."""
    with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        # A bar leaves its line, and is drawn again below. We leave tqdm's lock to the sinks, or could deadlock.
        with contextlib.suppress(Exception):
            stack.enter_context(sys.modules["tqdm"].tqdm.external_write_mode(file=sys.stderr, nolock=True))
        rank, _ = environment.rank()
        # The text is an argument, so braces and angle brackets in it stay text. An exception is never passed:
        # sinks print the variables of its frames, secrets and tensors included.
        bound = logger.opt(depth=1).bind(cudnn_guard=True, rank=rank).patch(_point_at_the_user)
        bound.log(level, "{}{}", "" if rank is None else f"[rank {rank}] ", text)


def _point_at_the_user(record: Record) -> None:
    """Give the record the place in the user's program. Its name stays within the package, since filters go by that."""
    if (site := call_site.current()) is not None:
        record["name"], record["function"], record["line"] = f"cudnn_guard.{site.module}", site.function, site.line
        record["file"].path, record["file"].name = site.path, os.path.basename(site.path)
        record["module"] = os.path.splitext(record["file"].name)[0]
