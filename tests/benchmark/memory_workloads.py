"""Ordinary jobs that need a few GiB, with random weights."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Job:
    model: nn.Module
    run: object  # gives the loss, or for inference the output
    trains: bool = True
    blocks: object = list  # those that a person would checkpoint
    batch: object = None  # where `run` also takes a part of it


def _classifier(model, rows, blocks):
    x, y = torch.randn(rows, 3, 224, 224), torch.randint(1000, (rows,))
    return Job(model, lambda: F.cross_entropy(model(x), y), blocks=blocks)


def resnet():
    import torchvision

    model = torchvision.models.resnet50()
    return _classifier(model, 64, lambda: [*model.layer1, *model.layer2, *model.layer3])


def vit():
    import timm

    model = timm.create_model("vit_base_patch16_224")
    return _classifier(model, 32, lambda: model.blocks[:8])


def bert(trains=True):
    import transformers

    model = transformers.BertForSequenceClassification(transformers.BertConfig()).train(trains)
    ids = torch.randint(30000, (16 if trains else 128, 512))
    labels = torch.randint(2, (len(ids),))
    if not trains:
        return Job(model, lambda: model(ids).logits, trains=False)
    return Job(model, lambda: model(ids, labels=labels).loss, blocks=lambda: model.bert.encoder.layer[:8])


def retinanet():
    import torchvision

    model = torchvision.models.detection.retinanet_resnet50_fpn(weights_backbone=None, num_classes=20)
    images = [torch.rand(3, 600, 600 + 40 * index) for index in range(4)]
    targets = [{"boxes": torch.tensor([[30.0, 40, 300, 400]]), "labels": torch.tensor([3])} for _ in images]
    body = model.backbone.body
    blocks = [*body.layer1, *body.layer2, *body.layer3]
    return Job(model, lambda: sum(model(images, targets).values()), blocks=lambda: blocks)


def _llama(vocabulary, **more):
    import transformers

    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "num_attention_heads": 12}
    config = transformers.LlamaConfig(vocab_size=vocabulary, max_position_embeddings=8192, **{**sizes, **more})
    return transformers.LlamaForCausalLM(config)


def _language_model(model, rows, length, layers):
    ids = torch.randint(model.config.vocab_size, (rows, length))
    return Job(model, lambda: model(input_ids=ids, labels=ids).loss, blocks=lambda: layers)


def llama_long():
    model = _llama(4000)
    return _language_model(model, 1, 8192, model.model.layers[:8])


def llama_batch():
    model = _llama(32000)
    return _language_model(model, 8, 768, model.model.layers)


def lora():
    import peft

    model = _llama(32000)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.05))
    return _language_model(model.train(), 4, 2048, [])


def generate(**sizes):
    model = _llama(4000, **sizes).eval()
    ids = torch.randint(3, 4000, (96, 384))
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}

    def run(ids=ids):
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    return Job(model, run, trains=False, batch=ids)


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()

        def double(a, b):
            layers = ((nn.Conv3d(i, b, 3, padding=1), nn.InstanceNorm3d(b, affine=True), nn.ReLU(True)) for i in (a, b))
            return nn.Sequential(*(layer for each in layers for layer in each))

        self.down = nn.ModuleList(map(double, (1, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(double(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x):
        skips = []
        for index, block in enumerate(self.down):
            skips.append(x := block(F.max_pool3d(x, 2) if index else x))
        skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def unet():
    model, x, y = UNet(), torch.randn(1, 1, 128, 128, 128), torch.randint(3, (1, 128, 128, 128))
    return Job(model, lambda: F.cross_entropy(model(x), y), blocks=lambda: [*model.down, *model.merge])


def graphsage():
    from torch_geometric.nn import GraphSAGE

    model, x = GraphSAGE(128, 256, 4, 40, dropout=0.5), torch.randn(300_000, 128)
    edges, y = torch.randint(len(x), (2, 1_200_000)), torch.randint(40, (len(x),))
    return Job(model, lambda: F.cross_entropy(model(x, edges), y), blocks=lambda: model.convs)


class Residual(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        layers = ((nn.GroupNorm(32, i), nn.SiLU(), nn.Conv2d(i, b, 3, padding=1)) for i in (a, b))
        self.body = nn.Sequential(*(layer for each in layers for layer in each))
        self.skip = nn.Identity() if a == b else nn.Conv2d(a, b, 1)

    def forward(self, x):
        return self.body(x) + self.skip(x)


def vae_decoder():
    layers = [nn.Conv2d(4, 512, 3, padding=1), Residual(512, 512)]
    for a, b in ((512, 512), (512, 256), (256, 128)):
        layers += [Residual(a, a), nn.Upsample(scale_factor=2), nn.Conv2d(a, a, 3, padding=1), Residual(a, b)]
    model, z = nn.Sequential(*layers, nn.Conv2d(128, 3, 3, padding=1)).eval(), torch.randn(1, 4, 128, 128)
    return Job(model, lambda: model(z), trains=False)


JOBS = {
    "ResNet-50, batch 64": resnet,
    "ViT-B, batch 32": vit,
    "BERT with dropout, 16 x 512": bert,
    "RetinaNet, batch 4": retinanet,
    "Llama, 1 x 8,192": llama_long,
    "3-D U-Net, batch 1": unet,
    "Llama with labels=, 8 x 768": llama_batch,
    "GraphSAGE, one graph": graphsage,
    "LoRA with checkpointing": lora,
    "BERT inference, 128 x 512": lambda: bert(trains=False),
    "Llama generate, batch 96": generate,
    "Llama generate, a small cache": lambda: generate(num_key_value_heads=2),
    "VAE decoder, one image": vae_decoder,
}
LIBRARIES = [  # those that can be imported before a fork
    "torchvision",
    "timm",
    "peft",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama")),
]
