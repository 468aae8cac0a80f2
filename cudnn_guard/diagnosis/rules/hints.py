"""What a report's prose says around the error, by the table of hints."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_guard.diagnosis.advice.runtime import cudnn_off, start_after_fork
from cudnn_guard.diagnosis.advice.steps import in_order
from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.evidence import FAIR, SLIGHT, STRONG, WEAK, Evidence
from cudnn_guard.diagnosis.reporter import Action
from cudnn_guard.diagnosis.tables.hints import HINTS

_AFTER_A_FORK = ("cuda_start", "not_initialized", "cublas_start", "dnn_start", "no_handle", "hang", "cuda_unknown")
_ROUNDING = r"mismatch|allclose|assert_close|\bdiffer|\bprecision|\binaccura|\btf32"
_FORKS = (
    r"\b(?:os\.fork|forked|forking|popen_fork|gunicorn|uwsgi|celery|processpoolexecutor|forkpoolworker)\b"
    r"|\b(?:child|sub)[ -]?process\b.{0,30}\bmultiprocessing\b(?!/)|\b(?:multiprocessing"
    r"|mp)[. ](?:process|pool)\b(?!\.py)"
    r"|\bin dataloader worker process|\bprocess process-\d"
)


def evidence(case: Case) -> Iterator[Evidence]:
    if case.live:  # an exception's message has no narrative
        return
    for hint in HINTS:
        applies = not hint.families or case.family in hint.families
        if applies and case.matches(hint.pattern) and not (hint.unless and case.matches(hint.unless)):
            for place, (cause, weight) in enumerate(hint.weights.items()):
                fix = "" if place else hint.fix
                yield Evidence(cause, weight, "" if cause == "unknown" else hint.evidence, fix, action=hint.action)
    if case.family in _AFTER_A_FORK and case.matches(_FORKS):
        weight = STRONG if case.family == "cuda_start" else FAIR - SLIGHT
        reason = "The program uses worker processes, and CUDA does not work in one forked after its first use."
        yield Evidence("usage_error", weight, reason, start_after_fork(case))
    if case.symptom and case.has("zluda") and not case.has("out of memory"):
        reason = "This is ZLUDA, whose stand-in for cuDNN lacks many operations."
        quad = "Keep attention off cuDNN: start ComfyUI with `--use-quad-cross-attention`."
        quad *= case.has("comfy") and (case.kind == "attention" or case.has("no execution plans"))
        float32 = Action.FLOAT32, "If only the VAE fails, running that in float32 can be enough."
        yield Evidence("cudnn_bug", STRONG + WEAK, reason, in_order(case, (None, quad), cudnn_off(case), float32))
    if case.family == "wrong_numbers" and case.kind == "convolution" and case.matches(_ROUNDING):
        reason = "On this GPU, cuDNN's float32 convolutions round their inputs to TF32 by default."
        if (
            max(case.cards, default=(8, 0)) >= (8, 0)
            and not case.facts.operation.dtypes
            and not case.matches(r"\bnans?\b")
        ):
            yield Evidence("cudnn_bug", FAIR, reason, "Set `torch.backends.cudnn.allow_tf32 = False`.", leads=True)
    if case.windows and case.family == "launch_failure":
        yield Evidence(
            "hardware",
            SLIGHT,
            "Windows resets a display GPU whose kernel runs for more than two seconds.",
            "Raise `TdrDelay` in the registry and reboot. If that does not help, check the card's power and cooling.",
        )
