"""One rank recovers alone, or gives up at once."""

import contextlib
import itertools
import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from cudnn_guard import safe_cudnn
from cudnn_guard.testing import inject
from tests.distributed.processes import run_ranks
from tests.training import Guarding, Tripwire, convnet, images, needs_fsdp2, plainnet, seed

SETUPS = {
    "plain": {},
    "no_sync": {},
    "unused": {"find_unused_parameters": True},
    "views": {"gradient_as_bucket_view": True},
    "views, no_sync": {"gradient_as_bucket_view": True},
    "comm hook": {},
    "static": {"static_graph": True},
}
FAULTS = {
    "op forward": lambda net, at: inject("no_engine", layer=net[4], step=at),
    "op backward": lambda net, at: inject("no_engine", layer=net[4], phase="backward", step=at),
    "extension forward": lambda net, at: Tripwire(skip=at).on(net[4]),
    "extension backward": lambda net, at: Tripwire(skip=at).on(net[3], "backward"),
    "memory forward": lambda net, at: inject("out_of_memory", layer=net[4], step=at, max_batch=5),
    "memory backward": lambda net, at: inject("out_of_memory", layer=net[1], phase="backward", step=at, max_batch=5),
}


def training(rank, form, setup, fault=None, build=convnet, extra=lambda net: 0, device="cpu"):
    seed()
    net = build().to(device)
    if setup == "unused":
        net.spare = nn.Identity()
        net.spare.weight = nn.Parameter(torch.ones(3, device=device))
    ddp = DistributedDataParallel(net, bucket_cap_mb=1e-4, **SETUPS[setup])  # many buckets, some under way at a fault
    if setup == "comm hook":
        ddp.register_comm_hook(None, default_hooks.allreduce_hook)
    optimizer, guarding = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9), Guarding(form)

    @guarding.wrap
    def step(x, y, sync):
        with contextlib.nullcontext() if sync else ddp.no_sync():
            (F.cross_entropy(ddp(x), y) + extra(net)).backward()
        if sync:
            optimizer.step()
            optimizer.zero_grad(set_to_none="views" not in setup)

    seed(rank)
    with fault(net) if fault else contextlib.nullcontext() as injection, guarding.block():
        for sync in [False, True] * 4 if "no_sync" in setup else [True] * 4:
            step(*(tensor.to(device) for tensor in images()), sync)
    assert not fault or (injection.fired and all(each.recovered and each.rank == rank for each in guarding.incidents))
    return dict(net.state_dict())


def every_fault(rank, form, setup, failing, device="cpu"):
    checked = 0
    for (name, fault), at in itertools.product(FAULTS.items(), (0, 1, 3)):
        if setup == "static" and at == 0 and name in ("extension backward", "memory backward"):
            continue
        build, tolerance = (plainnet, 1e-4) if "memory" in name else (convnet, 0 if device == "cpu" else 1e-4)
        own = (lambda net, fault=fault, at=at: fault(net, at)) if rank in failing else None
        result, clean = (
            training(rank, *how, build, device=device) for how in ((form, setup, own), (None, setup, None))
        )
        torch.testing.assert_close(result, clean, rtol=0, atol=tolerance, msg=lambda m, case=(name, at): f"{case}: {m}")
        checked += 1
    return checked


@pytest.mark.parametrize(("setup", "form"), [*zip(SETUPS, itertools.cycle(["block", "decorator"]))])
def test_one_rank_recovers_alone(tmp_path, setup, form):
    assert run_ranks(tmp_path, every_fault, form, setup, {1}) == [16 if setup == "static" else 18] * 2


@pytest.mark.parametrize(("world", "failing"), [(2, {0, 1}), (4, {0, 2})])
def test_several_ranks_fail(tmp_path, world, failing):
    assert run_ranks(tmp_path, every_fault, "decorator", "plain", failing, world=world) == [18] * world


def called_again(rank):
    """The loss fails; or the weights reach it twice, so that backward cannot be finished in place."""

    def penalty(net):
        return 1e-3 * sum(parameter.square().sum() for parameter in net.parameters())

    for setup, at in itertools.product(("plain", "no_sync", "unused"), (0, 1, 2)):
        wire = Tripwire(skip=at, times=rank)
        result = training(rank, "decorator", setup, extra=lambda net, wire=wire: wire() or 0)
        assert wire.fired == rank
        torch.testing.assert_close(result, training(rank, None, setup), rtol=0, atol=0)
        if setup != "unused":
            fault = (lambda net, at=at: FAULTS["extension backward"](net, at)) if rank else None
            result = training(rank, "decorator", setup, fault, extra=penalty)
            torch.testing.assert_close(result, training(rank, None, setup, extra=penalty), rtol=0, atol=0)
    return "equal"


def test_a_step_is_called_again_past_the_wrapper(tmp_path):
    assert run_ranks(tmp_path, called_again) == ["equal"] * 2


def collectives(rank):
    counts = []
    for form in (None, "decorator", "block"):
        before = dist.group.WORLD._get_sequence_number_for_group()
        training(rank, form, "plain")
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    return counts


def test_the_healthy_path_gains_no_collective(tmp_path):
    for bare, *guarded in run_ranks(tmp_path, collectives):
        assert guarded == [bare, bare]


class Gathers(nn.Module):
    def forward(self, x):
        dist.all_reduce(x.detach().sum())
        return x


def hopeless(rank, case):
    def build():
        net = plainnet()
        if case.startswith("collective"):
            net.insert(len(net) if case.endswith("after") else 0, Gathers())
        return net

    phase = "forward" if case.startswith("collective") else "backward"
    fault = (lambda net: Tripwire(max_batch=5).on(net[4], phase)) if rank else None
    if case != "unknown wrapper":
        return training(rank, "decorator", "static" if case == "static" else "plain", fault, build)
    net = build()
    for parameter in net.parameters():
        parameter.register_hook(lambda grad: dist.all_reduce(grad.clone()))
    with fault(net) if fault else contextlib.nullcontext():
        return Guarding("decorator")(lambda: net(images()[0]).sum().backward())


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("collective before", "out of step"),
        ("collective after", "holds collectives"),
        ("static", "static_graph"),
        ("unknown wrapper", "not DDP"),
    ],
)
def test_it_gives_up_at_once_where_ranks_would_get_out_of_step(tmp_path, case, reason):
    peer, failed = run_ranks(tmp_path, hopeless, case)
    assert "CUDA out of memory" in failed and reason in failed
    assert "cudnn_guard gave up" not in peer and "Error" in peer


def sharded(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def run(fault):
        seed()
        net, mesh = convnet(), init_device_mesh("cpu", (2,))
        for module in (net[0], net[4], net):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
        seed(rank)
        with fault(net) if fault and rank else contextlib.nullcontext() as injection, safe_cudnn():
            for _ in range(3):
                Guarding("decorator")(lambda x, y: F.cross_entropy(net(x), y).backward(), *images())
                optimizer.step()
                optimizer.zero_grad()
        assert injection is None or injection.fired
        return [parameter.to_local() for parameter in net.parameters()]

    for name, at in itertools.product(("op forward", "op backward"), (0, 2)):
        torch.testing.assert_close(run(lambda net, n=name, at=at: FAULTS[n](net, at)), run(None), rtol=0, atol=0)
    return run(lambda net: Tripwire(skip=1, max_batch=0).on(net[4]))


@needs_fsdp2
def test_fsdp_recovers_at_the_operation_and_otherwise_gives_up(tmp_path):
    _, failed = run_ranks(tmp_path, sharded)
    assert "CUDA out of memory" in failed and "sharded" in failed


def reporting(rank, folder):
    from loguru import logger

    lines = []
    logger.add(lines.append, format="{message}")
    with inject("no_engine"), safe_cudnn(report_dir=folder):
        nn.Conv1d(1, 1, 1)(torch.ones(1, 1, 1))
    return str(lines[0])


def test_logs_and_files_name_the_rank(tmp_path):
    lines = run_ranks(tmp_path, reporting, tmp_path / "reports")
    assert [line[:8] for line in lines] == ["[rank 0]", "[rank 1]"]
    files = {json.loads(file.read_text())["rank"]: file.name for file in (tmp_path / "reports").iterdir()}
    assert "rank0" in files[0] and "rank1" in files[1]


def lightning_job(rank, faulty):
    from lightning.fabric.plugins.environments import LightningEnvironment
    from torch.utils.data import DataLoader, TensorDataset

    from tests.integrations.test_lightning import Classifier, GuardCallback, make_trainer

    class Started(LightningEnvironment):
        creates_processes_externally = True
        main_port = 0  # the group exists already

        def local_rank(self):
            return rank

    states = []
    for name in (None, *faulty):
        seed()
        module, loader = Classifier(plainnet()), DataLoader(TensorDataset(*images(144)), batch_size=12)
        with FAULTS[name](module.net, 1) if name and rank else contextlib.nullcontext() as injection:
            make_trainer([GuardCallback()], strategy="ddp", devices=2, plugins=[Started()]).fit(module, loader)
        assert injection is None or injection.fired
        states.append(dict(module.state_dict()))
        torch.testing.assert_close(states[-1], states[0], rtol=0, atol=1e-5)
    return len(states)


def test_lightning_under_ddp(tmp_path):
    pytest.importorskip("lightning")
    assert run_ranks(tmp_path, lightning_job, ["extension backward", "memory forward"]) == [3, 3]
