"""Errors that do not name their cause, and how often each cause turns out to be behind them."""

from __future__ import annotations

import itertools
from collections.abc import Container
from dataclasses import dataclass

from cudnn_guard.diagnosis.facts import Cause
from cudnn_guard.diagnosis.tables.gpus import GTX_16, MODEL_PATTERN
from cudnn_guard.diagnosis.tables.statuses import CUDNN_STATUSES, MISCALCULATION, NON_FINITE_VALUES, WRONG_VALUES
from cudnn_guard.diagnosis.text import WORKS, first, pattern, searchable


@dataclass(frozen=True)
class Symptom:
    """An error that has several possible causes."""

    family: str  # a key of PRIORS
    label: str  # how the evidence names it


# Weights before any other fact, judged from public reports. They order the guesses and are not probabilities.
PRIORS: dict[str, dict[Cause, int]] = {
    "execution": {
        "out_of_memory": 17, "arch_mismatch": 16, "bad_index": 15, "cudnn_bug": 13, "unknown": 9,
        "library_conflict": 8, "hardware": 5,
    },
    "internal": {
        "out_of_memory": 24, "bad_index": 16, "cudnn_bug": 14, "library_conflict": 9, "arch_mismatch": 7,
        "unknown": 6, "hardware": 4,
    },
    "not_initialized": {
        "out_of_memory": 22, "driver_mismatch": 16, "library_conflict": 14, "arch_mismatch": 12, "bad_index": 11,
        "unknown": 5,
    },
    "mapping": {
        "bad_index": 16, "arch_mismatch": 15, "cudnn_bug": 13, "out_of_memory": 12, "unknown": 9, "hardware": 4,
    },
    "not_supported": {"size_limit": 26, "out_of_memory": 15, "cudnn_bug": 14, "usage_error": 10, "unknown": 4},
    "bad_param": {"usage_error": 26, "cudnn_bug": 16, "size_limit": 12, "library_conflict": 10, "unknown": 4},
    "engine": {
        "out_of_memory": 21, "library_conflict": 19, "arch_mismatch": 15, "cudnn_bug": 10, "size_limit": 7,
        "bad_index": 6, "unknown": 5,
    },
    "algorithm": {"out_of_memory": 40, "arch_mismatch": 12, "cudnn_bug": 10, "library_conflict": 8, "unknown": 5},
    "tf_algorithm": {
        "out_of_memory": 30, "library_conflict": 20, "library_missing": 10, "driver_mismatch": 9, "arch_mismatch": 7,
    },
    "no_handle": {"out_of_memory": 40, "library_conflict": 18, "driver_mismatch": 12, "unknown": 5},
    "dnn_start": {"library_conflict": 22, "out_of_memory": 20, "library_missing": 12, "driver_mismatch": 10},
    "attention_plan": {
        "cudnn_bug": 30, "arch_mismatch": 12, "library_conflict": 11, "library_missing": 8, "size_limit": 6,
    },
    "attention_run": {"cudnn_bug": 22, "out_of_memory": 20, "size_limit": 14, "bad_index": 6, "unknown": 5},
    "illegal_access": {
        "bad_index": 22, "cudnn_bug": 17, "size_limit": 13, "hardware": 10, "out_of_memory": 8, "unknown": 7,
    },
    "assertion": {"bad_index": 20, "usage_error": 8},
    "launch_failure": {"hardware": 24, "bad_index": 17, "cudnn_bug": 14, "unknown": 10},
    "launch_limits": {"size_limit": 24, "usage_error": 14, "arch_mismatch": 10, "unknown": 8},
    "cuda_unknown": {"driver_mismatch": 22, "hardware": 21, "unknown": 12},
    "cuda_start": {"usage_error": 22, "driver_mismatch": 20, "hardware": 8, "unknown": 7},
    "cublas_start": {"out_of_memory": 24, "bad_index": 22, "library_conflict": 10, "unknown": 8},
    "cublas": {
        "bad_index": 18, "arch_mismatch": 16, "library_conflict": 14, "out_of_memory": 13, "usage_error": 10,
        "unknown": 8,
    },
    "cublas_value": {"library_conflict": 28, "usage_error": 12, "size_limit": 10, "arch_mismatch": 9, "unknown": 6},
    "cublas_type": {"arch_mismatch": 24, "library_conflict": 16, "size_limit": 10, "usage_error": 9, "unknown": 6},
    "wrong_numbers": {"cudnn_bug": 30, "usage_error": 12, "size_limit": 8, "hardware": 6, "unknown": 5},
    "crash": {"cudnn_bug": 24, "library_conflict": 18, "size_limit": 12, "driver_mismatch": 8, "unknown": 5},
    "hang": {"cudnn_bug": 20, "arch_mismatch": 18, "hardware": 10, "unknown": 8},
    "waste": {"out_of_memory": 24, "cudnn_bug": 16, "size_limit": 14},
    "slow": {"cudnn_bug": 24, "usage_error": 12, "arch_mismatch": 8, "unknown": 5},
    "library_start": {"out_of_memory": 28, "library_conflict": 14, "arch_mismatch": 12, "unknown": 6},
    "collective": {"out_of_memory": 18, "driver_mismatch": 16, "unknown": 14, "hardware": 10},
    "outage": {"hardware": 30, "driver_mismatch": 12, "out_of_memory": 8, "unknown": 5},
    "plan_warning": {"cudnn_bug": 20, "out_of_memory": 8, "library_conflict": 6},
    "other": {"unknown": 20, "cudnn_bug": 12, "library_conflict": 11, "out_of_memory": 10, "usage_error": 6},
}  # fmt: skip

_STATUS_FAMILIES = (
    ("INTERNAL_ERROR_TEXTURE", "mapping"),
    ("EXECUTION_FAILED", "execution"),
    ("INTERNAL_ERROR", "internal"),
    ("ALLOC_FAILED", "internal"),
    ("NOT_INITIALIZED", "not_initialized"),
    ("MAPPING_ERROR", "mapping"),
    ("NOT_SUPPORTED", "not_supported"),
    ("BAD_PARAM", "bad_param"),
    ("INVALID_VALUE", "bad_param"),
)

# Phrase: family. Where a text has several, the earlier row tells more.
PHRASES = {
    "unable to find an engine": "engine",
    "unable to find a valid cudnn algorithm": "algorithm",
    "no valid convolution algorithms": "algorithm",
    "failed to get convolution algorithm": "tf_algorithm",
    "no algorithm worked": "tf_algorithm",
    "failed to determine best cudnn convolution algorithm": "tf_algorithm",
    "dnn library initialization failed": "dnn_start",
    "could not create cudnn handle": "dnn_start",
    "fail to find the dnn implementation": "dnn_start",
    "no execution plans support the graph": "attention_plan",
    "no valid execution plans": "attention_plan",
    "no execution plans built": "attention_plan",
    "no valid engine configs": "attention_plan",
    "cudnn frontend error": "attention_plan",
    "heuristic_query_failed": "engine",
    "failed to initialize cudnn frontend": "engine",
    "expected mha_graph": "attention_run",
    "mha_graph.execute": "attention_run",
    "mha_graph->execute": "attention_run",
    "cudnn sdpa execution failed": "attention_run",
    "device-side assert triggered": "assertion",
    "illegal memory access": "illegal_access",
    "cuda_error_illegal_address": "illegal_access",
    "misaligned address": "illegal_access",
    "cuda_error_misaligned_address": "illegal_access",
    "unspecified launch failure": "launch_failure",
    "cuda_error_launch_failed": "launch_failure",
    "illegal instruction was encountered": "launch_failure",
    "cuda illegal instruction": "launch_failure",
    "cuda_error_illegal_instruction": "launch_failure",
    "cudnn_backend_api_failed": "execution",
    "failed to enqueue convolution": "execution",
    "hardware stack error": "launch_failure",
    "invalid program counter": "launch_failure",
    "cudnn error: cudnn_status_success": "execution",  # old torch lost the status of a failed launch
    "cudnn launch failure": "execution",
    "failed to call thenrnn": "execution",
    "failed to call dornn": "execution",
    "gpu sync failed": "launch_failure",
    "invalid configuration argument": "launch_limits",
    "cuda error: invalid argument": "launch_limits",
    "too many resources requested for launch": "launch_limits",
    "cublas_status_not_initialized": "cublas_start",
    "cublas_status_alloc_failed": "cublas_start",
    "cufft_internal_error": "library_start",
    "cusolverdncreate": "library_start",
    "cublas_status_execution_failed": "cublas",
    "cublas_status_internal_error": "cublas",
    "cublas_status_mapping_error": "cublas",
    "cublas_status_invalid_value": "cublas_value",
    "cublas_status_not_supported": "cublas_type",
    "cublas runtime error": "cublas",
    "cuda unknown error": "cuda_unknown",
    "cuda error: unknown error": "cuda_unknown",
    "cuda_error_unknown": "cuda_unknown",
    "cuda error: initialization error": "cuda_start",
    "cuda_error_not_initialized": "cuda_start",
    "cuda driver initialization failed": "cuda_start",
    NON_FINITE_VALUES.lower(): "wrong_numbers",
    WRONG_VALUES.lower(): "wrong_numbers",
    MISCALCULATION.lower(): "wrong_numbers",
    "unhandled cuda error": "collective",
    "ncclunhandledcudaerror": "collective",
    "cudnn error:": "other",
    "cudnn error executing": "other",
    "cudnn failure": "other",
    "cudnn_fe failure": "other",
    "cuda error:": "other",
    "cudnnexception: cudnn_backend": "plan_warning",
    "plan failed with a cudnnexception": "plan_warning",
}
KEYWORDS = (
    *PHRASES,
    "cuda runtime error",
    "triton error",
    "zluda",
    "root cause first observed",
    "cuda failure",
    "cuda driver error",
    "cudasuccess",
    *(f"cudnn_status_{status.lower()}" for status in CUDNN_STATUSES.values()),
)

# torch warns of a plan that failed and goes on to the next, so this status is not the error's.
_PLAN_WARNING = r"(?<=cudnnexception: cudnn_backend).{0,200}?cudnn_status_\w+"
_RESULT = r"(?:results?|outputs?|values?|gradients?|grads?|numbers)"
_WRONG = (
    r"\b(?:nans?|non-finite|garbage|(?:black|green) (?:images?|outputs?|pictures?)"
    rf"|(?:wrong|incorrect|inaccurate|different|corrupt\w*) (?:\w+ )?{_RESULT}"
    rf"|{_RESULT} (?:\w+ ){{0,2}}(?:differs?|wrong|incorrect|all zeros?|black)|disagrees?|loss (?:explo\w+|blows up))\b"
)
_CRASH = r"segmentation fault|\bseg ?faults?\b|\bsig(?:segv|fpe)\b|floating point exception"
_HANG = r"\b(?:hangs|deadlocks)\b"
_WASTE = (
    r"(?<!cuda )(?<!error: )\bout of memory|\boom\b|\bmemory (?:regression|explo|blow)|\b(?:more|times the) memory"
    r"|\b(?:takes|uses|needs|peaks at) [\d.]{1,6} ?gi?b"
)
_NO_MEMORY = (
    r"(?<!\bno )(?<!not )(?<!n't )(?<!not an )(?<!avoid )(?<!prevent )(?<!without )(?<!\bon )(?<!\bof )(?<![/=-])"
    r"\b(?:oom|out of (?:gpu |video |cuda )?(?:memory|vram)|allocation on device|(?:not enough|insufficient) vram)\b"
    r"(?![ :-]{1,2}kill|[=/]| retr)"
)
_OUTAGE = (
    r"\b(?:machine|pc|computer|server|system|os) (?:\w+ ){0,2}"
    r"(?:reboots|restarts|shuts (?:down|off)|powers off|turns off|freezes)"
    r"|\b(?:machine|pc|computer|server|system) (?:will|would|suddenly|randomly) (?:\w+ )?(?:reboot|restart|shut|power)"
    r"|\b(?:random|sudden|spontaneous)\w* (?:reboot|shutdown|power.off)"
)
_ABOUT_CUDNN = (
    r"cudnn(?:\.enabled ?= ?false|_attention|_sdp| (?:is |v)?(?:disabled|off\b|attention|sdpa?|backend|\d))"
    r"|(?:with|without|disabling) cudnn|\bscaled_dot_product_attention|\bsdpa backend"
    r"|cudnn\w{0,30}backward|\bvarlen_attn|\bcudnn_half\b"
)
_COMPARED = (
    rf"\b(?:fp32|float32|full precision|cpu) (?:\w+ )?(?:{WORKS}|is (?:right|correct))"
    r"|\b(?:from|than|with|against) (?:on )?the (?:cpu|(?:fp32|float32|float64) (?:reference|result))"
    rf"|\b(?:{WORKS}|fine|ok|correct) (?:on|in|with) (?:the )?(?:cpu|fp32|float32)"
)
_SLOW = r"\b(?:slower|slow ?down|(?:very|extremely|too|super|so|is|are) slow|(?:performance|speed) regression)\b"
_THROUGH_CUDNN = r"(?:with|without|disabling|by) cudnn\b(?! ?v?\d)|cudnn(?:\.enabled|_attention|_sdp| attention| sdpa)"
_SEARCH = r"cudnn\.benchmark|cudnn_conv_algo_search"
_SHAPES_VARY = r"\b(?:var\w+|dynamic|different|new|chang\w+)[ -](?:\w+ )?(?:size|shape|length|resolution)"
_HALF = r"\b(?:bf16|bfloat16|fp16|float16|half|autocast|amp|torch\W{0,3}2\.9)\b"
_ON_A_GPU = r"\b(?:gpus?|cuda|[gr]tx)\b"
_LAYER = r"(?<![a-z])(?:conv(?:_?transpose)?[123]d|convolution|lstm|gru|batch_?norm|scaled_dot_product_attention)"
# Failures with no message of their own. They are everyday news in a log, so each counts only if the words around it
# tie it to cuDNN or the GPU: (symptom, what happened, what must all be near).
_SILENT = (
    (Symptom("wrong_numbers", "A wrong result from cuDNN"), _WRONG, (_ABOUT_CUDNN,)),
    (Symptom("wrong_numbers", "A wrong result on the GPU"), _WRONG, (_COMPARED, f"{_ON_A_GPU}|{_LAYER}")),
    (Symptom("wrong_numbers", "A wrong result on a GTX 16 card"), _WRONG, (GTX_16,)),
    (Symptom("crash", "A crash in cuDNN"), _CRASH, (r"libcudnn\w*\.so\S* ?\(|(?:in|from) \S{0,200}cudnn",)),
    (Symptom("crash", "A crash in a layer on the GPU"), _CRASH, (_LAYER, f"{_ON_A_GPU}|cudnn")),
    (Symptom("hang", "A hang in cuDNN"), _HANG, (r"\bcudnn", rf"{_LAYER}|\bconv\b")),
    (Symptom("waste", "A 3D convolution that takes too much memory"), _WASTE, (r"conv3d|3d conv",)),
    (Symptom("slow", "A slow call through cuDNN"), _SLOW, (_THROUGH_CUDNN,)),
    (Symptom("slow", "A slow call on each new shape"), _SLOW, (_SEARCH, _SHAPES_VARY)),
    (Symptom("slow", "A slow 3D convolution"), _SLOW, (r"conv3d|3d conv", _HALF)),
    (Symptom("hang", "A hang in a forked worker"), _HANG, (r"\bfork(?:ed|ing|s)?\b", _ON_A_GPU)),
    (Symptom("outage", "A machine that goes down under load"), _OUTAGE, (f"{_ON_A_GPU}|cudnn",)),
)
_NEAR = 300  # characters


def find_status(text: str) -> str | None:
    """The first cuDNN status in a normalised text, without its prefix."""
    text = pattern(_PLAN_WARNING).sub("", text)
    if match := pattern(r"cu[dn]{2,3}status(?!success|t)([a-z]{4,50})").search(searchable(text)):
        known = (status for status in CUDNN_STATUSES.values() if match[1].startswith(searchable(status.lower())))
        if status := max(known, key=len, default=None):
            return status
    numbered = r"cudnn_status_success \((\d{1,4}) vs|cudnn (?:failure|error|status)(?: code)?:? ?\(?(\d{1,4})\b(?!\.\d)"
    if match := pattern(numbered).search(text):
        code = int(match[1] or match[2])
        return CUDNN_STATUSES.get(code) or CUDNN_STATUSES.get(code // 1000 * 1000)
    bare = first(text, rf"\bcudnn(?:_| error:? | )({'|'.join(prefix.lower() for prefix, _ in _STATUS_FAMILIES)})\b")
    return bare and bare.upper()


def find_phrase(message: str, families: Container[str] = PRIORS) -> Symptom | None:
    for phrase, family in PHRASES.items():
        if family in families and searchable(phrase) in message:
            return Symptom(family, "This error" if family == "other" else f'"{quote(phrase)}"')
    return None


def find_symptom(text: str, message: str) -> Symptom | None:
    if status := find_status(text):
        family = next((family for prefix, family in _STATUS_FAMILIES if status.startswith(prefix)), "other")
        if "could not create cudnn handle" in text and family != "not_initialized":
            family = "no_handle"
        return Symptom(family, f"CUDNN_STATUS_{status}")
    if symptom := find_phrase(message):
        return symptom
    return next((symptom for symptom, event, ties in _SILENT if _happens(text, event, ties)), None)


def tells_of_no_memory(text: str) -> bool:
    """Whether a report says in its own words that the GPU's memory ran out."""
    return _happens(text, _NO_MEMORY, (rf"{_ON_A_GPU}|vram|comfy|ksampler|\b[2-5]0[5-9]0\b|{MODEL_PATTERN}",))


def _happens(text: str, event: str, ties: tuple[str, ...]) -> bool:
    return any(
        all(pattern(tie).search(text, max(0, match.start() - _NEAR), match.end() + _NEAR) for tie in ties)
        for match in itertools.islice(pattern(event).finditer(text), 100)
    )


def quote(phrase: str) -> str:
    """Give a lower-case phrase back the capitals that a reader expects."""
    phrase = pattern(
        r"(?<!-)\b(?:cu\w+_(?:status|error)_\w*|cufft_\w+|cuda|gpu|nvidia|ecc|ptx|rnn|dnn|nvml|ctc)\b"
    ).sub(lambda match: match[0].upper(), phrase)
    return phrase.replace("cudnn ", "cuDNN ")
