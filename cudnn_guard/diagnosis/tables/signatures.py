"""Messages that name their cause, in lower case. For each cause the first row that matches counts.

Sources: the strings in torch's and cuDNN's binaries, CUDA's driver_types.h, and the logs in public bug reports.
"""

from __future__ import annotations

from dataclasses import dataclass

from cudnn_guard.diagnosis.evidence import DECISIVE, FAIR, STRONG, WEAK
from cudnn_guard.diagnosis.facts import Cause
from cudnn_guard.diagnosis.tables.statuses import MISCALCULATION, NON_FINITE_VALUES, WRONG_VALUES


@dataclass(frozen=True)
class Signature:
    """The phrases of an error message that names its cause."""

    cause: Cause
    weight: int
    phrases: tuple[str, ...]
    meaning: str
    fix: str = ""
    context: str = ""  # a pattern that must match too, for a phrase that other errors share


FORKED = "cannot re-initialize cuda in forked subprocess"
CPU_BUILD = "torch not compiled with cuda enabled"
NO_PAGING_FILE = ("paging file is too small", "winerror 1455")
# `cudnn.flags()` would raise once `fp32_precision` has been set.
_NO_CUDNN = "with `torch.backends.cudnn.enabled = False`"
_WRAP_UP = "Restart the process: the GPU is unusable after a failed assertion."

SIGNATURES = (
    # The program's own mistakes.
    Signature(
        "usage_error", DECISIVE,
        ("cudnn rnn backward can only be called in training mode", "backward_input can only be called in training"),
        "the RNN ran forward in eval mode, where cuDNN keeps nothing for a backward pass",
        f"Call `.train()` on the RNN before its forward pass (this also turns its dropout on), or run it {_NO_CUDNN}.",
    ),
    Signature(
        "usage_error", DECISIVE,
        ("derivative for '_cudnn_rnn_backward", "derivative for _cudnn_rnn_backward",
         "double backwards is not supported for cudnn"),
        "cuDNN's RNNs have no second derivative",
        f"Run the RNN's forward pass {_NO_CUDNN}.",
    ),
    Signature(
        "usage_error", DECISIVE, (FORKED,),
        "the process was forked after it had started CUDA",
    ),
    Signature(
        "usage_error", DECISIVE + FAIR, ("ctc target label out of range", "cudnnctctargetlabelassert"),
        "cuDNN rejected a CTC target",
        f"Keep every target between 1 and the number of classes minus 1: 0 is the blank. {_WRAP_UP}",
    ),
    Signature(
        "usage_error", DECISIVE + FAIR, ("probability tensor contains either",),
        "the model's output had NaN or infinite values when a token was sampled from it",
        "Run the model in bfloat16 or float32, since float16 can overflow, and keep the temperature above 0.",
        context=r"assertion probability tensor",
    ),
    Signature(
        "usage_error", DECISIVE, ("blank must be label 0 for cudnn",),
        "cuDNN's CTC loss has a fixed blank",
        "Use `blank=0`, or pass int64 targets, which selects torch's own CTC loss.",
    ),
    Signature(
        "usage_error", DECISIVE,
        ("rnn: hx is not contiguous", "rnn: cx is not contiguous", "cudnn filters (a.k.a. weights) must be contiguous"),
        "cuDNN needs this tensor in one piece",
        "Call `.contiguous()` on the tensor that the message names.",
    ),
    Signature(
        "usage_error", DECISIVE, ("cudnn supports only up to", "getcudnndatatype"),
        "cuDNN does not take a tensor of this type or number of dimensions",
        f"Cast or reshape the input, or run the layer {_NO_CUDNN}.",
    ),
    Signature(
        "usage_error", STRONG, ("input_val >= zero && input_val <= one", "input >= 0. && input <= 1.",
                                "target_val >= zero && target_val <= one"),
        "binary cross-entropy got a NaN, or a value outside 0 to 1",
        f"Use `BCEWithLogitsLoss` on raw scores, and check the model's output for NaN. {_WRAP_UP}",
    ),
    Signature(
        "usage_error", STRONG,
        ("and weight type (torch.", "and bias type (", "for argument #1 'input' to have the same",
         "but found at least two devices", "input and parameter tensors are not",
         "input and hidden tensors are not"),
        "the input and the layer differ in type or device",
        "Move the model and its input to the same device and type, with `.to(device, dtype)`.",
    ),
    Signature(
        "usage_error", STRONG, ("no available kernel. aborting execution",),
        "none of the attention backends that are enabled takes this input",
        "Allow `SDPBackend.MATH` in `sdpa_kernel`, or cast to float16 or bfloat16. The warnings above the error say "
        "why each backend refused.",
    ),
    Signature(
        "usage_error", STRONG,
        ("does not correspond to right-padded sequences",),
        "cuDNN's RNNs take only sequences that are padded at the end",
        'Pad with `padding="post"`, and leave out sequences that are all padding.',
    ),
    Signature(
        "usage_error", STRONG, ("when stream is capturing", "previous error during capture"),
        "the call is not allowed while a CUDA graph is being captured",
        "Run the model a few times before the capture, so that cuDNN has chosen its algorithms, and do not "
        "synchronise inside it.",
    ),
    Signature(
        "usage_error", STRONG, ("invalid device ordinal",),
        "the program asked for a GPU that it cannot see",
        "Ask only for GPUs that are there: with one, that is `cuda:0` and a single process. They count from 0 "
        "whatever `CUDA_VISIBLE_DEVICES` says.",
    ),
    Signature(
        "usage_error", STRONG - WEAK, ("no cuda gpus are available",),
        "the program sees no GPU, most often because `CUDA_VISIBLE_DEVICES` names one that the machine lacks",
        "Set `CUDA_VISIBLE_DEVICES` to 0, also where the program's script or its GPU option sets it. Start a "
        "container with `--gpus all`, and give a hosted notebook a GPU runtime.",
    ),
    Signature(
        "usage_error", FAIR, ("cudnnsetrnndatadescriptor",),
        "cuDNN rejected the lengths of the sequences",
        "Pad sequences at the end only, and leave out those that are empty or all padding.",
    ),
    Signature(
        "usage_error", FAIR, ("are busy or unavailable",),
        "the GPU refused the process, as it does in exclusive mode when another one has it",
        "Stop the other process, or pick another GPU. `nvidia-smi -q -d COMPUTE` shows the mode.",
    ),
    Signature(
        "usage_error", FAIR, ("not part of single contiguous chunk of memory",),
        "this warning means that cuDNN copies the RNN's weights at every call, which costs time and memory",
        "Call `flatten_parameters()` on the RNN at the start of `forward`.",
        context=r"^(?!.*(?:cudnn_status_|cuda error|out of memory))",
    ),
    Signature(
        "bad_index", DECISIVE,
        ("t >= 0 && t < n_classes", "cur_target >= 0 && cur_target < n_classes",
         "the value of label expected >= 0"),
        "a label is outside the range of classes; any cuDNN error after that is only an echo",
    ),
    Signature(
        "bad_index", DECISIVE,
        ("srcindex < srcselectdimsize", '&& "index out of bounds', "index out of bounds\" failed",
         "kernel index out of bounds", "assertion index out of bounds", "indexvalue >= 0 && indexvalue <",
         "idx_dim >= 0 && idx_dim <", "dstindex < dstadddimsize", "ind >=0 && ind < ind_dim_size"),
        "an index, such as an embedding's id, is out of range; any cuDNN error after that is only an echo",
    ),
    Signature(
        "bad_index", STRONG, ("device-side assert triggered", "cuda_error_assert", "cudaerrorassert"),
        "an earlier operation failed a check on the GPU, nearly always of a label or an index, and every call "
        "after it fails",
    ),
    Signature(
        "bad_index", WEAK, ("index out of range in self", "indexerror: target"),
        "the CPU reports an index out of range",
    ),
    # Memory and sizes.
    Signature(
        "out_of_memory", DECISIVE, NO_PAGING_FILE,
        "Windows had too little virtual memory to load torch's libraries",
        "Start fewer data loader workers, since each one loads them, or enlarge Windows' paging file.",
        context=r"torch|cud[an]",
    ),
    Signature(
        "out_of_memory", DECISIVE,
        ("cuda out of memory", "cuda error: out of memory", "cudamalloc failed: out of memory",
         "not enough memory for workspace", "cuda_error_out_of_memory", "cudaerrormemoryallocation",
         "cuda ran out of memory", "err 2 != cuda_success", "oom when allocating tensor",
         "resource_exhausted: out of memory", "outofmemoryerror: allocation on device",
         "cudnn_status_internal_error_device_allocation_failed", "cufft_alloc_failed", "hip out of memory"),
        "the GPU had no room for an allocation",
    ),
    Signature(
        "out_of_memory", STRONG + FAIR, ("nvml_success ==",),
        "on MIG and Jetson, torch's allocator fails in this way as it words its out-of-memory message",
        context=r"nvml_success ==.{0,400}cudacachingallocator",
    ),
    Signature(
        "out_of_memory", STRONG,
        ("cudnn_status_alloc_failed", "failed to allocate memory for requested buffer",
         "ran out of memory trying to allocate", "would exceed allowed memory", "error: allocation on device",
         "cusolver_status_alloc_failed"),
        "an allocation failed",
    ),
    Signature(
        "out_of_memory", STRONG + FAIR,
        ("defaultcpuallocator: can't allocate memory", "defaultcpuallocator: not enough memory"),
        "the host's memory, not the GPU's, had no room for an allocation",
        "Use a smaller batch or fewer data loader workers, or give the job more host memory.",
    ),
    Signature(
        "out_of_memory", FAIR, ("cudnn_status_internal_error_host_allocation_failed",),
        "an allocation in host or GPU memory failed, though the same status also follows an earlier fault",
    ),
    Signature(
        "out_of_memory", FAIR // 3, ("cublas_status_alloc_failed",),
        "cuBLAS could not allocate, though the same status also follows an earlier fault",
    ),
    Signature(
        "size_limit", DECISIVE, ("canuse32bitindexmath", "must fit into 32-bit index math", "than int_max elements",
                                 "checked narrowing failed", "numel() <= std::numeric_limits<int",
                                 "numel() < std::numeric_limits<int"),
        "this kernel cannot index a tensor of 2^31 elements or more",
        "Use a smaller batch, or cut the input into tiles, so that every tensor stays below 2^31 elements.",
    ),
    Signature(
        "size_limit", DECISIVE, ("cannot produce valid seed and offset",),
        "with dropout, this attention kernel takes a batch of at most 65,535",
        "Call it on pieces of at most 65,535 rows, as from `x.split(32768)`, and join them.",
    ),
    Signature(
        "size_limit", STRONG, ("runtimeerror: integer out of range",),
        "pooling cannot index a tensor of 2^31 elements or more",
        "Use a smaller batch, or cut the input into tiles, so that every tensor stays below 2^31 elements.",
    ),
    Signature(
        "size_limit", STRONG, ("large non-batch-splittable convolutions",),
        "one sample needs 64-bit indexing, which cuDNN has only from version 9.3",
        "Upgrade to a torch with cuDNN 9.3 or later, or cut the input into tiles.",
    ),
    # The GPU against the build. Sources of the first two: facebookresearch/xformers#1329, OpenNMT/CTranslate2#1865.
    Signature(
        "arch_mismatch", STRONG + FAIR, ("flash_fwd_launch_template",),
        "xFormers chose its attention kernel for the H100, which RTX 50 cards cannot run",
        "Uninstall `xformers`, or turn it off in the program's options, so that torch's own attention is used.",
        context=r"xformers\S{0,60}hopper\S{0,60} (?:invalid argument|no kernel image)",
    ),
    Signature(
        "arch_mismatch", STRONG, ("cublas failed with status cublas_status_not_supported",),
        "CTranslate2's int8 kernels fail in this way on RTX 50 cards",
        "Set the program's compute type to `float16`, as with `--compute_type float16`, or upgrade CTranslate2.",
    ),
    Signature(
        "arch_mismatch", STRONG + FAIR, ("flashattention only supports ampere",),
        "FlashAttention needs an RTX 30, A100 or newer GPU",
        'Choose another attention in the program\'s options; in Transformers, `attn_implementation="sdpa"`.',
    ),
    Signature(
        "arch_mismatch", DECISIVE,
        ("no kernel image is available", "cuda_error_no_binary_for_gpu", "cudaerrornokernelimagefordevice",
         "is not compatible with the current pytorch installation", "no longer supports this gpu"),
        "the build has no code that this GPU can run",
    ),
    Signature(
        "arch_mismatch", DECISIVE, ("is not compatible with devices with sm <",),
        "cuDNN 9.11 and later do not support GPUs older than Turing",
    ),
    Signature(
        "arch_mismatch", STRONG + FAIR, ("cudnn_status_arch_mismatch", "cudnn_status_not_supported_arch_mismatch"),
        "this cuDNN does not support the GPU, or not for this type of data",
    ),
    Signature(
        "arch_mismatch", STRONG,
        ("only supported on a100+", "requires .target sm_80", "device does not support bfloat16",
         "bfloat16 is only supported on gpus"),
        "bfloat16 needs a newer GPU than this one",
        "Use float16 or float32, or an RTX 30, A100 or newer GPU.",
    ),
    Signature(
        "arch_mismatch", STRONG,
        ("invalid device function", "invalid value for --gpu-architecture", "unsupported gpu architecture",
         "cublas_status_arch_mismatch", "is not defined for option 'gpu-name'", "requires cuda_version >=",
         "not built with cuda kernel binaries compatible", "minimum required cuda capability",
         "cuda capability supported by this version of pytorch", "minimum cuda capability supported by this library"),
        "the code was compiled for other GPUs, or by a CUDA that does not know this one",
    ),
    Signature(
        "arch_mismatch", STRONG - WEAK, ("cuda error: invalid argument",),
        "a torch built for CUDA 9 fails in this way on RTX 20 and newer cards",
        context=r"invalid argument at \S{0,200}thcgeneral|thcgeneral\.cpp line=\d+ error=11",
    ),
    # The driver.
    Signature(
        "driver_mismatch", DECISIVE,
        ("nvidia driver on your system is too old", "cuda driver version is insufficient",
         "cuda_error_insufficient_driver", "cudaerrorinsufficientdriver",
         "cudnn_status_not_supported_incompatible_cuda_driver"),
        "the driver is older than the build's CUDA version needs",
    ),
    Signature(
        "driver_mismatch", DECISIVE,
        ("driver/library version mismatch", "does not match dso version",
         "unsupported display driver / cuda driver combination", "cuda_error_system_driver_mismatch",
         "forward compatibility was attempted", "cuda_error_compat_not_supported_on_device"),
        "the driver's kernel module and its library are of different versions",
        "Reboot, which finishes a driver update. In a container, take `/usr/local/cuda/compat` off the library path "
        "(remove the `cuda-compat` package), or update the host's driver to suit the image.",
    ),
    Signature(
        "driver_mismatch", STRONG + FAIR, ("compiled with an unsupported toolchain", "unsupported_ptx_version"),
        "the code was built by a CUDA newer than the driver, which cannot compile it",
    ),
    Signature(
        "driver_mismatch", STRONG,
        ("found no nvidia driver", "cuda driver is a stub library", "couldn't communicate with the nvidia driver"),
        "no working NVIDIA driver is in reach",
        "Install the driver and reboot; `nvidia-smi` must work. Start a container with `--gpus all`, and keep CUDA's "
        "`stubs` folder off the library path.",
    ),
    Signature(
        "driver_mismatch", STRONG, ("system not yet initialized",),
        "on a machine with NVSwitch, the fabric manager is not running",
        "Install `nvidia-fabricmanager` of exactly the driver's version, and start its service.",
    ),
    Signature(
        "driver_mismatch", FAIR,
        ("possibly insufficient driver version", "ptx jit compilation failed", "no cuda-capable device is detected",
         "no cuda gpus are available", "cuda_error_no_device", "unexpected error from cudagetdevicecount"),
        "CUDA could not work with the driver",
    ),
    # The libraries. The loader's messages are read in rules/loader.py.
    Signature(
        "library_conflict", DECISIVE,
        ("cudnn version incompatibility", "cudnn version mismatch", "loaded runtime cudnn library"),
        "the cuDNN that was loaded is not the one that the framework was built for",
    ),
    Signature(
        "library_conflict", DECISIVE, ("cudnn_status_sublibrary_version_mismatch", "cudnn_status_version_mismatch"),
        "cuDNN's own libraries were loaded from two different versions",
    ),
    Signature(
        "library_conflict", STRONG,
        ("cudnn_status_not_supported_incompatible_cudart", "cudnn lib mismatch",
         "compiled with different cuda versions", "installed cudnn version is", "incompatible cudnn version"),
        "the libraries were built for different versions of CUDA or cuDNN",
    ),
    Signature(
        "library_conflict", FAIR, ("cudnn_status_sublibrary_loading_failed",),
        "one of cuDNN's libraries may be of another version than the rest",
    ),
    Signature(
        "library_missing", STRONG,
        ("cudnn_status_sublibrary_loading_failed", "cudnn_status_not_supported_sublibrary_unavailable",
         "runtime_prerequisite_missing", "dnn library is not found", "unable to load cudnn dso",
         "cannot dlopen some gpu libraries"),
        "cuDNN, a part of it or a library that it needs was not loaded",
    ),
    Signature(
        "library_missing", FAIR,
        ("failed to create cudaexecutionprovider", "cuda wasn't able to be loaded",
         "cudnn_status_internal_error_compilation_failed"),
        "CUDA, cuDNN or the run-time compiler may be missing in the version that is needed",
    ),
    Signature(
        "library_missing", STRONG, (CPU_BUILD,),
        "this torch is a build for the CPU only",
    ),
    # cuDNN itself.
    Signature(
        "cudnn_bug", DECISIVE, ("cudnn sdpa decode is disabled",),
        "this cuDNN has a known fault in attention with a query length of 1",
        "Upgrade cuDNN to 9.24.1, or to 9.25.1 or later, or call `torch.backends.cuda.enable_cudnn_sdp(False)`.",
    ),
    Signature(
        "cudnn_bug", STRONG,
        ("detected cudnn out-of-bounds write", "results mismatch between different convolution algorithms"),
        "XLA's own check caught one of cuDNN's algorithms misbehaving",
    ),
    Signature(
        "cudnn_bug", DECISIVE, (WRONG_VALUES.lower(),),
        "cuDNN's result differs from a reference that was computed without it",
    ),
    Signature(
        "hardware", STRONG + STRONG // 2, (MISCALCULATION.lower(),),
        "a call that used to pass now gives changing results, or wrong ones without cuDNN too",
        "Move the job to another GPU, and resume from a checkpoint that is older than the fault. If the fault follows "
        "the card, check its power, cooling and clocks, or replace it.",
    ),
    Signature(
        "cudnn_bug", STRONG, (NON_FINITE_VALUES.lower(),),
        "the result has NaN or infinite values, with no error",
    ),
    Signature(
        "cudnn_bug", STRONG, ("cudnnattentionbackward",),
        "the report names the backward node of cuDNN's attention, which is known to give NaN for finite inputs",
        context=r"\bnans?\b|non-finite",
    ),
    Signature(
        "cudnn_bug", STRONG, ("running in fallback mode",),
        "cuDNN's search found no algorithm, and ONNX Runtime uses a very slow one",
        "Set the CUDA provider's `cudnn_conv_algo_search` to `HEURISTIC` or `EXHAUSTIVE`, not `DEFAULT`.",
    ),
    # The machine.
    Signature(
        "hardware", DECISIVE,
        ("uncorrectable ecc error", "cuda_error_ecc_uncorrectable", "uncorrectable nvlink error"),
        "the GPU detected data that its memory or a link had corrupted",
        "Move the job to another GPU, and reset this one or reboot. If `nvidia-smi -q -d ECC` keeps counting errors, "
        "have the card replaced.",
    ),
    Signature(
        "hardware", DECISIVE,
        ("fallen off the bus", "fell off the bus", "gpu is lost", "unable to determine the device handle for gpu"),
        "the driver lost contact with the GPU",
        "Reboot. If it comes back, check the card's power supply, cooling and slot, and lower its power limit.",
    ),
    Signature(
        "hardware", STRONG, ("launch timed out and was terminated", "cuda_error_launch_timeout"),
        "the display's watchdog stopped a kernel that ran too long",
        "Use a GPU that drives no display, or give each call less work. On Windows, raise `TdrDelay` in the registry.",
    ),
    Signature(
        "hardware", FAIR, ("invalid access of peer gpu memory", "gpu requires reset"),
        "the GPU or a link between GPUs reported a fault",
    ),
)  # fmt: skip
