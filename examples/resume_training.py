"""Train a small model so that a dead GPU, a SIGTERM or a killed rank costs a few steps.

    python examples/resume_training.py runs/rescue
    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/resume_training.py runs/rescue

`--fail-at 25` kills the CUDA context in that step, once. Without a GPU it raises the same error instead.
"""

import argparse
import datetime
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from cudnn_guard import Rescue, safe_cudnn


def join_the_job(backend):
    """Some releases of torchrun keep the last attempt's addresses in the store, so each attempt gets its own keys."""
    store, rank, world = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=datetime.timedelta(minutes=5))
    return rank


def break_the_context(device):
    if device.type != "cuda":
        raise RuntimeError("CUDA error: device-side assert triggered (simulated)")
    nn.functional.embedding(torch.tensor([9], device=device), torch.zeros(2, 2, device=device))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--fail-at", type=int)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True
    rank = join_the_job("nccl" if device.type == "cuda" else "gloo") if "RANK" in os.environ else 0

    torch.manual_seed(rank)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Conv2d(8, 1, 3)).to(device)
    network = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    rescue = Rescue(args.directory, {"model": model, "optimizer": optimizer, "scheduler": scheduler}, every=10)
    start = rescue.restore()
    print(f"rank {rank} starts at step {start}", flush=True)
    with safe_cudnn(rescue=rescue):
        for step in range(start, args.steps):
            images = torch.randn(16, 3, 16, 16, device=device)
            loss = (network(images) - images[:, :1, 2:-2, 2:-2]).square().mean()
            if step == args.fail_at and rank == 0 and not (args.directory / "failed-once").exists():
                (args.directory / "failed-once").touch()
                break_the_context(device)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()

    digest = hashlib.sha256(repr([parameter.tolist() for parameter in model.parameters()]).encode()).hexdigest()
    print(f"rank {rank} ends with weights {digest[:16]}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
