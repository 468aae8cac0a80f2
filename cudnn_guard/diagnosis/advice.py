"""The general fix for each cause, in the terms of the framework that failed, and how to confirm a guess."""

from __future__ import annotations

from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.facts import Cause
from cudnn_guard.diagnosis.tables.builds import minimum_driver
from cudnn_guard.diagnosis.tables.gpus import KNOWN_CAPABILITIES, NATIVE_CUDA, Capability, first_cuda
from cudnn_guard.diagnosis.versions import dotted

_NAMES = {
    "pytorch": "torch",
    "tensorflow": "TensorFlow",
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime",
    "ctranslate2": "CTranslate2",
    "mxnet": "MXNet",
    "cntk": "CNTK",
}
_WITHOUT_CUDNN = {
    "pytorch": "set `torch.backends.cudnn.enabled = False` (slower)",
    "caffe": "set `engine: CAFFE` in the failing layer, or build Caffe without `USE_CUDNN`",
    "darknet": "build Darknet with `CUDNN=0`",
    "onnxruntime": "run the model with `CPUExecutionProvider`",
}
_LESS_MEMORY = {
    "tensorflow": "Set `TF_FORCE_GPU_ALLOW_GROWTH=true`: by default TensorFlow takes nearly all of the GPU's memory "
    "and leaves none for cuDNN. ",
    "jax": "Set `XLA_PYTHON_CLIENT_PREALLOCATE=false`: by default JAX takes most of the GPU's memory at start. ",
    "onnxruntime": "Set the CUDA provider's `cudnn_conv_algo_search` to `HEURISTIC`, which needs less workspace. ",
}
_REINSTALL = {
    "pytorch": "reinstall torch in a fresh environment, so that it brings its own cuDNN",
    "tensorflow": "install the CUDA and cuDNN versions listed for your release at tensorflow.org/install/source "
    '(on Linux, from 2.14: `pip install "tensorflow[and-cuda]"`)',
    "jax": 'run `pip install --upgrade "jax[cuda12]"` in a fresh environment, so that JAX brings its own cuDNN',
    "onnxruntime": "install the CUDA and cuDNN major versions that your onnxruntime-gpu release was built for",
    "ctranslate2": "install the cuDNN major version that CTranslate2 was built for (8 up to release 4.4, then 9)",
}


def framework_name(case: Case) -> str:
    return _NAMES.get(case.framework, case.framework.capitalize())


def release(case: Case) -> str:
    return f"{framework_name(case)} {case.environment.framework_version}"


def without_cudnn(case: Case) -> str:
    if case.framework == "pytorch" and case.kind == "attention":
        return "call `torch.backends.cuda.enable_cudnn_sdp(False)` (`cudnn.enabled = False` does not affect attention)"
    if case.facts.cured_by == "disable_cudnn":
        return "keep the failing layer off cuDNN, as the guard does" if case.live else "leave cuDNN off"
    return _WITHOUT_CUDNN.get(case.framework, "run the failing operation on the CPU")


def reinstall(case: Case) -> str:
    if case.requirements:
        cuda, cudnn = map(dotted, case.requirements)
        return f"install CUDA {cuda} and cuDNN {cudnn}, for which {release(case)} was built"
    return _REINSTALL.get(case.framework, f"install the CUDA and cuDNN that {framework_name(case)} was built with")


def search_path(case: Case) -> str:
    return "PATH" if case.windows or case.has(".dll") else "LD_LIBRARY_PATH"


def suitable_build(case: Case, capability: Capability | None) -> str:
    """Which build to install for a GPU, given the driver that is there."""
    name = framework_name(case)
    if capability is None:
        return (
            f"Install a build of {name} that has code for your GPU: RTX 20 cards need CUDA 10 or later, "
            "RTX 30 and A100 need 11, H100 11.8 and RTX 50 12.8; GTX 10 cards and V100 need 12.6 or earlier."
        )
    if capability not in KNOWN_CAPABILITIES:
        return f"Install the newest build of {name} and of cuDNN, and check that their release notes list this GPU."
    needed = NATIVE_CUDA.get(capability) or first_cuda(capability) or (8, 0)
    if case.framework != "pytorch":
        if capability < (7, 5):
            last = "12 or earlier, with cuDNN 9.10 or earlier" if capability >= (5, 0) else "10.2 or earlier"
            return f"Use a build of {name} that has code for sm_{capability[0]}{capability[1]}, on CUDA {last}."
        return f"Use a build of {name} made with CUDA {dotted(needed)} or later, and the cuDNN that goes with it."
    if capability in ((5, 3), (6, 2), (7, 2), (8, 7), (11, 0)):
        return "Install the torch wheel that NVIDIA publishes for your JetPack release."
    if capability < (3, 7):
        return "No current torch wheel supports this GPU: build an old torch from source, or use another GPU."
    branch = case.driver[0] if case.driver else None
    if capability >= (10, 0):
        cuda = (13, 0) if needed > (12, 8) or (branch or 0) >= 580 else (12, 8)
    else:
        cuda = (11, 8) if capability < (5, 0) or (branch or 525) < 525 else (12, 6)
    driver = "570" if cuda == (12, 8) else minimum_driver(cuda, case.windows) or ""
    update = f"Update the driver to {driver} or later. " if branch and branch < int(driver[:3]) else ""
    return (
        f"{update}Install a CUDA {dotted(cuda)} build of torch: `pip install --force-reinstall torch "
        f"--index-url https://download.pytorch.org/whl/cu{cuda[0]}{cuda[1]}`, "
        "adding torchvision or torchaudio if you use them."
    )


def less_memory(case: Case) -> str:
    advice = _LESS_MEMORY.get(case.framework, "")
    if "split_batch" in case.facts.not_cured_by:
        return advice + "Stop other programs on the GPU (`nvidia-smi` lists them), or use a smaller model or input."
    return advice + "Use a smaller batch or input, and stop other programs on the GPU (`nvidia-smi` lists them)."


def find_bad_index(case: Case) -> str:
    where = (
        "with `CUDA_LAUNCH_BLOCKING=1`, or on the CPU, so that the traceback shows the operation that really failed"
        if case.framework == "pytorch"
        else "on the CPU, which reports the operation that really failed"
    )
    return (
        f"Restart the process and run the same batch {where}. Check that every label is below the number of classes "
        "and every id below the size of its embedding, and that none is negative."
    )


def general_fix(case: Case, cause: Cause) -> str:
    name = framework_name(case)
    fixes: dict[Cause, str] = {
        "arch_mismatch": suitable_build(case, next(iter(case.cards), None)),
        "driver_mismatch": f"Update the NVIDIA driver and reboot, or install a build of {name} for a CUDA version "
        "no newer than the one that `nvidia-smi` shows.",
        "library_conflict": f"Take other CUDA and cuDNN folders off `{search_path(case)}`. "
        f"If that is not enough, {reinstall(case)}.",
        "library_missing": f"Put the folder that holds the library on `{search_path(case)}` before the program "
        f"starts. If it is not on the machine, {reinstall(case)}.",
        "out_of_memory": less_memory(case),
        "size_limit": "Split the input, so that each call has at most 65,535 samples or time steps and each tensor "
        f"fewer than 2^31 elements, or {without_cudnn(case)}.",
        "bad_index": find_bad_index(case),
        "usage_error": "Check that the failing layer's input has the type, device and shape that its weights expect, "
        "and that no dimension is zero.",
        "cudnn_bug": f"Try the newest release of {name} and cuDNN, or the last one that worked. "
        f"Until then, {without_cudnn(case)}.",
        "hardware": "Reboot, and move the job to another GPU. If the fault stays with the card, check its power, "
        "cooling and clocks, then have it replaced.",
        "unknown": _narrow_down(case),
    }
    return fixes[cause]


def how_to_confirm(case: Case, cause: Cause) -> str:
    """The fact that would decide for or against a guess, and how to get it."""
    checks: dict[Cause, str] = {
        "arch_mismatch": "compare the GPU's model (`nvidia-smi` shows it) with the build's CUDA version",
        "driver_mismatch": "compare the driver's version (`nvidia-smi` shows it) with the build's CUDA version",
        "library_conflict": "see which copies of cuDNN are loaded, "
        + ("with `where cudnn*`" if case.windows else "by running with `LD_DEBUG=libs`"),
        "library_missing": "run with `CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr`, which names what cuDNN lacks",
        "out_of_memory": "watch the free memory in `nvidia-smi -l 1` as it fails",
        "size_limit": "print the shapes of the failing layer's input and output",
        "bad_index": 'look above the traceback for a line with "Assertion"'
        if case.framework == "pytorch"
        else "print the smallest and the largest label",
        "usage_error": "run the same input on the CPU, whose messages are clearer",
        "cudnn_bug": "see whether the same input passes without cuDNN",
        "hardware": "look for faults with `sudo dmesg | grep Xid` and `nvidia-smi -q -d ECC`",
    }
    if "disable_cudnn" in (case.facts.cured_by, *case.facts.not_cured_by):
        del checks["cudnn_bug"]
    return f"To confirm, {checks[cause]}." if cause in checks else ""


def _narrow_down(case: Case) -> str:
    known = {
        "the GPU's model": case.cards,
        "the driver's version": case.driver,
        f"{framework_name(case)}'s version": case.environment.framework_version,
        "its CUDA version": case.cuda or case.environment.cuda_toolkit,
    }
    missing = [name for name, value in known.items() if not value]
    source = "`python -m torch.utils.collect_env`" if case.framework == "pytorch" else "`nvidia-smi` and `pip list`"
    ask = f"Not known: {', '.join(missing)}. Add the output of {source} and ask again. " if missing else ""
    if case.live:
        return (
            "Run again with `CUDA_LAUNCH_BLOCKING=1 CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr`, which shows "
            "the first failure and cuDNN's own reason, and check the machine with `cudnn-guard doctor`."
        )
    can_guard = case.framework == "pytorch" and (case.torch is None or case.torch >= (2, 4))
    guard = " With torch 2.4 or later, `cudnn-guard run` does that for the failing layer alone." if can_guard else ""
    return (
        f"{ask}Run again with `CUDA_LAUNCH_BLOCKING=1`, so that the first failure is the one reported. "
        f"To get past it, {without_cudnn(case)}.{guard} Save checkpoints often until the cause is found."
    )
