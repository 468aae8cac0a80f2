"""This process's place in a distributed job."""

from __future__ import annotations

import contextlib
import os
import sys

# torchrun, Open MPI, MPICH, then srun, whose tasks may each start one of the others. Slurm also sets SLURM_NTASKS
# for the single process of a batch script, so the count is taken from the step.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def rank() -> tuple[int | None, int | None]:
    """The rank and the world size, from torch.distributed or else from the launcher's variables."""
    distributed = sys.modules.get("torch.distributed")
    with contextlib.suppress(Exception):  # another thread may be destroying the group
        if distributed is not None and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
    for rank_name, size_name in _LAUNCHERS:
        size = _number(size_name)
        if size:
            return _number(rank_name), size
    return _number("RANK"), None


def _number(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    return int(value) if value.isdecimal() else None
