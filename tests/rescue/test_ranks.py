"""Several real ranks, with gloo on loopback."""

import contextlib
import ctypes
import datetime
import os
import signal
import sys
import uuid

import pytest
import torch
import torch.distributed as dist

from cudnn_guard import Rescue
from cudnn_guard.rescue import interval
from tests.rescue.processes import DEADLINE, run, started, status, wait_for
from tests.rescue.training import FORMS, Run, held, listed
from tests.training import needs_fsdp2

STEPS = 10


class Replicated(Run):
    def __init__(self, seed):
        super().__init__(seed * 10 + dist.get_rank())
        self.wrap()
        self.ema.load_state_dict(self.plain_weights())

    def wrap(self):
        # Finding unused parameters keeps the first step's buckets, and so the order of its sums.
        self.model = torch.nn.parallel.DistributedDataParallel(self.model, find_unused_parameters=True)

    def plain_weights(self):
        return self.model.module.state_dict()

    def iterate(self, guard):
        super().iterate(guard)
        if dist.get_rank() == 0 and isinstance(self.model, torch.nn.parallel.DistributedDataParallel):
            guard(self.ema.__call__)(torch.ones(2, 4))


class Sharded(Run):
    def __init__(self, seed):
        from torch.distributed.device_mesh import init_device_mesh

        super().__init__(seed)
        dist.fsdp.fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        torch.manual_seed(seed * 10 + dist.get_rank())

    def objects(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def follow(self):
        self.scheduler.step()

    def outcome(self):
        return listed([parameter.full_tensor() for parameter in self.model.parameters()]), torch.rand(1).item()


def join(meeting, rank, world):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=2 * DEADLINE)
    dist.init_process_group("gloo", f"file://{meeting}", timeout, world, rank)


def ranks(target, folder, world, *arguments):
    meeting = folder / f"meeting-{uuid.uuid4().hex}"
    return started(target, *[(meeting, rank, world, folder, *arguments) for rank in range(world)])


def crashing(meeting, rank, world, folder, kind, form, every, step):
    """The last rank fails and lingers, so the others stay blocked in their collective."""
    join(meeting, rank, world)
    if every is None:  # rank 0 believes that its copies cost four times as much
        interval._SECONDS_A_COPY, interval._SECONDS_A_TENSOR = (4e-4 if rank == 0 else 1e-4), 0
        interval._SHORTEST_PERIOD = 0.1
    training = kind(0)
    training.fault = (step, "forward") if rank == world - 1 else None
    reach = training.reach

    def announce(place):
        if (training.step, place) == (step, "forward"):
            (folder / f"arrived-{rank}").touch()
        reach(place)

    training.reach = announce
    with contextlib.suppress(RuntimeError):
        training.resume(folder / "rescue", sys.maxsize, form, every)
    (folder / f"failed-{rank}").touch()
    ctypes.CDLL(None).sleep(DEADLINE)


def resuming(meeting, rank, world, folder, kind, form, steps):
    join(meeting, rank, world)
    expected = kind(0).train(steps).outcome()
    resumed = kind(1).resume(folder / "rescue", steps, form)
    assert resumed.outcome() == expected
    (folder / f"start-{rank}").write_text(str(resumed.start))
    dist.barrier()


def crash(folder, world, kind, form, ending=signal.SIGTERM, every=1, step=6):
    with ranks(crashing, folder, world, kind, form, every, step) as processes:
        wait_for(lambda: (folder / f"failed-{world - 1}").exists() and len(list(folder.glob("arrived-*"))) == world)
        wait_for(lambda: all(any((folder / "rescue").glob(f"step-*.rank-{rank}-*")) for rank in range(world)))
        for process in processes[:-1]:
            os.kill(process.pid, ending)
            if ending == signal.SIGKILL or world == 2:
                assert status(process) == -ending
        wait_for(lambda: not processes[0].is_alive())


def resume(folder, world, kind, form, steps=STEPS):
    with ranks(resuming, folder, world, kind, form, steps) as processes:
        assert [status(process) for process in processes] == [0] * world
    (start,) = {(folder / f"start-{rank}").read_text() for rank in range(world)}
    return int(start)


@pytest.mark.parametrize("form", FORMS)
def test_rank_blocked_in_a_collective_writes_on_sigterm(tmp_path, form):
    crash(tmp_path, 2, Replicated, form)
    assert resume(tmp_path, 2, Replicated, form) == 6


def test_four_ranks_of_which_three_are_killed(tmp_path):
    crash(tmp_path, 4, Replicated, "with", signal.SIGKILL)
    assert 1 <= resume(tmp_path, 4, Replicated, "with") <= 6


def test_ranks_with_different_intervals_find_a_common_step(tmp_path):
    crash(tmp_path, 2, Replicated, "with", signal.SIGKILL, every=None, step=300)
    assert resume(tmp_path, 2, Replicated, "with", 303) > 1


def test_one_damaged_file_takes_every_rank_back(tmp_path):
    crash(tmp_path, 2, Replicated, "with")
    (path,) = (tmp_path / "rescue").glob("step-*6.rank-1-*")
    path.write_bytes(path.read_bytes()[:-100])
    assert resume(tmp_path, 2, Replicated, "with") == 5


@needs_fsdp2
def test_fsdp2_resumes_from_its_shards(tmp_path):
    crash(tmp_path, 2, Sharded, "with")
    assert resume(tmp_path, 2, Sharded, "with") == 6


def refusing(meeting, directory):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    join(meeting, 0, 1)
    optimizer = ZeroRedundancyOptimizer(torch.nn.Linear(2, 2).parameters(), torch.optim.Adam)
    with pytest.raises(TypeError, match="'optimizer': the sharded state of a ZeroRedundancyOptimizer"):
        Rescue(directory, {"optimizer": optimizer})


def test_state_that_needs_collectives_is_refused(tmp_path):
    assert run(refusing, tmp_path / "meeting", tmp_path) == 0


@pytest.fixture
def live(tmp_path, monkeypatch):
    """One rank's life, without a process group: it trains up to a step and fails in it."""

    def life(rank, until, world=2):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world))
        training = Run(fault=(until, "backward"))
        with contextlib.suppress(RuntimeError):
            training.resume(tmp_path, until + 1, "with")
        return training.start

    return life


def test_files_of_an_abandoned_history_are_not_matched(tmp_path, live):
    live(1, 0)
    live(0, 3)
    for path in tmp_path.glob("step-*.rank-0-*"):
        path.with_name(path.name.replace("rank-0", "rank-1")).write_bytes(path.read_bytes())
    next(tmp_path.glob("step-*3.rank-1-*")).unlink()
    assert [live(0, 2), live(1, 3)] == [2, 2]
    assert live(0, 0) == 2
    assert held(tmp_path / "superseded") == [3]


def test_no_common_step_starts_afresh_with_a_warning(live, warned):
    live(1, 0)
    live(0, 3)
    assert live(1, 0) == 0
    assert any("no step" in line and "every rank" in line for line in warned)


def test_directory_that_is_not_shared_is_an_error(live):
    live(0, 3)
    with pytest.raises(ValueError, match="rank 1 has never used"):
        live(0, 3)


def test_another_number_of_ranks_is_an_error(live):
    live(0, 3)
    with pytest.raises(ValueError, match="a job of 2 ranks, and this one has 4"):
        live(0, 3, world=4)
