"""One rank runs short of memory, and the others never know."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from cudnn_guard.testing import inject
from tests.benchmark.memory import capped
from tests.distributed.processes import run_ranks
from tests.memory.jobs import stack
from tests.training import Guarding, both_forms, needs_fsdp2, seed


class SumsOverRanks(nn.Module):
    def forward(self, x):
        total = x.detach().mean()
        dist.all_reduce(total)
        return x + total


def wrapped(wrapper, device):
    model = nn.Sequential(stack(depth=12)(), SumsOverRanks()).to(device)
    if wrapper == "DDP":
        return DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device)
    for module in (*model[0][:-1], model):
        fully_shard(module, mesh=mesh)
    return model


def training(rank, form, wrapper, device, is_short):
    seed()
    model, guarding = wrapped(wrapper, device), Guarding(form)
    optimizer, side = torch.optim.SGD(model.parameters(), 1e-2), 48 if device == "cpu" else 1024
    size = 96 * 4 * side**2 * 3  # half of what the blocks save

    @guarding.wrap
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    seed(rank)
    small_gpu = inject("out_of_memory", max_bytes=size) if device == "cpu" else capped(size)
    with small_gpu if is_short else contextlib.nullcontext(), guarding.block():
        for _ in range(7):
            step(torch.randn(1, 8, side, side, device=device))
    assert all(each.exact and each.recovered for each in guarding.incidents)
    weights = [each if wrapper == "DDP" else each.to_local() for each in model.parameters()]
    return [each.detach().cpu() for each in weights], {each.remedy for each in guarding.incidents}


def one_rank_is_short(rank, form, wrapper, device):
    torch.backends.cudnn.allow_tf32, tolerance = False, 0 if device == "cpu" else 1e-4
    result, remedies = training(rank, form, wrapper, device, is_short=rank == 1)
    clean, _ = training(rank, None, wrapper, device, is_short=False)
    torch.testing.assert_close(result, clean, rtol=tolerance, atol=tolerance)
    return remedies


@both_forms
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("wrapper", ["DDP", pytest.param("FSDP2", marks=needs_fsdp2)])
def test_it_recovers_alone(tmp_path, form, wrapper, device):
    assert run_ranks(tmp_path, one_rank_is_short, form, wrapper, device) == [set(), {"host_memory", "recompute"}]
