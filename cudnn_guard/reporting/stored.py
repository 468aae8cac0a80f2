"""Read the JSON report that the guard writes for an incident."""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cudnn_guard.diagnosis.facts import Facts
from cudnn_guard.diagnosis.text import pattern
from cudnn_guard.reporting.incident import FORMAT, FORMAT_VERSION, Incident
from cudnn_guard.reporting.summary import Ending

_LARGEST_NUMBER = 2**63
# The error and the facts are enough for a diagnosis, so a report that was shortened by hand still opens.
_DEFAULTS = {"cause": "unknown", "recovered": False, "exact": True, "caveats": [], "replayed": False}
_DEFAULTS |= dict.fromkeys(("action", "fix", "time"), "")
_hints = functools.cache(typing.get_type_hints)


class IncidentError(ValueError):
    """Raised for an incident report that cannot be read."""


@dataclass(frozen=True)
class IncidentReport:
    """A stored incident, with the facts from which it can be diagnosed again."""

    incident: Incident
    facts: Facts
    ending: Ending | None


def read_incident(text: str, clean: Callable[[str], str]) -> IncidentReport | None:
    """Return None if the text is not an incident report. It may follow a comment or Markdown's fence.

    `clean` is applied to every string, since a diagnosis or a summary may repeat it.
    """
    opening = pattern(r'\s*(?:(?:```\w*|(?://|#).*\n)\s*){0,3}(?:\[\s*)?(?=\{\s*")').match(text)
    if opening is None or not pattern(rf'"format"\s*:\s*"{FORMAT}"').search(text):
        return None
    try:
        report, _ = json.JSONDecoder(strict=False).raw_decode(text, opening.end())
    except (ValueError, RecursionError) as error:
        raise IncidentError(f"the incident report is damaged or cut short: {error}") from None
    if report.get("format") != FORMAT:
        return None
    version = _field(report, "format_version", int)
    if version > FORMAT_VERSION:
        raise IncidentError(
            f"the incident report has format version {version}, and this cudnn-guard reads up to {FORMAT_VERSION}. "
            "Upgrade it with `pip install --upgrade cudnn-guard`"
        )
    report = {**_DEFAULTS, **_cleaned(report, clean)}
    facts = _field(report, "facts", Facts)
    report["details"] = json.dumps({"facts": dataclasses.asdict(facts)})
    return IncidentReport(convert(report, Incident), facts, _field(report, "ending", Ending | None))


def _cleaned(value: object, clean: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _cleaned(item, clean) for key, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(item, clean) for item in value]
    return clean(value) if isinstance(value, str) else value


def _field(record: dict[str, Any], name: str, kind: Any, path: str = "") -> Any:
    return convert(record.get(name), kind, path + name)


def convert(value: object, kind: Any, path: str = "") -> Any:
    """Give a JSON value the type that a record declares. Fields that a later release may add are passed over."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal and isinstance(value, str):
        return value if value in arguments else None
    if origin in (types.UnionType, typing.Union):
        return None if value is None else convert(value, arguments[0], path)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = _hints(kind)
        given = [field for field in dataclasses.fields(kind) if value.get(field.name) is not None or _required(field)]
        return kind(
            **{field.name: _field(value, field.name, hints[field.name], path and f"{path}.") for field in given}
        )
    if origin is tuple and isinstance(value, list) and (arguments[-1] is ... or len(arguments) == len(value)):
        return tuple(convert(item, arguments[0], path) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: convert(item, arguments[1], path) for key, item in value.items()}
    is_number = isinstance(value, (int, float))
    if (type(value) is kind or (kind is float and is_number)) and (not is_number or abs(value) <= _LARGEST_NUMBER):  # type: ignore[arg-type]
        return value
    raise IncidentError(f'the incident report has no valid "{path}"')


def _required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
