"""Programs that answer a lack of memory themselves. With the error cured, they would keep a batch that is too large."""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType

from cudnn_guard import torch_private

_SEARCHES = (".tuner.batch_size_scaling", "ultralytics.utils.autobatch")  # the ends of the modules' names
_YOLO_RETRIES = 3


def why_it_needs_the_error() -> str | None:
    """Why the caller must see the error, if it takes more from it than the size of one step's batch."""
    callers = _callers()
    if any(module.endswith(_SEARCHES) for module, _ in callers):
        return "the program is looking for the largest batch that fits, and needs to see the error"
    if _yolo_would_halve(next((frame for module, frame in callers if module == "ultralytics.engine.trainer"), None)):
        return "ultralytics answers it by halving its batch, and with it the larger batch of its validation"
    return None


def shrinks_its_batch() -> bool:
    """The same, or it halves its batch until that fits."""
    return bool(why_it_needs_the_error()) or any(module == "accelerate.utils.memory" for module, _ in _callers())


def _yolo_would_halve(frame: FrameType | None) -> bool:
    """Whether ultralytics would halve its batch, as it does in its first epoch on one GPU."""
    if frame is None or frame.f_code.co_name != "_do_train":
        return False
    variables = frame.f_locals
    trainer, epoch = variables.get("self"), variables.get("epoch", -1)
    if isinstance(variables, dict):  # before Python 3.13 it is a copy that the frame keeps, with the failed batch in it
        variables.clear()
    return (
        getattr(trainer, "_oom_retries", _YOLO_RETRIES) < _YOLO_RETRIES
        and getattr(trainer, "batch_size", 1) > 1
        and epoch == getattr(trainer, "start_epoch", None)
        and frame.f_globals.get("RANK") == -1
    )


def _callers() -> list[tuple[str, FrameType]]:
    """The calling frames with their modules' names, innermost first. Autograd's threads add the main one's."""
    main = threading.main_thread()
    starts = [sys._getframe(2)]  # not the caller's: a frame that held itself would keep its callers' tensors in a cycle
    if torch_private.in_backward() and threading.get_ident() != main.ident:
        starts.append(sys._current_frames().get(main.ident or 0, starts[0]))
    frames = (frame for start in starts for frame, _ in traceback.walk_stack(start))
    return [(str(frame.f_globals.get("__name__")), frame) for frame in frames]
