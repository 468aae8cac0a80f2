"""What is known about a failure. The guard, `doctor` and `explain` all fill in these records.

Every field may be unknown, which is `None` or empty. Memory is counted in bytes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Cause = Literal[
    "arch_mismatch",
    "driver_mismatch",
    "library_conflict",
    "library_missing",
    "out_of_memory",
    "size_limit",
    "bad_index",
    "usage_error",
    "cudnn_bug",
    "hardware",
    "unknown",
]
Confidence = Literal["certain", "likely", "possible"]
Installer = Literal["pip", "uv", "poetry", "conda", "embedded"]  # the last is the Python inside a Windows application


@dataclass(frozen=True)
class Process:
    """Another process that holds memory on a GPU."""

    pid: int
    memory: int | None = None


@dataclass(frozen=True)
class Gpu:
    """One GPU and the state of its memory."""

    name: str | None = None
    index: int | None = None  # as CUDA numbers it; None where CUDA_VISIBLE_DEVICES hides the card
    capability: tuple[int, int] | None = None
    memory_total: int | None = None
    memory_free: int | None = None
    memory_allocated: int | None = None  # live tensors of this process
    memory_reserved: int | None = None  # live tensors and the allocator's cache
    memory_limit: int | None = None  # set_per_process_memory_fraction, where one is set
    other_processes: tuple[Process, ...] = ()
    ecc_uncorrected: int | None = None


@dataclass(frozen=True)
class Environment:
    """The machine and its software."""

    python: str | None = None
    os: str | None = None
    framework: str | None = None  # "pytorch", "tensorflow", "jax", "onnxruntime", "caffe", ...
    framework_version: str | None = None
    cuda_build: str | None = None
    architectures: tuple[str, ...] = ()  # "sm_90", "compute_90"
    cudnn_built: str | None = None  # dotted, as "9.10.2"
    cudnn_loaded: str | None = None
    libraries: tuple[str, ...] = ()  # paths of the NVIDIA libraries that are loaded
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()
    xids: tuple[int, ...] = ()
    flags: dict[str, str] = field(default_factory=dict)  # "cudnn.benchmark": "False"
    variables: dict[str, str] = field(default_factory=dict)  # from an allow-list
    rank: int | None = None
    world_size: int | None = None
    unreadable: tuple[str, ...] = ()  # what could not be read, and why
    driver_cuda: str | None = None  # the newest CUDA that the driver runs, where a report names it
    cuda_toolkit: str | None = None  # the CUDA installed on the machine, where a report names one
    installer: Installer | None = None  # what installed torch
    packages: dict[str, str] = field(
        default_factory=dict
    )  # the versions of the guard and of the libraries in the stack


@dataclass(frozen=True)
class Operation:
    """The call that failed."""

    # "convolution", "batch_norm", "instance_norm", "rnn", "grid_sample", "affine_grid", "ctc" or "attention"
    kind: str | None = None
    phase: str | None = None  # "forward" or "backward"
    shapes: tuple[tuple[int, ...], ...] = ()  # of the tensor arguments, the input first
    dtypes: tuple[str, ...] = ()  # "float32", one for each shape
    sequence_length: int | None = None  # for an RNN
    output_elements: int | None = None
    device: int | None = None  # Gpu.index
    call: str | None = None  # JSON text with all but the values, from which `reporting/repro.py` writes a script


@dataclass(frozen=True)
class Holder:
    """Something that holds a part of a GPU's memory."""

    kind: str  # as listed in docs/reports.md
    name: str
    size: int


@dataclass(frozen=True)
class Fix:
    """A change to the program, and by how much it lowers the peak."""

    text: str
    saving: int
    fits: bool  # whether that is expected to be enough


@dataclass(frozen=True)
class Growth:
    """A holder that takes more with every step."""

    holder: str
    size: int  # for each unit
    unit: str  # "step" or "call"
    left: int  # the units until the host memory that the guard may take is used up too


@dataclass(frozen=True)
class Memory:
    """What held a GPU's memory as it ran short."""

    holders: tuple[Holder, ...] = ()  # the largest, and then the rest as one
    capacity: int | None = None  # the card's size, or the cap on this process
    need: int = 0  # the estimated peak of a step without the guard
    is_whole: bool = False  # otherwise the step had not come to its peak, so `need` and the savings are lower bounds
    fixes: tuple[Fix, ...] = ()  # the best first
    growth: Growth | None = None


@dataclass(frozen=True)
class Facts:
    """All that is known about a failure besides its message."""

    environment: Environment = field(default_factory=Environment)
    operation: Operation = field(default_factory=Operation)
    device_healthy: bool | None = None  # whether a small kernel ran after the failure
    device_error: str | None = None  # what that kernel raised, or that it timed out
    # What was tried, by the remedy's name: "release_memory", "disable_cudnn", "split_batch", "recompute" or
    # "host_memory".
    cured_by: str | None = None
    not_cured_by: tuple[str, ...] = ()
    form: Literal["decorator", "block", "run"] | None = None  # of the guard that saw the failure
    training: bool | None = None  # whether a graph was being recorded
    options: tuple[str, ...] = ()  # which of "host_memory" and "check_indices" that guard was given
    remedies: tuple[str, ...] | None = None  # those that it was allowed; None allows all
    eval_mode: bool | None = None  # whether the model was in eval mode
    transient: bool = False  # the same call passed when it was simply run again
    memory: Memory | None = None


@dataclass(frozen=True)
class Finding:
    """One possible cause."""

    cause: Cause
    confidence: Confidence
    evidence: str
    fix: str
