"""The child process of `doctor`. It says what it is about to do, so that an abort or a hang can be placed.

Each message is one line of JSON after `MARK`, among whatever the libraries print. Its keys:

- `facts`: more of what `assemble` takes.
- `step`: this step begins.
- `progress`: fields of the step's `Check` that are known so far.
- `result`: the rest of them. The step has ended, and with `stop` so does the process.
"""

import contextlib
import importlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

from . import known_bugs, probes, process_facts, shadows, torch_facts
from .errors import error_text, noting

MARK = "@cudnn-guard "
IMPORT, START, LOAD, KERNEL = "import torch", "start CUDA", "load cuDNN", "launch a kernel"
OVERFLOW = "overflow into host memory"
SETUP = (IMPORT, START)  # every child begins with these
ESSENTIAL = (IMPORT, START, KERNEL)  # nothing can be learnt after one of these has failed
STEPS = (IMPORT, START, LOAD, KERNEL, *probes.PROBES, *known_bugs.TRIALS, OVERFLOW)

# Attention says one of these when the only backend allowed does not serve this GPU or this version of cuDNN.
_NO_BACKEND = ("No available kernel", "No viable backend")


def main(device: str, timeout: float, steps: "list[str]") -> None:
    """Run `steps` on `device`, which is "cuda:N", or "auto" for the first GPU if there is one and else the CPU."""
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort is a finding, and should leave no file behind
    child = Child(device)
    child.send_process_facts()
    for step in steps:
        if hasattr(signal, "alarm"):  # the parent keeps the deadline; this ends a hang that outlives the parent
            signal.alarm(int(min(timeout, 1e6)) + 30)
        if not child.take(step):
            break
    os._exit(0)  # tearing CUDA down takes time, and can hang on a broken device


def send(**message: Any) -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    data = f"\n{MARK}{json.dumps(message)}\n".encode()
    while data:
        data = data[os.write(1, data) :]


def _judged(differences: "Iterator[float]", tolerance: float) -> "dict[str, Any]":
    """A wrong output ends the run, or an error in its backward pass would hide it."""
    largest = 0.0
    for phase, difference in zip(("forward", "backward"), differences):  # noqa: B905
        if difference > tolerance:
            size = "non-finite values" if difference == float("inf") else f"a difference of {difference:.1e}"
            detail = f"{size} against the same run without cuDNN, where {tolerance:.0e} is allowed"
            return {"status": "wrong", "phase": phase, "detail": detail, "device_healthy": True}
        largest = max(largest, difference)
    return {"status": "passed", "detail": f"largest difference {largest:.1e}"}


class Child:
    """The process in which the doctor's checks of one device run."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.torch: Any = None

    def take(self, step: str) -> bool:
        """Run one step, and say whether this process is fit for another."""
        send(step=step)
        actions = {IMPORT: self.import_torch, START: self.start_cuda, LOAD: self.load_cudnn, KERNEL: self.kernel}
        actions[OVERFLOW] = self.overflow
        actions.update(dict.fromkeys(known_bugs.TRIALS, lambda: self.try_bug(known_bugs.TRIALS[step])))
        try:
            result = actions[step]() if step in actions else self.compare(probes.PROBES[step])
        except Exception as error:
            result = {"status": "failed", "detail": error_text(error)}
        if result["status"] == "failed" and (step in probes.PROBES or step in known_bugs.TRIALS):
            send(progress={"detail": result["detail"]})  # in case the device hangs now
            result.update(self.health())
        self.send_process_facts()  # cuDNN loads its parts as they are needed
        stop = result.get("device_healthy") is False or (result["status"] == "failed" and step in ESSENTIAL)
        send(result=result, stop=stop)
        return not stop

    def import_torch(self) -> "dict[str, Any]":
        import torch

        self.torch = torch
        self.send_facts(torch_facts.read_flags)
        send(facts={"framework_version": str(torch.__version__), "cuda_build": torch.version.cuda})
        return {"status": "passed"}

    def start_cuda(self) -> "dict[str, Any]":
        if self.device == "auto":
            self.device = "cuda:0" if self.torch.cuda.is_available() else "cpu"
        send(progress={"device": self.device})
        if self.device == "cpu":
            return {"status": "skipped", "detail": "no GPU is visible"}
        self.torch.cuda.init()
        self.send_facts(torch_facts.read_build)
        self.send_facts(torch_facts.read_devices)
        return {"status": "passed"}

    def load_cudnn(self) -> "dict[str, Any]":
        try:
            version = self.torch.backends.cudnn.version()  # before the facts: only the first call reports a mismatch
        finally:
            self.send_facts(torch_facts.read_cudnn)
        return {"status": "passed"} if version else {"status": "skipped", "detail": "this torch has no cuDNN"}

    def kernel(self) -> "dict[str, Any]":
        if self.device != "cpu":
            self.torch.cuda.set_device(self.torch.device(self.device).index)
        self.launch()
        self.send_facts(torch_facts.read_devices)  # with a context, the free memory is known even without NVML
        return {"status": "passed"}

    def compare(self, probe: probes.Probe) -> "dict[str, Any]":
        device = self.torch.device(self.device)
        reason = probes.why_unsupported(self.torch, probe, device)
        if reason is not None:
            return {"status": "skipped", "detail": reason}

        def on_phase(phase: str) -> None:
            send(progress={"phase": phase})

        # The reference goes first, so that its outcome is known even if cuDNN takes the process down.
        send(progress={"works_without_cudnn": False})
        references = list(probes.run(self.torch, probe, device, False, on_phase))
        send(progress={"works_without_cudnn": True})
        try:
            with contextlib.closing(probes.run(self.torch, probe, device, True, on_phase)) as results:
                return _judged(map(probes.difference, results, references), probes.TOLERANCES[probe.dtype])
        except RuntimeError as error:
            if probe.kind == "attention" and any(text in str(error) for text in _NO_BACKEND):
                return {"status": "skipped", "detail": "this torch does not offer cuDNN attention on this GPU"}
            raise

    def try_bug(self, trial: known_bugs.Trial) -> "dict[str, Any]":
        if self.device == "cpu":
            return {"status": "skipped", "detail": "no GPU is visible"}
        try:
            return known_bugs.attempt(self.torch, trial)
        finally:
            self.torch.cuda.empty_cache()

    def overflow(self) -> "dict[str, Any]":
        try:
            trial = importlib.import_module("cudnn_guard.allocator.trial")
        except (ImportError, SyntaxError):
            return {"status": "skipped", "detail": "cudnn_guard is not installed for this Python"}
        return dict(trial.run(self.torch.device(self.device)))

    def launch(self) -> None:
        values = self.torch.ones(2, device=self.device).tolist()
        if values != [1.0, 1.0]:
            raise RuntimeError(f"a kernel that writes ones on {self.device} gave {values}")

    def health(self) -> "dict[str, Any]":
        try:
            self.launch()
        except Exception as error:
            if "out of memory" not in str(error):
                return {"device_healthy": False, "device_error": error_text(error)}
        return {"device_healthy": True}

    def send_facts(self, reader: Any) -> None:
        unreadable: list[str] = []
        facts: dict[str, Any] = {}
        with noting(unreadable, "torch"):
            facts = reader(self.torch, unreadable)
        send(facts=dict(facts, unreadable=unreadable))

    def send_process_facts(self) -> None:
        unreadable: list[str] = []
        facts = process_facts.read(unreadable)
        if self.torch is not None:
            with noting(unreadable, "shadowed libraries"):
                facts["shadows"] = shadows.find(os.path.dirname(self.torch.__file__), facts.get("libraries", []))
        send(facts=dict(facts, unreadable=unreadable))
