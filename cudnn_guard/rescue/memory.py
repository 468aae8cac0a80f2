"""How much host memory this process can still take."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

# For cgroups v2 and v1: the line in /proc/self/cgroup, the mount, the limit's file, and the use that cannot be dropped.
_CGROUPS = (
    (r"^0::/(.*)", "sys/fs/cgroup", "memory.max", r"^(?:anon|shmem) (\d+)"),
    (r"^\d+:memory:/(.*)", "sys/fs/cgroup/memory", "memory.limit_in_bytes", r"^total_(?:rss|shmem) (\d+)"),
)


def require(size: int, copies: int, sharers: int = 1) -> None:
    """Raise MemoryError unless `sharers` processes can each keep that many copies of `size` bytes."""
    free = available()
    if free is not None and size * copies * sharers > free:
        each = f" in each of this machine's {sharers} ranks" if sharers > 1 else ""
        raise MemoryError(
            f"Rescue needs host memory for {copies} x {mebibytes(size)} of state{each}, and only {mebibytes(free)} "
            "are available. Give the job more memory, or leave out objects that never change, such as a frozen model."
        )


def local_ranks() -> int:
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(count) if count.isdecimal() else 1


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


def available(root: Path = Path("/")) -> int | None:
    """The least that the machine and this process's control groups have left, or None if none of them says."""
    amounts = [int(kib) * 1024 for kib in _find(r"^MemAvailable:\s+(\d+)", root / "proc/meminfo")]
    for line, mount, limit_file, used in _CGROUPS:
        for name in _find(line, root / "proc/self/cgroup"):
            for level in (Path(name), *Path(name).parents):
                group = root / mount / level
                for limit in _find(r"^(\d+)", group / limit_file):
                    amounts.append(int(limit) - sum(map(int, _find(used, group / "memory.stat"))))
    return min(amounts, default=None)


def _find(pattern: str, path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return re.findall(pattern, path.read_text(errors="replace"), re.MULTILINE)
    return []
