"""Small real operations, forward and backward, that can run with cuDNN and without."""

import contextlib
import math
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

# The largest difference allowed, as a share of the reference's largest value. Each is about ten times the rounding
# that is to be expected: float32 may run as TF32, which keeps the same 10 bits as float16, and bfloat16 keeps 7.
TOLERANCES = {"float32": 0.01, "float16": 0.01, "bfloat16": 0.05}


class Probe(NamedTuple):
    """A small operation that the doctor runs with and without cuDNN."""

    kind: str  # as in `Operation`
    dtype: str
    shapes: "tuple[tuple[int, ...], ...]"
    forward: "Callable[..., Any]"  # (torch, one tensor for each shape) -> a tensor


def _convolution(torch: Any, images: Any, first: Any, features: Any, later: Any) -> Any:
    conv2d = torch.nn.functional.conv2d
    return torch.cat([conv2d(images, first, padding=3).flatten(), conv2d(features, later, padding=1).flatten()])


def _batch_norm(torch: Any, images: Any, weight: Any, bias: Any) -> Any:
    mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
    return torch.nn.functional.batch_norm(images, mean, variance, weight, bias, training=True)


def _lstm(torch: Any, sequence: Any) -> Any:
    return torch.nn.LSTM(sequence.shape[-1], 32).to(sequence.device)(sequence)[0]


def _attention(torch: Any, query: Any, key: Any, value: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


# cuDNN has other kernels for the few channels of an image than for a later layer's many.
_CONVOLUTION = ((8, 3, 64, 64), (64, 3, 7, 7), (8, 16, 32, 32), (64, 16, 3, 3))
PROBES = {
    "convolution float32": Probe("convolution", "float32", _CONVOLUTION, _convolution),
    "convolution float16": Probe("convolution", "float16", _CONVOLUTION, _convolution),
    "convolution bfloat16": Probe("convolution", "bfloat16", _CONVOLUTION, _convolution),
    "batch norm": Probe("batch_norm", "float32", ((4, 16, 16, 16), (16,), (16,)), _batch_norm),
    "LSTM": Probe("rnn", "float32", ((8, 4, 16),), _lstm),
    "attention": Probe("attention", "float16", ((2, 4, 128, 64),) * 3, _attention),
}


def why_unsupported(torch: Any, probe: Probe, device: Any) -> "str | None":
    release = tuple(int(part) for part in re.findall(r"\d+", str(torch.__version__))[:2])
    if probe.kind == "attention" and not hasattr(torch.backends.cuda, "enable_cudnn_sdp"):
        return "this torch has no cuDNN attention"
    if device.type == "cpu":
        return f"this torch has no {probe.dtype} on the CPU" if probe.dtype != "float32" and release < (2, 4) else None
    if probe.dtype == "bfloat16" and release < (2, 0):
        return "this torch does not use cuDNN for bfloat16"
    if (probe.dtype == "bfloat16" or probe.kind == "attention") and torch.cuda.get_device_capability(device)[0] < 8:
        return "needs compute capability 8.0"
    return None


def run(
    torch: Any, probe: Probe, device: Any, cudnn: bool, on_phase: "Callable[[str], None]"
) -> "Generator[list[Any], None, None]":
    """The output, and then the gradients, on the CPU. Without cuDNN the same values are worked in float32."""
    torch.manual_seed(0)
    dtype = getattr(torch, probe.dtype)
    values = [torch.randn(*shape).to(dtype) for shape in probe.shapes]
    with _backend(torch, probe, device, cudnn):
        on_phase("forward")
        inputs = [(value if cudnn else value.float()).to(device).requires_grad_() for value in values]
        output = probe.forward(torch, *inputs)
        yield [output.detach().cpu().float()]  # the copy waits, so that a fault shows in the phase that caused it
        on_phase("backward")
        # Uneven weights, because the plain sum of a normalised output has no gradient.
        (output.float() * torch.randn(*output.shape).to(device)).sum().backward()
        yield [tensor.grad.cpu().float() for tensor in inputs]


def difference(results: "list[Any]", references: "list[Any]") -> float:
    """How far one phase is from the reference, as a share of its largest value; infinite for a NaN."""
    shares = [float((a - b).abs().max() / b.abs().max().clamp(min=1e-30)) for a, b in zip(results, references)]  # noqa: B905
    return max(share if math.isfinite(share) else math.inf for share in shares)


@contextlib.contextmanager
def _backend(torch: Any, probe: Probe, device: Any, cudnn: bool) -> "Iterator[None]":
    """Held over backward too, where a convolution picks its backend again."""
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = cudnn
    try:
        with contextlib.ExitStack() as stack:
            if probe.kind == "attention":  # it has flags of its own, and cuDNN is not always the first choice
                from torch.nn.attention import SDPBackend, sdpa_kernel

                tested = SDPBackend.CUDNN_ATTENTION if device.type == "cuda" else SDPBackend.FLASH_ATTENTION
                stack.enter_context(sdpa_kernel(tested if cudnn else SDPBackend.MATH))
            yield
    finally:
        torch.backends.cudnn.enabled = enabled
