"""The changes that would save memory, in the words of the program's libraries, and the fewest that make it fit."""

from __future__ import annotations

import importlib.util
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from cudnn_guard.diagnosis.facts import Fix
from cudnn_guard.diagnosis.text import amount
from cudnn_guard.holders.activations import stack_of
from cudnn_guard.holders.census import CHECKPOINTING_FLAGS, Variable
from cudnn_guard.holders.demand import PER_BATCH, Demand, Usage
from cudnn_guard.holders.program import classes_of
from cudnn_guard.holders.situation import Situation
from cudnn_guard.state.containers import attributes

_USABLE = 0.88  # of the limit; the rest is for the allocator's holes
_WORTH_SAYING = 0.1  # of the peak
_MOST_AT_ONCE = 3
_LIVE_AT_ONCE = 2.25  # times the largest activation, in a pass that saves none
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch reads the first that is set


@dataclass(frozen=True)
class Change:
    """One edit, with the factor that it puts on each part of the demand."""

    text: str
    factors: dict[str, float] = field(default_factory=dict)
    topic: str = ""  # changes on one topic exclude each other, and the mildest comes first
    is_overdue: bool = False  # it mends a mistake, and so is made in any case
    harm: int = 0  # 1 if it changes the numbers, and 2 if it changes the task
    accumulates: bool = False
    room: int = 0  # the bytes that it adds to the limit


def choose(changes: Sequence[Change], demand: Demand, limit: int | None) -> tuple[Fix, ...]:
    """The fewest changes that make the step fit, as one fix; then up to two others, with what each saves by itself."""

    def fits(chosen: Sequence[Change]) -> bool:
        if limit is None:
            return bool(chosen)
        room = limit + sum(change.room for change in chosen)
        has_fitted = min(room, 1.1 * demand.parts["earlier"])
        return bool(chosen) and _after(demand, chosen).peak(with_margin=True) <= max(_USABLE * room, has_fitted)

    def fix(chosen: Sequence[Change]) -> Fix:
        saving = demand.peak() - _after(demand, chosen).peak() + sum(change.room for change in chosen)
        texts = [chosen[0].text, *(f"Also {each.text[0].lower()}{each.text[1:]}" for each in chosen[1:])]
        return Fix(" ".join(texts), max(0, saving), fits(chosen))

    slight = _WORTH_SAYING * demand.peak()
    overdue = [change for change in changes if change.is_overdue][:_MOST_AT_ONCE]
    topics = [list(group) for _, group in itertools.groupby(changes, lambda change: change.topic or change.text)]
    topics = [group for group in topics if not group[0].is_overdue]
    options = [
        [*overdue, *chosen]
        for count in range(_MOST_AT_ONCE + 1)
        for groups in itertools.combinations(topics, count)
        for chosen in itertools.product(*groups)
        if overdue or chosen
    ]
    if not options:
        return ()
    options.sort(key=lambda chosen: max(change.harm for change in chosen))
    left = [_after(demand, chosen).peak(with_margin=True) for chosen in options]
    nearly = (chosen for chosen, peak in zip(options, left, strict=True) if peak <= min(left) + slight)
    best = next(filter(fits, options), None) or next(nearly)
    unused = (group for group in topics if not any(each in best for each in group) and group[0].topic != "input")
    others = [fix([next((change for change in group if fits([change])), group[0])]) for group in unused]
    others = sorted((each for each in others if each.saving > slight), key=lambda each: (not each.fits, -each.saving))
    return fix(best), *others[:2]


def _after(demand: Demand, changes: Sequence[Change]) -> Demand:
    for change in changes:
        demand = demand.scaled({"earlier": change.is_overdue, **change.factors}, change.accumulates)
    return demand


def changes_for(now: Situation, demand: Demand, usage: Usage) -> list[Change]:
    """All that apply and are not in place already, the least intrusive first."""
    training = (_fused, _batch, _checkpointing, _loss, _optimizer)
    inference = (_offloading, _batch, _cache, _precision)
    found = [*_surroundings(demand, usage), *_mistakes(now, demand, usage)]
    found += (change for each in (training if now.trains else inference) for change in each(now, demand, usage))
    if now.batch and not now.is_loading:
        found += (
            Change(
                f"Cut the input to {words} of its size, in length or in pixels.",
                dict.fromkeys(PER_BATCH, share),
                "input",
                harm=2,
            )
            for words, share in (("half", 1 / 2), ("a quarter", 1 / 4), ("a tenth", 1 / 10))
        )
    return found


def release(variable: Variable, demand: Demand, is_growing: bool = False) -> Change:
    """For a variable that keeps tensors on the GPU."""
    is_state = variable.keeps_graphs and not variable.depth  # such as an RNN's, which must stay on the GPU
    method, name = ".item()" if variable.is_scalar else ".detach()" if is_state else ".detach().cpu()", variable.name
    place, is_collected = variable.place, is_growing or variable.is_collected
    line = variable.statement.calling(method) if variable.statement and variable.depth < 2 else None
    what = "earlier steps' graphs" if variable.keeps_graphs else "tensors on the GPU"
    if line:
        text = f"Write `{line}` at {place}, where `{name}` collects {what}."
    elif is_collected:
        text = f"Store `tensor{method}` in place of each tensor in `{name}` ({place}), which collects {what}."
    else:
        text = f"Keep `{name}` ({place}) on the CPU while it is not in use, or `del {name.partition('[')[0]}`."
    left = max(0.0, 1 - variable.size / max(1, demand.parts["variables"]))
    return Change(text, {"variables": left, "earlier": 0}, is_overdue=is_collected)


def _surroundings(demand: Demand, usage: Usage) -> Iterator[Change]:
    limit = usage.limit or 0
    if usage.others > _WORTH_SAYING * (limit + usage.outside):
        text = "Stop the other processes that `nvidia-smi` lists, or name a free GPU in `CUDA_VISIBLE_DEVICES`."
        yield Change(text, {"earlier": 1}, room=usage.others)
    name = next((name for name in _ALLOCATOR_VARIABLES if name in os.environ), _ALLOCATOR_VARIABLES[0])
    kept = [each for each in os.environ.get(name, "").replace(" ", "").split(",") if each]
    if usage.holes > _WORTH_SAYING / 2 * limit and demand.peak(True) < limit and "expandable_segments:True" not in kept:
        settings = ",".join([*(each for each in kept if "expandable" not in each), "expandable_segments:True"])
        yield Change(f"Set `{name}={settings}` before the program starts.", {"earlier": 1}, room=usage.holes)


def _mistakes(now: Situation, demand: Demand, usage: Usage) -> Iterator[Change]:
    if now.gathers_logits:
        yield Change(
            "Give `TrainingArguments` `eval_accumulation_steps=1`: evaluation gathers all logits on the GPU. To spare "
            "the host too, reduce them with the Trainer's `preprocess_logits_for_metrics`.",
            {"variables": 0, "working": 0.25, "backward": 0, "unseen": 0},
            is_overdue=True,
        )
    if now.lacks_no_grad:
        text = f"Put `with torch.no_grad():` around the call at {now.place}, where the model only evaluates."
        left = min(1.0, _LIVE_AT_ONCE * now.largest / max(1, demand.parts["blocks"] + demand.parts["working"]))
        factors = {"blocks": left, "working": left, "casts": 0, "backward": 0, "unseen": 0}
        yield Change(text, factors, is_overdue=True)
    for variable in now.lasting:
        if variable.origin.is_users and variable.size > (0.05 if variable.is_collected else 0.15) * (
            usage.limit or demand.peak()
        ):
            yield release(variable, demand)


def _batch(now: Situation, demand: Demand, usage: Usage) -> Iterator[Change]:
    batch, threads = now.batch, len(now.rows)
    if now.trains:
        sizes = [size for size in range(batch // 2, 0, -1) if not batch % size]
    else:
        sizes = [2**power for power in range((batch - 1).bit_length())][::-1] if batch else []
    for size in sizes[:16]:
        count, share = batch // size, min(1.0, size * threads / sum(now.rows))
        if now.trainer is not None and now.trains:
            own, steps = (
                now.trainer.get(name, 1) for name in ("per_device_train_batch_size", "gradient_accumulation_steps")
            )
            if own % count:
                continue
            how = f"`per_device_train_batch_size={own // count}, gradient_accumulation_steps={steps * count}`"
        elif now.trainer is not None:
            how = f"`per_device_eval_batch_size={size}`"
        elif not now.trains:
            how = f"{size} in place of {batch} in each call, as with `for part in batch.split({size})`"
        else:
            how = f"`batch_size={size}` in place of {batch}, with {_accumulation(now, count)}"
        kept = " The update stays the same" + (", but for batch norm's statistics." if now.has_batch_norm else ".")
        text = f"Use a smaller batch: {how}.{kept * now.trains}"
        yield Change(text, dict.fromkeys(PER_BATCH, share), "batch", accumulates=now.trains)


def _accumulation(now: Situation, count: int) -> str:
    for trainer in now.program.all("lightning.Trainer", "pytorch_lightning.Trainer"):
        return (
            f"`Trainer(accumulate_grad_batches={count * attributes(trainer.value).get('accumulate_grad_batches', 1)})`"
        )
    for accelerator in now.program.all("accelerate.Accelerator"):
        shared = attributes(attributes(accelerator.value).get("gradient_state"))
        steps = count * shared.get("plugin_kwargs", {}).get("num_steps", 1)
        return f"`Accelerator(gradient_accumulation_steps={steps})` and the step under `accelerator.accumulate(model)`"
    return f"`(loss / {count}).backward()` and {count} times as many batches for each `optimizer.step()`"


def _checkpointing(now: Situation, demand: Demand, usage: Usage) -> Iterator[Change]:
    if now.model is None or now.model.checkpoints or not now.blocks:
        return
    name, kinds = now.model_name, [type(module) for _, module in now.model.layers[:3]]
    if now.trainer is not None and now.model.has_flag("gradient_checkpointing", value=False):
        text = "Give `TrainingArguments` `gradient_checkpointing=True`."
    elif now.model.has_flag(*CHECKPOINTING_FLAGS, value=False):
        methods = ("gradient_checkpointing_enable", "enable_gradient_checkpointing", "set_grad_checkpointing")
        method = next((each for each in methods for kind in kinds if hasattr(kind, each)), methods[0])
        text = f"Call `{name}.{method}()`."
    else:
        sizes = Counter[str]()
        for block, size in now.blocks.items():
            sizes[stack_of(block)] += size
        stacks = " and ".join(f"`{each[:-2]}`" for each, size in sizes.most_common(4) if size > sizes.total() / 20)
        text = f"Call each block of {stacks} as `torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)`."
    yield Change(text, {"blocks": min(1.0, 0.1 + max(now.blocks.values()) / now.blocks.total()), "casts": 0.5})


def _loss(now: Situation, demand: Demand, usage: Usage) -> Iterator[Change]:
    is_large = demand.parts["logits"] > _WORTH_SAYING * demand.peak()
    if is_large and now.has_cross_entropy and not (now.trainer or {}).get("use_liger_kernel"):
        how = "Give `TrainingArguments` `use_liger_kernel=True`"
        how = how if now.trainer is not None else "Compute the loss with `LigerFusedLinearCrossEntropyLoss`"
        yield Change(
            f"{how} (`pip install liger-kernel`), which never makes the whole logits.", {"logits": 0.1, "backward": 0.1}
        )


def _fused(now: Situation, demand: Demand, usage: Usage) -> Iterator[Change]:
    if demand.parts["update"]:
        option = "`fused=True`" if now.optimizer in ("Adam", "AdamW") else "`foreach=False`"
        text = f"Give `{now.optimizer}` {option}" if now.trainer is None else 'Set `optim="adamw_torch_fused"`'
        yield Change(f"{text}, so that its step makes no copy of the weights' size.", {"update": 0})


def _optimizer(now: Situation, demand: Demand, usage: Usage) -> Iterator[Change]:
    if now.optimizer not in ("Adam", "AdamW"):
        return
    lean = [("torch.optim.Adafactor", "adafactor", 0.02, "and tune its learning rate anew")] * hasattr(
        torch.optim, "Adafactor"
    )
    is_installed = importlib.util.find_spec("bitsandbytes") is not None
    how = "with the same arguments" if is_installed else "after `pip install bitsandbytes`"
    lean.insert(0 if is_installed else 1, (f"bitsandbytes.optim.{now.optimizer}8bit", "adamw_bnb_8bit", 0.26, how))
    for name, option, share, how in lean:
        text = f"Use `{name}`" if now.trainer is None else f'Set `optim="{option}"`'
        factors = {"optimizer": share, "update": 0}
        yield Change(f"{text} in place of `{now.optimizer}`, {how}.", factors, "optimizer", harm=1)


def _offloading(now: Situation, demand: Demand, usage: Usage) -> Iterator[Change]:
    weights, limit = max(1, demand.parts["weights"]), usage.limit or 0
    if now.model is None or not limit or now.is_offloaded:
        return
    if now.pipeline:
        largest = max(model.on_device + model.elsewhere for model in now.models)
        for method, share in (("model", largest / weights), ("sequential", 0.02)):
            text = f'Call `{now.pipeline}.enable_{method}_cpu_offload()` in place of `{now.pipeline}.to("cuda")`.'
            yield Change(text, {"weights": share}, "offloading")
    elif weights > limit / 2:
        size = int(min(0.65 * limit, max(0.2 * limit, 0.8 * limit - demand.peak(True) + weights)))
        budget = f'max_memory={{{now.device}: "{amount(size).replace(" ", "")}", "cpu": "{weights // 2**30 + 1}GiB"}}'
        if any("transformers.PreTrainedModel" in classes_of(module) for _, module in now.model.layers[:3]):
            text = f'Load the model with `from_pretrained(..., device_map="auto", {budget})`'
        else:
            name = now.model_name
            text = f"Call `accelerate.dispatch_model({name}, accelerate.infer_auto_device_map({name}, {budget}))`"
        instead = "building it on the GPU" if now.program.is_building else '`.to("cuda")`'
        yield Change(
            f"{text} in place of {instead}; the layers beyond that wait on the CPU.", {"weights": size / weights}
        )


def _cache(now: Situation, demand: Demand, usage: Usage) -> Iterator[Change]:
    if demand.parts["key_value_cache"] and ("transformers", "generate") in now.program.functions:
        yield Change('Give `generate` `cache_implementation="offloaded"`.', {"key_value_cache": 0.1})
    is_tiled = any(model.has_flag("use_tiling") for model in now.models)
    if now.pipeline and ("diffusers", "decode") in now.program.functions and not is_tiled:
        yield Change(f"Call `{now.pipeline}.vae.enable_tiling()`.", dict.fromkeys(PER_BATCH, 0.25), harm=1)


def _precision(now: Situation, demand: Demand, usage: Usage) -> Iterator[Change]:
    if now.model is not None and now.is_float32:
        text = (
            f"Use half precision: `{now.pipeline or now.model_name}.to(torch.bfloat16)`, and the same for its inputs."
        )
        yield Change(text, dict.fromkeys(("weights", *PER_BATCH), 0.5), harm=1)
