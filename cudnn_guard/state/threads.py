"""Whether another thread may have used what a rollback would restore."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Sequence
from types import FrameType

from cudnn_guard import torch_private

# Their threads neither draw from the global generators nor touch a model.
_SERVICES = (
    *("cudnn_guard", "torch", "tqdm", "loguru", "wandb", "tensorboard", "mlflow", "sentry_sdk", "huggingface_hub"),
    *("ipykernel", "IPython", "jupyter_client", "jupyter_core", "zmq", "tornado", "decorator", "debugpy", "pydevd"),
    *("transformers.safetensors_conversion", "execnet", "pytest_timeout"),
    *("multiprocessing.queues", "multiprocessing.resource_sharer", "logging.handlers", "concurrent.futures.process"),
)


def are_others_running(at_start: Sequence[threading.Thread] = ()) -> bool:
    """`at_start` has the threads at the start of the call. One that has ended counts, unless it is autograd's."""
    alive = threading.enumerate()
    if not all(thread in alive or _is_ours(thread) or thread.name.startswith("Dummy-") for thread in at_start):
        return True
    frames = sys._current_frames()
    frames.pop(threading.get_ident())  # a frame that held itself would keep its callers' tensors in a cycle
    ours = {thread.ident for thread in alive if _is_ours(thread)}
    return not all(ident in ours or _is_harmless(top) for ident, top in frames.items())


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
