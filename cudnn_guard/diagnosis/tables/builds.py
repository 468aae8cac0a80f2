"""What each framework's release was built with, and which driver each CUDA version needs."""

from __future__ import annotations

from cudnn_guard.diagnosis.versions import Version

# Source: docs.nvidia.com/deploy/cuda-compatibility and the toolkit's release notes. CUDA: (Linux, Windows).
# From CUDA 11 on the minimum is for the whole major version.
MINIMUM_DRIVER: dict[Version, tuple[str, str]] = {
    (8, 0): ("367.48", "369.30"),
    (9, 0): ("384.81", "385.54"),
    (9, 1): ("390.46", "391.29"),
    (9, 2): ("396.26", "397.44"),
    (10, 0): ("410.48", "411.31"),
    (10, 1): ("418.39", "418.96"),
    (10, 2): ("440.33", "441.22"),
    (11,): ("450.36", "451.22"),  # for 11.0; later 11.x ask for 450.80.02 and 452.39
    (12,): ("525.60.13", "527.41"),
    (13,): ("580", "580"),
}

# Source: PyTorch's RELEASE.md and pytorch.org/get-started/previous-versions. Release: (oldest, newest) CUDA build.
TORCH_CUDA: dict[Version, tuple[Version, Version]] = {
    (0, 3): ((7, 5), (9, 1)),
    (0, 4): ((8, 0), (9, 2)),
    **dict.fromkeys([(1, 0), (1, 1), (1, 2)], ((8, 0), (10, 0))),
    **dict.fromkeys([(1, 3), (1, 4)], ((9, 2), (10, 1))),
    **dict.fromkeys([(1, 5), (1, 6)], ((9, 2), (10, 2))),
    (1, 7): ((9, 2), (11, 0)),
    **dict.fromkeys([(1, 8), (1, 9)], ((10, 1), (11, 1))),
    (1, 10): ((10, 2), (11, 3)),
    (1, 11): ((10, 2), (11, 5)),
    (1, 12): ((10, 2), (11, 6)),
    (1, 13): ((11, 6), (11, 7)),
    (2, 0): ((11, 7), (11, 8)),
    **dict.fromkeys([(2, 1), (2, 2), (2, 3)], ((11, 8), (12, 1))),
    **dict.fromkeys([(2, 4), (2, 5)], ((11, 8), (12, 4))),
    (2, 6): ((11, 8), (12, 6)),
    (2, 7): ((11, 8), (12, 8)),
    (2, 8): ((12, 6), (12, 9)),
    **dict.fromkeys([(2, 9), (2, 10), (2, 11)], ((12, 6), (13, 0))),
    **dict.fromkeys([(2, 12), (2, 13), (2, 14)], ((12, 6), (13, 2))),
    (2, 15): ((13, 0), (13, 2)),  # pytorch/pytorch#190385
}

# The CUDA versions that have an index at download.pytorch.org/whl, from the same page.
TORCH_INDEXES = frozenset({(11, 3), (11, 6), (11, 7), (11, 8), (12, 1), (12, 4), (12, 6), (12, 8), (12, 9), (13, 0)})

# Frameworks that use the machine's CUDA and cuDNN. Release: (CUDA, cuDNN). A row holds up to the next, and None ends
# what is known. Sources: "Tested build configurations" at tensorflow.org/install/source, and "Requirements" at
# onnxruntime.ai/docs/execution-providers/CUDA-ExecutionProvider.html (the builds on PyPI).
REQUIREMENTS: dict[str, dict[Version, tuple[Version, Version] | None]] = {
    "tensorflow": {
        (1, 0): ((8, 0), (5, 1)),
        (1, 3): ((8, 0), (6,)),
        (1, 5): ((9, 0), (7,)),
        (1, 13): ((10, 0), (7, 4)),
        (2, 1): ((10, 1), (7, 6)),
        (2, 4): ((11, 0), (8, 0)),
        (2, 5): ((11, 2), (8, 1)),
        (2, 12): ((11, 8), (8, 6)),
        (2, 14): ((11, 8), (8, 7)),
        (2, 15): ((12, 2), (8, 9)),
        (2, 16): ((12, 3), (8, 9)),
        (2, 18): ((12, 5), (9, 3)),
        (2, 19): None,
    },
    "onnxruntime": {
        (1, 7): ((11, 0), (8, 0)),
        (1, 9): ((11, 4), (8, 2)),
        (1, 13): ((11, 6), (8, 2)),
        (1, 15): ((11, 8), (8, 2)),
        (1, 17): None,  # built for both CUDA 11 and 12
        (1, 19): ((12,), (9,)),
        (1, 20): None,
    },
}


def requirements(framework: str | None, version: Version | None) -> tuple[Version, Version] | None:
    """The CUDA and the cuDNN that a release expects to find on the machine."""
    rows = REQUIREMENTS.get(framework or "", {})
    start = max((start for start in rows if version and len(version) > 1 and start <= version), default=None)
    return rows[start] if start else None


def minimum_driver(cuda: Version, windows: bool) -> str | None:
    row = MINIMUM_DRIVER.get(cuda[:1]) or MINIMUM_DRIVER.get((*cuda, 0)[:2])
    return row[windows] if row else None


def cuda_range(framework: str | None, version: Version | None) -> tuple[Version, Version] | None:
    """The oldest and newest CUDA that a release was published for; None for one that the tables lack."""
    if version is None or len(version) < 2:
        return None
    if framework == "pytorch":
        return TORCH_CUDA.get(version[:2])
    needed = requirements(framework, version)
    return needed and (needed[0], needed[0])


def oldest_gpu_of_wheel(torch: Version, cuda: Version) -> tuple[int, int] | None:
    """Source: the build scripts of pytorch/builder, RELEASE.md and pytorch/pytorch#160269 and #175253."""
    if torch[:2] not in TORCH_CUDA or torch < (1, 8):
        return None
    if cuda >= (12, 8):
        return (7, 0) if (2, 8) <= torch[:2] <= (2, 10) and cuda < (13,) else (7, 5)
    return (5, 0) if cuda >= (12,) else (3, 7)
