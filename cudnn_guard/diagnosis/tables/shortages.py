"""What a report's frames and words say about where its memory went. The first row that matches gives the first fix."""

from __future__ import annotations

from typing import NamedTuple

from cudnn_guard.diagnosis.reporter import Action
from cudnn_guard.diagnosis.text import WORKS


class Shortage(NamedTuple):
    """One way of running out of memory."""

    pattern: str
    evidence: str
    fix: str
    action: Action | None = None  # what the fix comes to
    context: str = ""  # a pattern that must match too
    is_last_frame: bool = False  # the pattern counts only just ahead of the error's message


GROWS = (
    r"\b(?:memory|vram|usage)(?: usage| use| consumption)? (?:\S+ ){0,6}?(?:(?:keeps?|kept|slowly|gradually|steadily"
    r"|continu\w+|constantly) (?:on |to )?(?:grow|increas|climb|ris|go\w* up)|creep|accumulat"
    r"|(?:grow|increas|climb|ris)\w+ "
    r"(?:\w+ ){0,3}(?:every|each|over time|until|slowly|steadily|gradually|with the (?:iter|epoch|step)))"
    r"|\bmore and more (?:gpu )?memory|\b(?:memory|vram) (?:leak|accumulation)|\baccumulat\w+ (?:gpu )?memory"
)
EVALUATES = (
    r"\b(?:at|(?<!\d, )in|during|as|when|starts?|begins?|reaches) (?:the |its )?(?:first )?(?:validat|evaluat)"
    rf"|(?<!not )\btrain(?:ing|s)? (?:\w+ ){{0,3}}(?:{WORKS}|fine|ok)\b.{{0,60}}\b(?:test|eval|validat|infer)"
    r"|\b(?:after|end of) (?:the )?(?:first|1st|one) epoch"
    r"|, in _?(?:val|eval|test|(?:valid|evalu)at(?:e|ion))(?:_\w+)? "
)
_IS_LATE = (
    r"(?<!starting training )\b(?:after|than) (?:about |around |some |a |executing |maybe )?(?:[\d,]{1,9}k?|few"
    r"|several|many|two|three|hundreds of|thousands of) (?:epochs|iterations|steps|batches|hours|images|requests)"
    r"|\b(?:epoch\W{0,3}(?:[2-9]|\d{2,4})|(?:step|iter(?:ation)?)\W{0,3}[1-9]\d{1,6})\b(?!.{1500}).*out of memory"
)
_TRAINER = r"transformers|\btrainer\b|trainingarguments|compute_metrics|fine-?tun"
_GATHERED = (
    "Give `TrainingArguments` `eval_accumulation_steps=1`, and reduce the logits as they come with the Trainer's "
    "`preprocess_logits_for_metrics`, as in `lambda logits, labels: logits.argmax(-1)`."
)
_DETACH = (
    "Keep no graph from step to step: log and sum `loss.item()`, store `x.detach().cpu()` in place of a tensor, and "
    "evaluate under `torch.no_grad()`."
)

SHORTAGES = (
    Shortage(
        r"nested_concat|torch_pad_and_concatenate",
        "It fails as the Trainer joins the logits of all evaluation batches, which it keeps on the GPU.",
        _GATHERED,
    ),
    Shortage(
        rf"compute_metrics|{GROWS}",
        "The Trainer keeps the logits of every evaluation batch on the GPU, whatever the batch size.",
        _GATHERED,
        context=rf"^(?=.*(?:{_TRAINER}))(?=.*(?:{EVALUATES}))",
    ),
    Shortage(
        r"default_restore_location|, in load_state_dict|\b(?:when|on|to|while|after|i) resum\w+|\bresuming\b",
        "It fails with a checkpoint loaded, whose copy of the weights and the optimizer goes to the GPU too.",
        'Load the checkpoint with `torch.load(path, map_location="cpu")`, and `del` it after `load_state_dict`.',
    ),
    Shortage(GROWS, "The memory in use grows from step to step, so something keeps tensors alive.", _DETACH),
    Shortage(
        r"enable_gqa ?= ?true",
        "With `enable_gqa` and a mask, attention falls to the math backend, which makes the whole matrix of scores.",
        "Expand the keys and values with `repeat_interleave` in place of `enable_gqa=True`, or shorten the input.",
        context=r"mask",
    ),
    Shortage(
        r"\b(?:vae|first_stage)\w{0,6}[. _]?(?:de|en)code|autoencoder\w*\.py",
        "It fails in the VAE, which works at the image's full size.",
        "Run the VAE in tiles: `pipe.vae.enable_tiling()`, ComfyUI's VAE Decode (Tiled), or the program's own option.",
        Action.TILING,
    ),
    Shortage(
        r"optim[/\\]+\w+\.py\W{1,3}line \d+, in (?:_init_group|_multi_tensor|_single_tensor"
        r"|step(?!.{0,120}closure))|exp_avg",
        "It fails in the optimizer's step, whose memory follows the model's size and not the batch's.",
        'Use a leaner optimizer, such as `bitsandbytes.optim.AdamW8bit` (`optim="adamw_bnb_8bit"`) or Adafactor, or '
        "train fewer weights, as with LoRA.",
        Action.LEANER_OPTIMIZER,
        is_last_frame=True,
    ),
    Shortage(
        EVALUATES,
        "It fails in evaluation, where a missing `no_grad` or a larger batch often needs more memory than training.",
        "Evaluate under `torch.no_grad()`, with a smaller batch and no larger inputs than in training.",
        Action.NO_GRAD,
    ),
    Shortage(
        r"logits|cross_entropy|log_softmax|lm_head",
        "It fails at the logits, which take batch x length x vocabulary several times over.",
        "Compute the loss without the whole logits: `use_liger_kernel=True` in the Trainer's arguments, after "
        "`pip install liger-kernel`.",
        Action.CHUNKED_LOSS,
        context=r"^(?=.*(?:llama|qwen|gemma|mistral|causallm|\btrl\b|lm_head|shift_logits))(?=.*(?:train|loss))",
        is_last_frame=True,
    ),
    Shortage(
        r"eager_attention_forward|attn_weights =|attention_scores =|get_attention_scores|\b(?:sim|attn|scores) = ",
        "It fails on attention's scores, which grow with the square of the length.",
        'Use an attention that makes no matrix of scores (`attn_implementation="sdpa"`, xformers or flash attention), '
        "or a shorter or smaller input.",
        Action.LEANER_ATTENTION,
        is_last_frame=True,
    ),
    Shortage(
        r"cache_utils\.py|torch\.cat\(\[(?:past_key|self\.(?:key|value))|repeat_kv",
        "It fails in the key-value cache, which grows with the length of the text.",
        'Shorten the prompt and `max_new_tokens`, or give `generate` `cache_implementation="offloaded"`.',
        is_last_frame=True,
    ),
    Shortage(
        r"\b(?:second|2nd) (?:time|run|try)\b|\bre-?run\w* (?:the|a) cell",
        "It fails at a second run, while the first run's model is still held.",
        "Restart the kernel, or `del` the old model and optimizer and call `gc.collect()` before you make new ones.",
        context=r"notebook|jupyter|colab|\bcell\b",
    ),
    Shortage(
        _IS_LATE,
        "The earlier steps have fitted, so either memory grows or one batch was larger than the rest.",
        f"{_DETACH} If the memory in use stays flat, cap the longest input instead.",
    ),
)
