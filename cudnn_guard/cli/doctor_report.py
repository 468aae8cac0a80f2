"""From what `doctor` saw to the causes behind it, with nothing in it that identifies a person or a machine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, cast, get_args

from cudnn_guard.diagnosis import check_environment, diagnose
from cudnn_guard.diagnosis.facts import Cause, Confidence, Environment, Facts, Finding, Operation
from cudnn_guard.diagnosis.rules.memory import trusted
from cudnn_guard.diagnosis.tables.bugs import BUGS, Bug
from cudnn_guard.environment.anonymity import anonymise
from cudnn_guard.environment.checks import Check, CheckResults, ShadowedLibrary
from cudnn_guard.environment.portable.child import IMPORT, OVERFLOW, START
from cudnn_guard.environment.portable.probes import PROBES

_LEAST_FREE = 0.1  # of a GPU's memory
_INSTALL = "with the command that pytorch.org/get-started gives for this machine"


@dataclass(frozen=True)
class KnownBug:
    """The trial of one known bug that raises nothing, on one device."""

    name: str
    device: str | None
    present: bool | None  # None if the trial could not be made
    detail: str
    what: str
    fix: str


@dataclass(frozen=True)
class DoctorReport:
    """What `doctor` prints. Its fields are the keys of the JSON."""

    causes: tuple[Finding, ...]  # best first; empty if all is well
    checks: tuple[Check, ...]
    environment: Environment
    shadows: tuple[ShadowedLibrary, ...]
    known_bugs: tuple[KnownBug, ...]  # the guard cures these, so they are not among the causes


def build_report(results: CheckResults) -> DoctorReport:
    environment = results.environment
    bugs = {bug.trial: bug for bug in BUGS if bug.trial}
    checks = tuple(check for check in results.checks if check.name not in bugs)
    trials = tuple(_known_bug(check, bugs[check.name]) for check in results.checks if check.name in bugs)
    failures = [check for check in checks if check.is_problem]
    findings = [_explain(check, environment) for check in failures]
    findings += check_environment(environment)
    findings += _full_gpus(environment)
    # Many machines work well with the system's copy of a library, so alone that is no problem.
    if results.shadows and (failures or any(finding.cause == "library_conflict" for finding in findings)):
        shadowing = _shadowing(results.shadows)
        findings = [replace(f, fix=shadowing.fix) if f.cause == shadowing.cause else f for f in [shadowing, *findings]]
    report = DoctorReport(_best_of_each(findings), checks, environment, results.shadows, trials)
    return cast(DoctorReport, _anonymous(report))


def _known_bug(check: Check, bug: Bug) -> KnownBug:
    present = {"wrong": True, "passed": False}.get(check.status)
    return KnownBug(check.name, check.device, present, check.detail.partition("\n")[0], bug.what, bug.fix)


def _explain(check: Check, environment: Environment) -> Finding:
    if check.status == "wrong":
        fix = "Install another release of torch, which brings its own cuDNN. If the difference stays, try another GPU."
        return Finding("cudnn_bug", "likely", f"The {check.name} check gave {check.detail}.", fix)
    if check.name == IMPORT and "No module named 'torch'" in check.detail:
        fix = f"Install torch {_INSTALL}, or name the right environment with `--python`."
        return Finding("library_missing", "certain", "This Python has no torch.", fix)
    if check.name == OVERFLOW:
        evidence = f"The GPU could not work in host memory: {check.detail.splitlines()[0].rstrip('.')}."
        return Finding("unknown", "possible", evidence, "Give the guard `host_memory=0` on this machine.")
    best = diagnose(check.detail, _facts(check, environment))[0]
    if best.confidence == "possible" or best.cause in ("bad_index", "size_limit"):
        return _explain_by_check(check)
    return best


def _facts(check: Check, environment: Environment) -> Facts:
    probe = PROBES.get(check.name)
    index = (check.device or "").partition(":")[2]
    operation = Operation(phase=check.phase, device=int(index) if index else None)
    if probe is not None:
        operation = replace(operation, kind=probe.kind, shapes=probe.shapes, dtypes=(probe.dtype,) * len(probe.shapes))
    return Facts(
        environment,
        operation,
        device_healthy=check.device_healthy,
        device_error=check.device_error,
        cured_by="disable_cudnn" if check.works_without_cudnn else None,
        not_cured_by=("disable_cudnn",) if check.works_without_cudnn is False else (),
    )


def _explain_by_check(check: Check) -> Finding:
    """Where the message decides nothing. A log's usual suspects, a bad label or a large batch, cannot be it here."""
    what = check.detail.partition("\n")[0].rstrip(".")
    if check.status == "hung":
        fix = "Try a longer `--timeout`: a network disk, or a driver that compiles PTX, can take minutes."
        if check.name == IMPORT:
            return Finding("unknown", "possible", f"Importing torch {what}.", fix)
        fix += " If it still hangs, or `nvidia-smi` does, reset the GPU or reboot."
        return Finding("hardware", "possible", f'The check "{check.name}" {what}.', fix)
    if check.name == IMPORT:
        fix = f"Install torch again in a fresh environment, {_INSTALL}."
        return Finding("unknown", "possible", f"torch cannot be imported: {what}.", fix)
    if check.name == START:
        fix = "Check that `nvidia-smi` works here, and that `CUDA_VISIBLE_DEVICES` names a GPU that it lists."
        return Finding("driver_mismatch", "possible", f"CUDA does not start: {what}.", fix)
    evidence = f'The check "{check.name}" failed: {what}.'
    fix = f"Install torch in a fresh environment, {_INSTALL}, and run `cudnn-guard doctor --python` on that."
    if check.works_without_cudnn:
        return Finding("cudnn_bug", "possible", f"{evidence} The same run passes without cuDNN.", fix)
    return Finding("unknown", "possible", evidence, f"{fix} If it fails too, try another GPU.")


def _full_gpus(environment: Environment) -> Iterator[Finding]:
    for gpu in map(trusted, environment.gpus):
        if gpu.index is None or gpu.memory_free is None or gpu.memory_free >= _LEAST_FREE * (gpu.memory_total or 0):
            continue
        yield Finding(
            "out_of_memory",
            "likely",
            f"GPU {gpu.index} has only {gpu.memory_free // 2**20:,} MiB free before any work has started.",
            "Stop the other processes on it (`nvidia-smi` lists them), or pick another with `CUDA_VISIBLE_DEVICES`.",
        )


def _shadowing(shadows: Iterable[ShadowedLibrary]) -> Finding:
    shadow = max(shadows, key=lambda shadow: "libcudnn" in shadow.loaded)
    return Finding(
        "library_conflict",
        "likely" if "libcudnn" in shadow.loaded else "possible",
        f"{shadow.loaded} was loaded instead of torch's own {shadow.instead_of}.",
        f"Take {shadow.loaded} out of {shadow.through}: torch brings the libraries that it was built for.",
    )


def _best_of_each(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """One finding for each cause, since one fault usually fails several checks."""
    best: dict[Cause, Finding] = {}
    for finding in sorted(findings, key=lambda finding: get_args(Confidence).index(finding.confidence)):
        best.setdefault(finding.cause, finding)
    return tuple(best.values())


def _anonymous(value: Any, field: str = "") -> Any:
    if field in ("cause", "confidence", "status", "phase"):  # a fixed vocabulary, even on a host called "hardware"
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _anonymous(getattr(value, f.name), f.name) for f in fields(value)})
    if isinstance(value, dict):
        return {key: _anonymous(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_anonymous, value))
    return anonymise(value) if isinstance(value, str) else value
