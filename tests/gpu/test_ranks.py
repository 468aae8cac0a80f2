"""Ranks that share one card."""

import os

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.distributed import test_ddp
from tests.distributed.processes import run_ranks
from tests.gpu.faults import SLICES, cap_memory, errata
from tests.gpu.test_faults import near
from tests.training import Guarding, both_forms

pytestmark = pytest.mark.gpu


def train(rank, form, device):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()))).to(device)
    ddp, guarding = DistributedDataParallel(model, bucket_cap_mb=0.002), Guarding(form, remedies=SLICES)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)

    @guarding.wrap
    def step(x):
        optimizer.zero_grad()
        (ddp(x) - 1).square().mean().backward()
        optimizer.step()

    torch.manual_seed(rank)
    with guarding.block():
        for _ in range(4):
            step(torch.randn(64, 8, 128, 128).to(device))
    return [parameter.detach().cpu() for parameter in model.parameters()], guarding.incidents


def one_rank_fails(rank, form, folder):
    if rank:
        os.environ.update(errata(folder, "ConvBwdFilter"))
        cap_memory(300 * 2**20)  # of which cuBLAS takes up to 64 MiB
    weights, incidents = train(rank, form, "cuda")
    cap_memory()
    torch.backends.cudnn.enabled = False
    near(weights, train(rank, None, "cuda")[0], 5e-3)
    return weights, {incident.remedy for incident in incidents} - {"release_memory"}


@both_forms
def test_one_of_two_ranks_has_no_engine_and_too_little_memory(tmp_path, form):
    healthy, failing = run_ranks(tmp_path, one_rank_fails, form, tmp_path)
    assert not isinstance(failing, str), failing
    assert (healthy[1], failing[1]) == (set(), {"disable_cudnn", "split_batch"})
    torch.testing.assert_close(healthy[0], failing[0], rtol=0, atol=0)


def one_setup(rank, setup):
    torch.backends.cudnn.allow_tf32 = False
    return test_ddp.every_fault(rank, "decorator", setup, {0}, "cuda")


@pytest.mark.parametrize("setup", ["plain", "views, no_sync", "static"])  # the CPU suite has all of them
def test_the_ddp_suite_under_nccl(tmp_path, setup):
    assert run_ranks(tmp_path, one_setup, setup, world=1, backend="nccl") == [16 if setup == "static" else 18]
