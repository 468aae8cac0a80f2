"""The trials of `doctor`: for each known bug that raises nothing, a call that shows it.

A trial gives what the call returns and what it should. Its name is the `trial` of the bug's row in the tables.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from . import probes

_WRONG = 0.1  # of the largest value; these bugs give NaN or garbage


class Trial(NamedTuple):
    """A call that shows one known bug."""

    run: "Callable[[Any], tuple[list[Any], list[Any]]]"  # takes torch
    gib: int = 0  # of the GPU's memory, where that is much


def _attention(torch: Any, inputs: "list[Any]", mask: Any = None, grads: "list[Any] | None" = None) -> Any:
    """On cuDNN and by the formula. With `grads`, the gradients for the last of them."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def run(backend: Any, dtype: Any) -> "list[Any]":
        leaves = [each.to(dtype).detach().requires_grad_(bool(grads)) for each in inputs]
        options = {"enable_gqa": True} if inputs[0].shape[1] != inputs[1].shape[1] else {}
        with sdpa_kernel(backend):
            found = [torch.nn.functional.scaled_dot_product_attention(*leaves, attn_mask=mask, **options)]
        output = found[0]
        for grad in grads or ():
            found = list(torch.autograd.grad(output, leaves, grad.to(dtype), retain_graph=True))
        return found

    return run(SDPBackend.CUDNN_ATTENTION, inputs[0].dtype), run(SDPBackend.MATH, torch.float32)


def _random(torch: Any, *shape: int) -> Any:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_()


def _low_scores(torch: Any, rows: int = 704, columns: int = 704) -> Any:
    query, key, value = (0.1 * _random(torch, 1, 2, length, 64) for length in (rows, columns, columns))
    query[..., 0], key[..., 0] = 1, -960
    mask = query.new_ones(rows, columns).tril().bool() if rows > 1 else None
    found, expected = _attention(torch, [query, key, value], mask, [_random(torch, *query.shape)])
    return [each[..., 1:] for each in found], [each[..., 1:] for each in expected]  # that column holds only rounding


def _float32_mask(torch: Any) -> Any:
    mask = torch.full((48, 48), -math.inf, device="cuda").triu(1)
    return _attention(torch, list(_random(torch, 3, 2, 4, 48, 64).half()), mask)


def _two_layouts(torch: Any) -> Any:
    *inputs, grad = _random(torch, 4, 2, 4, 128, 64)
    return _attention(torch, inputs, None, [grad.transpose(1, 2).contiguous().transpose(1, 2), grad])


def _odd_slice(torch: Any) -> Any:
    return _attention(torch, list(_random(torch, 3, 2, 1, 191, 72)[..., 1:33]))


def _decoding(torch: Any) -> Any:
    """The reports name no one length."""
    calls = ([_random(torch, 64, 28, 1, 128), *_random(torch, 2, 64, 4, n, 128)] for n in (257, 513, 1025))
    found, expected = zip(*(_attention(torch, inputs) for inputs in calls))  # noqa: B905
    return [each[0] for each in found], [each[0] for each in expected]


def _ctc(torch: Any) -> Any:
    scores = torch.randn(10, 3, 6)
    scores[:, 0, 2] = -math.inf
    given = [scores.log_softmax(2), *(torch.tensor(v).int() for v in ([1, 2, 3, 1, 3, 4, 5], [10] * 3, [3, 2, 2]))]
    loss = torch.nn.CTCLoss(zero_infinity=True)
    return [loss(*(each.cuda() for each in given)).cpu()], [loss(*given)]


def _short_item(torch: Any) -> Any:
    def gradient(scores: Any) -> Any:
        given = [torch.tensor(values).int() for values in ([1, 2, 3], [64, 20], [2, 1])]
        log_probs = scores.requires_grad_().log_softmax(2)
        freed = [torch.ones_like(scores) for _ in range(16)]  # what unwritten memory then holds
        del freed
        return torch.autograd.grad(torch.nn.functional.ctc_loss(log_probs, *given, reduction="sum"), log_probs)[0].cpu()

    scores = torch.randn(64, 2, 6)
    return [gradient(scores.cuda())], [gradient(scores)]


def _convolution_3d(torch: Any) -> Any:
    volume, weight = _random(torch, 1, 16, 124, 1282, 722), _random(torch, 16, 16, 1, 3, 3)
    found = torch.nn.functional.conv3d(volume, weight)[:, :, [0, -1]]
    return [found], [torch.nn.functional.conv3d(volume[:, :, [0, -1]].float(), weight.float())]


def _last_rows(function: "Callable[[Any], Any]", rows: Any) -> Any:
    return [function(rows)[-1:].clone()], [function(rows[-1:])]


def _layer_norm(torch: Any) -> Any:
    return _last_rows(lambda rows: torch.nn.functional.layer_norm(rows, [1024]), _random(torch, 4200000, 1024))


def _cumsum(torch: Any) -> Any:
    return _last_rows(lambda rows: rows.cumsum(1), _random(torch, 131100, 2, 16384))


def _softmax(torch: Any) -> Any:
    def gradient(rows: Any) -> Any:
        return torch.autograd.grad(rows.requires_grad_().softmax(1), rows, rows.detach())[0]

    images = _random(torch, 1030, 64, 256, 256)
    return [gradient(images.detach())[-1:].clone()], [gradient(images[-1:])]


def _upsampling(torch: Any) -> Any:
    images = _random(torch, 17, 512, 512, 256).permute(0, 3, 1, 2)
    return _last_rows(lambda rows: torch.nn.functional.interpolate(rows, scale_factor=2.0), images)


TRIALS = {
    "attention with low scores": Trial(_low_scores),
    "one query with low scores": Trial(lambda torch: _low_scores(torch, 1, 128)),
    "attention with a float32 mask": Trial(_float32_mask),
    "attention's gradient in two layouts": Trial(_two_layouts),
    "attention on an odd slice": Trial(_odd_slice),
    "decoding with grouped heads": Trial(_decoding, 6),
    "CTC loss with zero_infinity": Trial(_ctc),
    "CTC loss with a shorter item": Trial(_short_item),
    "large 3-D convolution": Trial(_convolution_3d, 16),
    "huge layer norm": Trial(_layer_norm, 18),
    "huge cumsum": Trial(_cumsum, 18),
    "huge softmax": Trial(_softmax, 36),
    "huge upsampling": Trial(_upsampling, 12),
}


def attempt(torch: Any, trial: Trial) -> "dict[str, Any]":
    """The fields of a `Check`, which is "wrong" if this machine has the bug."""
    free, total = torch.cuda.mem_get_info() if trial.gib else (0, 0)
    if free < trial.gib * 2**30 * (1 if free > 0.9 * total else 2):  # another job on the card keeps half of its room
        return {"status": "skipped", "detail": f"needs {trial.gib} GiB of an idle GPU, or twice that free"}
    torch.manual_seed(0)
    found, expected = trial.run(torch)
    share = probes.difference([each.float() for each in found], [each.float() for each in expected])
    detail = "non-finite values" if share == math.inf else f"a difference of {share:.1e}"
    return {"status": "wrong" if share > _WRONG else "passed", "detail": detail}
