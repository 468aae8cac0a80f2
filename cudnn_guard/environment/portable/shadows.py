"""Copies of NVIDIA's libraries that compete with those installed with torch."""

import glob
import os
import sys

from .process_facts import LIBRARY


def find(torch_folder: str, loaded: "list[str]") -> "list[dict[str, str]]":
    """Each loaded library that is not torch's own although torch has one, with the fields of `Shadow`."""
    site = glob.escape(os.path.dirname(torch_folder))
    # Old wheels, new wheels, then conda.
    own = _libraries_in(
        [os.path.join(torch_folder, "lib"), *sorted(glob.glob(os.path.join(site, "nvidia", "*", "lib")))]
    )
    if os.path.isdir(os.path.join(sys.prefix, "conda-meta")):
        own += _libraries_in([os.path.join(sys.prefix, "lib")])
    shadows = []
    for path in loaded:
        copies = [copy for copy in own if _stem(copy) == _stem(path)]
        if copies and os.path.realpath(path) not in map(os.path.realpath, copies):
            shadows.append({"loaded": path, "instead_of": copies[0], "through": _route(path)})
    return shadows


def _route(path: str) -> str:
    """How the loader came to this file."""
    preloaded = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    searched = _libraries_in([folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder])
    for variable, files in (("LD_PRELOAD", preloaded), ("LD_LIBRARY_PATH", searched)):
        if os.path.realpath(path) in map(os.path.realpath, files):
            return variable
    return "the system's library path"


def _libraries_in(folders: "list[str]") -> "list[str]":
    paths = [path for folder in folders for path in sorted(glob.glob(os.path.join(glob.escape(folder), "lib*.so*")))]
    return [path for path in paths if _stem(path)]


def _stem(path: str) -> "str | None":
    match = LIBRARY.match(os.path.basename(path))
    return match.group(1) if match else None
