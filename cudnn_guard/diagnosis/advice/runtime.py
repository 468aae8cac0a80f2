"""Fixes for an input, a call, a bug or a card that fails on a sound installation."""

from __future__ import annotations

from cudnn_guard.diagnosis.advice import guard
from cudnn_guard.diagnosis.advice.installation import framework_name
from cudnn_guard.diagnosis.advice.memory import smaller_input
from cudnn_guard.diagnosis.advice.steps import Step, in_order, sentence
from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.reporter import Action

_WITHOUT_CUDNN = {
    "pytorch": "set `torch.backends.cudnn.enabled = False` (slower)",
    "caffe": "set `engine: CAFFE` in the failing layer, or build Caffe without `USE_CUDNN`",
    "darknet": "build Darknet with `CUDNN=0`",
    "onnxruntime": "run the model with `CPUExecutionProvider`",
}
_NOT_VARLEN = (
    "call `scaled_dot_product_attention` after `torch.backends.cuda.enable_cudnn_sdp(False)` in place of "
    "`varlen_attn`, which before torch 2.15 picks cuDNN whatever the flags say"
)


def without_cudnn(case: Case) -> str:
    """A clause that says how to run the failing operation without cuDNN."""
    if case.facts.form == "run" and case.facts.cured_by == "disable_cudnn":
        return "go on with `cudnn-guard run`, which keeps what fails off cuDNN"
    if case.framework == "pytorch" and case.kind == "attention":
        is_varlen = case.has("varlen_attn", "attention/varlen") or case.is_packed_attention
        if is_varlen and (case.torch or ()) < (2, 15):  # pytorch/pytorch#193631
            return _NOT_VARLEN
        return "call `torch.backends.cuda.enable_cudnn_sdp(False)` (`cudnn.enabled = False` does not affect attention)"
    if case.facts.form and case.facts.cured_by == "disable_cudnn":
        return "go on under the guard, which keeps what fails off cuDNN"
    if case.live and case.facts.cured_by == "disable_cudnn":  # `doctor`, or an incident that does not name its form
        return "keep the failing layer off cuDNN, as `cudnn-guard run` does"
    if case.framework == "pytorch" and not case.edits_code:
        return "put `import torch; torch.backends.cudnn.enabled = False` at the top of the program's script (slower)"
    return _WITHOUT_CUDNN.get(case.framework, "run the failing operation on the CPU")


def cudnn_off(case: Case) -> Step:
    # Whoever has set `cudnn.enabled = False` in vain has not yet turned cuDNN's attention off.
    is_new = case.kind == "attention" and not case.has("enable_cudnn_sdp")
    return None if is_new else Action.DISABLE_CUDNN, sentence(without_cudnn(case))


def avoid_bug(case: Case) -> str:
    what = framework_name(case) if case.framework in ("pytorch", "jax") else f"cuDNN and {framework_name(case)}"
    version = f"For a lasting cure, try the newest release of {what}, or the last one that worked."
    report = f"Report it to the makers of {framework_name(case)}, with the layer and the input's shape."
    return in_order(case, cudnn_off(case), (Action.CHANGE_VERSION, version)) or report


def within_limits(case: Case) -> str:
    limits = "a call can take at most 65,535 samples or time steps, and tensors of fewer than 2^31 elements"
    is_batch = (case.facts.training or case.has("batch")) and case.kind != "rnn" and not case.is_one_sample
    smaller = "Use a smaller batch" if is_batch and not case.has_failed(Action.SMALLER_BATCH) else smaller_input(case)
    return in_order(case, (None, f"{smaller}: {limits}."), cudnn_off(case))


def correct_indices(case: Case) -> str:
    is_label = case.has("n_classes", "value of label", "indexerror: target")
    if case.facts.training is False and not is_label and not case.live:
        shorten = "Shorten the input" if case.reporter.input_kind in (None, "image") else smaller_input(case)
        fix = (
            f"{shorten}: a model has a fixed number of positions. If a short input fails too, an id is beyond the "
            "model's vocabulary, so use the tokenizer and the settings that belong to this checkpoint."
        )
    elif is_label:
        fix = (
            "Make every label at least 0 and less than the number of classes: raise that number to fit your data, "
            "count labels from 0, and map a mask's 255 to the ignored index."
        )
    elif case.facts.training is False:
        fix = (
            "Check that every id is at least 0 and below the size of its embedding, and that the input is within the "
            "model's maximum length."
        )
    else:
        fix = (
            "Check that every label is below the number of classes, every id below the size of its embedding and "
            "every sequence within the model's maximum length, and that none is negative."
        )
    if case.facts.form:
        return f"{guard.check_indices(case)} {fix}".strip()
    if case.matches(r"assertion\b(?!s)"):
        return fix
    blocking = " or with `CUDA_LAUNCH_BLOCKING=1`" if case.framework == "pytorch" else ""
    locate = f"Run the same input on the CPU{blocking}, which shows the operation that really failed."
    is_sure = case.has("device-side assert") or Action.FIX_INDICES in case.reporter.helped
    return f"{fix} {locate}" if is_sure else f"{locate} {fix}"


def correct_call(case: Case) -> str:
    if case.family == "cuda_start":
        return start_after_fork(case)
    return (
        "Check that the failing layer's input has the type, device and shape that its weights expect, "
        "and that no dimension is zero."
    )


def start_after_fork(case: Case) -> str:
    workers = "Set the data loader's workers to 0 (`num_workers=0`), or keep its dataset on the CPU."
    pool = "Start Celery with `--pool=solo` or `--pool=threads`." if case.has("celery") else ""
    return in_order(
        case,
        (None, workers if case.has("dataloader worker") else pool),
        (None, "Start gunicorn without `--preload`, and load the model in each worker." * case.has("gunicorn")),
        (None, "Set `VLLM_WORKER_MULTIPROC_METHOD=spawn`." * case.has("vllm")),
        (Action.SPAWN, 'Start the workers with `multiprocessing.set_start_method("spawn")`.'),
        (None, "A parent that forks must make no CUDA call first, not even `torch.cuda.is_available()`."),
    )


def check_hardware(case: Case) -> str:
    if case.family == "outage":
        return (
            "Lower the GPU's power limit with `nvidia-smi -pl WATTS`, and undo any overclocking. If the machine then "
            "stays up, replace the power supply or mend the cooling."
        )
    return in_order(
        case,
        (Action.REBOOT, "Reboot."),
        (None, "Move the job to another GPU, and undo any overclocking."),
        (
            Action.REPLACE_HARDWARE,
            "If the fault follows the card, check its power and cooling, or replace it.",
        ),
    )
