import os

import pytest

from cudnn_guard.environment import host_memory


def test_limit_of_a_parent_control_group_counts(tmp_path):
    files = {
        "proc/meminfo": "MemAvailable:   1000 kB\n",
        "proc/self/cgroup": "0::/job/task\n",
        "sys/fs/cgroup/job/memory.max": "5000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 3000\nanon_thp 500\nshmem 100\n",
        "sys/fs/cgroup/job/task/memory.max": "max\n",
    }
    assert host_memory.available(tmp_path) is None
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory.available(tmp_path) == 3900
    (tmp_path / "sys/fs/cgroup/job/memory.high").write_text("2000\n")
    assert host_memory.available(tmp_path) == 900


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "4", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "3", "SLURM_STEP_TASKS_PER_NODE": "1"}, 3),
        ({"MPI_LOCALNRANKS": "2"}, 2),
        ({"MV2_COMM_WORLD_LOCAL_SIZE": "2"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "8"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x3),2,16(x2)", "SLURM_NODEID": "2"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x3),2,16(x2)", "SLURM_NODEID": "3"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x3),2,16(x2)", "SLURM_NODEID": "5"}, 16),
        ({"SLURM_TASKS_PER_NODE": "8"}, 1),  # a batch script's single process
        ({"LOCAL_RANK": "3", "WORLD_SIZE": "4", "NODE_RANK": "0"}, 4),
        ({"LOCAL_WORLD_SIZE": "many", "SLURM_STEP_TASKS_PER_NODE": "?"}, 1),
    ],
)
def test_local_ranks_under_each_launcher(monkeypatch, variables, count):
    monkeypatch.setattr(os, "environ", variables)
    assert host_memory.local_ranks() == count
