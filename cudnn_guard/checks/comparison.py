"""Whether one result is cuDNN's fault.

A cheap reference raises the suspicion. cuDNN is blamed if rounding cannot explain the difference, and a full run
without cuDNN sides with the reference. Where only one of these two can run, it decides alone.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor

from cudnn_guard import torch_private
from cudnn_guard.checks.references.reference import TILE, Outputs, Pair, Reference
from cudnn_guard.diagnosis.tables.statuses import MISCALCULATION, NON_FINITE_VALUES, WRONG_VALUES
from cudnn_guard.engine.best_effort import best_effort
from cudnn_guard.ops import flags
from cudnn_guard.ops.call import Call
from cudnn_guard.state import device_memory
from cudnn_guard.state.errors import NotApplicable

T = TypeVar("T")

WRONG_EVERYWHERE = f"{MISCALCULATION} with and without cuDNN, in a call that used to pass, which points to the hardware"
_UNSTEADY = f"{MISCALCULATION}, and others when the same call ran again, which points to the hardware"

_CLEARLY = 4  # times more
_BYTES_AN_ELEMENT = 24  # of a tile, in all the temporaries that are alive together
_SMALLEST_TILE, _LARGEST_TILE = 2**20, 2**26
_TERMS = 256  # how much larger than its factors or its result a sum inside a kernel may be
_SAFE_SCALE = 2.0**-12
_MASKS = ("attn_bias", "attn_mask", "log_probs", "logsumexp", "reserve", "reserveSpace")  # these need not be finite


class Limits(NamedTuple):
    """For one type, as shares of a tensor's largest value."""

    rounding: float  # of one number
    suspect: float  # the difference from the reference that calls for a closer look
    wrong: float  # the least difference from the full run that is a fault


_LIMITS = {torch.bfloat16: Limits(2**-8, 0.012, 0.06), torch.float16: Limits(2**-11, 0.002, 0.02)}
_TF32 = Limits(2**-11, 0.002, 0.01)


class Outcome(NamedTuple):
    """The end of one comparison. With neither field set, it has shown nothing, and a later call may."""

    passed: bool = False
    fault: str | None = None  # the message


class _Gap(NamedTuple):
    """Between an output and what it should be, by the largest magnitudes."""

    difference: float
    scale: float


def judge(reference: Reference, call: Call, result: object, compares: bool, has_passed: bool = False) -> Outcome:
    """Without `compares`, only non-finite values are looked for. If the signature `has_passed`, hardware is suspect."""
    with _in_private():
        outputs = reference.outputs(call, result)
        spoiled = [number for number, peak in _peaks(outputs).items() if not math.isfinite(peak)]
    if spoiled:
        outcome = Outcome(fault=NON_FINITE_VALUES if _is_to_blame_for_non_finite(reference, outputs, spoiled) else None)
    else:
        compares = compares and reference.can_compare() and _fit_tile(reference, outputs, has_passed)
        outcome = _compare(reference, outputs, has_passed) if compares else Outcome()
    may_be_unsteady = has_passed and reference.can_run_twice and outcome.fault not in (None, WRONG_EVERYWHERE)
    return Outcome(fault=_UNSTEADY) if may_be_unsteady and _tried(_is_unsteady, reference, outputs) else outcome


def _compare(reference: Reference, outputs: Outputs, has_passed: bool) -> Outcome:
    gaps = _tried(_from_reference, reference, outputs)
    if gaps is None:
        others = _tried(_without_cudnn, reference)
        direct = None if others is None else _tried(_between, outputs, others)
        return Outcome() if direct is None else _outcome(reference, outputs, direct, "a run without cuDNN")
    suspects = {n: gap for n, gap in gaps.items() if _share(gap, outputs[n]) > _limits(outputs[n]).suspect}
    if suspects and (noise := _tried(_noise, reference, outputs)):
        suspects = {n: gap for n, gap in suspects.items() if gap.difference > _CLEARLY * noise[n].difference}
    if not suspects:
        return Outcome(bool(gaps) and all(0 < gap.scale < math.inf for gap in gaps.values()))
    others = _tried(_without_cudnn, reference)
    theirs = None if others is None else _tried(_from_reference, reference, others)
    direct = None if others is None else _tried(_between, outputs, others)
    if theirs is None or direct is None:
        return _outcome(reference, outputs, suspects, "the reference")
    blamed = [n for n, gap in suspects.items() if gap.difference > _CLEARLY * theirs[n].difference]
    both_off = {n: min(gap, theirs[n]) for n, gap in suspects.items() if n not in blamed}
    if has_passed and reference.outvotes_both and _wrong_share(reference, outputs, both_off, _CLEARLY):
        return Outcome(fault=WRONG_EVERYWHERE)
    outcome = _outcome(reference, outputs, {n: direct[n] for n in blamed}, "a run without cuDNN")
    # Where both kernels contradict the reference from the start, it may have misunderstood the call.
    return outcome._replace(passed=False) if _wrong_share(reference, outputs, both_off) else outcome


def _outcome(reference: Reference, outputs: Outputs, gaps: dict[int, _Gap], other: str) -> Outcome:
    if share := _wrong_share(reference, outputs, gaps):
        return Outcome(fault=f"{WRONG_VALUES}: they differ from {other} by {share:.0%} of its largest value")
    return Outcome(all(0 < gap.scale < math.inf for gap in gaps.values()))


def _wrong_share(reference: Reference, outputs: Outputs, gaps: dict[int, _Gap], margin: int = 1) -> float | None:
    """The largest of the gaps that are too large for rounding."""
    with _in_private():
        least = reference.least_scale() if gaps else 0.0
    shares = {n: _share(_Gap(gap.difference, max(gap.scale, least)), outputs[n]) for n, gap in gaps.items()}
    return max((share for n, share in shares.items() if share > margin * _limits(outputs[n]).wrong), default=None)


def _tried(step: Callable[..., T], *arguments: object) -> T | None:
    """None if the step does not fit in memory, or cannot be made for this call."""
    with contextlib.suppress(NotApplicable):
        return best_effort("checking a result", step, *arguments)
    return None


def _fit_tile(reference: Reference, outputs: Outputs, is_routine: bool) -> bool:
    """False if there is no room. A failed allocation would do no harm, but one that overflows into host memory would.

    Launches take most of the time, so a tile is as large as the call's own tensors where that is easily afforded. A
    routine check keeps beneath the program's own peak, as far as it can.
    """
    found = [tensor for tensor in (*reference.call.tensors(), *outputs) if tensor is not None and tensor.is_cuda]
    sizes = list(map(Tensor.numel, found))
    need = _BYTES_AN_ELEMENT * max(min(_SMALLEST_TILE, sum(sizes)), reference.least_tile(outputs))
    if not found or need < device_memory.MIB:
        return True
    device = found[0].device
    room = device_memory.room_on(device) or 0
    spare = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device) if is_routine else room
    affordable = max(_SMALLEST_TILE, min(room // _CLEARLY, spare) // _BYTES_AN_ELEMENT)
    reference.tile = min(max(TILE, *sizes), _LARGEST_TILE, affordable)
    return room >= need


def _from_reference(reference: Reference, outputs: Outputs) -> dict[int, _Gap]:
    with _in_private():
        return _gaps(reference.pairs(outputs, _exactly))


def _noise(reference: Reference, outputs: Outputs) -> dict[int, _Gap]:
    """How far rounding the inputs moves the reference."""
    jittered = partial(_jittered, max(_limits(output).rounding for output in outputs if output is not None), {})
    with _in_private():
        both = zip(reference.pairs(outputs, _exactly), reference.pairs(outputs, jittered), strict=True)
        return _gaps((number, moved, expected) for (number, _, expected), (_, _, moved) in both)


def _between(outputs: Outputs, others: Outputs) -> dict[int, _Gap]:
    with _in_private():
        both = ((n, a, b) for n, (a, b) in enumerate(zip(outputs, others, strict=False)) if _has_values(a))
        return _gaps(pair for number, found, other in both for pair in _in_parts(number, found, other))


def _is_unsteady(reference: Reference, outputs: Outputs) -> bool:
    """Whether a second run on cuDNN gives other values. A bug of cuDNN's gives the same."""
    again = _run(reference, Call.__call__)
    with _in_private():
        finite = [[math.isfinite(peak) for peak in _peaks(each).values()] for each in (outputs, again)]
    return finite[0] != finite[1] or _wrong_share(reference, outputs, _between(outputs, again)) is not None


def _is_to_blame_for_non_finite(reference: Reference, outputs: Outputs, spoiled: list[int]) -> bool:
    call = reference.twin()
    with _in_private():
        given = call.but(**{name: None for name in _MASKS if call[name] is not None}).tensors()
        inputs = sorted(_peaks(given).values())
    if not all(map(math.isfinite, inputs)):
        return False
    if (others := _tried(_without_cudnn, reference)) is not None:
        with _in_private():
            theirs = _peaks(others)
    else:  # with no witness at all, finite inputs speak against cuDNN
        gaps = _tried(_from_reference, reference, outputs) if reference.can_compare() else None
        theirs = {number: gap.scale for number, gap in (gaps or {}).items()}
    limits = {n: torch.finfo(output.dtype).max / _CLEARLY for n in spoiled if (output := outputs[n]) is not None}
    is_finite = any(theirs.get(number, 0.0) < limit for number, limit in limits.items())
    is_large = _TERMS * max([math.prod(inputs[-2:]), *theirs.values()]) > min(limits.values())
    return is_finite and not (is_large and _tried(_may_have_overflowed, reference))


def _may_have_overflowed(reference: Reference) -> bool:
    """A scaled loss overflows float16 inside a kernel as a matter of course, and a smaller gradient then passes."""
    name, call = reference.op.gradient, reference.call
    if name is None or call[reference.op.input].dtype != torch.float16:
        return False
    if not reference.can_run_twice:
        return True
    smaller = call.but(**{name: call[name] * _SAFE_SCALE})
    with torch.no_grad():
        return all(map(math.isfinite, _peaks(reference.outputs(smaller, smaller())).values()))


def _without_cudnn(reference: Reference) -> Outputs:
    """What the remedy would give."""
    with flags.layers_off if reference.op.kind == "ctc" else contextlib.nullcontext():  # its gradient takes a run
        return _run(reference, reference.op.without_cudnn)


def _run(reference: Reference, run: Callable[[Call], object]) -> Outputs:
    twin = reference.twin()
    with torch.no_grad(), _saving_for_ourselves():
        result = run(twin)
    with _in_private():
        return reference.outputs(twin, result)


def _gaps(pairs: Iterable[Pair]) -> dict[int, _Gap]:
    """It waits for the device once."""
    numbers, peaks = [], []
    for number, found, expected in pairs:
        numbers.append(number)
        peaks += [_peak(found - expected), _peak(expected)]
    gaps: dict[int, _Gap] = {}
    values = [math.inf if math.isnan(value) else value for value in _read(peaks)]
    for number, difference, scale in zip(numbers, values[::2], values[1::2], strict=True):
        before = gaps.get(number, _Gap(0.0, 0.0))
        gaps[number] = _Gap(max(before.difference, difference), max(before.scale, scale))
    return gaps


def _share(gap: _Gap, output: Tensor | None) -> float:
    """Near underflow, a kernel may lose all digits. NaN if nothing finite was expected."""
    assert output is not None
    return gap.difference / max(gap.scale, _CLEARLY * torch.finfo(output.dtype).tiny, 1e-30)


def _limits(output: Tensor | None) -> Limits:
    return _TF32 if output is None else _LIMITS.get(output.dtype, _TF32)


def _in_parts(number: int, found: Tensor | None, expected: Tensor | None) -> Iterator[Pair]:
    assert found is not None and expected is not None
    if found.numel() <= TILE:
        yield number, found.float(), expected.float()
        return
    dim = found.shape.index(max(found.shape))
    for halves in zip(found.chunk(2, dim), expected.chunk(2, dim), strict=True):
        yield from _in_parts(number, *halves)


def _peak(tensor: Tensor) -> Tensor:
    peak: Tensor = torch.linalg.vector_norm(tensor, math.inf)
    return peak


def _has_values(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.is_floating_point() and tensor.numel() > 0


def _peaks(found: Outputs) -> dict[int, float]:
    peaks = {number: _peak(tensor) for number, tensor in enumerate(found) if _has_values(tensor)}
    return dict(zip(peaks, _read(list(peaks.values())), strict=True))


def _read(scalars: list[Tensor]) -> list[float]:
    return torch.stack([scalar.float() for scalar in scalars]).tolist() if scalars else []


def _exactly(tensor: Tensor) -> Tensor:
    return tensor


def _jittered(share: float, generators: dict[torch.device, torch.Generator], tensor: Tensor) -> Tensor:
    if tensor.device not in generators:
        generators[tensor.device] = torch.Generator(tensor.device).manual_seed(0)
    factors = torch.empty_like(tensor, dtype=torch.float32)
    return factors.uniform_(1 - share, 1 + share, generator=generators[tensor.device]).mul_(tensor)


@contextlib.contextmanager
def _in_private() -> Iterator[None]:
    """Unseen by autograd, autocast, and the user's hooks and dispatch modes."""
    with contextlib.ExitStack() as stack, torch.no_grad(), torch_private.unobserved(), _saving_for_ourselves():
        for kind in ("cuda", "cpu"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _saving_for_ourselves() -> contextlib.AbstractContextManager[object]:
    if torch_private.saves_are_hooked():
        return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _exactly)
    return contextlib.nullcontext()
