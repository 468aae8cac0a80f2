"""The script that repeats a failing operation, from the record that `ops/record.py` has made of it.

A report may come from anyone. So a name reaches the script only if it has a known form, and a value only as a literal.
"""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any

VARIABLES = (
    *("CUDA_FORCE_PTX_JIT", "CUDNN_CONV_WSCAP_DBG", "CUDNN_LIB_CONFIG", "NVIDIA_TF32_OVERRIDE"),
    *("TORCH_CUDNN_SDPA_ENABLED", "TORCH_CUDNN_USE_HEURISTIC_MODE_B", "TORCH_CUDNN_V8_API_DISABLED"),
)

_FUNCTIONS = (
    r"(?:_?convolution|conv(?:_transpose)?\dd|(?:batch|instance|native_layer|rms)_norm|(?:cudnn_)?grid_sampler"
    r"|ctc_loss|lstm|gru|rnn_tanh|rnn_relu|scaled_dot_product_attention|_?(?:[a-z]+_){1,2}(?:pad|pool)\dd\w*"
    r"|_?upsample_\w+|cum(?:sum|prod|max|min)|logcumsumexp|(?:log_)?softmax)(?:\.(?:int|input|data|padding|IntList|Tensor))?"
)
_FLAGS = r"cudnn\.(?:benchmark|deterministic|allow_tf32)|cuda\.matmul\.allow_tf32"
_DTYPES = r"b?float(?:16|32|64)|complex(?:32|64|128)|u?int(?:8|16|32|64)|bool"
_TENSOR_FIELDS = ("shape", "strides", "dtype", "device", "offset", "fill", "grad")
_TEMPLATE = Path(__file__).with_name("repro_template.txt")
_LONGEST_ERROR = 300


def script(record: str, error: str) -> str:
    """Raises ValueError for a record that the guard cannot have written."""
    try:
        fields = _fields(json.loads(record), error)
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as problem:
        raise ValueError(f"the record of its operation is damaged: {ascii(problem)[:_LONGEST_ERROR]}") from None
    return re.sub(r"\$(\w+)", lambda found: fields[found[1]], _TEMPLATE.read_text(encoding="utf-8"))


def _fields(call: dict[str, Any], error: str) -> dict[str, str]:
    message = error.partition("\n")[0][:_LONGEST_ERROR].partition(": ")[2]
    is_second = "_cudnn_rnn_backward" in message or "Double backwards" in message
    has_backward = call["gradients"] is not None or "RNN backward" in message
    variables = {name: _word(value, r"\w*") for name, value in call["variables"].items() if name in VARIABLES}
    arguments = (f"        {_word(name, '[a-z_]+')!r}: {_source(value)}," for name, value in call["arguments"].items())
    flags = (f"torch.backends.{_word(name, _FLAGS)} = {bool(value)}" for name, value in call["flags"].items())
    options = (f"{_word(name, '[a-z_]+')!r}: {_source(value)}" for name, value in call["options"].items())
    return {
        "variables": ascii(variables),
        "reported": ascii("".join(each if each.isprintable() else " " for each in message)),
        "errata": str(bool(call["errata"])),
        "flags": "\n".join(flags),
        "deterministic": str(bool(call["deterministic"])),
        "function": _word(call["function"], _FUNCTIONS),
        "options": f"{{{', '.join(options)}}}",
        "arguments": "\n".join(arguments),
        "gradients": _source(call["gradients"] or []),
        "derivatives": str(2 if is_second else int(has_backward)),
        "autocast": _source(call["autocast"] and {"dtype": call["autocast"]}),
        **{name: _source(call[name]) for name in ("backends", "cut", "earlier_strides")},
    }


def _source(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_source, value))}]"
    if not isinstance(value, dict):
        return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else ascii(value)
    dtype = "dtype" in value and f"torch.{_word(value['dtype'], _DTYPES)}"
    if "shape" in value:
        fields = (dtype if name == "dtype" else _source(value[name]) for name in _TENSOR_FIELDS)
        return f"tensor({', '.join(f'{name}={field}' for name, field in zip(_TENSOR_FIELDS, fields, strict=True))})"
    if "runs" not in value:
        return dtype or "None"
    numbers = " + ".join(f"[{int(number)}] * {int(count)}" for number, count in value["runs"] if count) or "[]"
    return f"torch.tensor({numbers}, dtype={dtype}, device={_source(value.get('device', 'cpu'))})" if dtype else numbers


def _word(text: str, form: str) -> str:
    if not re.fullmatch(form, text, re.ASCII):
        raise ValueError(f"unknown name {text!a}")
    return text
