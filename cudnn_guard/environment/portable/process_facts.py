"""Facts about this process that need no torch."""

import os
import platform
import re
import sys
from typing import Any

from .errors import noting

MAPS = "/proc/self/maps"
DRIVER_VERSION = "/proc/driver/nvidia/version"

# Whole names, never prefixes: a prefix would also let in someone's NVIDIA_API_KEY.
VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_DEVICE_ORDER",
    "CUDA_DISABLE_PTX_JIT",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_HOME",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_PATH",
    "CUDA_VISIBLE_DEVICES",
    "CUDNN_CONV_WSCAP_DBG",
    "CUDNN_ERRATA_JSON_FILE",
    "CUDNN_FRONTEND_LOG_INFO",
    "CUDNN_LIB_CONFIG",
    "CUDNN_LOGDEST_DBG",
    "CUDNN_LOGLEVEL_DBG",
    "CUDNN_PATH",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "LOCAL_RANK",
    "NVIDIA_TF32_OVERRIDE",
    "NVIDIA_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "PYTORCH_NVML_BASED_CUDA_CHECK",
    "PYTORCH_SKIP_CUDNN_COMPATIBILITY_CHECK",
    "TORCH_CUDNN_SDPA_DEPRIORITIZED",
    "TORCH_CUDNN_SDPA_ENABLED",
    "TORCH_CUDNN_USE_HEURISTIC_MODE_B",
    "TORCH_CUDNN_V8_API_DISABLED",
    "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT",
)

# cuDNN, what it calls, and the driver. Wheels add a hash to some names: libcudart-d0da41ae.so.11.0.
LIBRARY = re.compile(r"lib(cudnn\w*|cublas|cublasLt|cudart|cuda|nvrtc|nvJitLink)(?:-[0-9a-f]{8})?\.so[.\d]*$")


def read(unreadable: "list[str]") -> "dict[str, Any]":
    facts: dict[str, Any] = {
        "python": "{}.{}.{}".format(*sys.version_info),
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
    }
    with noting(unreadable, "operating system"):
        facts["os"] = f"{platform.system()} {platform.release()} {platform.machine()}"
    with noting(unreadable, "loaded libraries"):
        facts["libraries"] = loaded_libraries()
    with noting(unreadable, "the kernel's driver"):
        facts["kernel_driver"] = _kernel_driver()
    return facts


def loaded_libraries() -> "list[str]":
    if not os.path.exists(MAPS):
        raise OSError("they are listed only on Linux")
    with open(MAPS, "rb") as maps:
        mapped = {line[line.find(b"/") : -1] for line in maps if b"libcu" in line or b"libnv" in line}
    paths = {os.fsdecode(path).replace(" (deleted)", "") for path in mapped}
    return sorted(path for path in paths if LIBRARY.match(os.path.basename(path)))


def _kernel_driver() -> "str | None":
    """The kernel module's version, which is readable even when NVML refuses to work with it."""
    if not os.path.exists(DRIVER_VERSION):
        return None
    with open(DRIVER_VERSION, encoding="ascii", errors="replace") as file:
        match = re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)\s", file.readline())
    return match.group(1) if match else None
