"""What the driver has recorded about the card, and a card that no longer answers."""

from __future__ import annotations

from collections.abc import Iterator

from cudnn_guard.diagnosis.case import FAIR, SLIGHT, STRONG, WEAK, Case, Clue
from cudnn_guard.diagnosis.tables.statuses import APPLICATION_XIDS, HARDWARE_XIDS


def clues(case: Case) -> Iterator[Clue]:
    # The records may be old or another card's, so they say little about an error that the device has survived.
    weight = WEAK if case.facts.device_healthy else STRONG + WEAK
    for xid in dict.fromkeys(case.environment.xids):
        if xid in HARDWARE_XIDS:
            meaning, action = HARDWARE_XIDS[xid]
            yield Clue("hardware", weight, f"The kernel log has Xid {xid}: {meaning}.", action)
        elif xid in APPLICATION_XIDS and case.text and not case.facts.device_healthy:
            evidence = f"The kernel log has Xid {xid}: {APPLICATION_XIDS[xid]}, usually a program's own doing."
            yield Clue("bad_index", SLIGHT, evidence)
            yield Clue("hardware", SLIGHT, evidence)
    for gpu in case.gpus:
        if gpu.ecc_uncorrected:
            evidence = f"The {gpu.name or 'GPU'} has counted {gpu.ecc_uncorrected} uncorrected memory (ECC) errors."
            yield Clue("hardware", weight, evidence, "Reset the GPU or reboot. If the count rises again, replace it.")
    if case.facts.device_healthy is False and case.symptom is None:
        hung = case.matches(r"timed? ?out|deadline|within|no answer|did not (?:answer|finish|return)")
        evidence = "A small test kernel did not finish in time." if hung else "A small test kernel did not run."
        yield Clue("hardware", FAIR, f"{evidence} The GPU may be hung or lost.")
        yield Clue("unknown", FAIR - SLIGHT, f"{evidence} It may be queued behind a long kernel or a stuck collective.")
