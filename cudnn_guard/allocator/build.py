"""The build hook that compiles fallback.c into a wheel, or into the checkout for an editable install."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FLAGS = ("-O2", "-shared", "-fPIC", "-fexceptions", "-fvisibility=hidden", "-pthread")
_FOLDER = Path("cudnn_guard/allocator")
_LIBRARY = "libfallback.so"


class CompileFallback(BuildHookInterface):  # type: ignore[type-arg]
    """Uses the machine's C compiler, or else the one in the `ziglang` package. Without either, it compiles nothing."""

    def dependencies(self) -> list[str]:
        has_zig = sysconfig.get_platform() in ("linux-x86_64", "linux-aarch64")
        with tempfile.TemporaryDirectory() as folder:
            return ["ziglang>=0.13"] if has_zig and not self._compile(Path(folder, _LIBRARY)) else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        library = Path(self.root, _FOLDER, _LIBRARY) if version == "editable" else Path(self._scratch.name, _LIBRARY)
        if sys.platform != "linux":
            return
        if not self._compile(library):
            self.app.display_warning("No C compiler works here, so a full GPU will not overflow into host memory.")
        elif version != "editable":
            build_data["force_include"][str(library)] = str(_FOLDER / _LIBRARY)
            build_data.update(pure_python=False, tag=f"py3-none-{sysconfig.get_platform().replace('-', '_')}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _compile(self, library: Path) -> bool:
        arguments = (*FLAGS, str(Path(self.root, _FOLDER, "fallback.c")), "-o", str(library), "-ldl")
        for compiler in (shlex.split(os.environ.get("CC") or "cc"), (sys.executable, "-m", "ziglang", "cc")):
            try:
                subprocess.run([*compiler, *arguments], check=True, capture_output=True)
            except (OSError, subprocess.CalledProcessError):
                continue
            return True
        return False
