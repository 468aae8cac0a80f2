"""Weigh the evidence into findings, best first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from cudnn_guard.diagnosis.advice import advise, general_fix
from cudnn_guard.diagnosis.case import Case
from cudnn_guard.diagnosis.evidence import DECISIVE, FAIR, STRONG, WEAK, Evidence
from cudnn_guard.diagnosis.facts import Cause, Confidence, Finding

_LIKELY = 45
_MOST_SHOWN: dict[Confidence, int] = {"certain": 1, "likely": 3, "possible": 5}


def rank(case: Case, evidence: Iterable[Evidence]) -> list[Finding]:
    """Rival explanations of one failure: a close rival lowers the confidence, and a sure cause hides the guesses."""
    groups = _group(evidence)
    scores = {cause: sum(item.weight for item in group) for cause, group in groups.items()}
    order = sorted((cause for cause in groups if scores[cause] > 0), key=lambda cause: -scores[cause])
    if not order:
        return [
            Finding("unknown", "possible", "Nothing that is known points to a cause.", general_fix(case, "unknown"))
        ]
    best, *rivals = order
    runner_up = scores[rivals[0]] if rivals else 0
    confidence: Confidence = "possible"
    doubt = max((sum(item.weight for item in groups[cause] if not item.background) for cause in rivals), default=0)
    disputed = not case.live and groups[best][-1].weight < 0
    if groups[best][0].weight >= DECISIVE and doubt < STRONG - WEAK and not disputed:
        confidence = "certain"
    elif best != "unknown" and scores[best] >= _LIKELY and (scores[best] >= STRONG or scores[best] - runner_up >= WEAK):
        confidence = "likely"
    if confidence == "likely":
        rivals = [cause for cause in rivals if cause != "unknown"]
    shown = rivals[: _MOST_SHOWN[confidence] - 1]
    if confidence == "possible" and "unknown" in rivals and "unknown" not in shown:
        shown[-1] = "unknown"  # it says which facts are missing
    return [
        _finding(case, groups[best], confidence, is_first=True),
        *(_finding(case, groups[c], "likely" if groups[c][0].weight >= DECISIVE else "possible") for c in shown),
    ]


def list_problems(case: Case, evidence: Iterable[Evidence]) -> list[Finding]:
    """Independent problems of a machine, which do not compete."""
    findings = []
    for group in sorted(_group(evidence).values(), key=lambda group: -group[0].weight):
        weight = group[0].weight
        confidence: Confidence = "certain" if weight >= DECISIVE else "likely" if weight >= STRONG else "possible"
        if weight >= FAIR:
            reason = " ".join(dict.fromkeys(item.text for item in group if item.weight >= FAIR))
            fixes = (item.fix or general_fix(case, item.cause) for item in group if item.weight >= FAIR)
            findings.append(Finding(group[0].cause, confidence, reason, " ".join(dict.fromkeys(fixes))))
    return findings


def _group(evidence: Iterable[Evidence]) -> dict[Cause, list[Evidence]]:
    groups: dict[Cause, list[Evidence]] = defaultdict(list)
    for item in dict.fromkeys(evidence):
        groups[item.cause].append(item)
    return {cause: sorted(group, key=lambda item: -item.weight) for cause, group in groups.items()}


def _finding(case: Case, evidence: list[Evidence], confidence: Confidence, is_first: bool = False) -> Finding:
    cause = evidence[0].cause
    telling = [item for item in evidence if item.weight > 0 and item.text]
    specific = [item for item in telling if not item.background]
    if not specific or specific[0].weight < FAIR:  # hints say little without what the error itself suggests
        specific = [item for item in telling if item.background][:1] + specific
    reason = " ".join(item.text for item in specific[:4])
    fixes = (item for item in evidence if item.weight > 0 and item.fix and not case.has_failed(item.action))
    fix = advise(case, cause, next(fixes, None), is_first=is_first, is_guess=confidence == "possible")
    return Finding(cause, confidence, reason, fix)
