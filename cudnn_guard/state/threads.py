"""Whether another thread may have used what a rollback would restore."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
from types import FrameType

from cudnn_guard import torch_private

# Their threads neither draw from the global generators nor touch a model.
_SERVICES = (
    *("cudnn_guard", "torch", "tqdm", "loguru", "wandb", "tensorboard", "mlflow", "sentry_sdk", "huggingface_hub"),
    *("ipykernel", "IPython", "jupyter_client", "jupyter_core", "zmq", "tornado", "decorator", "debugpy", "pydevd"),
    *("transformers.safetensors_conversion", "execnet", "pytest_timeout"),
    *("multiprocessing.queues", "multiprocessing.resource_sharer", "logging.handlers", "concurrent.futures.process"),
)
_POOLS = "concurrent.futures.thread"
_HAS_EXACT_CLOCKS = sys.platform == "linux" and time.thread_time_ns() != time.thread_time_ns()  # a sandbox's may tick


class OtherThreads:
    """The program's threads from one moment on. A pool's worker does not count while it has had no job since."""

    def __init__(self) -> None:
        self._at_start = threading.enumerate()
        self._clocks = {each.ident: _pool_clock(each) for each in self._at_start} if len(self._at_start) > 1 else {}

    def obstacle(self) -> str | None:
        """A sentence that names one which may have run. One that has ended counts, unless it is autograd's."""
        alive = {thread.ident: thread for thread in threading.enumerate()}
        ended = (each for each in self._at_start if alive.get(each.ident) is not each and not _is_ours(each))
        names = [thread.name for thread in ended if not thread.name.startswith("Dummy-")]
        frames = sys._current_frames()
        frames.pop(threading.get_ident())  # a frame that held itself would keep its callers' tensors in a cycle
        for ident, top in frames.items():
            thread = alive.get(ident)
            if not (thread and (_is_ours(thread) or self._has_rested(thread, top))) and not _is_harmless(top):
                names.append(thread.name if thread else str(ident))
        return f"another thread ({names[0]}) is running, whose work a rollback could undo" if names else None

    def _has_rested(self, thread: threading.Thread, top: FrameType) -> bool:
        before = self._clocks.get(thread.ident)
        if before is None or top.f_globals.get("__name__") != _POOLS:
            return False
        waiting = top.f_locals.get("work_queue")
        return waiting is not None and waiting.empty() and _pool_clock(thread) == before


def are_others_running() -> bool:
    return OtherThreads().obstacle() is not None


def _pool_clock(thread: threading.Thread) -> int | None:
    """The CPU time of a `ThreadPoolExecutor`'s worker. `pthread_getcpuclockid` may crash on a thread that has ended."""
    if _HAS_EXACT_CLOCKS and thread.native_id and getattr(vars(thread).get("_target"), "__module__", "") == _POOLS:
        with contextlib.suppress(OSError):
            return time.clock_gettime_ns(~thread.native_id << 3 | 6)  # Linux's id of a thread's CPU clock
    return None


def _is_ours(thread: threading.Thread) -> bool:
    return thread.name.startswith("cudnn_guard")


def _is_harmless(top: FrameType) -> bool:
    if top.f_code.co_name == torch_private.RUN_BACKWARD and torch_private.in_backward():  # it waits for this one
        return True
    homes = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(top)]
    if set(homes) == {"threading"}:  # a timer that has not gone off
        return top.f_code.co_name == "wait"
    entry = (home for home in reversed(homes) if _is_service(home) or not _is_standard(home))
    runs_the_program = any(home == "__main__" or home.startswith("torch.nn.") for home in homes)
    return _is_service(next(entry, "")) and not runs_the_program


def _is_service(home: str) -> bool:
    return any(home == name or home.startswith(f"{name}.") for name in _SERVICES)


def _is_standard(home: str) -> bool:
    return home.partition(".")[0] in sys.stdlib_module_names
