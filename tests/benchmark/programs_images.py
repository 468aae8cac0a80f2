"""Whole programs on images. Each returns numbers in which a wrong result or a wrong update shows."""

import contextlib
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.benchmark.programs_setup import IMAGE_CLASSES, images, loading, transformer_sizes

_SUBJECTS = ("lake", "barn", "tram", "moth", "fern", "kite")


def _update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def _stable_diffusion(run):
    import diffusers
    import tokenizers
    from transformers import CLIPTextConfig, CLIPTextModel, PreTrainedTokenizerFast

    words = {word: index for index, word in enumerate(("<pad>", "a", "photo", "of", *_SUBJECTS))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    with loading(run.half):
        vae = diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=run.size((128, 256, 512, 512), (32,) * 4),
            layers_per_block=run.size(2, 1),
        )
        unet = diffusers.UNet2DConditionModel(
            sample_size=64,
            block_out_channels=run.size((320, 640, 1280, 1280), (64,) * 4),
            attention_head_dim=run.size((5, 10, 20, 20), 2),
            cross_attention_dim=run.size(1024, 64),
            transformer_layers_per_block=run.size(2, 1),
            use_linear_projection=True,
        )
        text_encoder = CLIPTextModel(CLIPTextConfig(**transformer_sizes(run, 1024, 23)))
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    return diffusers.StableDiffusionPipeline(
        vae=vae.eval(),
        unet=unet.eval(),
        text_encoder=text_encoder.eval(),
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", model_max_length=77),
        scheduler=diffusers.DDIMScheduler(**betas, clip_sample=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def diffusers_pipeline(run):
    """Stable Diffusion in float16, whose three models do not fit together."""
    pipeline, side, found = _stable_diffusion(run), run.size(512, 64), []
    if run.by_hand:
        options = {"offload_type": "leaf_level", "use_stream": run.device == "cuda", "exclude_modules": "vae"}
        pipeline.enable_group_offload(torch.device(run.device), **options, record_stream=options["use_stream"])
    else:
        pipeline.to(run.device)
    pipeline.set_progress_bar_config(disable=True)
    for seed, subject in enumerate(_SUBJECTS):
        options = {"num_inference_steps": 3, "generator": torch.Generator().manual_seed(seed), "output_type": "pt"}
        image = pipeline(f"a photo of a {subject}", side, side, **options).images
        found.append(F.adaptive_avg_pool2d(image.float(), 8).cpu() - 0.5)
        run.end_step()
    return found


def _gan(width):
    steps = list(pairwise(width * factor for factor in (1, 2, 4, 8, 8, 8)))
    generator, critic = (
        nn.Sequential(nn.ConvTranspose2d(128, 8 * width, 4)),
        nn.Sequential(nn.Conv2d(3, width, 3, 1, 1)),
    )
    for narrow, wide in reversed(steps):
        generator.extend([nn.ConvTranspose2d(wide, narrow, 4, 2, 1), nn.BatchNorm2d(narrow), nn.ReLU(True)])
    for narrow, wide in steps:
        critic.extend([nn.LeakyReLU(0.2), nn.Conv2d(narrow, wide, 4, 2, 1), nn.InstanceNorm2d(wide, affine=True)])
    generator.extend([nn.Conv2d(width, 3, 3, 1, 1), nn.Tanh()])
    return generator, critic.extend([nn.LeakyReLU(0.2), nn.Conv2d(8 * width, 1, 4)])


def wgan_gradient_penalty(run):
    """WGAN-GP in float32: three calls of the critic, a second derivative, and two optimizers."""

    def generate():
        return generator(torch.randn(rows, 128, 1, 1, device=run.device))

    def critic_loss(real, fake, mixed):
        (slope,) = torch.autograd.grad(critic(mixed.requires_grad_()).sum(), mixed, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        return critic(fake).mean() - critic(real).mean() + 10 * penalty

    def judge(fake):
        if not run.by_hand:
            return critic(fake)
        return torch.cat([checkpoint(critic, part, use_reentrant=False) for part in fake.chunk(count)])

    rows, count, losses = run.size(72, 3), 3 if run.by_hand else 1, []
    with loading():
        models = _gan(run.size(64, 4))
    generator, critic = (model.to(run.device) for model in models)
    of_generator, of_critic = (torch.optim.Adam(model.parameters(), 1e-5, (0.5, 0.9)) for model in models)
    for step in range(6):
        real, fake = images(rows, 128)[0].tanh().to(run.device), generate().detach()
        mixed, total = torch.lerp(real, fake, torch.rand(rows, 1, 1, 1, device=run.device)), 0.0
        of_critic.zero_grad()
        for part in zip(real.chunk(count), fake.chunk(count), mixed.chunk(count), strict=True):
            loss = critic_loss(*part) / count
            loss.backward()
            total += loss.detach()
        of_critic.step()
        losses.append(float(total))
        if step % 2:
            _update(of_generator, loss := -judge(generate()).mean())
            losses.append(loss.item())
        run.end_step()
    return losses


def validation_forgot_no_grad(run):
    """A ViT that trains with room to spare. Validation has larger batches, and two graphs alive at a time."""
    import timm

    side, rows, losses = run.size(224, 32), run.size(32, 2), []
    with loading():
        model = timm.create_model("vit_small_patch16_224", num_classes=100, img_size=side, depth=run.size(12, 2))
    optimizer = torch.optim.AdamW(model.to(run.device).parameters(), 2e-5)
    for trains in ([True] * 3 + [False] * 3) * 2:
        x, labels = (each.to(run.device) for each in images(rows if trains else 2 * rows, side))
        with run.autocast(), torch.set_grad_enabled(trains or not run.by_hand):
            logits = model.train(trains)(x)
            loss = F.cross_entropy(logits, labels)
        if trains:
            _update(optimizer, loss)
        losses.append(loss.item())
        run.end_step()
    return losses


def leak_appended_outputs(run):
    """Segmentation that keeps each step's loss and logits on the GPU, for the epoch's metrics."""
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    model = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=run.size(40, IMAGE_CLASSES)).to(run.device)
    groups = [{"params": model.backbone.parameters(), "lr": 1e-5}, {"params": model.classifier.parameters()}]
    optimizer, losses, outputs = torch.optim.SGD(groups, 1e-2, 0.9), [], []
    for _ in range(12):
        x, labels = (each.to(run.device) for each in images(*run.size((6, 512), (4, 64))))
        logits = model(x)["out"]
        _update(optimizer, loss := F.cross_entropy(logits, labels[:, None, None].repeat(1, *x.shape[2:])))
        losses.append(loss)
        outputs.append(logits.detach().to("cpu", non_blocking=True) if run.by_hand else logits)
        run.end_step()
    return [*losses, *(each.detach().to(run.device).softmax(1)[:, :IMAGE_CLASSES].sum(1).mean() for each in outputs)]


def nerf_plain_tensors(run):
    """A NeRF with no module: its weights are a list of tensors."""

    def render(directions, depths):
        angles = ((directions[:, None] * depths[..., None])[..., None] * frequencies).flatten(2)
        hidden = torch.cat([angles.sin(), angles.cos()], 2)
        for weight in weights[:-1]:
            hidden = torch.relu(hidden @ weight)
        raw = hidden @ weights[-1]
        opacity = 1 - torch.exp(-F.softplus(raw[..., 3]) * 4 / samples)
        reaches = torch.cumprod(F.pad(1 - opacity[:, :-1] + 1e-10, (1, 0), value=1.0), 1)
        return ((opacity * reaches)[..., None] * raw[..., :3].sigmoid()).sum(1)

    rays, samples, width = run.size((4096, 128, 256), (32, 8, 32))
    shapes, frequencies = pairwise([60, *[width] * 7, 4]), 2.0 ** torch.arange(10, device=run.device)
    weights = [(torch.randn(shape) * (2 / shape[0]) ** 0.5).to(run.device).requires_grad_() for shape in shapes]
    optimizer, count, losses = torch.optim.Adam(weights, 1e-4), 2 if run.by_hand else 1, []
    for _ in range(10):
        directions, total = F.normalize(torch.randn(rays, 3)).to(run.device), 0.0
        strata = torch.arange(samples, device=run.device) + torch.rand(rays, samples, device=run.device)
        optimizer.zero_grad()
        for part, depths in zip(directions.chunk(count), (2 + 4 * strata / samples).chunk(count), strict=True):
            loss = F.mse_loss(render(part, depths), part.square()) / count
            loss.backward()
            total += loss.detach()
        optimizer.step()
        losses.append(float(total))
        run.end_step()
    return losses


def neighbour_comes_and_goes(run):
    """ResNet-50 trains with room to spare, but for the five steps in which a neighbour holds 3 GiB."""
    from torchvision.models import resnet50

    with loading():
        model = resnet50(num_classes=100, zero_init_residual=True)
    model.to(run.device, memory_format=torch.channels_last)
    optimizer, neighbour, losses = torch.optim.SGD(model.parameters(), 2e-3, 0.9), [], []
    for step in range(12):
        if step in (3, 8):
            sizes = [run.size(2**27, 16)] * 24 * (step == 3)
            neighbour = [torch.empty(size, dtype=torch.uint8, device=run.device) for size in sizes]
        x, labels = images(*run.size((80, 224), (4, 64)))
        offloads = torch.autograd.graph.save_on_cpu() if run.by_hand and neighbour else contextlib.nullcontext()
        with run.autocast(), offloads:
            loss = F.cross_entropy(model(x.to(run.device, memory_format=torch.channels_last)), labels.to(run.device))
        _update(optimizer, loss)
        losses.append(loss.item())
        run.end_step()
    return losses
