"""The cuDNN that is loaded against the one that was built for, and copies from several places."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_guard.diagnosis.case import SLIGHT, STRONG, WEAK, Case, Clue
from cudnn_guard.diagnosis.text import pattern
from cudnn_guard.diagnosis.versions import dotted, parse_cudnn


def clues(case: Case) -> Iterator[Clue]:
    built, loaded = parse_cudnn(case.environment.cudnn_built), parse_cudnn(case.environment.cudnn_loaded)
    # torch's own rule: the same major version, and a minor version that is no older.
    if built and loaded and (built[0] != loaded[0] or loaded[:2] < built[: min(2, len(loaded))]):
        evidence = f"The framework was built for cuDNN {dotted(built)}, but {dotted(loaded)} is loaded."
        yield Clue("library_conflict", STRONG + WEAK, evidence)
    folders = _cudnn_folders(case.environment.libraries)
    for places in folders.values():
        if len(places) > 1:
            yield Clue("library_conflict", STRONG, f"cuDNN is loaded from several folders: {', '.join(places)}.")
    if len(folders) > 1:  # their file names differ, so they can live side by side
        yield Clue("library_conflict", WEAK, f"cuDNN {' and '.join(sorted(folders))} are both loaded.")
    elif folders and all(len(places) == 1 for places in folders.values()):
        yield Clue("library_conflict", -WEAK + SLIGHT)


def _cudnn_folders(paths: tuple[str, ...]) -> dict[str, list[str]]:
    """For each major version, the folders that its libraries were loaded from."""
    folders: dict[str, list[str]] = {}
    for path in paths:
        if match := pattern(r"(?i)(.*)[/\\](?:lib)?cudnn\w*?(?:\.so\.|64_)(\d+)[^/\\]*").fullmatch(path):
            places = folders.setdefault(match[2], [])
            if match[1] not in places:
                places.append(match[1])
    return folders
