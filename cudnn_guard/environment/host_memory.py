"""How much host memory this process can still take, and how many ranks share it."""

from __future__ import annotations

import contextlib
import numbers
import os
import re
from pathlib import Path
from typing import NamedTuple

from cudnn_guard.environment.ranks import number_in

# For cgroups v2 and v1: the line in /proc/self/cgroup, the mount, the limits, and the use that cannot be dropped.
# Above `memory.high` a group is throttled, and swapped out.
_CGROUPS = (
    (r"^0::/(.*)", "sys/fs/cgroup", ("memory.max", "memory.high"), ("anon", "shmem")),
    (r"^\d+:memory:/(.*)", "sys/fs/cgroup/memory", ("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
)

# torchrun, Open MPI, MPICH and Intel MPI, MVAPICH. One of srun's tasks may start any of them, so srun comes last.
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE")


class Gauge(NamedTuple):
    """One bound on the free memory: `base + scale * (the sum of these fields of a file)` bytes."""

    path: Path
    fields: tuple[str, ...]
    base: int
    scale: int

    def read(self) -> int:
        numbers = _find(rf"^(?:{'|'.join(self.fields)})\s+(\d+)", self.path)
        return self.base + self.scale * sum(map(int, numbers))


def gauges(root: Path = Path("/")) -> list[Gauge]:
    """Those of the machine, and of this process's control groups."""
    machine = Gauge(root / "proc/meminfo", ("MemAvailable:",), 0, 1024)
    found = [machine] if machine.read() else []
    for line, mount, limit_files, used in _CGROUPS:
        for name in _find(line, root / "proc/self/cgroup"):
            for group in (root / mount / level for level in (Path(name), *Path(name).parents)):
                if limits := [int(limit) for file in limit_files for limit in _find(r"^(\d+)", group / file)]:
                    found.append(Gauge(group / "memory.stat", used, min(limits), -1))
    return found


def available(root: Path = Path("/")) -> int | None:
    """The least that the machine and this process's control groups have left, in bytes, or None if none says."""
    return min(map(Gauge.read, gauges(root)), default=None)


def local_ranks() -> int:
    """The number of this job's ranks on this machine.

    Lightning's launcher gives no count. There the answer is a lower bound, which is exact in the last local rank.
    """
    count = next(filter(None, map(number_in, _LOCAL_SIZES)), None)
    return count or max(_srun_tasks(), (number_in("LOCAL_RANK") or 0) + 1)


def _srun_tasks() -> int:
    """Slurm writes "2(x3),1" for three nodes of two tasks and a fourth of one."""
    node = number_in("SLURM_NODEID") or 0
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return 1


def _find(pattern: str, path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return re.findall(pattern, path.read_text(errors="replace"), re.MULTILINE)
    return []


def parse_size(size: object) -> int:
    """The bytes of the option `host_memory`. "16GB" is 16 * 1000**3, and "16GiB" and "16G" are 16 * 1024**3."""
    if isinstance(size, bool) or not isinstance(size, (numbers.Real, str)):
        raise TypeError(f'host_memory must be a number of bytes or a size such as "16GiB", not {size!r}')
    found = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+\d+)?) *(?:([kmgt])(i?b)?|b)?", str(size).strip().lower())
    if found is None:
        raise ValueError(f'host_memory must be a number of bytes from 0 up or a size such as "16GiB", not {size!r}')
    number, prefix, unit = found.groups()
    return int(float(number) * (1000 if unit == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0))
