"""Recognise a GPU error by its message, strictly: a false match makes the guard retry an unrelated error."""

from __future__ import annotations

import enum
import re

from cudnn_guard.diagnosis.tables.statuses import (
    FATAL_CUDA_ERRORS,
    MISCALCULATION,
    NON_FINITE_VALUES,
    SETUP_CUDA_ERRORS,
    WRONG_VALUES,
)
from cudnn_guard.diagnosis.text import pattern


class FaultKind(str, enum.Enum):
    """The class of a GPU error, which decides what the guard does about it."""

    CUDNN = "cudnn"  # retry, after releasing the cache if `may_hide_memory`
    MEMORY = "memory"  # release the cache, then use less memory
    SIZE = "size"  # split the call
    DEVICE = "device"  # report it, and never retry


_CUDA_ERROR = r"(?:CUDA (?:driver )?error|cuda runtime error \(\d+\) ?|Triton Error \[CUDA\]): "
# These libraries allocate outside torch's allocator as they create a handle or a plan, and do not say that it failed.
_LIBRARY_START = (
    r"(?:CUDA|cusolver) error: CU[A-Z]+_STATUS_(?:NOT_INITIALIZED|INTERNAL_ERROR|not initialized|internal error),? "
    r"when calling `? ?cu\w+Create\(|cuFFT error: CUFFT_INTERNAL_ERROR"
)
_HIDES_MEMORY = rf"CUDNN_STATUS_(?:INTERNAL_ERROR|NOT_INITIALIZED)|{_LIBRARY_START}"
# A rank that ran a collective again would be out of step with its peers, whatever CUDA's error inside it was.
_COLLECTIVE = (
    r"ncclUnhandledCudaError|NCCL error\b[^\n]{0,300}?unhandled cuda error"
    r"|(?:Process group|NCCL) watchdog thread terminated with exception: CUDA error"
)
# Flash attention and some pools and upsamplings put the batch in a dimension of the grid that ends at 65,535.
_GRID_TOO_LARGE = _CUDA_ERROR + r"invalid (?:configuration )?argument"

# In order of precedence, since a message about memory may also name cuDNN.
_FORMS = {
    FaultKind.MEMORY: (
        r"(?:CUDA|HIP) out of memory",
        _CUDA_ERROR + r"(?:out of memory|CUBLAS_STATUS_ALLOC_FAILED)",
        r"(?:CUDNN|CUBLAS)_STATUS_(?:ALLOC|INTERNAL_ERROR_(?:HOST|DEVICE)_ALLOCATION)_FAILED",
        r"(?:CUFFT|CUSOLVER_STATUS|CUSPARSE_STATUS)_ALLOC_FAILED",
        # On MIG and Jetson, the allocator fails as it asks NVML for the figures of its out-of-memory message.
        r"NVML_SUCCESS == [^\n]{0,200}?INTERNAL ASSERT FAILED at [^\n]{0,300}?CUDACachingAllocator\.cpp",
        r"Not enough memory for workspace",
        r"DefaultCPUAllocator: (?:can't allocate|not enough) memory",
        r"CUDA ran out of memory outside PyTorch's allocator",
        r"Allocation on device(?: \d+)?(?: would exceed allowed memory| *$)",  # the cudaMallocAsync allocator
        r"cuDNN SDPA execution failed(?s:.{0,2000}?)"
        r"(?:err 2 != CUDA_SUCCESS|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation)",
    ),
    FaultKind.CUDNN: (
        _LIBRARY_START,
        NON_FINITE_VALUES,
        WRONG_VALUES,
        MISCALCULATION,
        r"(?:b')?CUDNN_STATUS_(?!SUCCESS)[A-Z_]+\b(?![./]\w)",
        r"cuDNN error: CUDNN_",
        r"cuDNN Frontend error: ",
        r"CUDNN_BACKEND_\w+: ",
        r"(?:(?:GET|FIND) was )?unable to find an engine to execute this computation",
        r"Unable to find a valid cuDNN algorithm",
        r"no valid convolution algorithms available in CuDNN",
        r"Expected mha_graph(?:->|\.)",
        r"No available kernel\. +Aborting execution",
        r"Unable to load any of \{(?:lib)?cudnn",
        r"(?:Cannot|Could not) load symbol cu(?:dnn|blas)",
        r"cuDNN SDPA (?:execution failed|decode is disabled)",
        r"cuDNN version (?:incompatibility|mismatch|[\d.]+ is not compatible with devices)",
        r"cudnn RNN backward can only be called in training mode",
        r"(?:the )?derivative for '?_cudnn_rnn_backward",
        r"Double backwards is not supported for CuDNN RNNs",
        r"cuDNN supports only up to \d+ dimensions",
        r"cuDNN filters \(a\.k\.a\. weights\) must be contiguous",
        r"blank must be label 0 for cudnn_ctc_loss",
        r"rnn: [hc]x is not contiguous",
        r"getCudnnDataType(?:FromScalarType)?\(\) not supported for",
    ),
    FaultKind.SIZE: (
        r"Expected [^\n]{0,80}?canUse32BitIndexMath",
        r"(?:\w+ ){0,3}tensor must fit into 32-bit index math",
        r"[^\n/]{0,160}? (?:less|more) than INT_MAX elements",
        r"(?:Expected )?\w+\.numel\(\) <=? std::numeric_limits<int(?:32_t)?>::max\(\)",
        r"Efficient attention cannot produce valid seed and offset outputs",
        r"integer out of range *$",  # max pooling's
    ),
    FaultKind.DEVICE: (
        _CUDA_ERROR + "(?:" + "|".join(map(re.escape, (*FATAL_CUDA_ERRORS, *SETUP_CUDA_ERRORS))) + ")",
        r"CUDA error: CUBLAS_STATUS_",
        r"cublas runtime error ?: ",
        r"Found no NVIDIA driver on your system",
        r"The NVIDIA driver on your system is too old",
        r"CUDA driver initialization failed",
        r"Cannot re-initialize CUDA in forked subprocess",
        r"Torch not compiled with CUDA enabled",
        r"CUDA unknown error - this may be due to",
        r"Unexpected error from cudaGetDeviceCount\(\)",
    ),
}
# A form counts where a message can begin: on a new line, or after a wrapper's "prefix: ", a sentence or a [tag].
_START = r"(?im)(?:^|(?<=[:.\]] ))"
_EXPRESSIONS = ((FaultKind.DEVICE, _COLLECTIVE), *((kind, "|".join(forms)) for kind, forms in _FORMS.items()))
_TRACEBACK = re.compile(r"Traceback( of TorchScript[^\n(]*)? \(most recent call last\):")
_EXCEPTION_LINE = re.compile(r"^[\w.]*(?:Error|Exception): ", re.MULTILINE)


def classify(text: str, operation_kind: str | None = None) -> FaultKind | None:
    """The kind of fault that an exception's message reports, and None for any other error.

    `operation_kind` is the `Operation.kind` of the call that raised it, where that is known.
    """
    message = final_message(text)
    if operation_kind in ("attention", "pad", "pool", "upsample") and _has(message, _GRID_TOO_LARGE):
        return FaultKind.SIZE
    return next((kind for kind, expression in _EXPRESSIONS if _has(message, expression)), None)


def may_hide_memory(text: str) -> bool:
    """Whether the message is often a full card under another name, so that releasing the cache may cure it."""
    return _has(final_message(text), _HIDES_MEMORY)


def _has(message: str, expression: str) -> bool:
    return pattern(f"{_START}(?:{expression})").search(message) is not None


def final_message(text: str) -> str:
    """Drop the frames and source lines that DataParallel, TorchScript and torch.compile put into a message."""
    headers = list(_TRACEBACK.finditer(text))
    if not headers:
        text = text.lstrip()
    else:
        text = text[headers[-1].end() :]
        # TorchScript prints source lines as they are, so there indentation does not tell them from the error.
        if headers[-1][1] and (errors := list(_EXCEPTION_LINE.finditer(text))):
            text = text[errors[-1].start() :]
    return "\n".join(line for line in text.splitlines() if line[:1].strip())
