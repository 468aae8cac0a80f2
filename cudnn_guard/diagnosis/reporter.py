"""What a text says about the person who wrote it, which decides the advice that they can use."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from cudnn_guard.diagnosis.facts import Installer


class Action(enum.Enum):
    """Something that people try against a GPU error. The value names it in a sentence."""

    SMALLER_BATCH = "a smaller batch"
    SMALLER_INPUT = "a smaller input"
    DISABLE_CUDNN = "turning cuDNN off"
    SMALLER_MODEL = "a smaller model"
    LEANER_OPTIMIZER = "a leaner optimizer"
    LEANER_ATTENTION = "a leaner attention"
    CHUNKED_LOSS = "a loss in chunks"
    TILING = "tiling"
    CHECKPOINTING = "gradient checkpointing"
    NO_GRAD = "running without gradients"
    NO_PINNING = "turning pinned memory off"
    FEWER_WORKERS = "using fewer workers"
    CHOOSE_GPU = "choosing the GPU"
    RELEASE_MEMORY = "emptying the cache"
    ALLOCATOR_SETTING = "a setting of the allocator"
    STOP_OTHERS = "stopping other programs"
    LIBRARY_PATH = "changing the library path"
    REMOVE_CUDNN = "removing a copy of cuDNN"
    REINSTALL = "reinstalling"
    CHANGE_VERSION = "another version"
    UPDATE_DRIVER = "another driver"
    REBOOT = "a reboot"
    FLOAT32 = "float32"
    BENCHMARK = "changing `cudnn.benchmark`"
    FIX_INDICES = "correcting the labels or ids"
    SPAWN = "starting workers with `spawn`"
    REPLACE_HARDWARE = "replacing hardware"


@dataclass(frozen=True)
class Reporter:
    """The author of a report: what they run, how they install it, and what they have tried."""

    writes_code: bool = False  # most run someone else's program
    input_kind: str | None = None  # "audio", "text", "video", "volume" or "image"
    installer: Installer = "pip"
    system_installer: str | None = None  # "apt", "dnf" or "pacman"
    in_container: bool = False
    in_notebook: bool = False
    uses_guard: bool = False
    year: int | None = None  # in which the thread was opened
    system_cudnn: str | None = None  # words that name a copy of cuDNN outside the Python environment
    helped: frozenset[Action] = frozenset()
    failed: frozenset[Action] = frozenset()
