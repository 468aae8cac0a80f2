"""Recognise a GPU error by its message, strictly: a false match makes the guard retry an unrelated error."""

from __future__ import annotations

import re

from cudnn_guard.diagnosis.tables.statuses import FATAL_CUDA_ERRORS, SETUP_CUDA_ERRORS
from cudnn_guard.diagnosis.text import pattern

_CUDA_ERROR = r"(?:CUDA (?:driver )?error|cuda runtime error \(\d+\) ?): "

# In order of precedence, since a message about memory may also name cuDNN.
_FORMS = {
    "memory": (
        r"CUDA out of memory",
        _CUDA_ERROR + r"(?:out of memory|CUBLAS_STATUS_ALLOC_FAILED)",
        r"(?:CUDNN|CUBLAS)_STATUS_(?:ALLOC|INTERNAL_ERROR_(?:HOST|DEVICE)_ALLOCATION)_FAILED",
        r"Not enough memory for workspace",
        r"DefaultCPUAllocator: (?:can't allocate|not enough) memory",
        r"CUDA ran out of memory outside PyTorch's allocator",
        r"Allocation on device(?: \d+)?(?: would exceed allowed memory| *$)",  # the cudaMallocAsync allocator
        r"cuDNN SDPA execution failed(?s:.{0,2000}?)"
        r"(?:err 2 != CUDA_SUCCESS|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation)",
    ),
    "cudnn": (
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
    "size": (
        r"Expected [^\n]{0,80}?canUse32BitIndexMath",
        r"(?:\w+ ){0,3}tensor must fit into 32-bit index math",
        r"[^\n/]{0,160}? less than INT_MAX elements",
    ),
    "device": (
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
_EXPRESSIONS = {kind: r"(?im)(?:^|(?<=[:.\]] ))(?:" + "|".join(forms) + ")" for kind, forms in _FORMS.items()}
_TRACEBACK = re.compile(r"Traceback( of TorchScript[^\n(]*)? \(most recent call last\):")
_EXCEPTION_LINE = re.compile(r"^[\w.]*(?:Error|Exception): ", re.MULTILINE)


def classify(text: str) -> str | None:
    """Return "cudnn", "memory", "size" or "device" for an exception's message, and None for any other error."""
    message = final_message(text)
    return next((kind for kind, expression in _EXPRESSIONS.items() if pattern(expression).search(message)), None)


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
