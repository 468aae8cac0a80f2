"""Fixes for a lack of memory."""

from __future__ import annotations

import re

from cudnn_guard.diagnosis.advice import commands, guard
from cudnn_guard.diagnosis.advice.steps import Step, in_order
from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.facts import Memory
from cudnn_guard.diagnosis.reporter import Action
from cudnn_guard.diagnosis.text import amount

STOP_OTHERS = "Stop other programs on the GPU; `nvidia-smi` lists them."
EMPTY_CACHE = "Call `torch.cuda.empty_cache()` after freeing large tensors."
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SMALLER_INPUT = {
    "audio": "Cut the audio into shorter clips",
    "text": "Shorten the text, or give it a sentence or a paragraph at a time",
    "video": "Use fewer frames or a lower resolution",
    "volume": "Lower the volume's resolution, or crop or split it",
    "image": "Lower the resolution, or process the image in tiles",
}
_LOW_MEMORY = {
    "comfyui": "start ComfyUI with `--lowvram`",
    "stable-diffusion-webui": "add `--medvram` to `COMMANDLINE_ARGS`",
    "vllm": "lower vLLM's `--max-model-len` and `--gpu-memory-utilization`",
    "whisper": "choose a smaller Whisper model",
}
_OFFLOADING = {
    "comfy": "`--lowvram`",
    "diffusers": '`pipe.enable_model_cpu_offload()` in place of `pipe.to("cuda")`',
    "transformers": '`from_pretrained(..., device_map="auto")`',
}
_PREALLOCATES = {
    "tensorflow": ("TF_FORCE_GPU_ALLOW_GROWTH", "true", "TensorFlow takes nearly all of the GPU's memory at start"),
    "jax": ("XLA_PYTHON_CLIENT_PREALLOCATE", "false", "JAX takes most of the GPU's memory at start"),
}


def smaller_input(case: Case) -> str:
    """A clause in the terms of what the program is given."""
    return _SMALLER_INPUT.get(case.reporter.input_kind or "", "Give it a smaller or shorter input, or split the input")


def memory_advice(memory: Memory | None) -> str:
    """The best of the fixes that a count of the memory has given, with what it saves."""
    if memory is None or not memory.fixes:
        return ""
    fix, at_least = memory.fixes[0], "about" if memory.is_whole else "at least"
    more = f", and {amount(memory.growth.size)} more with each {memory.growth.unit}" if memory.growth else ""
    rest = "" if fix.fits else " For the rest, it takes a smaller model or a GPU with more memory."
    saving = f" That saves {at_least} {amount(fix.saving)}{more}." if fix.saving or more else ""
    return f"{fix.text}{saving}{rest}"


def less_memory(case: Case, first: Step = (None, "")) -> str:
    if counted := memory_advice(case.facts.memory):
        return f"{counted} {guard.allow_more_host_memory(case)}".strip()
    steps = _for_the_guard(case) if case.live else _for_a_report(case)
    last = "" if case.live and case.facts.cured_by else "Otherwise it takes a smaller model or a GPU with more memory."
    shown = [(row.action, row.fix) for row in case.shortages[:1]]
    return in_order(case, *shown, first, *steps, (None, last))


def defragment(case: Case) -> Step:
    expands = not commands.is_windows(case) and (case.torch or (2, 1)) >= (2, 1) and not case.has("total capacity;")
    setting = "expandable_segments:True" if expands else "max_split_size_mb:128"
    variables = case.environment.variables  # torch reads only the first of the two that is set
    name = next((name for name in _ALLOCATOR_VARIABLES if name in variables), _ALLOCATOR_VARIABLES[0])
    if setting in variables.get(name, ""):
        return None, ""
    others = re.findall(r"\w+:[\w.]+", variables.get(name, ""))
    kept = [each for each in others if each.partition(":")[0] != setting.partition(":")[0]]
    variable = commands.set_variable(case, name, ",".join((*kept, setting)))
    return Action.ALLOCATOR_SETTING, f"Against fragmentation, run {variable} before you start the program."


def _for_the_guard(case: Case) -> list[Step]:
    """Where it could not count the memory. It has measured the GPU, so it need not guess at other programs."""
    batch = "Use a smaller batch" + (", with gradient accumulation." if case.facts.training else ".")
    return [
        (None, guard.allow_more_host_memory(case)),
        (Action.SMALLER_BATCH, "" if case.is_one_sample else batch),
        (None, "Use a smaller input, or half precision."),
    ]


def _for_a_report(case: Case) -> list[Step]:
    training, edits = case.facts.training, case.edits_code
    if case.weights_do_not_fit:
        how = next((option for name, option in _OFFLOADING.items() if case.has(name)), "the program's option for that")
        return [(None, f"Load a smaller, half-precision or quantised model, or offload it to the CPU with {how}.")]
    how = ", with gradient accumulation" if training and edits else "" if training is not None else " or input"
    known = next((f", or {option}" for name, option in _LOW_MEMORY.items() if case.has(name)), "")
    options = known or ("" if edits or training else "; look for a low-memory or chunk-size option of the program")
    batch: Step = Action.SMALLER_BATCH, f"Use a smaller batch{how}."
    smaller: Step = Action.SMALLER_INPUT, f"{smaller_input(case)}{options}."
    sizes = [batch, smaller]
    if training is False or (training is None and (known or case.reporter.input_kind in ("audio", "video", "volume"))):
        sizes = [smaller, batch] if case.has("batch") else [smaller]
    lacks_no_grad = edits and training is False and not case.has("no_grad", "inference_mode")
    no_grad = "Run the model under `torch.no_grad()`." if lacks_no_grad else ""
    # A message that gives the card's figures has shown whether other programs hold it.
    others = "" if case.has("total capac") else STOP_OTHERS
    checkpointing = (
        "Turn gradient checkpointing and mixed precision on." if training and case.has_failed(batch[0]) else ""
    )
    steps = [(None, no_grad), *sizes, (Action.CHECKPOINTING, checkpointing), (Action.STOP_OTHERS, others)]
    setting = _framework_setting(case)
    # With a plain allocation failure, the model has used up what the framework had taken.
    return [*steps, setting] if case.has("oom when allocating", "resource_exhausted") else [setting, *steps]


def _framework_setting(case: Case) -> Step:
    if case.framework == "onnxruntime":
        return None, "Set the CUDA provider's `cudnn_conv_algo_search` to `HEURISTIC`, which needs less workspace."
    if case.framework == "ctranslate2":
        return None, "Use a smaller model, or the compute type `int8`."
    if case.framework not in _PREALLOCATES:
        return None, ""
    name, value, why = _PREALLOCATES[case.framework]
    variable = commands.set_variable(case, name, value)
    return Action.ALLOCATOR_SETTING, f"Run {variable} before you start the program: by default {why}."
