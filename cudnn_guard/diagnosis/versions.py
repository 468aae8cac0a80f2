"""Version numbers as tuples, which is all that the tables need."""

from __future__ import annotations

import re

Version = tuple[int, ...]


def parse(text: str | None) -> Version | None:
    """Read the leading numbers: "2.5.0a0+git" is (2, 5, 0)."""
    match = re.match(r"\d{1,6}(?:\.\d{1,6}){0,3}", text or "")
    return tuple(map(int, match[0].split("."))) if match else None


def parse_cudnn(text: str | None) -> Version | None:
    """Also read cuDNN's single integer, whose layout changed with version 9: 8902 is 8.9.2 and 91002 is 9.10.2."""
    version = parse(text)
    if version is None or version[0] < 1000:
        return version and version[:3]
    major, rest = divmod(version[0], 10000 if version[0] >= 90000 else 1000)
    return (major, *divmod(rest, 100))


def older(version: Version, bound: Version) -> bool:
    """Compare only the parts that are known, so that "CUDA 11" is not taken to be older than 11.1."""
    return version < bound[: len(version)]


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
