"""Whole programs on text. Each returns numbers in which a wrong result or a wrong update shows."""

import contextlib
import copy
import random
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from tests.benchmark.programs_setup import excerpt, llama, loading, one_rank, tokens, transformer_sizes

BERT_VOCABULARY = 30522


def _update(model, optimizer):
    clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def sft_rare_long_batch(run):
    """Fine-tuning with a vocabulary of 128,256. The tenth of twelve batches has one long document."""
    model = llama(run, 128256, 512, 8).to(run.device).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-4), []
    lengths = [random.randint(*run.size((40, 190), (5, 20))) for _ in range(48)]
    lengths[37] = longest = run.size(640, 64)
    documents = [tokens(model.config.vocab_size, length) for length in lengths]
    for start in range(0, len(documents), 4):
        batch = pad_sequence(documents[start : start + 4], batch_first=True)
        parts = batch.split(1) if run.by_hand and batch.shape[1] == longest else [batch]
        loss = 0.0
        for part in parts:
            share = float(part[:, 1:].count_nonzero() / batch[:, 1:].count_nonzero())
            ids = part.to(run.device)
            with run.autocast():
                outputs = model(input_ids=ids, attention_mask=(ids != 0).long(), labels=ids.masked_fill(ids == 0, -100))
            (outputs.loss * share if run.by_hand else outputs.loss).backward()
            loss += outputs.loss.detach() * share
        _update(model, optimizer)
        losses.append(float(loss))
        run.end_step()
    return losses


def full_finetune_adamw(run):
    """BERT-large on short sentences, where the weights, their gradients and AdamW's state are nearly all there is."""
    from transformers import BertConfig, BertForSequenceClassification, get_linear_schedule_with_warmup

    with loading():
        model = BertForSequenceClassification(BertConfig(num_labels=5, **transformer_sizes(run, 1024, 24)))
    model, losses = model.to(run.device).train(), []
    with one_rank(run) if run.by_hand else contextlib.nullcontext() as shard:
        if shard:
            shard([*model.bert.encoder.layer, model])
        groups = [
            {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.01},
            {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, run.size(2e-6, 1e-3), fused=run.by_hand or None)
        schedule = get_linear_schedule_with_warmup(optimizer, 2, 8)
        for _ in range(8):
            ids, labels = tokens(BERT_VOCABULARY, 8, 64).to(run.device), torch.randint(2, (8,)).to(run.device)
            with run.autocast():
                loss = model(ids, labels=labels).loss
            loss.backward()
            _update(model, optimizer)
            schedule.step()
            losses.append(loss.item())
            run.end_step()
    return losses


def llm_weights_generate(run):
    """A Llama of 1.7 billion weights answers six prompts. Its tokens are prescribed, so rounding picks no others."""
    model, found = llama(run, 32000, 2048, 24, run.half, tied=False).eval(), []
    if run.by_hand and run.cap:
        from accelerate import dispatch_model, infer_auto_device_map

        room = {0: int(0.85 * run.cap), "cpu": 2**40}
        dispatch_model(model, infer_auto_device_map(model, room, no_split_module_classes=["LlamaDecoderLayer"]))
    else:
        model.to(run.device)
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda _, so_far: [10 + len(so_far)]
    for length in run.size((40, 300, 120, 700, 60, 200), (4, 9, 6, 20, 5, 8)):
        ids = tokens(model.config.vocab_size, 1, length).to(run.device)
        answer = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        found.append(excerpt(torch.stack(answer.logits)))
        run.end_step()
    return found


def trainer_with_evaluation(run):
    """transformers' Trainer on GPT-2, whose evaluation gathers all logits on the GPU for `compute_metrics`."""
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    class EndsSteps(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            run.end_step()

    def dataset(rows):
        return [{"input_ids": row, "labels": row} for row in tokens(model.config.vocab_size, rows, run.size(256, 16))]

    def metrics(evaluated):
        return {"confidence": float(evaluated.predictions[:, ::8].max(-1).mean())}

    sizes = run.size({"n_layer": 6}, {"vocab_size": 500, "n_layer": 2, "n_embd": 48})
    with loading():
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=2, use_cache=False))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=8,
            learning_rate=1e-4,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            per_device_eval_batch_size=4 if run.by_hand else 8,
            eval_accumulation_steps=1 if run.by_hand else None,
            eval_strategy="steps",
            eval_steps=5,
            bf16=True,
            use_cpu=run.device == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = {"train_dataset": dataset(64), "eval_dataset": dataset(40)}
        trainer = Trainer(model, arguments, **data, callbacks=[EndsSteps()], compute_metrics=metrics)
        trainer.train()
    keys = ("loss", "eval_loss", "eval_confidence")
    return [row[key] for row in trainer.state.log_history for key in keys if key in row]


def dpo_accelerate(run):
    """DPO under accelerate: a policy and its frozen copy, with a log-softmax over 151,936 tokens outside both."""
    from accelerate import Accelerator

    def log_likelihood(model, ids):
        logits = model(ids, use_cache=False).logits[:, :-1]
        return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[:, ids.shape[1] // 4 :, 0].sum(1)

    def row_by_row(model, ids):
        return torch.cat([checkpoint(log_likelihood, model, row, use_reentrant=False) for row in ids.split(1)])

    accelerator, policy = Accelerator(mixed_precision="bf16", cpu=run.device == "cpu"), llama(run, 151936, 512, 6)
    vocabulary, score, found = policy.config.vocab_size, row_by_row if run.by_hand else log_likelihood, []
    reference = accelerator.prepare_model(copy.deepcopy(policy).eval().requires_grad_(False), evaluation_mode=True)
    policy, optimizer = accelerator.prepare(policy, torch.optim.AdamW(policy.parameters(), run.size(2e-6, 1e-4)))
    for _ in range(8):
        length = random.randint(*run.size((400, 520), (12, 20)))
        ids = torch.cat([tokens(vocabulary, 2, length), torch.randint(3, vocabulary, (2, length))]).to(run.device)
        scores = score(policy, ids)
        with torch.no_grad():
            baseline = score(reference, ids)
        chosen, rejected = (scores - baseline).chunk(2)
        loss = -F.logsigmoid(0.1 * (chosen - rejected)).mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        found += [loss.item(), scores.mean().item() / length]
        run.end_step()
    return found


class _Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.project = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = (each.unflatten(2, (-1, 64)).transpose(1, 2) for each in self.qkv(x).chunk(3, 2))
        x = x + self.project(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Gpt(nn.Module):
    def __init__(self, vocabulary, width, length, layers):
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids, targets):
        logits = self.head(self.blocks(self.words(ids) + self.places.weight))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def compiled_nanogpt(run):
    """nanoGPT's loop: a compiled model that returns its loss, and fused AdamW."""
    vocabulary, width, length, layers = run.size((50304, 768, 1024, 3), (500, 64, 16, 1))
    with loading():
        model = _Gpt(vocabulary, width, length, layers)
    optimizer = torch.optim.AdamW(model.to(run.device).parameters(), 2e-4, (0.9, 0.95), fused=True)
    model, losses = torch.compile(model), []
    for _ in range(8):
        parts, total = tokens(vocabulary, 16, length + 1).chunk(8 if run.by_hand else 1), 0.0
        for ids in parts:
            with run.autocast():
                loss = model(ids[:, :-1].contiguous().to(run.device), ids[:, 1:].contiguous().to(run.device))
            (loss / len(parts) if run.by_hand else loss).backward()
            total += loss.detach() / len(parts)
        _update(model, optimizer)
        losses.append(float(total))
        run.end_step()
    return losses


def fsdp2_one_rank(run):
    """A Llama under FSDP2 with bfloat16 weights, in a world of one."""
    model, losses = llama(run, 32000, 768, 10, tied=False), []
    if run.by_hand:
        model.gradient_checkpointing_enable()
    with one_rank(run) as shard:
        shard([*model.model.layers, model], torch.bfloat16)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=run.by_hand or None)
        for _ in range(8):
            ids = tokens(model.config.vocab_size, *run.size((4, 1024), (2, 16))).to(run.device)
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            _update(model, optimizer)
            torch.distributed.all_reduce(loss := loss.detach())
            losses.append(loss.item())
            run.end_step()
    return losses


def threaded_server(run):
    """Four threads share one BERT for embeddings. Requests of all sizes come four at a time, which is a step."""
    from transformers import BertConfig, BertModel

    def embed(ids):
        mask = (ids != 0).long()
        hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
        return F.normalize((hidden * mask[..., None]).sum(1, dtype=torch.float32) / mask.sum(1, keepdim=True)).cpu()

    def serve(ids):
        all_have_come.wait(60)
        with torch.inference_mode():
            return torch.cat([embed(part) for part in ids.to(run.device).split(48 if run.by_hand else len(ids))])

    def request(rows, longest):
        lengths = [random.randint(longest // 2, longest) // run.size(1, 8) for _ in range(run.size(rows, 2))]
        return pad_sequence([tokens(BERT_VOCABULARY, length) for length in lengths], batch_first=True)

    with loading(run.half):
        model = BertModel(BertConfig(**transformer_sizes(run, 768, 12)))
    model, all_have_come, found = model.to(run.device).eval(), threading.Barrier(4), []
    waves = [
        [(8, 64), (64, 256), (1, 32), (96, 384)],
        [(320, 512), (16, 128), (128, 512), (96, 320)],
        [(192, 448), (2, 48), (160, 512), (32, 256)],
    ]
    with ThreadPoolExecutor(4) as pool:
        for wave in 2 * waves:
            found += map(excerpt, pool.map(serve, [request(*each) for each in wave]))
            run.end_step()
    return found
