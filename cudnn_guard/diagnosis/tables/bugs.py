"""Known bugs by version. The list is far from complete, so a version's absence proves nothing."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from cudnn_guard.diagnosis.tables.statuses import NON_FINITE_VALUES, WRONG_VALUES
from cudnn_guard.diagnosis.versions import Version

# Source: NVIDIA's cuDNN support matrices and torch/backends/cudnn/__init__.py. From this cuDNN on: the oldest GPU.
CUDNN_OLDEST_GPU: dict[Version, tuple[int, int]] = {(9, 0): (5, 0), (9, 11): (7, 5)}
# From this GPU on: a cuDNN older than this has no code for it.
GPU_OLDEST_CUDNN: dict[tuple[int, int], Version] = {(8, 0): (8, 0), (10, 0): (9, 6)}


class Trigger(enum.Enum):
    """A condition without which a bug does not show."""

    HALF_PRECISION = enum.auto()
    INPUT_3D = enum.auto()
    LENGTH_1 = enum.auto()
    CUDNN_BEFORE_9_15 = enum.auto()
    SM_10_OR_11 = enum.auto()
    SM_120 = enum.auto()
    ILLEGAL_ACCESS = enum.auto()
    TORCH_BEFORE_2_14_1 = enum.auto()
    HALF_TILE = enum.auto()  # the backward pass of attention, with 64 keys past a multiple of 128
    ZERO_INFINITY = enum.auto()
    SHORT_ITEM = enum.auto()  # of the CTC loss, with its lengths in a tensor
    BACKWARD = enum.auto()
    MASK_TYPE = enum.auto()  # attention's mask has another type than its query
    GRADIENT_LAYOUT = enum.auto()  # attention's incoming gradient has other strides than in an earlier call
    MISALIGNED = enum.auto()  # an argument of attention does not begin at a multiple of 16 bytes
    INNER_DIM = enum.auto()  # it works along another dimension than the last
    ADAPTIVE = enum.auto()
    OVER_2_31 = enum.auto()  # elements in a tensor; such a call is cut into chunks, and not compared
    OVER_2_32 = enum.auto()


@dataclass(frozen=True)
class Bug:
    """A known bug in a range of versions of cuDNN or torch."""

    component: str  # "cuDNN" or "torch"
    first: Version
    fixed: Version
    kind: str  # Operation.kind
    what: str
    fix: str
    source: str  # where the row can be checked
    needs: tuple[Trigger, ...] = ()
    wastes_memory: bool = False
    spared: tuple[Version, ...] = ()
    warn_ahead: bool = False  # torch does not avoid it, or not in every release, and it can pass unnoticed
    silent: str | None = None  # if it raises nothing: the message of the check that every matching call gets
    trial: str | None = None  # and then the name under which `doctor` tries it, unless that would kill the context


BUGS = (
    Bug(
        "cuDNN", (7, 4, 1), (7, 4, 2), "batch_norm",
        "channels-last float16 batch norm can crash or give wrong output",
        "Upgrade cuDNN to 7.4.2 or later.",
        "cuDNN 7.4.2 release notes", needs=(Trigger.HALF_PRECISION,),
    ),
    Bug(
        "cuDNN", (7, 0), (7, 6), "convolution",
        "some large 3D convolutions make an illegal memory access",
        "Upgrade cuDNN to 7.6 or later.",
        "pytorch/pytorch#17930", needs=(Trigger.INPUT_3D,),
    ),
    Bug(
        "cuDNN", (9, 8), (9, 15), "convolution",
        "half-precision 3D convolutions can give wrong results silently; torch 2.9 avoids cuDNN for them, "
        "and then needs far more time and memory",
        "If you use 3D convolutions in float16 or bfloat16, move to torch 2.9.1 or later with cuDNN 9.15 or later.",
        "pytorch/pytorch#163539, #166643", needs=(Trigger.HALF_PRECISION, Trigger.INPUT_3D), warn_ahead=True,
        silent=WRONG_VALUES, trial="large 3-D convolution",
    ),
    Bug(
        "cuDNN", (9,), (9, 26), "attention",
        "attention over 64, 192, 320, ... keys gives NaN gradients if a row is masked out or its scores are all low",
        "Padding the keys to a multiple of 128 avoids the bug too, and cuDNN 9.26 mends it.",
        "pytorch/pytorch#196678, #196861", needs=(Trigger.HALF_TILE,), silent=NON_FINITE_VALUES,
        trial="attention with low scores",
    ),
    Bug(
        "cuDNN", (9,), (10,), "attention",  # seen in 9.19, 9.25.1 and 9.26
        "attention with a query length of 1 gives NaN gradients if its scores are all very low",
        "Where its scores are so low, keep that attention off cuDNN.",
        "NVIDIA/cudnn-frontend#1072", needs=(Trigger.LENGTH_1, Trigger.BACKWARD), silent=NON_FINITE_VALUES,
        trial="one query with low scores",
    ),
    Bug(
        "torch", (2, 4), (2, 14), "attention",
        "cuDNN's attention reads a float32 mask as if it had the query's type",
        "Cast the mask to the query's type, as in `mask.to(x.dtype)`.",
        "pytorch/pytorch#191612", needs=(Trigger.MASK_TYPE,), silent=WRONG_VALUES,
        trial="attention with a float32 mask",
    ),
    Bug(
        "torch", (2, 6), (2, 14), "attention",
        "cuDNN's attention reads an incoming gradient with the strides of the first one of its shape",
        "Give the gradient one layout in all calls, or upgrade torch to 2.14 or later.",
        "pytorch/pytorch#141147, #191576", needs=(Trigger.GRADIENT_LAYOUT,), silent=WRONG_VALUES,
        trial="attention's gradient in two layouts",
    ),
    Bug(
        "torch", (2, 4), (3,), "attention",  # seen in 2.11
        "cuDNN's attention misreads a tensor that is not aligned to 16 bytes",
        "Pass a copy of the slice, as from `x.clone()`.",
        "tests/gpu/sweep.py", needs=(Trigger.MISALIGNED,), silent=WRONG_VALUES, trial="attention on an odd slice",
    ),
    Bug(
        "cuDNN", (8,), (10,), "ctc",  # seen in 9.19
        "the CTC loss ignores `zero_infinity` for an item that cannot emit one of its labels",
        "Targets of type int64 keep only this loss off cuDNN.",
        "tests/gpu/test_wrong_values.py", needs=(Trigger.ZERO_INFINITY,), silent=NON_FINITE_VALUES,
        trial="CTC loss with zero_infinity",
    ),
    Bug(
        "cuDNN", (8,), (10,), "ctc",  # seen in 9.19
        "the CTC loss leaves its gradient unwritten beyond the end of a shorter item",
        "Targets of type int64 keep only this loss off cuDNN.",
        "tests/gpu/sweep.py, tensorflow/tensorflow#41280", needs=(Trigger.SHORT_ITEM,), silent=WRONG_VALUES,
        trial="CTC loss with a shorter item",
    ),
    Bug(
        "torch", (1,), (2, 13), "layer_norm",
        "layer norm is wrong beyond 2^32 elements",
        "Upgrade torch to 2.13 or later.",
        "pytorch/pytorch#181555, #181600", needs=(Trigger.OVER_2_32,), silent=WRONG_VALUES, trial="huge layer norm",
    ),
    Bug(
        "torch", (1,), (2, 11), "scan",
        "`cumsum` and its kin are wrong beyond 2^32 elements",
        "Upgrade torch to 2.11 or later.",
        "pytorch/pytorch#143486, #167086", needs=(Trigger.OVER_2_32,), silent=WRONG_VALUES, trial="huge cumsum",
    ),
    Bug(
        "torch", (1,), (2, 11), "upsample",
        "upsampling can leave its output unwritten beyond 2^32 elements",
        "Upgrade torch to 2.11 or later.",
        "pytorch/pytorch#129118, #141831", needs=(Trigger.OVER_2_32,), silent=WRONG_VALUES, trial="huge upsampling",
    ),
    Bug(
        "torch", (1,), (3,), "softmax",  # seen in 2.11, as the next was
        "softmax along an inner dimension gives wrong gradients beyond 2^32 elements",
        "Cut the input along the batch.",
        "tests/gpu/test_sweep.py", needs=(Trigger.INNER_DIM, Trigger.OVER_2_32), silent=WRONG_VALUES,
        trial="huge softmax",
    ),
    Bug(
        "torch", (1,), (3,), "pool",
        "the backward pass of adaptive 2-D pooling can write out of bounds beyond 2^31 elements",
        "Cut the input along the batch.",
        "tests/gpu/test_sweep.py", needs=(Trigger.ADAPTIVE, Trigger.BACKWARD, Trigger.OVER_2_31), silent=WRONG_VALUES,
    ),
    Bug(
        "torch", (2, 9), (2, 10), "convolution",
        "half-precision 3D convolutions bypass cuDNN before 9.15, and then need far more time and memory",
        "Move to torch 2.9.1 or later with cuDNN 9.15 or later.",
        "pytorch/pytorch#166643", needs=(Trigger.INPUT_3D, Trigger.CUDNN_BEFORE_9_15), wastes_memory=True,
    ),
    Bug(
        "cuDNN", (9, 10, 0), (9, 10, 2), "attention",
        "half-precision attention has known faults",
        "Upgrade cuDNN to 9.10.2 or later.",
        "a check in torch's binaries",
    ),
    Bug(
        "cuDNN", (9, 11), (9, 15, 1), "attention",
        "attention has known faults with dropout, sliding windows, and lengths that are not a multiple of 128",
        "Upgrade cuDNN to 9.15.1 or later.",
        "sdp_utils.cpp, pytorch/pytorch#169849",
    ),
    Bug(
        "cuDNN", (9, 18, 1), (9, 18, 2), "attention",
        "attention has no backward pass for a key length of 1",
        "Use another attention backend for such inputs.",
        "cuDNN release notes", needs=(Trigger.LENGTH_1,),
    ),
    Bug(
        "cuDNN", (9, 19), (9, 25, 1), "attention",
        "attention with a query length of 1 gives wrong values on compute capability 10.x and 11.x",
        "Upgrade cuDNN to 9.24.1, or to 9.25.1 or later. torch 2.14.1 keeps such calls off cuDNN.",
        "pytorch/pytorch#193893, #194927", needs=(Trigger.SM_10_OR_11, Trigger.LENGTH_1),
        spared=((9, 24, 1),), silent=WRONG_VALUES, trial="decoding with grouped heads",
    ),
    Bug(
        "cuDNN", (9, 23), (10,), "convolution",
        "some convolution engines make an illegal memory access on compute capability 12.0, with cuBLAS before 13.6.1",
        "Upgrade torch to 2.14.1 or later, which avoids those engines, or use a build with cuDNN 9.22 or earlier.",
        "Conv_v8.cpp, pytorch/pytorch#191701",
        needs=(Trigger.SM_120, Trigger.ILLEGAL_ACCESS, Trigger.TORCH_BEFORE_2_14_1), warn_ahead=True,
    ),
    Bug(
        "torch", (1, 6), (1, 7), "rnn",
        "autocast hands cuDNN's RNNs a float16 input with float32 weights",
        "Upgrade torch to 1.7 or later, or cast the RNN's input to float32.",
        "pytorch/pytorch#36428, #42229", needs=(Trigger.HALF_PRECISION,),
    ),
    Bug(
        "torch", (2, 5, 0), (2, 5, 1), "attention",
        "attention goes to cuDNN by default, even for inputs that cuDNN rejects",
        "Upgrade torch to 2.5.1 or later.",
        "huggingface/diffusers#9704", warn_ahead=True,
    ),
)  # fmt: skip
