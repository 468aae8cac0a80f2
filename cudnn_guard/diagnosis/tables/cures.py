"""What people do against a GPU error, and the cause that it points to if it helps."""

from __future__ import annotations

from cudnn_guard.diagnosis.facts import Cause
from cudnn_guard.diagnosis.reporter import Action

CURES: dict[Cause, tuple[Action, ...]] = {
    "bad_index": (Action.FIX_INDICES,),
    "usage_error": (Action.CHOOSE_GPU, Action.SPAWN),
    "library_conflict": (Action.LIBRARY_PATH, Action.REMOVE_CUDNN, Action.REINSTALL),
    "driver_mismatch": (Action.UPDATE_DRIVER, Action.REBOOT),
    "cudnn_bug": (Action.CHANGE_VERSION, Action.FLOAT32, Action.BENCHMARK),
    "hardware": (Action.REPLACE_HARDWARE,),
    "out_of_memory": (
        *(Action.NO_GRAD, Action.NO_PINNING, Action.FEWER_WORKERS, Action.STOP_OTHERS, Action.ALLOCATOR_SETTING),
        *(Action.SMALLER_MODEL, Action.CHECKPOINTING),
    ),
}

# The guard does these itself, and `Facts` says how they went: by the name of its remedy.
REMEDIES = {
    Action.SMALLER_BATCH: "split_batch",
    Action.SMALLER_INPUT: "split_batch",
    Action.DISABLE_CUDNN: "disable_cudnn",
    Action.RELEASE_MEMORY: "release_memory",
}

# These take a minute and the guard cannot stand in for them, so they go ahead of it and of any other test.
QUICK = frozenset({Action.CHOOSE_GPU, Action.NO_GRAD, Action.NO_PINNING, Action.REBOOT, Action.FLOAT32})
