"""What the whole programs share: their sizes, data that can be learnt, and models that are quick to build."""

import contextlib
import random
import time
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from cudnn_guard.torch_private import DispatchMode

IMAGE_CLASSES = 8
_PERIOD = 1_000_003  # a prime, so that no two rows of a weight are alike


@dataclass
class Run:
    """One run of a program. Without a GPU it has small sizes, which only show that it works."""

    by_hand: bool = False  # whether the program saves memory itself
    cap: int | None = None  # in bytes
    device: str = field(default_factory=lambda: "cuda" if torch.cuda.is_available() else "cpu")
    ends: list = field(default_factory=list)  # the time at the end of each step
    held: list = field(default_factory=lambda: [0])  # in each step, the most bytes after an update or at its end

    def size(self, full, small):
        return full if self.device == "cuda" else small

    def autocast(self):
        return torch.autocast(self.device, torch.bfloat16)

    @property
    def half(self):
        return self.size(torch.float16, torch.float32)

    def note_memory(self, *_):
        self.held[-1] = max(self.held[-1], torch.cuda.memory_allocated())

    def end_step(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        self.note_memory()
        self.held.append(0)


def tokens(vocabulary, *shape):
    """By Zipf's law, and with no special ones."""
    return (vocabulary ** torch.rand(shape)).long().clamp_(3, vocabulary - 1)


def images(rows, side):
    """Noise in one of eight tints, and which."""
    labels = torch.randint(IMAGE_CLASSES, (rows,))
    tints = (labels[:, None] >> torch.arange(3) & 1) - 0.5
    return F.interpolate(torch.randn(rows, 3, side // 4, side // 4) / 2 + tints[..., None, None], side), labels


def excerpt(tensor):
    return tensor.detach().flatten()[:: tensor.numel() // 64 + 1].float().cpu()


class _RepeatedDraws(DispatchMode):
    """Fills a weight from one stretch of random numbers, since drawing a billion takes longer than the program."""

    def __init__(self):
        super().__init__()
        self._drawn = {}

    def dispatch(self, op, args, kwargs):
        fills = op in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)
        if not (fills and args[0].numel() > 2**16 and args[0].is_contiguous()):
            return op(*args, **kwargs)
        weight, key = args[0].view(-1), (op, args[0].dtype, *args[1:])
        if key not in self._drawn:
            self._drawn[key] = op(torch.empty(_PERIOD), *args[1:]).to(weight.dtype).repeat(2)
        stretch = self._drawn[key].narrow(0, random.randrange(_PERIOD), _PERIOD)
        whole, rest = weight.split([len(weight) - len(weight) % _PERIOD, len(weight) % _PERIOD])
        whole.view(-1, _PERIOD).copy_(stretch)
        rest.copy_(stretch[: len(rest)])
        return args[0]


@contextlib.contextmanager
def loading(dtype=torch.float32):
    """Models that are made inside are on the CPU, as `from_pretrained` leaves them."""
    torch.set_default_dtype(dtype)
    try:
        with _RepeatedDraws().pushed():
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def transformer_sizes(run, width, layers):
    width = run.size(width, 64)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    return {**sizes, "num_hidden_layers": run.size(layers, 2)}


def llama(run, vocabulary, width, layers, dtype=torch.float32, tied=True):
    from transformers import LlamaConfig, LlamaForCausalLM

    options = {"vocab_size": run.size(vocabulary, 500), "tie_word_embeddings": tied, "pad_token_id": 0}
    with loading(dtype):
        return LlamaForCausalLM(LlamaConfig(**options, **transformer_sizes(run, width, layers)))


@contextlib.contextmanager
def one_rank(run):
    """Gives a function that shards modules with FSDP2. By hand, their weights and gradients stay on the CPU."""
    import torch.distributed as dist
    from torch.distributed import fsdp

    if run.device == "cuda":
        torch.cuda.set_device(0)
    backend = run.size("cuda:nccl,cpu:gloo" if run.by_hand else "nccl", "gloo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    mesh = dist.device_mesh.init_device_mesh(run.device, (1,))
    offload = fsdp.CPUOffloadPolicy(pin_memory=run.device == "cuda") if run.by_hand else fsdp.OffloadPolicy()

    def shard(modules, dtype=None):
        for module in modules:
            precision = fsdp.MixedPrecisionPolicy(dtype, torch.float32)
            fsdp.fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)

    try:
        yield shard
    finally:
        dist.destroy_process_group()
