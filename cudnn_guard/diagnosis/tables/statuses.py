"""Status codes of cuDNN and CUDA, and the driver's Xid codes."""

from __future__ import annotations

# Source: cudnn.h of cuDNN 7 and cudnn_graph.h of cuDNN 9.24. Caffe and ONNX Runtime print the numbers.
CUDNN_STATUSES = {
    1: "NOT_INITIALIZED",
    2: "ALLOC_FAILED",
    3: "BAD_PARAM",
    4: "INTERNAL_ERROR",
    5: "INVALID_VALUE",
    6: "ARCH_MISMATCH",
    7: "MAPPING_ERROR",
    8: "EXECUTION_FAILED",
    9: "NOT_SUPPORTED",
    10: "LICENSE_ERROR",
    11: "RUNTIME_PREREQUISITE_MISSING",
    14: "VERSION_MISMATCH",
    1001: "NOT_INITIALIZED",
    1002: "SUBLIBRARY_VERSION_MISMATCH",
    1008: "SUBLIBRARY_LOADING_FAILED",
    2000: "BAD_PARAM",
    3000: "NOT_SUPPORTED",
    3005: "NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER",
    3006: "NOT_SUPPORTED_INCOMPATIBLE_CUDART",
    3007: "NOT_SUPPORTED_ARCH_MISMATCH",
    3008: "NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING",
    3009: "NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE",
    3010: "NOT_SUPPORTED_SHARED_MEMORY_INSUFFICIENT",
    4000: "INTERNAL_ERROR",
    4001: "INTERNAL_ERROR_COMPILATION_FAILED",
    4003: "INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
    4004: "INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    4006: "INTERNAL_ERROR_TEXTURE_CREATION_FAILED",
    5000: "EXECUTION_FAILED",
    5001: "EXECUTION_FAILED_CUDA_DRIVER",
    5002: "EXECUTION_FAILED_CUBLAS",
    5003: "EXECUTION_FAILED_CUDART",
}

# Source: driver_types.h of CUDA 13.0, with the texts of cudaGetErrorString.
FATAL_CUDA_ERRORS = (
    # The header says that the process must be restarted after these.
    "Invalid access of peer GPU memory",
    "an illegal memory access was encountered",
    "the launch timed out and was terminated",
    "device-side assert triggered",
    "hardware stack error",
    "an illegal instruction was encountered",
    "misaligned address",
    "operation not supported on global/shared address space",
    "invalid program counter",
    "unspecified launch failure",
    "tensor memory not completely freed",
    "the MPS client has been terminated",
    "an async error has occured in external entity",
    # It does not say so of these, but no retry gets past them.
    "uncorrectable ECC error",
    "uncorrectable NVLink error",
    "context is destroyed",
    "driver shutting down",
    "unknown error",
)
SETUP_CUDA_ERRORS = (
    "initialization error",
    "CUDA driver is a stub library",
    "CUDA driver version is insufficient",
    "invalid device function",
    "no CUDA-capable device is detected",
    "no kernel image is available",
    "a PTX JIT compilation failed",
    "the provided PTX was compiled with an unsupported toolchain",
    "system not yet initialized",
    "system has unsupported display driver",
    "forward compatibility was attempted",
    "CUDA-capable device(s) is/are busy or unavailable",
    "all CUDA-capable devices are busy or unavailable",
)

_RESET = "Reset the GPU or reboot, and have the card checked if it comes back."
_LINK = "Reboot. If it comes back, check the card's power cables, cooling and slot, then call the vendor."
_FIRMWARE = "Reset the GPU or power-cycle the machine, and update the driver."

# Source: docs.nvidia.com/deploy/xid-errors. Code: (meaning, action).
HARDWARE_XIDS = {
    32: ("a corrupted PCIe transfer", _LINK),
    48: ("a double-bit ECC error", _RESET),
    62: ("the GPU's microcontroller halted", _RESET),
    63: ("a retired memory page or remapped row", "Reset the GPU, so that the remapping takes effect."),
    64: ("a failure to retire bad memory", "Have the card checked."),
    74: ("an NVLink error", _RESET),
    79: ("the GPU fell off the bus", _LINK),
    92: ("a high rate of single-bit ECC errors", "Have the card checked."),
    94: ("a contained memory error", "Restart the job, and reset the GPU when convenient."),
    95: ("an uncontained memory error", _RESET),
    109: ("a context switch timed out", _FIRMWARE),
    119: ("the GPU's firmware timed out", _FIRMWARE),
    120: ("an error in the GPU's firmware", _FIRMWARE),
    140: ("an unrecovered ECC error", _RESET),
    143: ("the GPU failed to initialise", _RESET),
    **dict.fromkeys(range(144, 151), ("an NVLink error", _RESET)),
    154: ("the driver asks for a recovery action", "Do what that line of the log says: reset the GPU or reboot."),
}
# These are usually a program's own doing, and on a shared machine perhaps another program's.
APPLICATION_XIDS = {13: "an engine exception", 31: "a memory fault", 43: "a software fault", 137: "a bad peer access"}

# The messages of the guard's own checks. A log or a stored incident has nothing but these to show that one failed.
NON_FINITE_VALUES = "cuDNN produced non-finite values"
WRONG_VALUES = "cuDNN gave wrong values"
MISCALCULATION = "the GPU gave wrong values"
