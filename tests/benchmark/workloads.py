"""Models with a batch and a loss. On a GPU they run in bfloat16, and ResNet-50 with channels last."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Workload:
    model: nn.Module
    batch: tuple
    loss: object = lambda model, x, y: F.cross_entropy(model(x), y)

    def __post_init__(self):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4, momentum=0.9)

    def backward(self, *batch, scale=None):
        with torch.autocast("cuda", torch.bfloat16, enabled=batch[0].is_cuda):
            loss = self.loss(self.model, *batch)
        (loss if scale is None else loss * scale).backward()

    def step(self, backward=None):
        self.optimizer.zero_grad()
        (backward or self.backward)(*self.batch)
        self.optimizer.step()

    def by_hand(self, count, forward_twice=False):
        def backward(*batch):
            for part in zip(*(tensor.chunk(count) for tensor in batch), strict=True):
                if forward_twice:
                    with torch.autocast("cuda", torch.bfloat16):
                        self.loss(self.model, *part)
                self.backward(*part, scale=1 / count)

        return lambda: self.step(backward)

    def infer(self):
        with torch.inference_mode():
            return self.model(self.batch[0])


def resnet(rows):
    import torchvision

    x = torch.randn(rows, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    return Workload(model, (x, torch.randint(1000, (rows,), device="cuda")))


def gpt2(rows):
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).cuda()
    tokens = torch.randint(50000, (rows, 1024), device="cuda")
    return Workload(model, (tokens,), lambda model, x: model(x, labels=x).loss)


def small_llama():
    """With 12 layers: 125 million weights in bfloat16 on a GPU, and under a million on the CPU."""
    import transformers

    width, words = (768, 32000) if torch.cuda.is_available() else (64, 1000)
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "num_attention_heads": width // 64}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=words, num_hidden_layers=12, **sizes))
    return model.to(torch.bfloat16 if torch.cuda.is_available() else torch.float32).eval()


def lstm(rows):
    model, x = nn.LSTM(1024, 1024, 4).cuda(), torch.randn(256, rows, 1024, device="cuda")
    return Workload(model, (x,), lambda model, x: model(x)[0].float().square().mean())


def tiny_layers(count, device="cpu"):
    layers = (layer for _ in range(count) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)))
    model = nn.Sequential(*layers).to(device)
    return Workload(model, (torch.randn(2, 4, 8, 8, device=device),), lambda model, x: model(x).square().mean())
