"""The real C file, against stand-ins for the driver and for torch's allocator."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from cudnn_guard import safe_cudnn
from cudnn_guard.allocator import fallback, native, trial
from cudnn_guard.memory import reclaim
from cudnn_guard.testing import inject

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")

HERE = Path(__file__).parent
MIB = 2**20
CASES = re.findall(r"CASE\((\w+)\)[,}]", (HERE / "cases.c").read_text())
BUILDS = {
    "bound at first call": ["-Wl,-z,lazy"],
    "addresses": [
        "-Wl,-z,now,-z,relro",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover",
    ],
    "races": ["-fno-plt", "-fsanitize=thread"],
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp("native")

        def cc(source, output, *more):
            strict = ["-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-fPIC", f"-L{folder}", f"-Wl,-rpath,{folder}"]
            subprocess.run(["cc", *strict, *BUILDS[name], HERE / source, "-o", folder / output, *more], check=True)

        cc("driver.c", "libcuda.so.1", "-Wno-unused-value", "-shared", "-Wl,-soname,libcuda.so.1")
        cc("torch_allocator.c", "libtorch_allocator.so", "-shared", "-l:libcuda.so.1")
        cc("cases.c", "cases", "-Wno-unused-value", "-O1", "-ltorch_allocator", "-l:libcuda.so.1", "-ldl")
        cc(native.PATH.with_name("fallback.c"), "libfallback.so", "-O2", "-shared", "-ldl")
        return folder

    return build


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("build", BUILDS)
def test_the_c_file(built, build, case, tmp_path):
    fixed_addresses = ["setarch", os.uname().machine, "-R"]  # older sanitizers fail under a kernel's wider randomness
    command = [*fixed_addresses, built(build) / "cases", case, tmp_path / "meminfo"]
    options = {"TSAN_OPTIONS": "halt_on_error=1 report_thread_leaks=0"}  # a forked child has lost its parent's threads
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **options})
    assert (result.returncode, result.stderr) == (0, "")


def from_python(folder):
    """With the guard on top: the stand-in's allocations take the place of a GPU's."""
    allocator = ctypes.CDLL(f"{folder}/libtorch_allocator.so", os.RTLD_DEEPBIND)
    allocate, allocator.empty_segment.restype = allocator.empty_segment, ctypes.c_size_t
    fallback.library = library = native.Library(Path(folder, "libfallback.so"), "libtorch_allocator.so")
    reclaim._usage = lambda _: reclaim._Usage(100 * MIB, 0, 0)  # torch has no figures without CUDA
    library.listen(fallback.listener.notice, fallback.listener.notice_elsewhere)
    assert not allocate(120 * MIB)
    with safe_cudnn() as guard:
        assert allocate(120 * MIB) and fallback.on_host() == fallback.pinned() == 120 * MIB
        assert re.search(r"test_native.py:\d+", guard.incidents[0].action)
        with safe_cudnn(host_memory=0):
            assert not allocate(120 * MIB)
        with safe_cudnn(host_memory="200MiB"):
            assert not allocate(120 * MIB)
    told = threading.Event()

    def work():
        return allocate(120 * MIB) and told.wait(20)

    with safe_cudnn(on_incident=lambda _: told.set()) as guard:
        (thread := threading.Thread(target=work)).start()
        thread.join()  # so the main thread runs no pending call
        assert told.is_set() and f"test_native.py:{work.__code__.co_firstlineno + 1}" in guard.incidents[0].action
        search = {"__name__": "accelerate.utils.memory", "allocate": allocate}
        with pytest.raises(torch.cuda.OutOfMemoryError):
            exec("allocate(120 << 20); len(())", search)
    assert not allocate(120 * MIB)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver would take the stand-in's place")
def test_python_hears_of_each_overflow(built):
    code = f"from {__name__} import from_python; from_python({str(built('bound at first call'))!r})"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=HERE.parents[1])
    assert result.returncode == 0 and "failed in" not in result.stderr, result.stderr


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    with pytest.raises(native.Unavailable, match=r"no libfallback\.so"):
        native.Library(tmp_path / "libfallback.so")
    (tmp_path / "libfallback.so").write_text("not a library")
    with pytest.raises(native.Unavailable, match="cannot be loaded"):
        native.Library(tmp_path / "libfallback.so")
    monkeypatch.setattr(native, "PATH", tmp_path / "absent.so")
    assert "no absent.so" in trial.run(torch.device("cpu"))["detail"]


def test_a_report_says_why_there_is_no_fallback(monkeypatch):
    monkeypatch.setattr(fallback, "_why_missing", "it needs Linux")
    monkeypatch.setattr(fallback, "may_serve", lambda _: False)
    with pytest.raises(torch.cuda.OutOfMemoryError) as caught, inject("out_of_memory", max_bytes=9), safe_cudnn():
        torch.ones(1000)
    assert "cannot overflow into host memory, since it needs Linux" in caught.value.__notes__[0]
