"""What the guard has done in one or several processes, for the morning after."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from cudnn_guard.diagnosis.advice.memory import memory_advice
from cudnn_guard.diagnosis.facts import Memory
from cudnn_guard.reporting import memory_text
from cudnn_guard.reporting.incident import Incident
from cudnn_guard.reporting.layout import paragraph, rows
from cudnn_guard.reporting.text import at_step

MAX_KEPT_INCIDENTS = 1000
_MOST_FAULTS = 8
_MOST_CAVEATS = 4


@dataclass(frozen=True)
class Costs:
    """The time that a process has lost. A step's time is the median of the latest ones, in seconds."""

    steps: int = 0
    recovering: float = 0.0  # seconds
    slowed_steps: int = 0  # those that ran while a remedy was in use
    plain_step: float | None = None
    slowed_step: float | None = None

    @property
    def seconds(self) -> float:
        known = self.plain_step is not None and self.slowed_step is not None
        return self.recovering + known * self.slowed_steps * max(0, (self.slowed_step or 0) - (self.plain_step or 0))


@dataclass(frozen=True)
class Ending:
    """What a process knows beyond its incidents."""

    in_use: tuple[str, ...] = ()  # the remedies' names
    costs: Costs = field(default_factory=Costs)
    memory: Memory | None = None  # the best account of its latest shortage


@dataclass
class _Fault:
    """The incidents that differ only in the layer and the time."""

    first: Incident
    last: Incident
    count: int = 0
    layers: dict[str | None, None] = field(default_factory=dict)
    caveats: dict[str, None] = field(default_factory=dict)

    def __str__(self) -> str:
        last, layers = self.last, [layer for layer in self.layers if layer]
        is_whole_model = last.model is not None and layers == [last.model.partition(" ")[0]]
        place = last.model if is_whole_model else f"{len(layers)} layers" if len(layers) > 2 else " and ".join(layers)
        where = (f" in {place}" if place else "") + ("" if last.rank is None else f" on rank {last.rank}")
        result = f"recovered by {last.remedy}" if last.recovered else "not recovered"
        more = ("" if last.exact else "not exactly", at_step(self.first.step, last.step))
        model = f"in {last.model}" if last.model and not is_whole_model else ""
        return f"{self.count:,} x {last.cause}{where}: {', '.join(filter(None, (result, *more, model)))}"


def keep(incident: Incident, incidents: list[Incident]) -> None:
    incidents.append(incident)
    if len(incidents) > MAX_KEPT_INCIDENTS:
        del incidents[MAX_KEPT_INCIDENTS // 2]  # the first ones and the latest ones stay


@dataclass(repr=False)
class Summary:
    """What the guard has done. `str()` gives the text.

    Attributes:
        incidents: All of them; beyond 1,000, the first 500 and the latest 500. The text counts all.
    """

    incidents: list[Incident] = field(default_factory=list)
    endings: list[Ending] = field(default_factory=list)
    faults: dict[tuple[object, ...], _Fault] = field(default_factory=dict)

    def add(self, incident: Incident) -> None:
        keep(incident, self.incidents)
        key = (incident.cause, incident.model, incident.remedy, incident.recovered, incident.exact, incident.rank)
        fault = self.faults.setdefault(key, _Fault(incident, incident))
        fault.first = incident if fault.first.step is None else fault.first
        fault.last, fault.count, fault.layers[incident.layer] = incident, fault.count + 1, None
        fault.caveats.update(dict.fromkeys(incident.caveats))

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as described in docs/reports.md."""
        shared = ("cause", "model", "rank", "remedy", "recovered", "exact")
        faults = [
            {name: getattr(fault.last, name) for name in shared}
            | {"count": fault.count, "first_step": fault.first.step, "last_step": fault.last.step}
            | {"layers": list(filter(None, fault.layers)), "caveats": list(fault.caveats)}
            for fault in self._ranked()
        ]
        costs = self._costs()
        return {
            "count": sum(fault["count"] for fault in faults),
            "recovered": all(fault["recovered"] for fault in faults),
            "exact": all(fault["exact"] for fault in faults),
            "faults": faults,
            "in_use": self._in_use() if self.endings else None,
            "time": costs and {"lost": costs.seconds, **asdict(costs)},
            "fix": self._fix(),
            "incidents": [incident.to_dict() for incident in self.incidents],
        }

    def text(self, speaker: str) -> str:
        faults, costs, memory = self._ranked(), self._costs(), self._memory()
        total, failed = (
            sum(each.count for each in faults),
            sum(each.count for each in faults if not each.last.recovered),
        )
        if not total:
            return f"{speaker}: no incidents."
        lines = [f"{speaker}: {total:,} incident{'s' * (total > 1)}, {total - failed:,} recovered"]
        lines[0] += f", {failed:,} not." if failed else "."
        lines += (paragraph("  ", str(fault)) for fault in faults[:_MOST_FAULTS])
        lines += [f"  and {sum(each.count for each in faults[_MOST_FAULTS:]):,} more"] * (len(faults) > _MOST_FAULTS)
        caveats = " ".join(list(dict.fromkeys(each for fault in faults for each in fault.caveats))[:_MOST_CAVEATS])
        table = [("Exact", "Yes." if all(each.last.exact for each in faults) else f"No, the result changed. {caveats}")]
        table += [("In use", ", ".join(self._in_use()) or "no remedy"), ("Time", _describe(costs))] if costs else []
        advice = [("Grows", memory_text.growth(memory) if memory else ""), ("Fix", self._fix() or "")]
        return "\n".join((*lines, *rows(table if failed < total else ()), *rows(advice)))

    def __str__(self) -> str:
        return self.text("cudnn_guard")

    __repr__ = __str__

    def _repr_html_(self) -> str:
        memory, lines = self._memory(), map(memory_text.escape, str(self).split("\n"))
        return f"<pre>{'<br>'.join(lines)}</pre>{memory_text.chart(memory) if memory else ''}"

    def _ranked(self) -> list[_Fault]:
        """The gravest first: what was not recovered, what was not exact, what still costs time, and the commonest."""
        in_use = self._in_use()
        return sorted(
            self.faults.values(),
            key=lambda each: (each.last.recovered, each.last.exact, each.last.remedy not in in_use, -each.count),
        )

    def _fix(self) -> str | None:
        gravest = next((fault.last for fault in self._ranked()), None)
        if gravest is None or not gravest.recovered or gravest.cause != "out_of_memory":
            return gravest.fix if gravest else None
        latest = [each for each in self.incidents if each.cause == gravest.cause]
        return memory_advice(self._memory()) or max(latest or [gravest], key=_need).fix

    def _memory(self) -> Memory | None:
        return max(filter(None, (each.memory for each in self.endings)), key=lambda each: each.need, default=None)

    def _in_use(self) -> list[str]:
        return sorted({name for ending in self.endings for name in ending.in_use})

    def _costs(self) -> Costs | None:
        """Ranks wait for each other, so those of the slowest count."""
        return max((ending.costs for ending in self.endings), key=lambda costs: costs.seconds, default=None)


def _need(incident: Incident) -> tuple[bool, int]:
    memory = json.loads(incident.details).get("facts", {}).get("memory") or {}
    return bool(memory.get("growth")), memory.get("need", 0)


def _describe(costs: Costs) -> str:
    lost = f"{_duration(costs.seconds)} lost"
    if costs.slowed_step is None:
        return f"{lost} in recovering."
    steps = f"{costs.slowed_steps:,} of {costs.steps:,} steps ran with a remedy, at {_duration(costs.slowed_step)} each"
    if costs.plain_step is None:
        return f"{lost} in recovering. {steps}; none ran without one, so its share of that is not known."
    return f"About {lost}: {steps} in place of {_duration(costs.plain_step)}."


def _duration(seconds: float) -> str:
    unit, size = next((pair for pair in (("h", 3600), ("min", 60), ("s", 1)) if seconds >= pair[1]), ("ms", 1e-3))
    return f"{seconds / size:.{int(seconds < 10 * size)}f} {unit}"
