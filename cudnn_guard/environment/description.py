"""The environment as text."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator

from cudnn_guard.diagnosis.facts import Environment, Gpu

Row = tuple[str, list[str]]  # a label and its lines

_WIDTH = 100
_MOST_PROCESSES = 5


def describe(environment: Environment) -> str:
    """Compact aligned lines for the log."""
    return align(rows(environment))


def align(table: Iterable[Row]) -> str:
    table = list(table)
    width = max((len(label) for label, _ in table), default=0)
    return "\n".join(
        f"{'' if number else label:<{width}}  {line}" for label, lines in table for number, line in enumerate(lines)
    )


def rows(environment: Environment) -> list[Row]:
    """The labelled lines, leaving out what is empty."""
    e = environment
    name = "torch" if e.framework in (None, "pytorch") else str(e.framework)
    cuda = e.cuda_build or ("none" if e.framework_version else "unknown")
    table: list[Row] = [
        ("Python", [f"{e.python or 'unknown'} on {e.os or 'an unknown system'}"]),
        (name, [e.framework_version or "unknown"]),
        ("CUDA build", [f"{cuda} for {' '.join(e.architectures)}" if e.architectures else cuda]),
        ("cuDNN", [_cudnn(e)]),
        ("Driver", [e.driver or "none found"]),
        *(("Hidden GPU" if gpu.index is None else f"GPU {gpu.index}", list(_gpu(gpu))) for gpu in e.gpus),
        ("GPU", [] if e.gpus else ["none found"]),
        ("Xid codes", _wrap(str(code) for code in e.xids)),
        ("Libraries", list(_libraries(e.libraries))),
        ("Flags", _wrap(f"{flag}={value}" for flag, value in e.flags.items())),
        ("Variables", [f"{variable}={value}" for variable, value in e.variables.items()]),
        ("Rank", [] if e.rank is None else [f"{e.rank} of {e.world_size}" if e.world_size else str(e.rank)]),
        ("Unreadable", list(e.unreadable)),
    ]
    return [(label, [line.replace("\n", " ") for line in lines]) for label, lines in table if lines]


def _cudnn(environment: Environment) -> str:
    loaded, built = environment.cudnn_loaded, environment.cudnn_built
    if loaded is None and built is None:
        is_cpu_build = environment.framework_version and not environment.cuda_build
        return "none" if is_cpu_build else "unknown"
    return f"{loaded or 'unknown version'} loaded, built against {built or 'an unknown version'}"


def _gpu(gpu: Gpu) -> Iterator[str]:
    summary = [gpu.name or "unknown model"]
    if gpu.capability is not None:
        summary.append("capability {}.{}".format(*gpu.capability))
    if gpu.memory_total is not None:
        free = "" if gpu.memory_free is None else f"{_size(gpu.memory_free)} free of "
        summary.append(free + _size(gpu.memory_total))
    if gpu.ecc_uncorrected is not None:
        summary.append(f"{gpu.ecc_uncorrected} uncorrected ECC errors")
    yield ", ".join(summary)
    ours = {"allocated": gpu.memory_allocated, "reserved": gpu.memory_reserved, "limit": gpu.memory_limit}
    if any(ours.values()):
        yield "this process: " + ", ".join(f"{_size(size)} {what}" for what, size in ours.items() if size is not None)
    if gpu.other_processes:
        largest = sorted(gpu.other_processes, key=lambda process: -(process.memory or 0))
        shown = [f"PID {p.pid}" + ("" if p.memory is None else f" ({_size(p.memory)})") for p in largest]
        if len(shown) > _MOST_PROCESSES:
            shown[_MOST_PROCESSES:] = [f"and {len(shown) - _MOST_PROCESSES} more"]
        yield "other processes: " + ", ".join(shown)


def _libraries(paths: Iterable[str]) -> Iterator[str]:
    """Grouped by folder, which is what shows a mixed installation."""
    folders: dict[str, list[str]] = {}
    for path in paths:
        folders.setdefault(posixpath.dirname(path), []).append(posixpath.basename(path))
    for folder, names in folders.items():
        yield posixpath.join(folder, names[0])
        yield from (f"  with {line}" for line in _wrap(names[1:]))


def _wrap(items: Iterable[str]) -> list[str]:
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) < _WIDTH:
            lines[-1] += f" {item}"
        else:
            lines.append(item)
    return lines


def _size(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
